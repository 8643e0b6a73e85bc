//! Options, prompts and results as JSON: the one form in which every front end gives and takes them.
//!
//! Everywhere, `null` is the same as leaving a field out, and an unknown field is an error.

mod fields;
mod generate;
mod load;
mod prompt;
mod results;
mod table;

pub use self::table::{Setting, SettingKind};
pub(crate) use self::{
    fields::{Bytes, Field, Fields},
    prompt::message,
    table::{Rule, deserialize_with_json, rules},
};
