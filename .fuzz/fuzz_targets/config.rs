//! The input is the `config.json` beside a sound Llama's weights.
#![no_main]

use std::{fs, sync::LazyLock};

use redpoll_formats::Checkpoint;
use redpoll_testkit::LlamaSpec;
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let spec =
        LlamaSpec { vocab: 3, width: 4, hidden: 2, layers: 1, tokenizer: false, ..LlamaSpec::default() };
    LlamaSpec { heads: 2, kv_heads: 1, head_size: 2, ..spec }.build().folder()
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fs::write(FOLDER.path().join("config.json"), data).unwrap();
    redpoll_fuzz::exercise(Checkpoint::open(FOLDER.path()));
});
