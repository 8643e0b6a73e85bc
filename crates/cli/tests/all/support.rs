//! Running the binary.

use std::{
    ffi::OsStr,
    fs,
    io::Write,
    path::Path,
    process::{Command, Output, Stdio},
    thread,
};

use redpoll_testkit::{RwkvSpec, Version};
use serde_json::Value;
use tempfile::TempDir;

/// `redpoll SUBCOMMAND MODEL ARGS`, with no network and no one's caches.
pub fn redpoll(subcommand: &str, model: impl AsRef<OsStr>, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_redpoll"));
    command.arg(subcommand).arg(model).args(args);
    command
        .env("HF_HUB_OFFLINE", "1")
        .env("HF_HUB_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-hub"))
        .env("REDPOLL_QUANT_CACHE_GB", "0");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub trait Finish {
    fn finish(&mut self, stdin: impl AsRef<[u8]>) -> Output;

    /// The stdout of a run that must succeed.
    fn text(&mut self, stdin: impl AsRef<[u8]>) -> String {
        let output = self.finish(stdin);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&mut self, stdin: impl AsRef<[u8]>) -> Value {
        serde_json::from_str(&self.text(stdin)).unwrap()
    }

    /// Asserts that the run fails with one line, which has all of `words`.
    fn fails(&mut self, stdin: impl AsRef<[u8]>, words: &[&str]) {
        let output = self.finish(stdin);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
        assert!(output.stdout.is_empty() && words.iter().all(|word| message.contains(word)), "{message}");
    }
}

impl Finish for Command {
    fn finish(&mut self, stdin: impl AsRef<[u8]>) -> Output {
        let (mut child, bytes) = (self.spawn().unwrap(), stdin.as_ref());
        let mut pipe = child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A run that fails early never reads it.
            scope.spawn(move || pipe.write_all(bytes));
            child.wait_with_output().unwrap()
        })
    }
}

/// A folder that holds a random RWKV-7 model and nothing else.
pub fn rwkv(vocab: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    RwkvSpec { vocab, ..RwkvSpec::new(Version::V7) }.build().write(folder.path().join("模型 é.bin"));
    folder
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}
