//! The arguments that say how to generate. A line of a batch takes them too.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use redpoll::{GenerateOptions, Prompt};
use serde::{Deserialize, Deserializer};

#[derive(Clone, Default, clap::Args, Deserialize)]
#[command(next_help_heading = "Generation (defaults come from the model)")]
#[serde(default, deny_unknown_fields)]
pub struct SamplingArgs {
    /// The most tokens to generate [default: 4096, or 512 for raw text]
    #[arg(long, short = 'n', value_name = "N")]
    max_tokens: Option<usize>,
    /// Divide the logits by this; 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to this total probability; 1 keeps all
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Keep the most typical tokens up to this total probability
    #[arg(long, value_name = "P")]
    typical_p: Option<f32>,
    /// Divide the logits of recent tokens by this; 1 is off
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// How many tokens are recent for the repeat penalty [default: 64]
    #[arg(long, value_name = "N")]
    repeat_window: Option<usize>,
    /// Take this from the logit of every token generated so far
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Take this from a token's logit for each time it was generated
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Multiply the frequency penalty's counts by this after each token
    #[arg(long, value_name = "X")]
    penalty_decay: Option<f32>,
    /// Add to a token's logit; may be repeated
    #[arg(long, value_name = "ID=BIAS", value_parser = parse_bias)]
    #[serde(deserialize_with = "pairs")]
    logit_bias: Vec<(u32, f32)>,
    /// Never generate these tokens
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    ban: Vec<u32>,
    /// End before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[serde(deserialize_with = "one_or_many")]
    stop: Vec<String>,
    /// End before any of these tokens
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    stop_token: Vec<u32>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Whether to reason before answering
    #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// Reason for at most this many tokens
    #[arg(long, value_name = "N")]
    thinking_budget: Option<usize>,
    /// Steer away from the negative prompt this strongly; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    cfg_scale: Option<f32>,
    /// What --cfg-scale steers away from; it takes the prompt's place
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative_prompt: Option<String>,
}

impl SamplingArgs {
    /// Puts these settings over `options`, all but guidance.
    pub fn apply(&self, options: GenerateOptions) -> GenerateOptions {
        let options = options
            .max_tokens(self.max_tokens)
            .temperature(self.temperature)
            .top_k(self.top_k)
            .top_p(self.top_p)
            .min_p(self.min_p)
            .typical_p(self.typical_p)
            .repeat_penalty(self.repeat_penalty)
            .repeat_window(self.repeat_window)
            .presence_penalty(self.presence_penalty)
            .frequency_penalty(self.frequency_penalty)
            .penalty_decay(self.penalty_decay)
            .seed(self.seed)
            .thinking(self.thinking)
            .thinking_budget(self.thinking_budget);
        let options =
            self.logit_bias.iter().fold(options, |options, &(id, bias)| options.logit_bias(id, bias));
        let options = self.ban.iter().copied().fold(options, GenerateOptions::ban);
        let options = self.stop_token.iter().copied().fold(options, GenerateOptions::stop_token);
        self.stop.iter().fold(options, GenerateOptions::stop)
    }

    /// The options of `layers`, each over those before it. `wrap` makes a prompt of a text.
    pub fn combine(layers: &[&Self], wrap: impl Fn(&str) -> Prompt) -> Result<GenerateOptions> {
        Self::combine_over(GenerateOptions::default(), layers, wrap)
    }

    /// As `combine`, with `base` under them all.
    pub fn combine_over(
        base: GenerateOptions,
        layers: &[&Self],
        wrap: impl Fn(&str) -> Prompt,
    ) -> Result<GenerateOptions> {
        let options = layers.iter().fold(base, |options, layer| layer.apply(options));
        let scale = layers.iter().rev().find_map(|layer| layer.cfg_scale);
        match (scale, layers.iter().rev().find_map(|layer| layer.negative_prompt.as_deref())) {
            (Some(scale), Some(negative)) => Ok(options.guidance(scale, wrap(negative))),
            (None | Some(1.0), None) => Ok(options),
            _ => bail!("guidance needs both --cfg-scale and --negative-prompt"),
        }
    }
}

fn parse_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parsed = text.split_once('=').and_then(|(id, bias)| Some((id.parse().ok()?, bias.parse().ok()?)));
    parsed.ok_or("expected a token id and a number, such as 11=-2.5")
}

fn pairs<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(u32, f32)>, D::Error> {
    Ok(BTreeMap::deserialize(input)?.into_iter().collect())
}

fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Strings {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Strings::deserialize(input)? {
        Strings::One(text) => vec![text],
        Strings::Many(texts) => texts,
    })
}
