//! Which files are fetched, and when the cache answers alone.

use std::{fs, path::Path};

use redpoll_hub::{Error, Source, Verdict};

use crate::mock::{COMMIT, Mock, Reply, answer, content, hash};

const FOLDER: &[&str] = &[
    "README.md",
    "config.json",
    "model.safetensors",
    "pytorch_model.bin",
    "tokenizer.json",
    "tokenizer.model",
];

fn names(folder: &Path) -> String {
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    names.join(" ".as_ref()).into_string().unwrap()
}

#[test]
fn a_folder_gets_only_what_it_needs_in_the_standard_layout() {
    let mock = Mock::serving(FOLDER);
    let folder = mock.fetch("o/r").unwrap();
    assert_eq!(folder, mock.repo().join("snapshots").join(COMMIT));
    assert_eq!(names(&folder), "config.json model.safetensors tokenizer.json");
    assert_eq!(fs::read_to_string(mock.repo().join("refs/main")).unwrap(), COMMIT);
    for file in ["config.json", "model.safetensors"] {
        assert_eq!(fs::read(folder.join(file)).unwrap(), content(file));
        assert_eq!(fs::read(mock.repo().join("blobs").join(hash(file))).unwrap(), content(file));
    }
}

#[test]
fn shards_come_from_their_index() {
    let safetensors = Mock::serving(&[
        "config.json",
        "consolidated.safetensors",
        "model.safetensors.index.json",
        "1-model.safetensors",
        "2-model.safetensors",
        "pytorch_model.bin",
    ]);
    let expected = "1-model.safetensors 2-model.safetensors config.json model.safetensors.index.json";
    assert_eq!(names(&safetensors.fetch("o/r").unwrap()), expected);
    let pickles = Mock::serving(&[
        "config.json",
        "pytorch_model.bin.index.json",
        "1-pytorch_model.bin",
        "2-pytorch_model.bin",
    ]);
    assert!(pickles.fetch("o/r").unwrap().join("2-pytorch_model.bin").is_file());
}

#[test]
fn one_model_file_is_taken_and_several_are_listed() {
    let path = Mock::serving(&["README.md", "tokenizer.bin", "stories.bin"]).fetch("o/r").unwrap();
    assert!(path.ends_with("stories.bin"));
    assert!(matches!(Mock::serving(&["README.md"]).fetch("o/r"), Err(Error::NoModel(_))));

    let mock = Mock::serving(&["b.pth", "sub/a é#.gguf"]);
    assert_eq!(fs::read(mock.fetch("o/r/sub/a é#.gguf").unwrap()).unwrap(), content("sub/a é#.gguf"));
    mock.fetch("o/r/b.pth").unwrap();
    let error = mock.fetch("o/r").unwrap_err().to_string();
    assert_eq!(error, "o/r holds several models; name one as o/r/FILE: b.pth, sub/a é#.gguf");
}

#[test]
fn a_cached_model_makes_no_request() {
    for (files, name) in [(FOLDER, "o/r"), (&["a.gguf"], "o/r"), (FOLDER, "o/r@refs%2Fpr%2F1/config.json")] {
        let mut mock = Mock::serving(files);
        mock.hub.offline = true;
        assert!(matches!(mock.fetch(name), Err(Error::Offline(_))));
        assert!(mock.requests().is_empty());
        mock.hub.offline = false;
        let path = mock.fetch(name).unwrap();
        mock.requests();
        assert_eq!(mock.fetch(name).unwrap(), path);
        assert!(mock.requests().is_empty());
        mock.hub.refresh = true;
        assert_eq!(mock.fetch(name).unwrap(), path);
        assert_eq!(mock.requests().len(), 1);
    }
}

#[test]
fn another_programs_snapshot_is_used_and_completed() {
    let mock = Mock::serving(FOLDER);
    let folder = mock.fetch("o/r").unwrap();
    fs::remove_dir_all(mock.repo().join("redpoll-v1")).unwrap();
    mock.requests();
    assert_eq!(mock.fetch("o/r").unwrap(), folder);
    assert!(mock.requests().is_empty());

    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    assert!(mock.fetch("o/r").unwrap().join("tokenizer.json").is_file());
}

#[test]
fn a_file_stays_cached_when_its_branch_moves_on() {
    let mock = Mock::new(|request| match answer(&["old.pth", "new.pth"], request) {
        reply if request.path.ends_with("new.pth") => reply.with("x-repo-commit", "f".repeat(40)),
        reply => reply,
    });
    let old = mock.fetch("o/r/old.pth").unwrap();
    mock.fetch("o/r/new.pth").unwrap();
    mock.requests();
    assert_eq!(mock.fetch("o/r/old.pth").unwrap(), old);
    assert!(mock.requests().is_empty());
}

#[test]
fn names_that_could_leave_the_cache_are_refused() {
    let bad = [
        "o",
        "/o/r",
        "./r",
        "../r",
        "o/..",
        "o/r/../x",
        "o/r//x",
        "o/r/a\\b",
        "o/r/C:x",
        "o/r@",
        "o/r@..%2Fx",
        "o--x/r",
        "o/r:",
        "o/r:Q8_0/a.gguf",
    ];
    for name in bad {
        assert!(matches!(name.parse::<Source>(), Err(Error::BadName(_))), "{name}");
    }

    let with_header = |name| Mock::new(move |request| answer(&["a.pth"], request).with(name, "../../../x"));
    let bad_listing =
        Mock::new(|_| Reply { body: br#"{"sha":"../../../x","siblings":[]}"#.into(), ..Reply::status(200) });
    for mock in [with_header("etag"), with_header("x-linked-etag"), bad_listing] {
        assert!(matches!(mock.fetch("o/r"), Err(Error::BadReply { .. })));
        assert_eq!(names(mock.folder.path()), "");
    }
    assert!(matches!(with_header("x-repo-commit").fetch("o/r/a.pth"), Err(Error::BadReply { .. })));
    assert!(matches!(Mock::serving(&["../../../a.pth"]).fetch("o/r"), Err(Error::NoModel(_))));

    let mock = Mock::serving(&["config.json", "model.safetensors.index.json"]);
    let snapshot = mock.repo().join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).unwrap();
    fs::write(snapshot.join("model.safetensors.index.json"), r#"{"weight_map":{"a":"../../../x"}}"#).unwrap();
    assert!(mock.fetch("o/r").unwrap_err().to_string().contains("does not name its shards"));
}

#[test]
fn a_type_picks_its_gguf_file() {
    let mock = Mock::serving(&[
        "m-BF16.gguf",
        "m-IQ4_NL.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m.fp16.gguf",
        "m.q8_0.gguf",
        "mmproj-Q8_0.gguf",
    ]);
    for (name, file) in [
        ("o/r:Q8_0", "m.q8_0.gguf"),
        ("o/r:F16", "m.fp16.gguf"),
        ("hf.co/o/r:q4_k_m", "m-Q4_K_M.gguf"),
        ("o/r:UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("o/r", "m-Q4_K_M.gguf"),
    ] {
        assert!(mock.fetch(name).unwrap().ends_with(file), "{name}");
    }
    for name in ["o/r:Q4_K", "o/r:Q4_NL"] {
        let message = mock.fetch(name).unwrap_err().to_string();
        assert!(message.contains("m-BF16.gguf, m-IQ4_NL.gguf") && !message.contains("mmproj"), "{message}");
    }
}

#[test]
fn any_part_of_a_split_file_brings_them_all() {
    let parts = &["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    for name in ["o/r", "o/r/m-00001-of-00002.gguf", "o/r/m-00002-of-00002.gguf"] {
        let mock = Mock::serving(parts);
        let path = mock.fetch(name).unwrap();
        assert!(path.ends_with(parts[0]));
        fs::remove_file(path.with_file_name(parts[1])).unwrap();
        assert!(mock.fetch(name).unwrap().with_file_name(parts[1]).is_file());
    }
}

#[test]
fn a_sentence_encoder_brings_its_modules() {
    let files = &[
        "1_Pooling/config.json",
        "config.json",
        "model.safetensors",
        "modules.json",
        "onnx/config.json",
        "sentence_bert_config.json",
    ];
    let folder = Mock::serving(files);
    let path = folder.fetch("o/r").unwrap();
    assert_eq!(
        names(&path),
        "1_Pooling config.json model.safetensors modules.json sentence_bert_config.json"
    );
    assert_eq!(fs::read(path.join(files[0])).unwrap(), content(files[0]));
}

#[test]
fn what_cannot_run_is_refused_before_its_weights_are_stored() {
    for (files, judged) in [(FOLDER, "config.json"), (&["a.gguf"], "a.gguf")] {
        let mut mock = Mock::serving(files);
        mock.hub.check = Some(|_, start| Verdict::Refused(String::from_utf8_lossy(&start[..20]).into()));
        let error = mock.fetch("o/r").unwrap_err();
        assert!(matches!(&error, Error::Unsupported { reason, .. } if reason.starts_with(judged)), "{error}");
        assert_eq!(mock.offsets().len(), 2);
        assert!(mock.hub.stored().is_empty());

        mock.hub.check = Some(|_, _| Verdict::Runs);
        let preview = mock.hub.preview(&"o/r".parse().unwrap()).unwrap();
        assert_eq!(preview.description, Some((judged.into(), content(judged))));
        assert!(preview.files.iter().all(|file| file.1 == 1000) && mock.hub.stored().is_empty());
        mock.fetch("o/r").unwrap();
    }
}

#[test]
fn a_long_header_is_read_in_steps_and_a_huge_file_not_at_all() {
    let mut mock = Mock::new(|request| {
        let reply = Reply { body: vec![0; 3 << 20], ..answer(&["long.gguf", "huge.gguf"], request) };
        if request.path.ends_with("huge.gguf") {
            reply.with("x-linked-size", 50_000_000_001u64)
        } else {
            reply
        }
    });
    assert!(matches!(mock.fetch("o/r/huge.gguf"), Err(Error::TooLarge { .. })));
    assert!(mock.offsets().is_empty());
    mock.hub.check = Some(|_, start| if start.len() < 600_000 { Verdict::NeedsMore } else { Verdict::Runs });
    let preview = mock.hub.preview(&"o/r/long.gguf".parse().unwrap()).unwrap();
    assert_eq!(preview.description.unwrap().1.len(), 1 << 20);
}
