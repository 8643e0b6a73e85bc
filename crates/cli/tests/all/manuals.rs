//! `redpoll man` and `redpoll completions`.

use std::fs;

use crate::support::{Finish, redpoll};

#[test]
fn man_pages_and_completions_know_the_flags() {
    let folder = tempfile::tempdir().unwrap();
    redpoll("man", folder.path().join("man1"), &[]).text("");
    let page = fs::read_to_string(folder.path().join("man1/redpoll-run.1")).unwrap();
    assert!(page.contains(r"\-\-max\-tokens") && folder.path().join("man1/redpoll.1").exists(), "{page}");
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(redpoll("completions", shell, &[]).text("").contains("max-tokens"), "{shell}");
    }
}
