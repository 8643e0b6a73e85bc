//! Takes a JSON request apart. Every value knows its path, so every error names its field, and an
//! object's fields are all used or refused.

use std::{fmt::Display, ops::RangeInclusive};

use redpoll::Prompt;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

/// The fields of an object that have not been taken yet. A null counts as absent.
pub struct Fields {
    /// The object's own, and a dot.
    prefix: String,
    map: Map<String, Value>,
}

pub struct Field {
    path: String,
    pub value: Value,
}

impl Fields {
    pub fn root(map: Map<String, Value>) -> Self {
        Self { prefix: String::new(), map }
    }

    pub fn take(&mut self, name: &str) -> Option<Field> {
        let value = self.map.swap_remove(name).filter(|value| !value.is_null())?;
        Some(Field { path: self.path(name), value })
    }

    pub fn read<T>(&mut self, name: &str, read: impl FnOnce(Field) -> Result<T>) -> Result<Option<T>> {
        self.take(name).map(read).transpose()
    }

    /// Reads a field that has two names.
    pub fn read_either<T: PartialEq>(
        &mut self,
        [name, other]: [&str; 2],
        read: impl Fn(Field) -> Result<T>,
    ) -> Result<Option<T>> {
        match (self.read(name, &read)?, self.read(other, &read)?) {
            (Some(first), Some(second)) if first != second => {
                Err(ApiError::invalid(&self.path(other), format!("disagrees with `{name}`")))
            }
            (first, second) => Ok(first.or(second)),
        }
    }

    pub fn require(&mut self, name: &str) -> Result<Field> {
        let field = self.take(name);
        field.ok_or_else(|| ApiError::invalid(&self.path(name), "is required").with_code("missing_field"))
    }

    /// Drops fields that cannot change the result.
    pub fn ignore(&mut self, names: &[&str]) {
        self.map.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Accepts an option that is not implemented, if it has the value that turns it off.
    pub fn allow_only(&mut self, name: &str, off: impl Into<Value>) -> Result<()> {
        let off = off.into();
        match self.take(name) {
            Some(field) if field.value != off => Err(field.unsupported(format!("only {off} is supported"))),
            _ => Ok(()),
        }
    }

    /// Refuses whatever is left.
    pub fn finish(self) -> Result<()> {
        match self.map.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => {
                let field = Field { path: self.path(name), value: Value::Null };
                Err(field.unsupported("is unknown or not supported"))
            }
            None => Ok(()),
        }
    }

    /// The fields of an object whose names are data.
    pub fn entries(self) -> impl Iterator<Item = (String, Field)> {
        self.map.into_iter().map(move |(name, value)| {
            let path = format!("{}{}", self.prefix, shortened(&name));
            (name, Field { path, value })
        })
    }

    fn path(&self, name: &str) -> String {
        format!("{}{}", self.prefix, shortened(name))
    }
}

impl Field {
    pub fn invalid(&self, problem: impl Display) -> ApiError {
        ApiError::invalid(&self.path, problem)
    }

    pub fn unsupported(&self, problem: impl Display) -> ApiError {
        self.invalid(problem).with_code("unsupported_parameter")
    }

    pub fn expected(&self, what: impl Display) -> ApiError {
        let found = match &self.value {
            Value::String(text) => format!("{:?}", shortened(text)),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            other => other.to_string(),
        };
        self.invalid(format!("must be {what}, not {found}"))
    }

    pub fn flag(self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    /// The library checks its range.
    pub fn number(self) -> Result<f32> {
        self.value.as_f64().map(|number| number as f32).ok_or_else(|| self.expected("a number"))
    }

    pub fn count(self, range: RangeInclusive<usize>) -> Result<usize> {
        let count = whole(&self.value).and_then(|count| count.try_into().ok());
        let (least, most) = (range.start(), range.end());
        (count.filter(|count| range.contains(count)))
            .ok_or_else(|| self.expected(format!("a whole number from {least} to {most}")))
    }

    /// Signed or not.
    pub fn bits(self) -> Result<u64> {
        whole(&self.value).map(|bits| bits as u64).ok_or_else(|| self.expected("a whole number of 64 bits"))
    }

    pub fn text(self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    /// The meaning of one of several words.
    pub fn word<T: Clone>(&self, words: &[(&str, T)]) -> Result<T> {
        let found = words.iter().find(|(word, _)| self.value == *word);
        found.map(|(_, meaning)| meaning.clone()).ok_or_else(|| {
            let words: Vec<_> = words.iter().map(|(word, _)| format!("{word:?}")).collect();
            self.expected(words.join(" or "))
        })
    }

    pub fn object(self) -> Result<Fields> {
        match self.value {
            Value::Object(map) => Ok(Fields { prefix: self.path + ".", map }),
            _ => Err(self.expected("an object")),
        }
    }

    pub fn list<T>(self, most: usize, mut read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let Value::Array(values) = self.value else { return Err(self.expected("a list")) };
        if values.len() > most {
            let problem = format!("has {} items, but the limit is {most}", values.len());
            return Err(ApiError::invalid(&self.path, problem));
        }
        let item = |(index, value)| read(Self { path: format!("{}[{index}]", self.path), value });
        values.into_iter().enumerate().map(item).collect()
    }

    /// Fails on an empty list or string.
    pub fn filled(self) -> Result<Self> {
        if self.value == "" || self.value.as_array().is_some_and(Vec::is_empty) {
            return Err(self.invalid("must not be empty"));
        }
        Ok(self)
    }

    pub fn tokens(self) -> Result<Vec<u32>> {
        self.list(usize::MAX, |id| Ok(id.count(0..=u32::MAX as usize)? as u32))
    }

    /// Text, or token ids.
    pub fn prompt(self) -> Result<Prompt> {
        match self.value {
            Value::String(text) => Ok(text.into()),
            Value::Array(_) => Ok(self.filled()?.tokens()?.into()),
            _ => Err(self.expected("a string or a list of token ids")),
        }
    }

    /// One prompt, or a list of them.
    pub fn prompts(self, most: usize, read: impl Fn(Self) -> Result<Prompt>) -> Result<Vec<Prompt>> {
        match self.value.get(0) {
            Some(Value::String(_) | Value::Array(_)) => self.list(most, read),
            _ => Ok(vec![read(self)?]),
        }
    }
}

/// Some clients hold every number as a float, and write 20 as 20.0. Past 2⁵³ a float has lost digits.
fn whole(value: &Value) -> Option<i128> {
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    let number = value.as_number()?;
    number.as_i128().or_else(|| number.as_f64().filter(is_whole).map(|number| number as i128))
}

/// A client's text, cut to suit an error message.
pub fn shortened(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
