//! Writes small random models to a folder, for the suites that are not written in Rust.

use std::{env, fs, path::PathBuf};

use redpoll_testkit::{LlamaSpec, Recorded, RwkvSpec, Version};

fn main() {
    let folder = PathBuf::from(env::args_os().nth(1).expect("usage: write_models FOLDER"));
    fs::create_dir_all(&folder).unwrap();
    for (number, version) in [(4, Version::V4), (5, Version::V5_2), (6, Version::V6), (7, Version::V7)] {
        RwkvSpec::new(version).build().write(folder.join(format!("rwkv{number}.bin")));
    }
    RwkvSpec { vocab: 65_536, ..RwkvSpec::new(Version::V7) }.build().write(folder.join("world.bin"));
    LlamaSpec { context: 2048, ..LlamaSpec::default() }.build().write(folder.join("llama"));
    for mut model in ["bert-mean", "bert-rerank"].map(Recorded::named) {
        let expected =
            serde_json::json!({"query": model.query, "texts": model.texts, "results": model.results});
        model.files.insert("recorded.json".into(), expected);
        model.write(folder.join(model.name));
    }
}
