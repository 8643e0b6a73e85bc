//! Files that a released Redpoll wrote must open whole, and go on with the tokens that it gave.
//!
//! Each folder beside this file is named after the commit that wrote it, and is never changed.

mod write;

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use redpoll::{
    CacheOptions, Conversation, DType, GenerateOptions, LoadOptions, Message, Model, Request, Runner,
    Scheduler, State,
};
use redpoll_testkit::argmax;
use serde_json::{Value, json};

const RELEASES: [&str; 1] = ["4071236"];

/// A name for each model's files, its weights, and the type that they are loaded as. A saved state is tied to
/// the last two.
const MODELS: [(&str, &str, Option<DType>); 4] = [
    ("rwkv-gguf", "rwkv.gguf", None),
    ("rwkv-q4_0", "rwkv.bin", Some(DType::Q4_0)),
    ("llama-gguf", "llama.gguf", None),
    ("llama-q5_1", "llama", Some(DType::Q5_1)),
];

const PROMPT: &str = "A redpoll is a small finch with a red cap. It winters in";

/// One model in one release's folder.
struct Subject {
    name: &'static str,
    folder: PathBuf,
    model: Model,
}

fn release_folder(release: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(release)
}

fn subjects(release: &str) -> impl Iterator<Item = Subject> {
    MODELS.into_iter().map(move |(name, weights, quant)| {
        let folder = release_folder(release);
        let model = Model::open(folder.join(weights), &LoadOptions::default().quant(quant)).unwrap();
        Subject { name, folder, model }
    })
}

/// Greedy lower-case letters, so that a reply is the same tokens when it is read back as text.
fn letters(model: &Model) -> GenerateOptions {
    let others = (0..model.info().vocab_size as u32).filter(|id| !(97..=122).contains(id));
    others.fold(GenerateOptions::default().temperature(0.0).max_tokens(8), GenerateOptions::ban)
}

impl Subject {
    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.name))
    }

    fn answer(&self) -> Value {
        let reply = self.model.generate(Message::user(PROMPT), &letters(&self.model)).unwrap();
        json!({"prompt_tokens": reply.prompt_tokens, "tokens": reply.tokens})
    }

    fn continue_state(&self) -> Value {
        let mut state = State::load(&self.model, self.file("state")).unwrap();
        let position = state.position();
        let mut runner = Runner::new(&self.model, 1);
        // Fixed inputs, since a random model's own choices soon go round in a circle.
        let likeliest = b" birches".map(|byte| argmax(runner.eval(&mut state, &[byte.into()]).unwrap()));
        json!({"position": position, "tokens": likeliest})
    }

    fn continue_conversation(&self) -> Value {
        let mut chat = Conversation::load(&self.model, self.file("chat")).unwrap();
        let messages: Vec<_> =
            chat.messages().iter().map(|turn| format!("{:?}: {}", turn.role, turn.content)).collect();
        let mut scheduler = Scheduler::new(&self.model, 1);
        let reply = chat
            .say(&mut scheduler, "And another?", &letters(&self.model), |_| ControlFlow::Continue(()))
            .unwrap();
        assert!(reply.cached_tokens > 0, "{}: the saved state was not used", self.name);
        json!({"messages": messages, "prompt_tokens": reply.prompt_tokens, "tokens": reply.tokens})
    }

    fn continue_with_cache(&self, cache: &Path) -> Value {
        let options = CacheOptions::default().folder(cache);
        let mut scheduler = Scheduler::new(&self.model, 1).cache(&options).unwrap();
        let request = Request::new(&self.model, PROMPT, &letters(&self.model)).unwrap();
        json!(scheduler.run(request, |_| ControlFlow::Continue(())).unwrap().tokens)
    }
}

/// Compares what `result` gives for every model with what its release recorded under `key`.
fn assert_as_released(key: &str, result: impl Fn(&Subject) -> Value) {
    for release in RELEASES {
        let recorded = fs::read(release_folder(release).join("results.json")).unwrap();
        let recorded: Value = serde_json::from_slice(&recorded).unwrap();
        for subject in subjects(release) {
            assert_eq!(result(&subject), recorded[subject.name][key], "{release}: {}", subject.name);
        }
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let copy = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &copy);
        } else {
            fs::copy(entry.path(), copy).unwrap();
        }
    }
}

#[test]
fn converted_models_give_the_same_answers() {
    assert_as_released("answer", Subject::answer);
}

#[test]
fn saved_states_go_on_with_the_same_tokens() {
    assert_as_released("state", Subject::continue_state);
}

#[test]
fn saved_conversations_keep_their_turns_and_their_state() {
    assert_as_released("conversation", Subject::continue_conversation);
}

/// Its entries need not be used, but they must do no harm.
#[test]
fn a_cache_folder_still_opens() {
    assert_as_released("cache", |subject| {
        let copy = tempfile::tempdir().unwrap();
        copy_folder(&subject.folder.join("cache"), copy.path());
        subject.continue_with_cache(copy.path())
    });
}
