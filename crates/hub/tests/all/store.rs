//! Listing the cache, and removing from it.

use std::fs::{self, File};

use redpoll_hub::{Error, Verdict};

use crate::mock::{COMMIT, Mock, answer, content, hash};

fn listed(mock: &Mock) -> Vec<(String, u64, bool)> {
    mock.hub
        .stored()
        .into_iter()
        .map(|model| (model.source.to_string(), model.bytes, model.is_whole))
        .collect()
}

/// Returns the bytes that the plan promised.
fn remove(mock: &Mock, name: &str) -> u64 {
    let removal = mock.hub.plan_removal(&name.parse().unwrap());
    let bytes = removal.bytes;
    removal.carry_out().unwrap();
    bytes
}

#[test]
fn models_are_listed_by_names_that_load_them_and_go_one_by_one() {
    let mut mock = Mock::serving(&[
        "config.json",
        "tokenizer.json",
        "model.safetensors",
        "m-Q8_0.gguf",
        "big/m-F16-00001-of-00002.gguf",
        "big/m-F16-00002-of-00002.gguf",
    ]);
    assert_eq!(listed(&mock), []);
    let paths = ["o/r", "o/r:F16", "o/r:Q8_0"].map(|name| mock.fetch(name).unwrap());
    mock.hub.offline = true;
    let expected = [("o/r", 3000), ("o/r/big/m-F16-00001-of-00002.gguf", 2000), ("o/r/m-Q8_0.gguf", 1000)];
    assert_eq!(listed(&mock), expected.map(|(name, bytes)| (name.into(), bytes, true)));
    assert_eq!(expected.map(|(name, _)| mock.fetch(name).unwrap()), paths);

    assert_eq!(remove(&mock, "o/r:Q4_0"), 0);
    assert_eq!(remove(&mock, "o/r:f16"), 2000);
    assert!(matches!(mock.fetch("o/r:F16"), Err(Error::Offline(_))));
    assert_eq!(fs::read_dir(mock.repo().join("blobs")).unwrap().count(), 4);
    assert_eq!(remove(&mock, "o/r"), 4000);
    assert!(!mock.repo().exists());
}

#[test]
fn what_another_model_needs_stays() {
    let files = &["a.pth", "b.pth", "tokenizer.json"];
    let mock = Mock::new(|request| match answer(files, request) {
        reply if request.path.contains("/old/") => reply.with("x-repo-commit", "f".repeat(40)),
        reply => reply,
    });
    for name in ["o/r@old/a.pth", "o/r/a.pth", "o/r/b.pth", "o/r/tokenizer.json"] {
        mock.fetch(name).unwrap();
    }
    assert_eq!(listed(&mock)[2].0, format!("o/r@{}/a.pth", "f".repeat(40)));
    assert_eq!(remove(&mock, "o/r@old/a.pth"), 0);
    let snapshot = mock.repo().join("snapshots").join(COMMIT);
    assert_eq!(fs::read(snapshot.join("a.pth")).unwrap(), content("a.pth"));
    assert_eq!(remove(&mock, "o/r/a.pth"), 1000);
    assert!(snapshot.join("tokenizer.json").is_file());

    // So does what another program needs.
    fs::write(snapshot.join("model.onnx"), "").unwrap();
    assert_eq!(remove(&mock, "o/r"), 1000);
    assert!(snapshot.join("tokenizer.json").is_file() && snapshot.join("model.onnx").is_file());
}

#[test]
fn a_cache_without_symbolic_links_is_freed_too() {
    let mock = Mock::serving(&["a.gguf"]);
    let path = mock.fetch("o/r").unwrap();
    fs::remove_file(&path).unwrap();
    fs::hard_link(mock.repo().join("blobs").join(hash("a.gguf")), &path).unwrap();
    assert_eq!(remove(&mock, "o/r"), 1000);
    assert!(!mock.repo().exists());
}

#[test]
fn an_unfinished_download_is_listed_and_goes_unless_it_is_running() {
    let mock = Mock::serving(&[]);
    let locks = mock.hub.cache.join(".locks/models--o--r");
    for folder in [&locks, &mock.repo().join("blobs")] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(mock.repo().join(format!("blobs/{}.incomplete", hash("a.pth"))), [0; 300]).unwrap();
    assert_eq!(listed(&mock), [("o/r".into(), 300, false)]);

    let lock = File::create(locks.join(format!("{}.lock", hash("a.pth")))).unwrap();
    lock.lock().unwrap();
    assert!(matches!(mock.hub.plan_removal(&"o/r".parse().unwrap()).carry_out(), Err(Error::InUse(_))));
    drop(lock);
    assert_eq!(remove(&mock, "o/r"), 300);
    assert_eq!(listed(&mock), []);
}

#[test]
fn another_programs_model_is_neither_listed_nor_removed() {
    let mut mock = Mock::serving(&["config.json", "model.safetensors"]);
    let folder = mock.fetch("o/r").unwrap();
    mock.hub.check = Some(|_, _| Verdict::Refused("whisper".into()));
    assert_eq!((listed(&mock), remove(&mock, "o/r")), (vec![], 0));
    assert!(folder.join("model.safetensors").is_file());
}
