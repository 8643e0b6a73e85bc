//! `/v1/chat/completions`.

use std::ops::Range;

use redpoll::{FinishReason, GenerateOptions, Message, Prompt, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    envelope::{Envelope, ResponseFormat},
    messages::ChatMessage,
};
use crate::{
    api::{
        events::Events,
        logprobs,
        reply::{Dialect, Order},
        sampling::{self, Effort, Thinking},
        tools::{self, NestedTool, Selection},
    },
    error::{ApiError, Result},
    generation::{CallDelta, Delta, Usage},
    incoming::{Context, Count, Fields},
};

#[derive(Deserialize)]
struct Request {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<NestedTool>>,
    tool_choice: Option<Selection>,
    response_format: Option<ResponseFormat>,
    reasoning_effort: Option<Effort>,
    thinking: Option<bool>,
    thinking_budget: Option<Count>,
    chat_template_kwargs: Option<Map<String, Value>>,
    #[serde(default)]
    continue_final_message: bool,
    add_generation_prompt: Option<bool>,
}

pub struct Chat {
    envelope: Envelope,
    /// Present if log-probabilities are wanted.
    tokenizer: Option<Tokenizer>,
    /// The choices that a stream has yet to announce.
    unopened: Range<usize>,
}

#[derive(Default, Serialize)]
struct Choice<'a> {
    index: usize,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Reply<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Reply<'a>>,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<logprobs::Entry<'a>>,
}

#[derive(Default, Serialize)]
struct Reply<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// It is null in a whole message that has only calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

#[derive(Serialize)]
struct Call<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

impl Dialect for Chat {
    const PROMPT: &str = "messages";

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Order)> {
        let envelope =
            Envelope::read(fields, context, "chatcmpl", ["chat.completion", "chat.completion.chunk"])?;
        let request: Request = fields.take()?;
        let alternatives = logprobs::wanted(fields)?;
        fields.allow_only("modalities", ["text"])?;
        fields.allow_only("verbosity", "medium")?;
        // A negative prompt's messages are written as the prompt's are, which the library does not read.
        if fields.peek("negative_prompt").is_some_and(Value::is_array) {
            let negative = prompt(fields.require("negative_prompt")?);
            fields.set("negative_prompt", json!(negative));
        }
        let options = sampling::options::<Self>(fields, context)?.logprobs(alternatives);
        let (prompt, options) = request.apply(options)?;

        let order = Order { n: envelope.n, ..Order::one(prompt, options, envelope.is_streamed) };
        let tokenizer = alternatives.and(Some(context.tokenizer()?.clone()));
        Ok((Self { unopened: 0..envelope.n, envelope, tokenizer }, order))
    }

    fn write(&mut self, delta: Delta, usage: &Usage, events: &mut Events) {
        // The `openai` package fails unless it meets the choices in order.
        for index in &mut self.unopened {
            let opening = Reply { role: Some("assistant"), content: Some(Some("")), ..Reply::default() };
            self.envelope.write(Choice { index, delta: Some(opening), ..Choice::default() }, usage, events);
        }
        let reply = Reply {
            role: None,
            content: (!delta.text.is_empty()).then_some(Some(&delta.text)),
            reasoning_content: &delta.reasoning,
            tool_calls: delta
                .calls
                .iter()
                .map(|call| Call { index: Some(call.index), ..call.into() })
                .collect(),
        };
        self.envelope.write(Choice { delta: Some(reply), ..self.choice(&delta) }, usage, events);
    }

    fn write_end(&mut self, usage: &Usage, events: &mut Events) {
        self.envelope.write_end(usage, events);
    }

    fn write_error(&mut self, error: &ApiError, events: &mut Events) {
        Envelope::write_error(error, events);
    }

    fn whole(self, deltas: Vec<Delta>, usage: &Usage) -> String {
        let mut choices = Vec::new();
        for delta in &deltas {
            let has_only_calls = delta.text.is_empty() && !delta.calls.is_empty();
            let reply = Reply {
                role: Some("assistant"),
                content: Some((!has_only_calls).then_some(&delta.text)),
                reasoning_content: &delta.reasoning,
                tool_calls: delta.calls.iter().map(Call::from).collect(),
            };
            choices.push(Choice { message: Some(reply), ..self.choice(delta) });
        }
        self.envelope.whole(&choices, usage)
    }
}

impl Chat {
    /// A choice with no message yet.
    fn choice<'a>(&'a self, delta: &'a Delta) -> Choice<'a> {
        let logprobs = |tokenizer| Logprobs { content: logprobs::entries(tokenizer, &delta.scored) };
        Choice {
            index: delta.index,
            logprobs: self.tokenizer.as_ref().map(logprobs),
            finish_reason: delta.finish_reason().map(FinishReason::as_str),
            ..Choice::default()
        }
    }
}

impl<'a> From<&'a CallDelta> for Call<'a> {
    fn from(call: &'a CallDelta) -> Self {
        let (id, name) = call.opening.as_ref().map(|(id, name)| (id.as_str(), name.as_str())).unzip();
        let function = Function { name, arguments: &call.arguments };
        Self { index: None, id, kind: id.and(Some("function")), function }
    }
}

impl Request {
    fn apply(self, options: GenerateOptions) -> Result<(Prompt, GenerateOptions)> {
        if self.add_generation_prompt == Some(self.continue_final_message) {
            let problem = "must be false with `continue_final_message`, and true without";
            return Err(ApiError::unsupported("add_generation_prompt", problem));
        }
        let mut options =
            tools::offer(options, self.tools).continue_final_message(self.continue_final_message);
        options = tools::constrain(options, self.response_format.map(|format| format.0));
        if let Some(selection) = self.tool_choice {
            options = selection.apply(options);
        }
        let mut is_on = self.thinking;
        if let Some(variables) = self.chat_template_kwargs {
            is_on = is_on.into_iter().chain(variables.get("enable_thinking").and_then(Value::as_bool)).min();
            options = options.template_variables(Value::Object(variables).to_string());
        }
        let thinking = Thinking { is_on, effort: self.reasoning_effort, budget: self.thinking_budget };
        Ok((prompt(self.messages), thinking.apply(options)))
    }
}

fn prompt(messages: Vec<ChatMessage>) -> Prompt {
    messages.into_iter().map(|message| message.0).collect::<Vec<Message>>().into()
}
