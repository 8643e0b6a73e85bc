//! A flag for each of the engine's generation options, made from its table of them.

use anyhow::Result;
use clap::{
    Arg, ArgAction, ArgMatches, Command,
    builder::{BoolishValueParser, TypedValueParser},
    value_parser,
};
use redpoll::{GenerateOptions, Setting, SettingKind};
use serde_json::{Map, Value, json};

/// The options that belong to one request, and make no sense as the defaults of a chat or a server.
const FOR_ONE_REQUEST: [&str; 9] = [
    "logprobs",
    "prompt_logprobs",
    "json_schema",
    "json_object",
    "tools",
    "tool_choice",
    "allowed_tools",
    "parallel_tool_calls",
    "continue_final_message",
];

pub type SamplingArgs = Flags<false>;
pub type RequestArgs = Flags<true>;

/// The options that were given, as the engine's JSON.
#[derive(Clone, Default)]
pub struct Flags<const ARE_FOR_ONE_REQUEST: bool>(pub Map<String, Value>);

impl<const ARE_FOR_ONE_REQUEST: bool> Flags<ARE_FOR_ONE_REQUEST> {
    fn settings() -> impl Iterator<Item = Setting> {
        GenerateOptions::settings()
            .filter(|setting| FOR_ONE_REQUEST.contains(&setting.name) == ARE_FOR_ONE_REQUEST)
    }

    pub fn options(&self) -> Result<GenerateOptions> {
        Ok(GenerateOptions::default().with_json(&self.0.clone().into())?)
    }
}

impl<const ARE_FOR_ONE_REQUEST: bool> clap::Args for Flags<ARE_FOR_ONE_REQUEST> {
    fn augment_args(command: Command) -> Command {
        let heading = if ARE_FOR_ONE_REQUEST {
            "Form of the answer"
        } else {
            "Generation (defaults come from the model)"
        };
        command.args(Self::settings().map(|setting| flag(&setting).help_heading(heading)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const ARE_FOR_ONE_REQUEST: bool> clap::FromArgMatches for Flags<ARE_FOR_ONE_REQUEST> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for setting in Self::settings() {
            let Some(values) = matches.get_many::<Value>(setting.name) else { continue };
            let mut values = values.cloned();
            let value = match setting.kind {
                _ if setting.name == "logit_bias" => {
                    values.map(|pair| (pair[0].to_string(), pair[1].clone())).collect()
                }
                SettingKind::Texts | SettingKind::Tokens => values.collect(),
                _ => values.next().unwrap_or_default(),
            };
            self.0.insert(setting.name.into(), value);
        }
        Ok(())
    }
}

/// Each flag parses to a JSON value.
fn flag(setting: &Setting) -> Arg {
    let flag =
        Arg::new(setting.name).long(setting.name.replace('_', "-")).help(setting.help.trim_end_matches('.'));
    let text = |flag: Arg, name| {
        flag.value_name(name).value_parser(clap::builder::StringValueParser::new().map(Value::from))
    };
    let switch = |flag: Arg| {
        flag.value_name("on|off")
            .value_parser(BoolishValueParser::new().map(Value::from))
            .hide_possible_values(true)
    };
    let count = |flag: Arg| flag.value_name("N").value_parser(value_parser!(u64).map(Value::from));
    match (setting.name, setting.kind) {
        ("max_tokens", _) => count(flag).short('n'),
        ("thinking", _) => switch(flag),
        ("json_schema", _) => text(flag, "FILE")
            .long("schema")
            .help("Answer in JSON that is valid under the JSON Schema in this file"),
        ("tools", _) => text(flag, "FILE").help("Offer the tools in this file, a JSON list"),
        ("logit_bias", _) => (flag.value_name("ID=BIAS").value_parser(parse_bias).action(ArgAction::Append))
            .help("Add to a token's logit; may be repeated"),
        ("negative_prompt", _) | (_, SettingKind::Text) => text(flag, "TEXT").allow_hyphen_values(true),
        (_, SettingKind::Texts) => text(flag, "TEXT").allow_hyphen_values(true).action(ArgAction::Append),
        (_, SettingKind::Tokens) => {
            count(flag).value_name("ID,...").value_delimiter(',').action(ArgAction::Append)
        }
        (_, SettingKind::Count) => count(flag),
        (_, SettingKind::Number) => {
            flag.value_name("X").value_parser(parse_number).allow_negative_numbers(true)
        }
        (_, SettingKind::Flag) => {
            switch(flag).num_args(0..=1).require_equals(true).default_missing_value("on")
        }
        _ => flag
            .value_name("JSON")
            .value_parser(clap::builder::StringValueParser::new().map(|text| json_or_text(&text))),
    }
}

pub fn json_or_text(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// JSON has no infinity, but its limits become one again as `f32`. NaN stays text, which the engine refuses.
fn parse_number(text: &str) -> Result<Value> {
    let number: f64 = text.parse()?;
    Ok(if number.is_nan() { text.into() } else { number.clamp(f64::MIN, f64::MAX).into() })
}

fn parse_bias(text: &str) -> Result<Value, &'static str> {
    let pair = text
        .split_once('=')
        .and_then(|(id, bias)| Some(json!([id.parse::<u32>().ok()?, parse_number(bias).ok()?])));
    pair.ok_or("expected a token id and a number, such as 11=-2.5")
}
