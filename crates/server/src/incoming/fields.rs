//! Takes a JSON object apart into serde types. Every error names its field by its path, and the fields
//! that nothing has taken are refused by name.

use serde::{
    Deserializer,
    de::{DeserializeOwned, Visitor},
    forward_to_deserialize_any,
};
use serde_json::{Map, Value};

use super::Off;
use crate::error::{ApiError, Result};

/// The fields of a body that have not been taken yet. A null counts as absent.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn new(mut map: Map<String, Value>) -> Self {
        map.retain(|_, value| !value.is_null());
        Self(map)
    }

    /// Takes the fields that the struct `T` has, and leaves the others.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T> {
        read("", Subset(&mut self.0))
    }

    pub fn get<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.swap_remove(name).map(|value| read(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| ApiError::missing(name))
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.0.insert(name.into(), value);
    }

    /// Gives a field that has two names the one that the library knows.
    pub fn rename(&mut self, alias: &str, name: &str) -> Result<()> {
        let Some(value) = self.0.swap_remove(alias) else { return Ok(()) };
        if self.peek(name).is_some_and(|other| *other != value) {
            return Err(ApiError::invalid(name, format!("disagrees with `{alias}`")));
        }
        self.set(name, value);
        Ok(())
    }

    /// Drops fields that cannot change the result.
    pub fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Accepts options that are not implemented, if they are [`Off`].
    pub fn allow_off(&mut self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| self.get::<Off>(name).map(drop))
    }

    /// Accepts an option that is not implemented, if it has the value that turns it off.
    pub fn allow_only(&mut self, name: &str, off: impl Into<Value>) -> Result<()> {
        let off = off.into();
        let is_off = |value: &Value| *value == off || (off.is_number() && value.as_f64() == off.as_f64());
        match self.0.swap_remove(name) {
            Some(value) if !is_off(&value) => {
                Err(ApiError::unsupported(name, format!("only {off} is supported")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses whatever is left.
    pub fn finish(self) -> Result<()> {
        match self.0.keys().next() {
            Some(name) => {
                Err(ApiError::unsupported(name, "is unknown or not supported").with_cause("an unknown field"))
            }
            None => Ok(()),
        }
    }
}

/// Reads the value of the field `name`, which is empty for the body itself.
fn read<T: DeserializeOwned>(
    name: &str,
    value: impl for<'de> Deserializer<'de, Error = serde_json::Error>,
) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = joined(name, &error.path().to_string());
        let problem = error.inner().to_string();
        // Serde says this of the object that lacks the field, and so do the conversions of ours.
        if let Some(field) = problem.strip_prefix("missing field `") {
            ApiError::missing(&joined(&path, field.trim_end_matches('`')))
        } else if problem == Off::REFUSAL
            || (path.ends_with(".type") && problem.starts_with("unknown variant"))
        {
            ApiError::unsupported(&path, problem)
        } else {
            ApiError::invalid(&path, problem)
        }
    })
}

fn joined(outer: &str, inner: &str) -> String {
    let inner = inner.trim_start_matches('.');
    let has_dot = !outer.is_empty() && !inner.is_empty() && !inner.starts_with('[');
    [outer, if has_dot { "." } else { "" }, inner].concat()
}

/// Hands a struct its own fields out of a map. Serde's `flatten` would lose the paths of errors.
struct Subset<'a>(&'a mut Map<String, Value>);

impl<'de> Deserializer<'de> for Subset<'_> {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let own: Map<_, _> = names.iter().filter_map(|name| self.0.swap_remove_entry(*name)).collect();
        Value::Object(own).deserialize_map(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        Value::Object(std::mem::take(self.0)).deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
