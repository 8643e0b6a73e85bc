//! Drives the built shared library from C and C++, and compares it with the Rust library.

#[path = "../../../librwkv/tests/all/clients.rs"]
#[allow(dead_code, reason = "this library has no published client to restore")]
mod clients;

use std::{fs, ops::ControlFlow::Continue, path::Path, process::Command};

use clients::{Program, library_path, run, source, tool};
use redpoll::{
    Conversation, GenerateOptions, LoadOptions, Message, Model, Output, Pooling, Prompt, RoleNames,
    Scheduler, Segment,
};
use redpoll_testkit::{LlamaSpec, Recorded, RwkvSpec, Version, relative_error};
use serde_json::{Value, json};
use tempfile::{TempDir, TempPath};

fn model_file() -> TempPath {
    RwkvSpec::new(Version::V7).build().file()
}

/// Runs in `folder`, with no network, and checks that the library printed nothing.
fn output(command: &mut Command, folder: &Path) -> String {
    let output = run(command.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", folder));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    String::from_utf8(output.stdout).unwrap()
}

fn bits<'a>(floats: impl IntoIterator<Item = &'a f32>) -> Value {
    floats.into_iter().map(|float| float.to_bits()).collect()
}

/// What `tour.c` should print after the model's description.
fn tour_in_rust(path: &Path) -> Vec<Value> {
    let model = Model::open(path, &LoadOptions::default().role_names(RoleNames::new("Bob", "Assistant")));
    let model = model.unwrap();
    let options = GenerateOptions::default().max_tokens(12).seed(7).temperature(1.0).top_p(0.9);
    let mut scheduler = Scheduler::new(&model, 1);
    let raw = model.generate("a\0b", &options).unwrap();
    let mut chat = Conversation::new(&model, [Message::system("Be brief.")]);
    chat.say(&mut scheduler, "a\0b", &options, |_| Continue(())).unwrap();

    let (mut state, tokens) = (model.new_state().unwrap(), [&[97, 0, 98], &raw.tokens[..]].concat());
    let outputs = scheduler.runner().forward(&mut [Segment::new(&mut state, &tokens, Output::LastHidden)]);
    let hidden = bits(outputs.unwrap().get(0));
    let mut flat = vec![0.0; model.info().flat_state_len.unwrap()];
    state.export_flat(&mut flat).unwrap();
    vec![
        json!(model.generate(Message::user("a\0b"), &options).unwrap()),
        json!(raw),
        bits(scheduler.runner().embed(["one", "two"], Pooling::Last).unwrap().iter().flatten()),
        json!([24281, 59, 4571]),
        json!([{"role": "system", "content": "Be brief."}]),
        json!(Prompt::Messages(chat.messages().into())),
        bits(&flat),
        hidden,
    ]
}

#[test]
fn c_and_cpp_get_what_rust_gets() {
    for program in [Program::c("tour.c"), Program::cpp("tour.c")].into_iter().flatten() {
        let (folder, model) = (TempDir::new().unwrap(), model_file());
        let lines = output(program.command().arg(&model), folder.path());
        let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let [version, info, results @ ..] = &lines[..] else { panic!("{lines:?}") };
        assert_eq!(version, env!("CARGO_PKG_VERSION"));
        assert_eq!((&info["architecture"], &info["width"]), (&json!("rwkv7"), &json!(64)));
        assert!(info["context"].is_null() && info["weight_bytes"]["Q8_0"].is_u64(), "{info}");
        assert_eq!(results, tour_in_rust(&folder.path().join("small.bin")));
    }
}

#[test]
fn mistakes_get_errors_that_name_them() {
    let Some(program) = Program::c("mistakes.c") else { return };
    let (rwkv, llama) = (model_file(), LlamaSpec::default().build().folder());
    output(program.command().arg(&rwkv).arg(llama.path()), TempDir::new().unwrap().path());
}

#[test]
fn encoders_give_the_results_of_transformers() {
    let Some(program) = Program::c("encoders.c") else { return };
    let [embedder, reranker] = ["bert-mean", "bert-rerank"].map(Recorded::named);
    let folders = [embedder.folder(), reranker.folder()];
    let mut command = program.command();
    command
        .args(folders.iter().map(TempDir::path))
        .arg(&reranker.query)
        .arg(json!(reranker.texts).to_string());
    let floats: Vec<f32> =
        output(&mut command, folders[0].path()).lines().map(|line| line.parse().unwrap()).collect();
    let (vectors, scores) = floats.split_at(floats.len() - reranker.texts.len());
    assert!(relative_error(&embedder.results.concat(), vectors) < 2e-5);
    assert!(relative_error(&reranker.results.concat(), scores) < 2e-5);
}

#[test]
fn threads_share_objects_and_cancel_each_other() {
    let Some(program) = Program::c("threads.c") else { return };
    let model = model_file();
    output(program.command().arg(&model), TempDir::new().unwrap().path());
}

#[test]
fn the_programs_call_every_function_of_the_header() {
    let programs = ["common.h", "tour.c", "threads.c", "encoders.c"]
        .map(|name| fs::read_to_string(source(name)).unwrap());
    let declarations = include_str!("../../../../include/redpoll.h").split("\nREDPOLL_API ").skip(1);
    let names: Vec<_> =
        declarations.filter_map(|text| text.split('(').next()?.rsplit([' ', '*']).next()).collect();
    assert!(names.len() > 30, "{names:?}");
    for name in names {
        assert!(programs.iter().any(|program| program.contains(&format!("{name}("))), "{name}");
    }
}

#[test]
fn the_example_in_the_docs_runs() {
    let Some(mut compiler) = tool("cc") else { return };
    let page = include_str!("../../../../docs/c.md");
    let (folder, model) = (TempDir::new().unwrap(), model_file());
    let example = folder.path().join("example.c");
    fs::write(&example, page.split("```c\n").nth(1).unwrap().split("```").next().unwrap()).unwrap();
    let Some(program) = Program::build(compiler.arg("-std=c99").arg(example).arg(library_path())) else {
        return;
    };
    let options = GenerateOptions::default().max_tokens(64).temperature(0.0);
    let reply = Model::open(&model, &LoadOptions::default())
        .unwrap()
        .generate(Message::user("Name a bird."), &options);
    assert_eq!(output(program.command().arg(&model), folder.path()), reply.unwrap().text + "\n");
}
