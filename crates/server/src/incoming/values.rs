//! Kinds of value that the requests of every dialect have.

use std::{fmt, marker::PhantomData, ops::RangeInclusive};

use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer},
};
use serde_json::{Map, Number, Value};

use crate::error::{ApiError, Result};

/// A whole number, 0 or more. Some clients hold every number as a float, and write 20 as 20.0.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Number")]
pub struct Count(pub usize);

impl TryFrom<Number> for Count {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        let is_count = |value: &f64| value.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(value);
        match number.as_f64().filter(is_count) {
            Some(value) => Ok(Self(value as usize)),
            None => Err(format!("must be a whole number from 0 to {}, not {number}", u32::MAX)),
        }
    }
}

impl Count {
    /// `param` names it in the error.
    pub fn within(self, param: &str, range: RangeInclusive<usize>) -> Result<usize> {
        if range.contains(&self.0) {
            return Ok(self.0);
        }
        Err(ApiError::invalid(
            param,
            format!("must be from {} to {}, not {}", range.start(), range.end(), self.0),
        ))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(from = "Count")]
pub struct TokenId(pub u32);

impl From<Count> for TokenId {
    fn from(count: Count) -> Self {
        Self(count.0 as u32)
    }
}

/// A string, or a list. Unlike an untagged enum, it keeps the path of an error in the list.
pub enum TextOr<T> {
    Text(String),
    List(Vec<T>),
}

impl<T> TextOr<T> {
    /// A list, whose one item `wrap` makes if this is a string.
    pub fn into_list(self, wrap: impl FnOnce(String) -> T) -> Vec<T> {
        match self {
            Self::Text(text) => vec![wrap(text)],
            Self::List(items) => items,
        }
    }
}

impl From<TextOr<TokenId>> for redpoll::Prompt {
    fn from(prompt: TextOr<TokenId>) -> Self {
        match prompt {
            TextOr::Text(text) => Self::Text(text),
            TextOr::List(ids) => Self::Tokens(ids.into_iter().map(|id| id.0).collect()),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = TextOr<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a string or a list")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::List)
            }
        }

        input.deserialize_any(Either(PhantomData))
    }
}

/// What a message says: a string, or parts that are all text, joined by newlines.
#[derive(Default, Deserialize)]
#[serde(from = "TextOr<Part>")]
pub struct Content(pub String);

#[derive(Deserialize)]
#[serde(expecting = "a part with a `type` and a `text`")]
struct Part {
    #[serde(rename = "type")]
    _kind: PartKind,
    text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum PartKind {
    Text,
    InputText,
    OutputText,
    ReasoningText,
    SummaryText,
}

impl From<TextOr<Part>> for Content {
    fn from(content: TextOr<Part>) -> Self {
        match content {
            TextOr::Text(text) => Self(text),
            TextOr::List(parts) => {
                Self(parts.into_iter().map(|part| part.text).collect::<Vec<_>>().join("\n"))
            }
        }
    }
}

/// A JSON object, as text: a schema, as a rule.
#[derive(Default, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct Schema(pub String);

impl From<Map<String, Value>> for Schema {
    fn from(object: Map<String, Value>) -> Self {
        Self(Value::Object(object).to_string())
    }
}

/// The value of something that is not implemented: null, false, zero, or an empty string or list. Any other is refused.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Off;

impl Off {
    pub const REFUSAL: &str = "is not supported";
}

impl TryFrom<Value> for Off {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, &'static str> {
        let is_off = match value {
            Value::Null => true,
            Value::Bool(is_on) => !is_on,
            Value::Number(number) => number.as_f64() == Some(0.0),
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            // An empty object often asks for a feature with its defaults.
            Value::Object(_) => false,
        };
        if is_off { Ok(Self) } else { Err(Self::REFUSAL) }
    }
}
