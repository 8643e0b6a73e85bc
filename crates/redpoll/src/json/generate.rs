//! The options of a request.

use serde_json::Value;

use super::{
    Fields, Rule, Setting, deserialize_with_json,
    fields::{Biases, Object, Schema, Strings, excerpt, read_object, read_objects},
    prompt::named_prompt,
    rules,
};
use crate::{Error, GenerateOptions, Result, Tool, ToolChoice, generate::Negative};

const RULES: &[Rule<GenerateOptions>] = rules! {
    max_tokens: usize,
        "The most tokens to generate, reasoning included. The default is 4,096 after messages, and 512 after raw text.",
        |options, count| options.max_tokens(count);
    temperature: f32, "Divides the logits. 0 is greedy.", |options, value| options.temperature(value);
    top_k: usize, "Keeps this many of the likeliest tokens. 0 keeps all.", |options, count| options.top_k(count);
    top_p: f32, "Keeps the likeliest tokens up to this total probability. 1 keeps all.",
        |options, value| options.top_p(value);
    min_p: f32, "Keeps the tokens that are at least this many times as likely as the likeliest. 0 keeps all.",
        |options, value| options.min_p(value);
    typical_p: f32, "Keeps the most typical tokens up to this total probability. 1 keeps all.",
        |options, value| options.typical_p(value);
    repeat_penalty: f32, "Divides the positive logits of recent tokens, and multiplies the negative ones. 1 is off.",
        |options, value| options.repeat_penalty(value);
    repeat_window: usize, "How many tokens are recent for the repeat penalty. The default is 64.",
        |options, count| options.repeat_window(count);
    presence_penalty: f32, "Is taken from the logit of every token that has been generated.",
        |options, value| options.presence_penalty(value);
    frequency_penalty: f32, "Is taken from a token's logit for each time that it has been generated.",
        |options, value| options.frequency_penalty(value);
    penalty_decay: f32, "Multiplies the frequency penalty's counts after each token. 1 never forgets.",
        |options, value| options.penalty_decay(value);
    seed: u64, "Makes the draws repeatable.", |options, seed| options.seed(seed);
    thinking: bool, "Whether a reply starts with reasoning. By default the model decides.",
        |options, flag| options.thinking(flag);
    thinking_budget: usize, "Turns thinking on, and ends it after this many tokens. 0 turns it off.",
        |options, count| options.thinking_budget(count);
    logprobs: usize, "Reports each token's log-probability, with this many alternatives (up to 256).",
        |options, count| options.logprobs(count);
    prompt_logprobs: usize, "Reports the same for each token of the prompt.",
        |options, count| options.prompt_logprobs(count);
    tools: Vec<Value>,
        "Tools that the model may call: a list of `{name, description, parameters, strict}`, or OpenAI's shape.",
        |options, list| read_objects(&list, "tools", tool)?.into_iter().fold(options, GenerateOptions::tool);
    tool_choice: Value, "`\"auto\"`, `\"none\"`, `\"required\"`, or `{\"name\": ...}` for one tool.",
        |options, choice| options.tool_choice(tool_choice(&choice)?);
    allowed_tools: Strings, "Lets the model call only the tools with these names, though it is shown all.",
        |options, Strings(names)| options.allowed_tools(names);
    parallel_tool_calls: bool, "Whether one reply may hold several calls, as it may by default.",
        |options, flag| options.parallel_tool_calls(flag);
    json_object: bool, "Makes the answer any JSON object.",
        |options, flag| if flag { options.json_object() } else { options };
    json_schema: Schema, "Makes the answer JSON that is valid under this JSON Schema.",
        |options, Schema(schema)| options.json_schema(schema);
    logit_bias: Biases, "Adds to logits: an object from token ids to numbers.",
        |options, Biases(biases)| biases.into_iter().fold(options, |options, (id, bias)| options.logit_bias(id, bias));
    ban: Vec<u32>, "Never generates these tokens.", |options, ids| ids.into_iter().fold(options, GenerateOptions::ban);
    ignore_eos: bool, "Never generates a token that ends the text or the turn.",
        |options, flag| options.ignore_eos(flag);
    stop: Strings, "Ends the text before any of these strings.",
        |options, Strings(stops)| stops.into_iter().fold(options, GenerateOptions::stop);
    stop_token: Vec<u32>, "Ends the text before any of these tokens.",
        |options, ids| ids.into_iter().fold(options, GenerateOptions::stop_token);
    continue_final_message: bool, "Goes on from the last message, which must be the assistant's.",
        |options, flag| options.continue_final_message(flag);
    template_variables: Object, "An object of the chat template's own variables.",
        |options, Object(text)| options.template_variables(text);
    cfg_scale: f32, "Steers away from the negative prompt this strongly. 1 is off.",
        |options, scale| options.guidance_scale(scale);
    negative_prompt: Value,
        "What `cfg_scale` steers away from. Beside messages, a string is a user's turn after their system messages.",
        |options, prompt| options.negative(negative(prompt)?);
};

impl GenerateOptions {
    /// Puts the fields of a JSON object over these options. Lists, such as `stop`, are added to.
    ///
    /// ```
    /// let object = serde_json::json!({"temperature": 0.7, "stop": ["\n\n"]});
    /// let options = redpoll::GenerateOptions::default().with_json(&object)?;
    /// # Ok::<(), redpoll::Error>(())
    /// ```
    pub fn with_json(self, object: &Value) -> Result<Self> {
        read_object(object, "the options", |fields| Rule::apply_all(RULES, self, fields))
    }

    /// The fields that [`with_json`](Self::with_json) takes.
    pub fn settings() -> impl Iterator<Item = Setting> {
        RULES.iter().map(|rule| rule.setting)
    }
}

deserialize_with_json!(GenerateOptions);

fn tool(fields: &mut Fields<'_>) -> Result<Tool> {
    fields.function(|fields| {
        let name: String = fields.require("name")?;
        let description: String = fields.take("description")?.unwrap_or_default();
        let parameters = fields.take("parameters")?.map(|Schema(schema)| schema).unwrap_or_default();
        Ok(Tool::new(name, description, parameters).with_strict(fields.take("strict")?.unwrap_or(false)))
    })
}

fn tool_choice(value: &Value) -> Result<ToolChoice> {
    match value.as_str() {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        _ if value.is_object() => {
            let name = |fields: &mut Fields<'_>| fields.function(|fields| fields.require("name"));
            read_object(value, "`tool_choice`", name).map(ToolChoice::Named)
        }
        _ => Err(Error::invalid(format!(
            r#"`tool_choice` in the options must be "auto", "none", "required" or {{"name": ...}}, not {}"#,
            excerpt(value)
        ))),
    }
}

fn negative(value: Value) -> Result<Negative> {
    match value {
        Value::String(text) => Ok(Negative::Text(text)),
        other => named_prompt(&other, "`negative_prompt`").map(Negative::Prompt),
    }
}
