//! Programs in C, C++ and Python, each in a process of its own.

use redpoll_testkit::{RwkvSpec, Version, fixtures, skip};
use tempfile::TempDir;

use crate::{
    clients::{Program, library_path, restore_wrapper, run, source, tool},
    library::model_file,
};

#[test]
fn every_function_of_the_header_works_from_c_and_cpp() {
    for program in [Program::c("tour.c"), Program::cpp("tour.c")].into_iter().flatten() {
        let folder = TempDir::new().unwrap();
        let model = model_file(RwkvSpec::new(Version::V4));
        // Without the variable, Mesa adds lines of its own.
        let output =
            run(program.command().arg(&model).current_dir(&folder).env("XDG_RUNTIME_DIR", folder.path()));
        let stderr = String::from_utf8(output.stderr).unwrap();
        let (notices, lines): (Vec<_>, Vec<_>) =
            stderr.lines().partition(|line| line.ends_with("stays on the CPU"));
        assert!(notices.len() <= 1, "{stderr}");
        assert_eq!(lines.len(), 2, "only the two errors made while printing was on: {stderr}");
        assert!(lines[0].starts_with("librwkv: absent.bin: ") && lines[1].contains("token 256"), "{stderr}");
        assert!(output.stdout.is_empty());
    }
}

fn survives(case: &str) {
    if !cfg!(target_os = "linux") {
        return skip("it measures the process as Linux does");
    }
    let Some(program) = Program::c("process.c") else { return };
    let model = model_file(RwkvSpec::new(Version::V7));
    run(program.command().arg(case).arg(&model));
}

#[test]
fn clones_run_in_parallel_and_outlive_their_parent() {
    survives("clones");
}

#[test]
fn loading_and_freeing_leaks_nothing() {
    survives("cycles");
}

#[test]
fn contexts_work_on_both_sides_of_a_fork() {
    survives("fork");
}

#[test]
fn fifty_thousand_tokens_take_no_more_memory() {
    survives("long");
}

#[test]
#[cfg(feature = "gpu")]
fn offloading_follows_loading_and_leaves_earlier_clones_alone() {
    if !redpoll::adapters().iter().any(|adapter| adapter.is_software) {
        return skip("there is no software GPU");
    }
    let Some(program) = Program::c("offload.c") else { return };
    for (version, setting, layers) in [(Version::V4, "", "0"), (Version::V7, "1", "1")] {
        let (mut command, model) = (program.command(), model_file(RwkvSpec::new(version)));
        run(command
            .arg(&model)
            .arg(layers)
            .env("REDPOLL_GPU", "software")
            .env("REDPOLL_GPU_LAYERS", setting));
    }
}

#[test]
fn the_library_may_be_closed_after_any_free() {
    let Some(mut compiler) = tool("cc") else { return };
    let Some(program) = Program::build(compiler.arg(source("unload.c")).arg("-ldl")) else { return };
    let model = model_file(RwkvSpec::new(Version::V7));
    run(program.command().arg(library_path()).arg(&model));
}

#[test]
fn the_ctypes_wrapper_of_rwkv_cpp_runs_unchanged() {
    let (Some(mut python), Some(fixtures)) = (tool("python3"), fixtures()) else { return };
    let folder = TempDir::new().unwrap();
    let ends = [("class RWKV", 0), ("def load_", 0), ("def ", 1), ("repo_root_dir: ", 1), ("(paths[-1])", 1)];
    let Some(()) = restore_wrapper("class RWKVSharedLibrary", &ends, folder.path()) else { return };
    // One of the places where the wrapper looks for its library.
    let build = folder.path().join("build");
    std::fs::create_dir(&build).unwrap();
    std::fs::copy(library_path(), build.join(library_path().file_name().unwrap())).unwrap();
    python.arg(source("use_wrapper.py")).arg(fixtures.join("ggmf"));
    run(python.current_dir(&folder).env("PYTHONPATH", folder.path()).env_remove("PYTHONOPTIMIZE"));
}
