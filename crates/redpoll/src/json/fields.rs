//! Reads an object's fields, with errors that name the field and say what it must be.

use serde_json::{Map, Value};

use super::SettingKind;
use crate::{Error, Result};

/// A type that a field can have.
pub(crate) trait Field: Sized {
    const KIND: SettingKind;
    /// Finishes the sentence "it must be".
    const EXPECTED: &'static str;
    /// `None` if `value` is of another type, or out of this one's range.
    fn read(value: &Value) -> Option<Self>;
}

macro_rules! fields {
    ($($type:ty, $kind:ident, $expected:expr, |$value:ident| $read:expr;)+) => {$(
        impl Field for $type {
            const KIND: SettingKind = SettingKind::$kind;
            const EXPECTED: &'static str = $expected;

            fn read($value: &Value) -> Option<Self> {
                $read
            }
        }
    )+};
}

pub(super) struct Schema(pub String);
pub(super) struct Object(pub String);
pub(super) struct Strings(pub Vec<String>);
pub(super) struct Biases(pub Vec<(u32, f32)>);
pub(super) struct Layers(pub usize);
pub(crate) struct Bytes(pub u64);

fields! {
    Value, Json, "any value", |value| Some(value.clone());
    Vec<Value>, Json, "a list", |value| value.as_array().cloned();
    bool, Flag, "true or false", |value| value.as_bool();
    String, Text, "a string", |value| value.as_str().map(String::from);
    f32, Number, "a number", |value| value.as_f64().map(|number| number as f32);
    u64, Count, "a whole number, 0 or more", |value| whole(value);
    usize, Count, u64::EXPECTED, |value| whole(value)?.try_into().ok();
    Vec<u32>, Tokens, "a list, each item a token id", |value| {
        value.as_array()?.iter().map(|id| whole(id)?.try_into().ok()).collect()
    };
    Strings, Texts, "a string or a list of strings", |value| match value {
        Value::Array(items) => items.iter().map(String::read).collect::<Option<_>>().map(Strings),
        one => Some(Strings(vec![String::read(one)?])),
    };
    Schema, Json, "a JSON Schema, or its text", |value| match value {
        Value::String(text) => Some(Schema(text.clone())),
        _ => (value.is_object() || value.is_boolean()).then(|| Schema(value.to_string())),
    };
    Object, Json, "an object, or its text", |value| match value {
        Value::String(text) => Some(Object(text.clone())),
        _ => value.is_object().then(|| Object(value.to_string())),
    };
    Biases, Json, "an object from token ids to numbers", |value| {
        let pair = |(id, bias): (&String, &Value)| Some((id.parse().ok()?, f32::read(bias)?));
        value.as_object()?.iter().map(pair).collect::<Option<_>>().map(Biases)
    };
    Layers, Text, "a whole number, or \"all\"", |value| match value {
        Value::String(text) => crate::offload::parse_gpu_layers(text).ok().map(Layers),
        _ => usize::read(value).map(Layers),
    };
    Bytes, Bytes, "a number of bytes, or a size such as \"4G\" or \"512MiB\"", |value| match value {
        Value::String(text) => parse_size::Config::new().with_binary().parse_size(text).ok().map(Bytes),
        _ => whole(value).map(Bytes),
    };
}

/// Data frames write 20 as 20.0 in any column that has a gap. Past 2⁵³ a float has lost digits.
fn whole(value: &Value) -> Option<u64> {
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(number);
    value.as_u64().or_else(|| Some(value.as_f64().filter(is_whole)? as u64))
}

/// The start of a value, for an error.
pub(super) fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// An object whose fields are taken one by one, so that those left over can be refused.
pub(crate) struct Fields<'a> {
    /// Names the object in errors, as in "the options".
    pub what: &'a str,
    object: Option<&'a Map<String, Value>>,
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn new(value: &'a Value, what: &'a str) -> Result<Self> {
        if !(value.is_object() || value.is_null()) {
            return Err(Error::invalid(format!("{what} must be an object, not {}", excerpt(value))));
        }
        Ok(Self { what, object: value.as_object(), known: Vec::new() })
    }

    /// The field's value as it was given, if it has one.
    pub fn value(&mut self, name: &'static str) -> Option<&'a Value> {
        self.known.push(name);
        self.object?.get(name).filter(|value| !value.is_null())
    }

    /// The field's value, if it has one.
    pub fn take<T: Field>(&mut self, name: &'static str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        match T::read(value) {
            Some(read) => Ok(Some(read)),
            None => Err(Error::invalid(format!(
                "`{name}` in {} must be {}, not {}",
                self.what,
                T::EXPECTED,
                excerpt(value)
            ))),
        }
    }

    /// The value of a field that must have one.
    pub fn require<T: Field>(&mut self, name: &'static str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Error::invalid(format!("`{name}` is missing from {}", self.what)))
    }

    /// Reads the fields of a tool or a call, which OpenAI's shape keeps in an inner object, `function`.
    pub fn function<T>(&mut self, read: impl Fn(&mut Fields<'_>) -> Result<T>) -> Result<T> {
        if let Some(kind) = self.take::<String>("type")?.filter(|kind| kind != "function") {
            return Err(Error::invalid(format!(
                "the type of {} must be \"function\", not {kind:?}",
                self.what
            )));
        }
        match self.value("function") {
            Some(inner) => read_object(inner, &format!("{}.function", self.what), read),
            None => read(self),
        }
    }

    /// Fails if the object has a field that was never asked for.
    pub fn finish(self) -> Result<()> {
        let mut names = self.object.into_iter().flat_map(Map::keys);
        match names.find(|name| !self.known.contains(&name.as_str())) {
            Some(name) => Err(Error::invalid(format!(
                "unknown name {name:?} in {}; the names are {}",
                self.what,
                self.known.join(", ")
            ))),
            None => Ok(()),
        }
    }
}

/// `read` must take every field of the object.
pub(super) fn read_object<T>(
    value: &Value,
    what: &str,
    read: impl FnOnce(&mut Fields<'_>) -> Result<T>,
) -> Result<T> {
    let mut fields = Fields::new(value, what)?;
    let item = read(&mut fields)?;
    fields.finish()?;
    Ok(item)
}

/// [`read_object`] for each item of the list `name`.
pub(super) fn read_objects<T>(
    list: &[Value],
    name: &str,
    read: impl Fn(&mut Fields<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let items = list.iter().enumerate();
    items.map(|(index, value)| read_object(value, &format!("{name}[{index}]"), &read)).collect()
}
