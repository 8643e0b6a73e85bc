//! Options, prompts and results as JSON, for the bindings.
//!
//! Everywhere, `null` is the same as leaving a field out, and an unknown field is an error.

use serde_json::{Map, Value, json};

use crate::{
    Completion, Error, GenerateOptions, Logprobs, Message, ModelInfo, Prompt, Result, Role, Tool, ToolCall,
    ToolChoice,
};

/// A type that a field can have.
pub trait Field: Sized {
    /// Finishes the sentence "it must be".
    fn expected() -> String;
    /// `None` if `value` is of another type, or out of this one's range.
    fn read(value: &Value) -> Option<Self>;
}

macro_rules! fields {
    ($($type:ty, $expected:expr, |$value:ident| $read:expr;)+) => {$(
        impl Field for $type {
            fn expected() -> String {
                $expected.into()
            }

            fn read($value: &Value) -> Option<Self> {
                $read
            }
        }
    )+};
}

fields! {
    Value, "any value", |value| Some(value.clone());
    bool, "true or false", |value| value.as_bool();
    String, "a string", |value| value.as_str().map(String::from);
    f32, "a number", |value| value.as_f64().map(|number| number as f32);
    u64, "a whole number, 0 or more", |value| whole(value);
    usize, u64::expected(), |value| whole(value)?.try_into().ok();
    u32, "a token id", |value| whole(value)?.try_into().ok();
    Strings, "a string or a list of strings", |value| {
        String::read(value).map(|one| vec![one]).or_else(|| Vec::read(value)).map(Strings)
    };
    Schema, "a JSON Schema, or its text", |value| match value {
        Value::String(text) => Some(Schema(text.clone())),
        _ => (value.is_object() || value.is_boolean()).then(|| Schema(value.to_string())),
    };
    ToolChoice, r#""auto", "none", "required" or {"name": ...}"#, |value| match value.as_str() {
        Some("auto") => Some(ToolChoice::Auto),
        Some("none") => Some(ToolChoice::None),
        Some("required") => Some(ToolChoice::Required),
        _ => String::read(&value["name"]).filter(|_| value.as_object().map(Map::len) == Some(1)).map(ToolChoice::Named),
    };
    Biases, "an object from token ids to numbers", |value| {
        let pair = |(id, bias): (&String, &Value)| Some((id.parse().ok()?, f32::read(bias)?));
        value.as_object()?.iter().map(pair).collect::<Option<_>>().map(Biases)
    };
}

impl<T: Field> Field for Vec<T> {
    fn expected() -> String {
        format!("a list, each item {}", T::expected())
    }

    fn read(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(T::read).collect()
    }
}

struct Schema(String);
struct Strings(Vec<String>);
struct Biases(Vec<(u32, f32)>);

/// Data frames write 20 as 20.0 in any column that has a gap. Past 2⁵³ a float has lost digits.
fn whole(value: &Value) -> Option<u64> {
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(number);
    value.as_u64().or_else(|| Some(value.as_f64().filter(is_whole)? as u64))
}

/// The start of a value, for an error.
fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    text.char_indices().nth(40).map_or_else(|| text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

/// An object whose fields are taken one by one, so that those left over can be refused.
#[derive(Debug)]
pub struct Fields<'a> {
    what: &'a str,
    object: Option<&'a Map<String, Value>>,
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    /// `what` names the object in errors, as in "the options".
    pub fn new(value: &'a Value, what: &'a str) -> Result<Self> {
        if !(value.is_object() || value.is_null()) {
            return Err(Error::invalid(format!("{what} must be an object, not {}", excerpt(value))));
        }
        Ok(Self { what, object: value.as_object(), known: Vec::new() })
    }

    /// The field's value, if it has one.
    pub fn take<T: Field>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.known.push(name);
        let value = self.object.and_then(|object| object.get(name)).filter(|value| !value.is_null());
        let refuse = |value| {
            let (what, expected, found) = (self.what, T::expected(), excerpt(value));
            Error::invalid(format!("`{name}` in {what} must be {expected}, not {found}"))
        };
        value.map(|value| T::read(value).ok_or_else(|| refuse(value))).transpose()
    }

    /// The value of a field that must have one.
    pub fn require<T: Field>(&mut self, name: &'static str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Error::invalid(format!("`{name}` is missing from {}", self.what)))
    }

    /// The items of a list of objects, none if it is missing. `read` must take every field of one.
    pub fn objects<T>(
        &mut self,
        name: &'static str,
        read: impl Fn(&mut Fields<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        read_objects(&self.take::<Vec<Value>>(name)?.unwrap_or_default(), name, read)
    }

    /// Fails if the object has a field that was never asked for.
    pub fn finish(self) -> Result<()> {
        match self.object.into_iter().flat_map(Map::keys).find(|name| !self.known.contains(&name.as_str())) {
            Some(name) => Err(Error::invalid(format!(
                "unknown name {name:?} in {}; the names are {}",
                self.what,
                self.known.join(", ")
            ))),
            None => Ok(()),
        }
    }
}

fn read_objects<T>(
    list: &[Value],
    name: &str,
    read: impl Fn(&mut Fields<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let read_one = |(index, value)| {
        let what = format!("{name}[{index}]");
        let mut fields = Fields::new(value, &what)?;
        let item = read(&mut fields)?;
        fields.finish().map(|()| item)
    };
    list.iter().enumerate().map(read_one).collect()
}

/// Options by the names that a line of `redpoll run --batch` uses, and the others of `docs/c.md`.
/// `negative_prompt` is a [`prompt`], but if the request `is_chat`, a string there is a user's message.
pub fn generate_options(value: &Value, is_chat: bool) -> Result<GenerateOptions> {
    let mut fields = Fields::new(value, "the options")?;
    let mut options = GenerateOptions::default()
        .max_tokens(fields.take::<usize>("max_tokens")?)
        .temperature(fields.take::<f32>("temperature")?)
        .top_k(fields.take::<usize>("top_k")?)
        .top_p(fields.take::<f32>("top_p")?)
        .min_p(fields.take::<f32>("min_p")?)
        .typical_p(fields.take::<f32>("typical_p")?)
        .repeat_penalty(fields.take::<f32>("repeat_penalty")?)
        .repeat_window(fields.take::<usize>("repeat_window")?)
        .presence_penalty(fields.take::<f32>("presence_penalty")?)
        .frequency_penalty(fields.take::<f32>("frequency_penalty")?)
        .penalty_decay(fields.take::<f32>("penalty_decay")?)
        .seed(fields.take::<u64>("seed")?)
        .thinking(fields.take::<bool>("thinking")?)
        .thinking_budget(fields.take::<usize>("thinking_budget")?)
        .logprobs(fields.take::<usize>("logprobs")?)
        .prompt_logprobs(fields.take::<usize>("prompt_logprobs")?)
        .tool_choice(fields.take::<ToolChoice>("tool_choice")?)
        .parallel_tool_calls(fields.take::<bool>("parallel_tool_calls")?);
    options = fields.objects("tools", tool)?.into_iter().fold(options, GenerateOptions::tool);
    options = match (fields.take("json_schema")?, fields.take("json_object")?) {
        (Some(Schema(schema)), _) => options.json_schema(schema),
        (None, Some(true)) => options.json_object(),
        (None, _) => options,
    };
    if let Some(Biases(biases)) = fields.take("logit_bias")? {
        options = biases.into_iter().fold(options, |options, (id, bias)| options.logit_bias(id, bias));
    }
    if let Some(Strings(stops)) = fields.take("stop")? {
        options = stops.into_iter().fold(options, GenerateOptions::stop);
    }
    let mut tokens = |name| fields.take::<Vec<u32>>(name).map(|ids| ids.into_iter().flatten());
    options = tokens("ban")?.fold(options, GenerateOptions::ban);
    options = tokens("stop_token")?.fold(options, GenerateOptions::stop_token);
    let guidance = (fields.take::<f32>("cfg_scale")?, fields.take::<Value>("negative_prompt")?);
    fields.finish()?;
    match guidance {
        (Some(scale), Some(Value::String(text))) if is_chat => {
            Ok(options.guidance(scale, Message::user(text)))
        }
        (Some(scale), Some(negative)) => {
            Ok(options.guidance(scale, named_prompt(&negative, "`negative_prompt`")?))
        }
        (None | Some(1.0), None) => Ok(options),
        _ => Err(Error::invalid("guidance needs both `cfg_scale` and `negative_prompt`")),
    }
}

fn tool(fields: &mut Fields<'_>) -> Result<Tool> {
    let (name, description) = (fields.require::<String>("name")?, fields.take::<String>("description")?);
    let parameters = fields.take("parameters")?.map(|Schema(schema)| schema);
    Ok(Tool::new(name, description.unwrap_or_default(), parameters.unwrap_or_default()))
}

/// A string of raw text, a list of token ids, or a list of [`messages`].
pub fn prompt(value: &Value) -> Result<Prompt> {
    named_prompt(value, "the prompt")
}

fn named_prompt(value: &Value, what: &str) -> Result<Prompt> {
    if value[0].is_object() {
        return messages(value).map(Prompt::Messages);
    }
    String::read(value).map(Prompt::Text).or_else(|| Vec::read(value).map(Prompt::Tokens)).ok_or_else(|| {
        Error::invalid(format!("{what} must be a string, token ids or messages, not {}", excerpt(value)))
    })
}

/// A list of objects, each with a `role` and a `content`, and perhaps `tool_calls` or a `tool_call_id`.
pub fn messages(value: &Value) -> Result<Vec<Message>> {
    let not_a_list = || Error::invalid(format!("the messages must be a list, not {}", excerpt(value)));
    read_objects(value.as_array().ok_or_else(not_a_list)?, "messages", |fields| {
        let (name, what) = (fields.require::<String>("role")?, fields.what);
        let unknown =
            || Error::invalid(format!("the role {name:?} in {what} is not system, user, assistant or tool"));
        let role = Role::named(&name).ok_or_else(unknown)?;
        let calls = fields.objects("tool_calls", |call| {
            let mut text = |name| call.require::<String>(name);
            Ok(ToolCall::new(text("id")?, text("name")?, text("arguments")?))
        })?;
        let content: String = if calls.is_empty() {
            fields.require("content")?
        } else {
            fields.take("content")?.unwrap_or_default()
        };
        let mut message = Message::new(role, content).with_tool_calls(calls);
        message.tool_call_id = fields.take("tool_call_id")?;
        Ok(message)
    })
}

/// One item of what [`messages`] reads.
pub fn message(message: &Message) -> Value {
    let mut object = json!({"role": message.role.as_str(), "content": message.content});
    add_list(&mut object, "tool_calls", message.tool_calls.iter().map(tool_call));
    if let Some(id) = &message.tool_call_id {
        object["tool_call_id"] = json!(id);
    }
    object
}

fn tool_call(call: &ToolCall) -> Value {
    json!({"id": call.id, "name": call.name, "arguments": call.arguments})
}

/// Adds a list, unless it is empty.
fn add_list(object: &mut Value, name: &str, items: impl ExactSizeIterator<Item = Value>) {
    if items.len() > 0 {
        object[name] = items.collect();
    }
}

/// A number with no more digits than an `f32` has, or `null` if it is not finite.
pub fn number(value: f32) -> Value {
    json!(value.to_string().parse::<f64>().ok())
}

/// What `redpoll info --json` prints of a model, and the fields of Python's `ModelInfo`.
pub fn info(info: &ModelInfo) -> Value {
    let weights = info.weight_bytes.iter().map(|(dtype, bytes)| (dtype.to_string(), json!(bytes)));
    json!({
        "architecture": info.architecture,
        "format": info.format,
        "parameters": info.parameters,
        "weight_bytes": weights.collect::<Map<_, _>>(),
        "layers": info.layers,
        "width": info.width,
        "heads": info.heads,
        "vocab_size": info.vocab_size,
        "context": info.context,
        "flat_state_len": info.flat_state_len,
        "kernels": info.kernels,
        "gpu": info.gpu,
        "gpu_layers": info.gpu_layers,
        "gpu_head": info.gpu_head,
    })
}

/// The object that `redpoll run --json` prints. The fields after `finish_reason` are left out if empty.
pub fn completion(completion: &Completion) -> Value {
    let mut object = json!({
        "text": completion.text,
        "tokens": completion.tokens,
        "prompt_tokens": completion.prompt_tokens,
        "cached_tokens": completion.cached_tokens,
        "finish_reason": completion.finish_reason.as_str(),
    });
    if !completion.reasoning.is_empty() {
        object["reasoning"] = json!(completion.reasoning);
    }
    add_list(&mut object, "tool_calls", completion.tool_calls.iter().map(tool_call));
    let top = |logprobs: &Logprobs| -> Value {
        logprobs
            .top
            .iter()
            .map(|&(token, logprob)| json!({"token": token, "logprob": number(logprob)}))
            .collect()
    };
    let generated = completion.tokens.iter().zip(&completion.logprobs);
    let entry = |(token, own): (_, &Logprobs)| json!({"token": token, "logprob": number(own.chosen), "top": top(own)});
    add_list(&mut object, "logprobs", generated.map(entry));
    let entry = |own: &Logprobs| json!({"logprob": number(own.chosen), "top": top(own)});
    add_list(&mut object, "prompt_logprobs", completion.prompt_logprobs.iter().map(entry));
    object
}
