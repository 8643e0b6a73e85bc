//! Typed look-ups in a `config.json` or in GGUF metadata, with errors that name the key.

use std::path::Path;

use serde_json::{Map, Value};

use crate::{
    Error, Metadata,
    error::{Quoted, Result, error},
    source::Source,
};

/// Keys and values. A `null` counts as absent.
#[derive(Default)]
pub(crate) struct Settings {
    /// What stands before each key in a message.
    prefix: String,
    values: Map<String, Value>,
}

impl Settings {
    /// Reads a JSON object. Errors about its keys name the file but not its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = Source::open(path)?;
        let values = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|cause| error!(Invalid, "not a JSON object: {cause}").in_file(path))?;
        Ok(Self { prefix: format!("{}: ", path.file_name().unwrap_or_default().display()), values })
    }

    pub fn open_if_present(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::open(path)).transpose()
    }

    /// The keys that start with `prefix`, without it. What JSON cannot express (an array's items are
    /// not needed) becomes an empty list, which no look-up accepts.
    pub fn from_metadata(metadata: &Metadata, prefix: &str) -> Self {
        let values = metadata.iter().filter_map(|(key, value)| {
            let json = (value.as_u64().map(Value::from))
                .or_else(|| value.as_f64().filter(|number| number.is_finite()).map(Value::from))
                .or_else(|| value.as_bool().map(Value::from))
                .or_else(|| value.as_str().map(Value::from));
            Some((key.strip_prefix(prefix)?.to_owned(), json.unwrap_or(Value::Array(Vec::new()))))
        });
        Self { prefix: prefix.to_owned(), values: values.collect() }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Whether the key is written at all, even as `null`.
    pub fn mentions(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = self.values.get(key).filter(|value| !value.is_null());
        value
            .map(|value| read(value).ok_or_else(|| error!(Invalid, "{}{key} is not {kind}", self.prefix)))
            .transpose()
    }

    /// A whole number that fits in 32 bits, zero included.
    pub fn whole(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number below 2^32", |value| {
            Some(u32::try_from(value.as_u64()?).ok()? as usize)
        })
    }

    /// A [`whole`](Self::whole) number other than zero.
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        match self.whole(key)? {
            Some(0) => Err(error!(Invalid, "{}{key} is 0", self.prefix)),
            count => Ok(count),
        }
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let values = self.typed(key, "an object", Value::as_object)?;
        Ok(values.map(|values| Self { prefix: format!("{}{key}.", self.prefix), values: values.clone() }))
    }

    /// What `look_up` finds, which must be there.
    pub fn need<'a, T>(&'a self, key: &str, look_up: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        look_up(self, key)?.ok_or_else(|| error!(Invalid, "{}{key} is missing", self.prefix))
    }

    /// The error for an option whose value asks for something that is not implemented.
    pub fn unsupported(&self, key: &str) -> Error {
        let value = match self.values.get(key) {
            Some(Value::String(text)) => format!(" = {}", Quoted(text)),
            Some(scalar @ (Value::Number(_) | Value::Bool(_))) => format!(" = {scalar}"),
            _ => String::new(),
        };
        error!(Unsupported, "{}{key}{value} is not supported", self.prefix)
    }

    /// Refuses `key` unless it is absent or has one of the `harmless` values.
    pub fn allow_only(&self, key: &str, harmless: &[Value]) -> Result<()> {
        let Some(value) = self.values.get(key).filter(|value| !value.is_null()) else { return Ok(()) };
        let same = |other: &Value| other == value || (other.is_number() && other.as_f64() == value.as_f64());
        if harmless.iter().any(same) { Ok(()) } else { Err(self.unsupported(key)) }
    }
}
