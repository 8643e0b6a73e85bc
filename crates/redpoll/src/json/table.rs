//! Tables of options. JSON, the command line's flags and `docs/options.md` all come from them, so an
//! option exists everywhere with one meaning.

use super::Fields;
use crate::Result;

/// One option, as JSON names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Such as `top_k`.
    pub name: &'static str,
    /// The type of its value.
    pub kind: SettingKind,
    /// What it does, in a sentence or two.
    pub help: &'static str,
}

/// The type of a [`Setting`]'s value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingKind {
    /// A whole number, 0 or more.
    Count,
    /// Any number.
    Number,
    /// True or false.
    Flag,
    /// A string.
    Text,
    /// A string, or a list of them.
    Texts,
    /// A list of token ids.
    Tokens,
    /// A number of bytes, or a string such as `4G`.
    Bytes,
    /// A structure, which the setting's help describes.
    Json,
}

/// A setting, and how it changes options of type `T`.
pub(crate) struct Rule<T> {
    pub setting: Setting,
    pub apply: fn(T, &mut Fields<'_>) -> Result<T>,
}

impl<T> Rule<T> {
    /// Puts the fields that `rules` name over `options`.
    pub fn apply_all(rules: &[Self], mut options: T, fields: &mut Fields<'_>) -> Result<T> {
        for rule in rules {
            options = (rule.apply)(options, fields).map_err(|error| error.about(rule.setting.name))?;
        }
        Ok(options)
    }
}

/// Makes a table. Each row is `name: Type, "help", |options, value| changed options;`.
macro_rules! rules {
    ($($name:ident: $type:ty, $help:literal, |$options:ident, $value:pat_param| $changed:expr;)+) => {
        &[$($crate::json::Rule {
            setting: $crate::json::Setting {
                name: stringify!($name),
                kind: <$type as $crate::json::Field>::KIND,
                help: $help,
            },
            apply: |$options, fields| match fields.take::<$type>(stringify!($name))? {
                Some($value) => Ok($changed),
                None => Ok($options),
            },
        }),+]
    };
}
pub(crate) use rules;

/// Implements `Deserialize` for options that have `with_json`.
macro_rules! deserialize_with_json {
    ($type:ty) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                Self::default()
                    .with_json(&serde_json::Value::deserialize(input)?)
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use deserialize_with_json;
