//! The published ctypes wrapper, against the results of llama2.c.

use std::{fs, path::PathBuf};

use redpoll_testkit::fixtures;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    checkpoint::Checkpoint,
    clients::{library_path, restore_wrapper, run, source, tool},
};

struct Wrapper {
    folder: TempDir,
    fixtures: PathBuf,
}

impl Wrapper {
    fn new() -> Option<Self> {
        let ends = [
            ("def __", 1),
            ("def tokenize", 1),
            ("def ", 0),
            ("class ", 0),
            ("_lib_base_name = ", 0),
            (".argtypes", 0),
            ("if \"LLAMA2_CU_LIB\"", 1),
            ("cdll_args = ", 1),
            ("raise FileNotFoundError", 1),
            ("ret = ", 2),
            ("bytes_buffer = b'' #", 2),
            ("bytes_buffer += ", 3),
        ];
        let folder = TempDir::new().unwrap();
        tool("python3")?;
        restore_wrapper("class Llama2:", &ends, folder.path())?;
        Some(Self { folder, fixtures: fixtures()? })
    }

    fn cases(&self, file: &str) -> Value {
        serde_json::from_slice(&fs::read(self.fixtures.join(file)).unwrap()).unwrap()
    }

    /// Makes each call on `model` and Llama 2's `tokenizer`, and checks its result.
    #[track_caller]
    fn check(&self, model: &[u8], tokenizer: &str, cases: &[(Value, Value)]) {
        let folder = self.folder.path();
        fs::write(folder.join("model.bin"), model).unwrap();
        let (calls, expected): (Vec<_>, Vec<_>) = cases.iter().cloned().unzip();
        let mut python = tool("python3").unwrap();
        python.current_dir(folder).env("PYTHONPATH", folder).env("LLAMA2_CU_LIB", library_path());
        python
            .arg(source("use_wrapper.py"))
            .arg("model.bin")
            .arg(self.fixtures.join("tokenizers").join(tokenizer));
        let output = run(python.arg(json!(calls).to_string()));
        assert_eq!(serde_json::from_slice::<Vec<Value>>(&output.stdout).unwrap(), expected);
    }
}

/// A call that continues "Once upon a time", and the text that llama2.c's own code gave for it.
fn recorded((temperature, top_p, seed, text): (f32, f32, i32, &str)) -> (Value, Value) {
    let call = json!({
        "prompt": "Once upon a time", "max_tokens": 8, "temperature": temperature, "top_p": top_p, "seed": seed,
    });
    (call, json!(text))
}

#[test]
fn float_checkpoints_write_the_text_of_run_c() {
    let Some(wrapper) = Wrapper::new() else { return };
    let mut cases = [
        (0.8, 0.95, 42, " hrab Segunda Che Ros мате téc сбор宝"),
        (1.0, 0.5, 7, "itatePN especially boughtVALantagesierungs frameworks"),
        (0.5, 1.0, -3, "页patchéréurcos implementinguertoだ"),
        (0.6, 0.0, 2147483647, "dan Chap̲ techn gender~~~~~~~~SRierungs"),
        (0.8, 0.9, 0, " housさtaskDr流 Exemed parish"),
    ]
    .map(recorded)
    .to_vec();
    for case in wrapper.cases("llama/llama2c-greedy.json")["cases"].as_array().unwrap() {
        let call = json!({"prompt": case["prompt"], "max_tokens": case["new_tokens"], "temperature": 0});
        cases.push((call, case["continuation"].clone()));
    }
    cases.push((json!({"text": "Hello world"}), json!([1, 15043, 3186])));
    cases.push((json!({"text": "Hello", "add_bos": false, "add_eos": true}), json!([15043, 2])));
    cases.push((json!({"text": "😀"}), json!([1, 29871, 243, 162])));

    let model = Checkpoint::new(32_000, 172);
    wrapper.check(&model.file(0), "llama2-tokenizer.bin", &cases);
    wrapper.check(&model.file(1), "llama2-tokenizer.model", &cases);
}

#[test]
fn int8_checkpoints_write_the_text_of_runq_c() {
    let Some(wrapper) = Wrapper::new() else { return };
    let cases = [
        (0.0, 0.9, 1, "sites into cette Archite Vociré хи想"),
        (0.8, 0.5, 42, "sites into осу eigh dice segle Référence aust"),
    ];
    // runq.c needs rows of whole groups.
    wrapper.check(&Checkpoint::new(32_000, 192).file(2), "llama2-tokenizer.bin", &cases.map(recorded));
}
