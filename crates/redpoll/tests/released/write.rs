//! Adds a release's folder. At that release's commit, with its command built:
//!
//! ```sh
//! RELEASE=COMMIT REDPOLL_BIN=$PWD/target/debug/redpoll cargo test -p redpoll --test released -- --ignored
//! ```

use std::{env, fs, ops::ControlFlow, path::Path, process::Command};

use redpoll::{Conversation, DType, Message, Runner, Scheduler};
use redpoll_testkit::{LlamaSpec, RwkvSpec, Version};
use serde_json::{Map, json};

use crate::{PROMPT, Subject, letters, release_folder, subjects};

#[test]
#[ignore = "it adds files to the repository"]
fn write_the_files_of_this_release() {
    let release = env::var("RELEASE").unwrap();
    let folder = release_folder(&release);
    fs::create_dir(&folder).unwrap();
    write_models(&folder);
    let mut results = Map::new();
    for subject in subjects(&release) {
        save_state(&subject);
        save_conversation(&subject);
        let result = json!({
            "answer": subject.answer(),
            "state": subject.continue_state(),
            "conversation": subject.continue_conversation(),
            "cache": subject.continue_with_cache(&folder.join("cache")),
        });
        results.insert(subject.name.into(), result);
    }
    fs::write(folder.join("results.json"), format!("{}\n", json!(results))).unwrap();
}

fn write_models(folder: &Path) {
    let convert = |input: &Path, output: &str, quant: &str| {
        let mut command = Command::new(env::var_os("REDPOLL_BIN").unwrap());
        command.arg("convert").arg(input).arg(folder.join(output)).args(["--quant", quant]);
        assert!(command.status().unwrap().success());
    };
    let rwkv = RwkvSpec { width: 32, hidden: 32, layers: 2, ranks: [4; 4], ..RwkvSpec::new(Version::V7) };
    convert(&rwkv.build().file(), "rwkv.bin", "F16");
    convert(&rwkv.build().file(), "rwkv.gguf", "Q8_0");

    let llama = LlamaSpec { width: 32, hidden: 32, heads: 2, kv_heads: 1, ..LlamaSpec::default() };
    LlamaSpec { dtype: DType::BF16, ..llama }.build().write(folder.join("llama"));
    convert(&folder.join("llama"), "llama.gguf", "Q8_0");
}

fn save_state(subject: &Subject) {
    // More than one page of a Llama's cache.
    let tokens: Vec<u32> = PROMPT.bytes().cycle().take(70).map(u32::from).collect();
    let mut state = subject.model.new_state().unwrap();
    Runner::new(&subject.model, 1).eval(&mut state, &tokens).unwrap();
    state.save(subject.file("state")).unwrap();
}

fn save_conversation(subject: &Subject) {
    let mut chat = Conversation::new(&subject.model, [Message::system("Be brief.")]);
    let mut scheduler = Scheduler::new(&subject.model, 1);
    chat.say(&mut scheduler, "Name a bird: é 鳥", &letters(&subject.model), |_| ControlFlow::Continue(()))
        .unwrap();
    chat.save(subject.file("chat")).unwrap();
}
