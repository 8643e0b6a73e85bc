//! `pull`, `list`, `rm` and `info`, on a mock hub and in an empty home folder.

#[path = "../../../hub/tests/all/mock.rs"]
#[allow(dead_code, reason = "these tests serve real models")]
mod mock;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use mock::{Mock, Reply};
use redpoll_testkit::{LlamaSpec, Recorded, skip};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finish, names, redpoll};

/// A user with no models, and a hub that has a folder's files as `o/r`.
struct User(Mock);

impl User {
    fn of(repository: TempDir) -> Self {
        Self(Mock::new(move |request| {
            let files = names(repository.path());
            if request.path.starts_with("/api/") {
                return mock::answer(&files.iter().map(String::as_str).collect::<Vec<_>>(), request);
            }
            let name = request.path.rsplit('/').next().unwrap();
            let Ok(body) = fs::read(repository.path().join(name)) else { return Reply::status(404) };
            let hash: String =
                digest(&SHA256, &body).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            Reply { body, ..Reply::status(200) }.with("etag", hash).with("x-repo-commit", mock::COMMIT)
        }))
    }

    fn start(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("TERM", "xterm").env("HF_ENDPOINT", &self.0.hub.endpoint);
        command.envs(["HOME", "USERPROFILE"].map(|name| (name, self.0.folder.path())));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, line: &str) -> Command {
        let mut command = self.start(env!("CARGO_BIN_EXE_redpoll"));
        command.args(line.split(' '));
        command
    }

    /// All that a terminal shows of a run that must succeed.
    fn at_terminal(&self, line: &str, typed: &str) -> Option<String> {
        const SCRIPT: &str = "/usr/bin/script";
        if !cfg!(target_os = "linux") || !Path::new(SCRIPT).exists() {
            skip("it needs the `script` of util-linux");
            return None;
        }
        let mut command = self.start(SCRIPT);
        command.env("REDPOLL", env!("CARGO_BIN_EXE_redpoll"));
        Some(command.args(["-qec", &format!("\"$REDPOLL\" {line}"), "/dev/null"]).text(typed))
    }

    fn list(&self) -> Vec<Value> {
        self.run("list --json").text("").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn listed(&self, field: &str) -> Value {
        self.list().iter().map(|model| model[field].clone()).collect()
    }
}

fn gguf(spec: LlamaSpec, file: PathBuf, quant: &str) -> PathBuf {
    redpoll("convert", spec.build().folder().path(), &["--quant", quant]).arg(&file).text("");
    file
}

#[test]
fn a_model_is_described_then_pulled_listed_and_removed() {
    let user = User::of(LlamaSpec { shards: 2, ..LlamaSpec::default() }.build().folder());
    assert_eq!(user.run("list").text(""), "");
    let remote = user.run("info o/r --json").json("");
    assert_eq!((&remote["architecture"], &remote["stored"]), (&json!("llama"), &json!(false)));
    assert!(user.run("info o/r").text("").contains("redpoll pull") && user.list().is_empty());
    assert!(!user.0.requests().iter().any(|sent| sent.method == "GET" && sent.path.ends_with("tensors")));

    let path = user.run("pull o/r").text("");
    assert!(Path::new(path.trim_end()).join("model.safetensors.index.json").is_file(), "{path}");
    assert_eq!(
        (user.listed("name"), user.listed("bytes")),
        (json!(["o/r"]), json!([remote["download_bytes"]]))
    );
    assert!(user.run("list").text("").lines().nth(1).unwrap().starts_with("o/r "));
    user.0.requests();
    let local = user.run("info o/r --json").json("");
    assert!(local["stored"] == true && local["kernels"].is_string() && user.0.requests().is_empty());
    for field in
        ["parameters", "layers", "width", "vocab_size", "context", "kind", "mixers", "format", "threads"]
    {
        assert_eq!(local[field], remote[field], "{field}");
    }
    user.run("pull o/r").text("");
    assert!(user.0.requests().iter().all(|sent| sent.path.starts_with("/api/")));

    let unasked = user.run("rm o/r").finish("y\n");
    assert!(unasked.status.code() == Some(1) && String::from_utf8_lossy(&unasked.stderr).contains("--yes"));
    user.run("rm --yes o/r o/s").fails("", &["nothing is stored", "o/s"]);
    assert_eq!(user.list().len(), 1);
    let removed = user.run("rm --yes o/r o/r").finish("");
    assert!(removed.status.success() && String::from_utf8_lossy(&removed.stderr).contains("freed "));
    assert!(user.list().is_empty() && !Path::new(path.trim_end()).exists());
}

#[test]
fn rm_asks_on_a_terminal_and_takes_only_the_type_that_is_named() {
    let repository = TempDir::new().unwrap();
    for quant in ["Q4_0", "Q8_0"] {
        gguf(LlamaSpec::default(), repository.path().join(format!("m-{quant}.gguf")), quant);
    }
    let user = User::of(repository);
    user.run("pull o/r:Q5_0").fails("", &["Q5_0", "m-Q4_0.gguf"]);
    user.run("pull smolm2:135m").fails("", &["did you mean smollm2:135m"]);
    user.run("pull o/r:q4_0 o/r:Q8_0").text("");
    let Some(screen) = user.at_terminal("rm o/r:Q8_0", "\n") else { return };
    assert!(screen.contains("o/r/m-Q8_0.gguf") && screen.contains("KiB? [y/N]"), "{screen}");
    assert_eq!(user.listed("name"), json!(["o/r/m-Q4_0.gguf", "o/r/m-Q8_0.gguf"]));
    user.at_terminal("rm o/r:Q8_0", "y\n");
    assert_eq!(user.listed("name"), json!(["o/r/m-Q4_0.gguf"]));
}

#[test]
fn quantizing_shows_progress_once_and_its_copy_is_listed_and_removed() {
    // Just large enough for the copy to be kept.
    let spec = LlamaSpec { vocab: 32_768, width: 256, layers: 1, tokenizer: false, ..LlamaSpec::default() };
    let user = User::of(spec.build().folder());
    user.run("pull o/r").text("");
    let Some(first) = user.at_terminal("info o/r --quant Q8_0", "") else { return };
    let second = user.at_terminal("info o/r --quant Q8_0", "").unwrap();
    assert!(first.contains("quantizing to Q8_0") && !second.contains("quantizing"), "{first}\n{second}");
    assert_eq!((user.listed("quant"), user.listed("whole")), (json!([null, "Q8_0"]), json!([true, true])));
    assert!(user.run("list").text("").contains("o/r --quant Q8_0"));

    user.run("rm -y o/r --quant Q4_0").fails("", &["no Q4_0 copy"]);
    user.run("rm -y o/r --quant Q8_0").text("");
    assert_eq!(user.listed("quant"), json!([null]));
    user.run("info o/r --quant Q8_0").text("");
    assert_eq!(user.list().len(), 2);
    user.run("rm -y o/r").text("");
    assert!(user.list().is_empty());
}

#[test]
fn info_says_what_a_widened_type_costs_before_and_after_the_download() {
    const MATRIX: &[u8] = b"blk.0.ffn_down.weight";
    const IQ2_XS: u8 = 17;
    let repository = TempDir::new().unwrap();
    let file =
        gguf(LlamaSpec { hidden: 256, ..LlamaSpec::default() }, repository.path().join("m.gguf"), "F16");
    let mut bytes = fs::read(&file).unwrap();
    // The type follows the name, the rank and two sizes. Any finite halves are valid IQ2_XS blocks.
    let name = bytes.windows(MATRIX.len()).position(|window| window == MATRIX).unwrap();
    bytes[name + MATRIX.len() + 4 + 2 * 8] = IQ2_XS;
    fs::write(&file, bytes).unwrap();

    let user = User::of(repository);
    for is_stored in [false, true] {
        let info = user.run("info o/r --json").json("");
        assert_eq!((&info["stored"], &info["weight_bytes"]["IQ2_XS"]), (&json!(is_stored), &json!(64 * 74)));
        assert!(info["widened_bytes"]["IQ2_XS"].as_u64().unwrap() > 64 * 74, "{info}");
        assert!(user.run("info o/r").text("").contains("IQ2_XS while loading"));
        assert_eq!(user.list().len(), usize::from(is_stored));
        user.run("pull o/r").text("");
    }
}

#[test]
fn info_describes_hybrids_and_encoders() {
    for (name, words) in [
        ("qwen3.5-moe", &["2: 1 Gated DeltaNet, 1 attention", "2 of 5 for each token", "512 tokens"][..]),
        ("gemma3", &["6: 5 attention over 20 tokens, 1 attention"]),
        ("lfm2", &["3: 2 short convolution, 1 attention"]),
        ("bert-mean", &["redpoll embed", "the mean of the tokens", "64 tokens"]),
        ("bert-first", &["the first token"]),
        ("bert-rerank", &["redpoll rerank", "two-way attention"]),
    ] {
        let text = redpoll("info", Recorded::named(name).folder().path(), &[]).text("");
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }
}
