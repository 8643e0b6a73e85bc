//! Builds and runs programs that use a shared library. `libllama2`'s tests compile this file too.

use std::{
    env::{self, consts},
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use redpoll_testkit::{fixtures, skip};
use tempfile::TempDir;

/// The shared library that Cargo has built beside this test.
pub fn library_path() -> PathBuf {
    let name = env!("CARGO_PKG_NAME").trim_start_matches("redpoll-lib");
    env::current_exe().unwrap().with_file_name(format!("{}{name}{}", consts::DLL_PREFIX, consts::DLL_SUFFIX))
}

/// A file in this crate's `tests/clients`.
pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(name)
}

/// A command for `program`, or `None` after a skip.
pub fn tool(program: &str) -> Option<Command> {
    if !cfg!(unix) || Command::new(program).arg("--version").output().is_err() {
        skip(&format!("it needs {program} on a Unix system"));
        return None;
    }
    Some(Command::new(program))
}

/// Runs `command`, which must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stderr}", output.status);
    output
}

/// A C file of `tests/clients`, built against the project's headers with every warning an error.
pub struct Program(TempDir);

impl Program {
    /// Built as C99 and linked to the library.
    pub fn c(name: &str) -> Option<Self> {
        Self::build(tool("cc")?.arg("-std=c99").arg(source(name)).arg(library_path()))
    }

    /// Built as C++ and linked to the library.
    pub fn cpp(name: &str) -> Option<Self> {
        let mut compiler = tool("c++")?;
        Self::build(compiler.args(["-x", "c++"]).arg(source(name)).args(["-x", "none"]).arg(library_path()))
    }

    /// Finishes a compiler's command line and runs it.
    pub fn build(compiler: &mut Command) -> Option<Self> {
        let folder = TempDir::new().unwrap();
        compiler.args(["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]);
        compiler.arg("-I").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../include"));
        compiler.arg(format!("-Wl,-rpath,{}", library_path().parent().unwrap().display()));
        run(compiler.arg("-o").arg(folder.path().join("program")));
        Some(Self(folder))
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(self.0.path().join("program"));
        // Cargo lists folders here that may hold an older build of the library.
        command.env_remove("LD_LIBRARY_PATH");
        command
    }
}

/// Writes the published Python client that contains `marker` as `folder/wrapper.py`.
///
/// The clients lie beside the fixtures as text copied from web pages, which put a heading before the
/// code and bars between its lines, and dropped its indentation. A block starts after a colon, and
/// `ends` gives the depth of each line that follows the end of one. No other character is changed.
pub fn restore_wrapper(marker: &str, ends: &[(&str, usize)], folder: &Path) -> Option<()> {
    let pages = fs::read_dir(fixtures()?.join("../seeds")).into_iter().flatten().flatten();
    let mut pages = pages.filter_map(|entry| fs::read_to_string(entry.path()).ok());
    let Some(page) = pages.find(|page| page.contains(marker)) else {
        skip("the published clients are not beside the fixtures");
        return None;
    };
    let (mut code, mut depth) = (String::new(), 0);
    for line in page.lines().skip_while(|line| !line.contains("import ")).filter(|&line| line != "|") {
        if let Some(&(_, end)) = ends.iter().find(|(part, _)| line.contains(part)) {
            depth = end;
        } else if ["else:", "elif ", "except "].iter().any(|keyword| line.starts_with(keyword)) {
            depth -= 1;
        }
        code += &format!("{}{line}\n", "    ".repeat(depth));
        depth += usize::from(line.ends_with(':'));
    }
    fs::write(folder.join("wrapper.py"), code).unwrap();
    Some(())
}
