//! How text is generated.

use std::{
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
    sync::Arc,
};

use redpoll_text::{RecommendedSampling, Thinking};
use serde_json::{Map, Value};

use crate::{
    Error, Model, Prompt, Result, State, Tool,
    arch::Habits,
    language::Language,
    sampler::{Draw, Penalties, Random, Sampler, Step},
};

/// Settings for one [`Request`](crate::Request). What is not set comes from the model's recommended
/// settings, and passing `None` changes nothing. Values are checked when the request is made.
///
/// A token is chosen in this order: guidance, a schema or call, the penalties, biases and bans, and then
///
/// - for RWKV: top-p, top-k, min-p, typical-p, temperature;
/// - for Llama: temperature, top-k, top-p, min-p, typical-p.
///
/// ```
/// let options = redpoll::GenerateOptions::default().max_tokens(64).temperature(0.7).stop("\n\n");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    typical_p: Option<f32>,
    repeat_penalty: Option<f32>,
    repeat_window: Option<usize>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    penalty_decay: Option<f32>,
    seed: Option<u64>,
    biases: Vec<(u32, f32)>,
    thinking: Option<bool>,
    pub(super) thinking_budget: Option<usize>,
    pub(super) logprobs: Option<usize>,
    pub(super) stops: Vec<String>,
    pub(super) stop_tokens: Vec<u32>,
    ignore_eos: Option<bool>,
    guidance_scale: Option<f32>,
    negative: Option<Negative>,
    pub(super) prompt_logprobs: Option<usize>,
    pub(super) schema: Option<String>,
    pub(super) tools: Vec<Tool>,
    pub(super) tool_choice: Option<ToolChoice>,
    pub(super) parallel_tool_calls: Option<bool>,
    pub(super) allowed_tools: Option<Vec<String>>,
    pub(super) continue_final_message: Option<bool>,
    pub(super) template_variables: Option<String>,
    pub(super) initial_state: Option<Arc<State>>,
    pub(crate) as_llama2c: bool,
}

/// What guidance steers away from.
#[derive(Clone, Debug)]
pub(crate) enum Negative {
    Prompt(Prompt),
    /// Text that takes the form of the request's own prompt.
    Text(String),
}

/// Whether the model calls a [tool](GenerateOptions::tool).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is not shown the tools, and answers in text.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $name(self, $name: impl Into<Option<$type>>) -> Self {
            Self { $name: $name.into().or(self.$name), ..self }
        }
    )+};
}

impl GenerateOptions {
    setters! {
        /// The most tokens to generate, reasoning included: by default 4,096 after messages, and 512
        /// after other prompts.
        max_tokens: usize,
        /// Divides the logits. 0 is greedy: it takes the likeliest token, and of equals the lowest id.
        temperature: f32,
        /// Keeps this many of the likeliest tokens. 0 keeps all.
        top_k: usize,
        /// Keeps the fewest of the likeliest tokens whose probabilities reach this sum. 1 keeps all.
        top_p: f32,
        /// Keeps the tokens that are at least this many times as likely as the likeliest. 0 keeps all.
        min_p: f32,
        /// Keeps the most typical tokens, up to this sum of probabilities. 1 keeps all.
        typical_p: f32,
        /// Divides the positive logits of recent tokens, and multiplies the negative ones. 1 is off.
        repeat_penalty: f32,
        /// How many tokens, the prompt's included, are recent for the repeat penalty. 64 by default.
        repeat_window: usize,
        /// Is taken from the logit of every token that has been generated.
        presence_penalty: f32,
        /// Is taken from a token's logit for each time that it has been generated.
        frequency_penalty: f32,
        /// Multiplies the frequency penalty's counts after each token, as in RWKV. 1 never forgets.
        penalty_decay: f32,
        /// Makes the draws repeatable. Without it, every request gets a new seed.
        seed: u64,
        /// Bans the tokens that end a text or a turn, so that only a limit or a stop string ends it.
        ignore_eos: bool,
        /// Whether a reply to messages starts with reasoning. By default the model decides.
        thinking: bool,
        /// Turns thinking on, and ends it after this many tokens. 0 turns it off.
        thinking_budget: usize,
        /// Reports each token's log-probability, with this many of the likeliest alternatives (up to 256).
        logprobs: usize,
        /// Reports the log-probability of each token of the prompt, with this many alternatives (up to
        /// 256). The whole prompt is read, whatever a cache holds.
        prompt_logprobs: usize,
        /// Whether the model may, must or must not call a tool.
        tool_choice: ToolChoice,
        /// Whether one reply may hold several calls, as it may by default.
        parallel_tool_calls: bool,
        /// Goes on from the last message, which must be the assistant's, instead of opening a new turn.
        /// The reply holds only the new text.
        continue_final_message: bool,
    }

    /// Makes the answer JSON that is valid under this JSON Schema, unless it is cut short by the token
    /// limit or a cancellation. Stop strings and stop tokens do not end it. A schema that cannot be
    /// enforced is refused.
    ///
    /// ```
    /// # let file = redpoll_testkit::RwkvSpec::new(redpoll_testkit::Version::V7).build().file();
    /// # let model = redpoll::Model::open(&file, &Default::default())?;
    /// let options = redpoll::GenerateOptions::default().json_schema(r#"{"type": "boolean"}"#);
    /// let answer = model.generate(redpoll::Message::user("Is a redpoll a finch?"), &options)?;
    /// assert!(answer.text == "true" || answer.text == "false");
    /// # Ok::<(), redpoll::Error>(())
    /// ```
    pub fn json_schema(self, schema: impl Into<String>) -> Self {
        Self { schema: Some(schema.into()), ..self }
    }

    /// Makes the answer any JSON object.
    pub fn json_object(self) -> Self {
        self.json_schema(r#"{"type": "object"}"#)
    }

    /// Also offers this tool, in a reply to messages. A call always names an offered tool, and its
    /// arguments are valid under that tool's schema if the tool is [strict](Tool::strict).
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Lets the model call only the tools with these names. It is still shown them all, so the prompt,
    /// and what a cache holds of it, stay the same.
    pub fn allowed_tools(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { allowed_tools: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets the chat template's own variables from a JSON object, such as `{"date_string": "3 May"}`.
    /// [`thinking`](Self::thinking), if it is set, overrides `enable_thinking`.
    pub fn template_variables(self, object: impl Into<String>) -> Self {
        Self { template_variables: Some(object.into()), ..self }
    }

    /// Reads the prompt after this state, such as one from [`State::load_tuned`]. Requests share
    /// entries in a scheduler's cache if they were given the same `Arc`, of a state at position 0.
    pub fn initial_state(self, state: impl Into<Arc<State>>) -> Self {
        Self { initial_state: Some(state.into()), ..self }
    }

    /// Adds `bias` to a token's logit.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.biases.push((token, bias));
        self
    }

    /// Never generates this token. Banning the tokenizer's [`eos`](crate::Tokenizer::eos) ids keeps a
    /// text from ending.
    pub fn ban(self, token: u32) -> Self {
        self.logit_bias(token, f32::NEG_INFINITY)
    }

    /// Also ends the text before this string. An empty one is ignored.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Also ends the text before this token.
    pub fn stop_token(mut self, token: u32) -> Self {
        self.stop_tokens.push(token);
        self
    }

    /// Classifier-free guidance: continues `negative` with the same tokens, and samples from
    /// `scale · logits + (1 − scale) · its logits`. A scale of 1 is no guidance.
    pub fn guidance(self, scale: f32, negative: impl Into<Prompt>) -> Self {
        self.guidance_scale(scale).negative(Negative::Prompt(negative.into()))
    }

    /// As [`guidance`](Self::guidance), with a text that takes the form of the prompt. Beside messages
    /// it is a user's turn after their system messages, and beside any other prompt it is raw.
    pub fn guidance_text(self, scale: f32, negative: impl Into<String>) -> Self {
        self.guidance_scale(scale).negative(Negative::Text(negative.into()))
    }

    pub(crate) fn guidance_scale(self, scale: f32) -> Self {
        Self { guidance_scale: Some(scale), ..self }
    }

    pub(crate) fn negative(self, negative: Negative) -> Self {
        Self { negative: Some(negative), ..self }
    }

    /// The scale and the negative prompt, if there is to be guidance.
    pub(crate) fn steering(&self) -> Result<Option<(f32, &Negative)>> {
        let lacking =
            |field| Error::invalid("guidance needs both `cfg_scale` and `negative_prompt`").about(field);
        match (self.guidance_scale, &self.negative) {
            (None, None) | (Some(1.0), _) => Ok(None),
            (Some(scale), Some(negative)) => Ok(Some((scale, negative))),
            (Some(_), None) => Err(lacking("cfg_scale")),
            (None, Some(_)) => Err(lacking("negative_prompt")),
        }
    }

    pub(crate) fn thinking_mode(&self) -> Thinking {
        match (self.thinking, self.thinking_budget) {
            (Some(false), _) | (_, Some(0)) => Thinking::Off,
            (None, None) => match self.variables().ok().and_then(|set| set.get("enable_thinking")?.as_bool())
            {
                Some(true) => Thinking::On,
                Some(false) => Thinking::Off,
                None => Thinking::Unspecified,
            },
            _ => Thinking::On,
        }
    }

    pub(super) fn variables(&self) -> Result<Map<String, Value>> {
        let variables = self.template_variables.as_deref().map_or(Ok(Map::new()), serde_json::from_str);
        variables.map_err(|error| {
            Error::invalid(format!("the template's variables must be a JSON object: {error}"))
                .about("template_variables")
        })
    }

    /// The tools that the model is shown.
    pub(crate) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == Some(ToolChoice::None) { &[] } else { &self.tools }
    }

    pub(crate) fn token_limit(&self, is_chat: bool) -> usize {
        self.max_tokens.unwrap_or(if is_chat { 4096 } else { 512 })
    }

    /// Checks every number.
    pub(super) fn check(&self, vocab_size: usize) -> Result<()> {
        let within = |name: &'static str, value: Option<f32>, range: RangeInclusive<f32>| match value {
            Some(value) if !range.contains(&value) => Err(Error::invalid(format!(
                "{name} must be from {} to {}, not {value}",
                range.start(),
                range.end()
            ))
            .about(name)),
            _ => Ok(()),
        };
        within("temperature", self.temperature, 0.0..=1000.0)?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        within("typical_p", self.typical_p, 0.0..=1.0)?;
        within("repeat_penalty", self.repeat_penalty, 0.01..=100.0)?;
        within("presence_penalty", self.presence_penalty, -100.0..=100.0)?;
        within("frequency_penalty", self.frequency_penalty, -100.0..=100.0)?;
        within("penalty_decay", self.penalty_decay, 0.0..=1.0)?;
        within("logprobs", self.logprobs.map(|count| count as f32), 0.0..=256.0)?;
        within("prompt_logprobs", self.prompt_logprobs.map(|count| count as f32), 0.0..=256.0)?;
        within("the guidance scale", self.guidance_scale, -100.0..=100.0)
            .map_err(|error| error.about("guidance"))?;
        for &(token, bias) in &self.biases {
            check_tokens("the biased or banned token", &[token], vocab_size)
                .map_err(|error| error.about("logit_bias"))?;
            within("logit_bias", Some(bias), f32::NEG_INFINITY..=1e6)?;
        }
        check_tokens("the stop token", &self.stop_tokens, vocab_size)
            .map_err(|error| error.about("stop_token"))
    }

    pub(super) fn sampler(&self, model: &Model, language: &Language, is_chat: bool) -> Result<Sampler> {
        let habits = model.0.network.habits;
        let usual = match habits {
            Habits::Rwkv | Habits::Rwkv7 => self.usual_for_rwkv(habits == Habits::Rwkv7, is_chat),
            Habits::Llama => Self::usual_for_llama(language.settings.sampling),
        };
        let chosen = (usual.temperature(self.temperature).top_k(self.top_k).top_p(self.top_p))
            .min_p(self.min_p)
            .typical_p(self.typical_p)
            .presence_penalty(self.presence_penalty)
            .frequency_penalty(self.frequency_penalty)
            .penalty_decay(self.penalty_decay);
        // A model's own settings may be out of range too.
        chosen.check(model.info().vocab_size)?;

        let penalties = Penalties {
            repeat: self.repeat_penalty.unwrap_or(Penalties::NONE.repeat),
            window: self.repeat_window.unwrap_or(Penalties::NONE.window),
            presence: chosen.presence_penalty.unwrap_or(Penalties::NONE.presence),
            frequency: chosen.frequency_penalty.unwrap_or(Penalties::NONE.frequency),
            decay: chosen.penalty_decay.unwrap_or(Penalties::NONE.decay),
        };
        let draw = match chosen.temperature.unwrap_or(1.0) {
            0.0 => Draw::Greedy,
            temperature if self.as_llama2c => Draw::Llama2c { temperature, top_p: self.top_p.unwrap_or(1.0) },
            _ => Draw::Weighted(chosen.steps(habits)),
        };
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let random = if self.as_llama2c { Random::Xorshift(seed) } else { Random::SplitMix(seed) };
        let endings = if self.ignore_eos == Some(true) { language.tokenizer.eos() } else { &[] };
        let unused = language.unused_ids.iter().chain(endings).map(|&token| (token, f32::NEG_INFINITY));
        Ok(Sampler::new(self.biases.iter().copied().chain(unused).collect(), penalties, draw, random))
    }

    /// The steps that change anything, in the order of the `rwkv` package or of `transformers`.
    fn steps(&self, habits: Habits) -> Vec<Step> {
        let temperature = self.temperature.filter(|&value| value != 1.0).map(Step::Temperature);
        let top_k = self.top_k.filter(|&count| count > 0).map(Step::TopK);
        let top_p = self.top_p.filter(|&p| p < 1.0).map(Step::TopP);
        let min_p = self.min_p.filter(|&p| p > 0.0).map(Step::MinP);
        let typical = self.typical_p.filter(|&p| p < 1.0).map(Step::Typical);
        let order = if habits != Habits::Llama {
            [top_p, top_k, min_p, typical, temperature]
        } else {
            [temperature, top_k, top_p, min_p, typical]
        };
        order.into_iter().flatten().collect()
    }

    /// The settings that RWKV's authors give for G1 models, and for the World models before them.
    fn usual_for_rwkv(&self, is_g1: bool, is_chat: bool) -> Self {
        let has_tools = !self.offered_tools().is_empty();
        let (usual, [presence, frequency, decay]) = match is_g1 {
            true if is_chat && self.thinking_mode() == Thinking::On => {
                (Self::default().temperature(0.96).top_p(0.9), [1.0, 0.09, 0.994])
            }
            true if has_tools => (Self::default().temperature(0.96).top_p(0.76).top_k(32), [0.0, 0.0, 0.996]),
            true => (Self::default().top_p(0.28).top_k(32), [0.0, 0.0, 0.996]),
            false => (Self::default().top_p(0.3), [0.5, 0.5, 0.996]),
        };
        let usual = usual.penalty_decay(decay);
        // Greedy means the model's own first choice, and JSON has to repeat its punctuation.
        if is_chat && self.temperature != Some(0.0) && self.schema.is_none() && !has_tools {
            return usual.presence_penalty(presence).frequency_penalty(frequency);
        }
        usual
    }

    fn usual_for_llama(own: RecommendedSampling) -> Self {
        let own_top_k = own.top_k.map(|count| count as usize);
        let usual = match own.temperature {
            Some(temperature) => Self::default().temperature(temperature),
            None => Self::default().temperature(0.3).top_p(0.9),
        };
        usual.top_k(own_top_k).top_p(own.top_p).min_p(own.min_p).typical_p(own.typical_p)
    }
}

pub(super) fn check_tokens(what: &str, tokens: &[u32], vocab_size: usize) -> Result<()> {
    match tokens.iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => {
            Err(Error::invalid(format!("{what} {token} is outside the vocabulary of {vocab_size}")))
        }
        None => Ok(()),
    }
}
