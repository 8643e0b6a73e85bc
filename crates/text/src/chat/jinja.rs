//! Jinja chat templates, in the environment that `transformers` gives them.

use std::io;

use minijinja::{Environment, ErrorKind, Value, context};
use serde_json::{Map, Value as Json};

use super::{literal, python};
use crate::{Error, Result, Tokenizer, error::one_line};

const NAME: &str = "template";
/// Templates come with downloaded models, so their instructions and output are bounded.
const FUEL: u64 = 20_000_000;
const MAX_ADDED_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python::to_json);
        // MiniJinja can loop over none. Python cannot, and templates test `tools` that way.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("strftime_now", python::strftime_now);
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        // Jinja reads every line ending as LF.
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(describe)?;
        Ok(Self(environment))
    }

    /// Renders with every string in `variables` [marked](literal::mark).
    pub fn render(&self, tokenizer: &Tokenizer, variables: Map<String, Json>) -> Result<String> {
        let mut bytes = 0;
        let given = Value::from_serialize(marked(tokenizer, variables.into(), &mut bytes));
        // A mark adds six bytes.
        let room = MAX_ADDED_BYTES + 8 * bytes;
        let name = |id: Option<u32>| match id {
            Some(id) => tokenizer.control_name(id).map_or_else(|| tokenizer.decode(&[id]), String::from),
            None => String::new(),
        };
        let variables = context! {
            bos_token => name(tokenizer.bos()),
            eos_token => name(tokenizer.eos().first().copied()),
            ..given
        };
        let mut output = Bounded { bytes: Vec::new(), room };
        let template = self.0.get_template(NAME).map_err(describe)?;
        template.render_captured_to(variables, &mut output).map_err(describe)?;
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
