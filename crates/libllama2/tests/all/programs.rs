//! Programs in C and C++, on generated files.

use std::fs;

use tempfile::TempDir;

use crate::{
    checkpoint::{Checkpoint, tokenizer_file},
    clients::{Program, run},
};

/// Ids 259 to 264.
const WORDS: [&str; 6] = [" ", "a", " a", " b", "c", "d"];

/// A folder with `tokenizer.bin`, and a model of each version that recites a few chains of tokens.
fn files() -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut model = Checkpoint::new(259 + WORDS.len(), 96);
    let byte = |byte: usize| byte + 3;
    // " a" is followed by " b", the two bytes of "é", a zero, an invalid byte, "c" and EOS. "d" is
    // followed by BOS, and that by " a". "x" is followed by itself, and "y" by the second byte of "é".
    let (x, y) = (byte(0x78), byte(0x79));
    model.recite(&[
        &[264, 1, 261, 262, byte(0xc3), byte(0xa9), byte(0), byte(0xff), 263, 2],
        &[x, x],
        &[y, byte(0xa9)],
    ]);
    fs::write(folder.path().join("tokenizer.bin"), tokenizer_file(&WORDS)).unwrap();
    for version in 0..3 {
        fs::write(folder.path().join(format!("v{version}.bin")), model.file(version)).unwrap();
    }
    folder
}

#[test]
fn every_function_of_the_header_works_from_c_and_cpp() {
    let folder = files();
    for program in [Program::c("tour.c"), Program::cpp("tour.c")].into_iter().flatten() {
        for model in ["v0.bin", "v1.bin", "v2.bin"] {
            let output = run(program.command().arg(model).current_dir(&folder));
            let stderr = String::from_utf8(output.stderr).unwrap();
            assert!(stderr.lines().all(|line| line.starts_with("libllama2: ")), "{stderr}");
            for cause in ["absent.bin", "only 4 of the text's 7 tokens", "has 129 tokens", "holds 128"] {
                assert!(stderr.contains(cause), "{cause}: {stderr}");
            }
        }
    }
}

#[test]
#[cfg(feature = "gpu")]
fn the_environment_chooses_the_layers_for_a_gpu() {
    if !redpoll::adapters().iter().any(|adapter| adapter.is_software) {
        return redpoll_testkit::skip("there is no software GPU");
    }
    let (Some(write), Some(refuse), folder) = (Program::c("write.c"), Program::c("refuse.c"), files()) else {
        return;
    };
    let on_gpu = [("REDPOLL_GPU", "software"), ("REDPOLL_GPU_LAYERS", "all")];
    let output =
        run(write.command().args(["v2.bin", "tokenizer.bin", "a"]).current_dir(&folder).envs(on_gpu));
    assert_eq!(output.stdout, " béc".as_bytes());
    // Loading can only fail this way if it went to the GPU.
    for (name, value, cause) in
        [("REDPOLL_GPU", "abacus", "abacus"), ("REDPOLL_GPU_LAYERS", "-1", "REDPOLL_GPU_LAYERS")]
    {
        let output = run(refuse
            .command()
            .args(["v2.bin", "tokenizer.bin"])
            .current_dir(&folder)
            .envs(on_gpu)
            .env(name, value));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause));
    }
}

#[test]
fn damaged_files_are_refused() {
    let Some(program) = Program::c("refuse.c") else { return };
    let folder = files();
    let (mut command, mut count) = (program.command(), 0);
    for name in ["v0.bin", "v1.bin", "v2.bin", "tokenizer.bin"] {
        let sound = fs::read(folder.path().join(name)).unwrap();
        let cuts = (0..48).chain([255, 256, sound.len() / 2, sound.len() - 4, sound.len() - 1]);
        let fields: Vec<usize> = match name {
            "v0.bin" => (0..28).step_by(4).collect(),
            "v1.bin" => (0..36).step_by(4).collect(),
            "v2.bin" => (0..36).step_by(4).chain([37]).collect(),
            // The lengths of the first two tokens.
            _ => vec![8, 21],
        };
        let with_word =
            |at: usize, value: i32| [&sound[..at], &value.to_le_bytes(), &sound[at + 4..]].concat();
        let absurd = fields.into_iter().flat_map(|at| [0, -1, i32::MAX].map(|value| with_word(at, value)));
        for file in cuts.map(|len| sound[..len].to_vec()).chain(absurd) {
            count += 1;
            let damaged = format!("{count}-{name}");
            fs::write(folder.path().join(&damaged), file).unwrap();
            command.args(if name == "tokenizer.bin" {
                ["v0.bin", &damaged]
            } else {
                [&damaged, "tokenizer.bin"]
            });
        }
    }
    let stderr = String::from_utf8(run(command.current_dir(&folder)).stderr).unwrap();
    assert!(stderr.lines().count() == count && !stderr.contains("internal error"), "{stderr}");
}
