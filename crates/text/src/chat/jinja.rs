//! Jinja chat templates, in the environment that `transformers` gives them.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    thread,
};

use minijinja::{Environment, ErrorKind, value::Serde};
use serde_json::{Map, Value as Json};

use super::{literal, python};
use crate::{Error, Result, Tokenizer, error::one_line};

const NAME: &str = "template";
/// Templates come with downloaded models, so their work and output are bounded. A unit of fuel is an
/// instruction, or 64 bytes of a value that it makes.
const FUEL: u64 = 20_000_000;
const MAX_ADDED_BYTES: usize = 16 << 20;
/// The longest template in use has about 150 KB.
const MAX_SOURCE_BYTES: usize = 512 << 10;
const STACK_PER_BYTE: usize = 1024;

#[derive(Debug)]
pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = python::environment().map_err(describe)?;
        environment.set_fuel(Some(FUEL));
        // Jinja reads every line ending as LF.
        let source = encoding_rs::UTF_8.decode(source.as_bytes()).0.replace("\r\n", "\n");
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Template("it is longer than 512 KiB".into()));
        }
        // The compiler recurses once for each link of a chain such as `a + b + c`.
        let compiler = thread::Builder::new().stack_size((4 << 20) + source.len() * STACK_PER_BYTE);
        let compile =
            || without_panics(|| environment.add_template_owned(NAME, without_generation_tags(&source)));
        thread::scope(|scope| {
            let running =
                compiler.spawn_scoped(scope, compile).map_err(|error| Error::Template(error.to_string()))?;
            running.join().unwrap_or_else(|panic| resume_unwind(panic))
        })?;
        Ok(Self(environment))
    }

    /// Renders with every string in `variables` [marked](literal::mark).
    pub fn render(&self, tokenizer: &Tokenizer, variables: Map<String, Json>) -> Result<String> {
        let mut bytes = 0;
        let mut variables = marked(tokenizer, variables.into(), &mut bytes);
        // A mark adds six bytes.
        let room = MAX_ADDED_BYTES + 8 * bytes;
        let name = |id: Option<u32>| match id {
            Some(id) => tokenizer.control_name(id).map_or_else(|| tokenizer.decode(&[id]), String::from),
            None => String::new(),
        };
        variables["bos_token"] = name(tokenizer.bos()).into();
        variables["eos_token"] = name(tokenizer.eos().first().copied()).into();
        let mut output = Bounded { bytes: Vec::new(), room };
        let template = self.0.get_template(NAME).map_err(describe)?;
        without_panics(|| template.render_captured_to(Serde(&variables), &mut output))?;
        Ok(String::from_utf8_lossy(&output.bytes).into_owned())
    }
}

/// Marks every string in `json`, and adds its size to `bytes`.
fn marked(tokenizer: &Tokenizer, json: Json, bytes: &mut usize) -> Json {
    match json {
        Json::String(text) => {
            *bytes += text.len();
            literal::mark(tokenizer, &text).into()
        }
        Json::Array(items) => items.into_iter().map(|item| marked(tokenizer, item, bytes)).collect(),
        Json::Object(entries) => (entries.into_iter())
            .map(|(key, value)| (literal::mark(tokenizer, &key), marked(tokenizer, value, bytes)))
            .collect(),
        scalar => scalar,
    }
}

struct Bounded {
    bytes: Vec<u8>,
    room: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `{% generation %}` marks the assistant's text for training and renders its body, as `with` does.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| match part.split_once("%}").map(|(tag, _)| tag.trim_matches([' ', '-', '+'])) {
        Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
        _ => part.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// A fault in the template engine fails one prompt, and not the program.
fn without_panics<T>(work: impl FnOnce() -> std::result::Result<T, minijinja::Error>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    result.map_err(|_| Error::Template("the template engine failed on it".into()))?.map_err(describe)
}

fn describe(error: minijinja::Error) -> Error {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it runs for too long".into(),
        (ErrorKind::WriteFailure, _) => "it writes too much".into(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let line = error.line().map(|line| format!(" (line {line})")).unwrap_or_default();
    Error::Template(one_line(cause) + &line)
}
