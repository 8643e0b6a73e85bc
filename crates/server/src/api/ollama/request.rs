//! The requests of `/api/chat` and `/api/generate`.

use std::collections::VecDeque;

use redpoll::{GenerateOptions, Message, Prompt, Role, ToolCall};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::reply::Reply;
use crate::{
    api::{
        openai::Speaker,
        sampling::{self, Effort, Thinking},
        tools::{self, NestedTool},
    },
    error::{ApiError, Result},
    incoming::{Content, Context, Fields, Off, Schema},
};

/// Options about how Ollama loads a model and trims its context. Here the server's flags decide that.
const LOAD_OPTIONS: [&str; 16] = [
    "embedding_only",
    "f16_kv",
    "logits_all",
    "low_vram",
    "main_gpu",
    "mirostat_eta",
    "mirostat_tau",
    "num_batch",
    "num_ctx",
    "num_gpu",
    "num_keep",
    "num_thread",
    "numa",
    "use_mlock",
    "use_mmap",
    "vocab_only",
];

/// What sets the two routes apart.
pub trait Route: Send + 'static {
    const PROMPT: &str;
    /// Whether the reply is a message, or plain fields.
    const IS_CHAT: bool;

    /// There is no prompt in a request that only asks for the model to be loaded.
    fn read(fields: &mut Fields, context: &Context) -> Result<(Option<Prompt>, GenerateOptions)>;
}

#[derive(Deserialize)]
struct Common {
    #[serde(default)]
    options: Map<String, Value>,
    format: Option<Format>,
    think: Option<Think>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"must be "json" or a JSON schema"#)]
enum Format {
    Word(FormatWord),
    Schema(Schema),
}

#[derive(Deserialize)]
enum FormatWord {
    #[serde(rename = "")]
    Text,
    #[serde(rename = "json")]
    Json,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"must be true, false, "low", "medium" or "high""#)]
enum Think {
    Flag(bool),
    Effort(Effort),
}

fn options<R: Route>(fields: &mut Fields, context: &Context, is_raw: bool) -> Result<GenerateOptions> {
    let common: Common = fields.take()?;
    // A history that is too long is refused, whatever `truncate` and `shift` allow.
    fields.ignore(&["keep_alive", "shift", "truncate"]);

    let mut inner = Fields::new(common.options);
    inner.ignore(&LOAD_OPTIONS);
    // Ollama has dropped these too, but its clients still send their defaults.
    inner.ignore(&["penalize_newline"]);
    inner.allow_off(&["mirostat"])?;
    inner.allow_only("tfs_z", 1)?;
    let read = if is_raw { sampling::raw_options::<Reply<R>> } else { sampling::options::<Reply<R>> };
    let options = read(&mut inner, context)?;
    inner.finish()?;

    let options = match common.format {
        Some(Format::Schema(schema)) => options.json_schema(schema.0),
        Some(Format::Word(FormatWord::Json)) => options.json_object(),
        Some(Format::Word(FormatWord::Text)) | None => options,
    };
    let thinking = match common.think {
        Some(Think::Flag(is_on)) => Thinking { is_on: Some(is_on), ..Thinking::default() },
        Some(Think::Effort(effort)) => Thinking { effort: Some(effort), ..Thinking::default() },
        None => Thinking::default(),
    };
    Ok(thinking.apply(options))
}

#[derive(Deserialize)]
pub struct Generate {
    #[serde(default)]
    prompt: String,
    #[serde(default)]
    system: String,
    #[serde(default)]
    raw: bool,
}

impl Route for Generate {
    const PROMPT: &str = "prompt";
    const IS_CHAT: bool = false;

    fn read(fields: &mut Fields, context: &Context) -> Result<(Option<Prompt>, GenerateOptions)> {
        let Self { prompt, system, raw } = fields.take()?;
        fields.allow_off(&["context", "images", "suffix", "template"])?;
        let has_template = context.served.model.has_chat_template()?;
        let is_raw = raw || (!has_template && system.is_empty());
        if is_raw && !system.is_empty() {
            return Err(ApiError::invalid("system", "cannot go with `raw`"));
        }
        let options = options::<Self>(fields, context, is_raw)?;
        let prompt = match (is_raw, system.is_empty()) {
            _ if prompt.is_empty() => None,
            (true, _) => Some(prompt.into()),
            (false, true) => Some(Message::user(prompt).into()),
            (false, false) => Some(vec![Message::system(system), Message::user(prompt)].into()),
        };
        Ok((prompt, options))
    }
}

#[derive(Deserialize)]
pub struct Chat {
    #[serde(default)]
    messages: Vec<Turn>,
    tools: Option<Vec<NestedTool>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a `role`")]
struct Turn {
    role: Speaker,
    content: Option<Content>,
    thinking: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
    tool_name: Option<String>,
    #[serde(default, rename = "images")]
    _images: Off,
}

#[derive(Deserialize)]
#[serde(expecting = "a call with a `function`")]
struct Call {
    id: Option<String>,
    function: CalledFunction,
}

#[derive(Deserialize)]
#[serde(expecting = "a function with a `name`")]
struct CalledFunction {
    name: String,
    arguments: Option<Schema>,
}

impl Route for Chat {
    const PROMPT: &str = "messages";
    const IS_CHAT: bool = true;

    fn read(fields: &mut Fields, context: &Context) -> Result<(Option<Prompt>, GenerateOptions)> {
        let request: Self = fields.take()?;
        let messages = messages(request.messages);
        let continues =
            messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
        let options = tools::offer(options::<Self>(fields, context, false)?, request.tools);
        Ok(((!messages.is_empty()).then(|| messages.into()), options.continue_final_message(continues)))
    }
}

/// Calls need have no ids here, so they get some from their places, which later turns repeat. A result
/// answers the call that it names, or else the first that has no answer.
fn messages(turns: Vec<Turn>) -> Vec<Message> {
    // Bounds the search for a result's call, so that a hostile history takes linear time too.
    const SEARCHED_CALLS: usize = 128;
    let mut ids = (0..).map(|number| format!("call{number:05}"));
    let mut unanswered = VecDeque::<(String, String)>::new();
    let mut messages = Vec::new();
    for turn in turns {
        let mut message = Message::new(turn.role.into(), turn.content.unwrap_or_default().0);
        message.reasoning = turn.thinking.unwrap_or_default();
        if message.role == Role::Tool {
            let named = unanswered
                .iter()
                .take(SEARCHED_CALLS)
                .position(|(_, name)| Some(name) == turn.tool_name.as_ref());
            let answered = unanswered.remove(named.unwrap_or(0)).map(|(id, _)| id);
            message.tool_call_id = turn.tool_call_id.or(answered).or_else(|| ids.next());
        } else {
            unanswered.clear();
        }
        for Call { id, function } in turn.tool_calls.unwrap_or_default() {
            let id = id.or_else(|| ids.next()).unwrap_or_default();
            unanswered.push_back((id.clone(), function.name.clone()));
            message.tool_calls.push(ToolCall::new(
                id,
                function.name,
                function.arguments.unwrap_or_default().0,
            ));
        }
        messages.push(message);
    }
    messages
}
