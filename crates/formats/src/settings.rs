//! Typed look-ups in a `config.json` or in GGUF metadata, with errors that name the key.

use std::path::{Component, Path};

use serde_json::{Map, Value};

use crate::{
    Array, Error, Metadata,
    error::{Quoted, Result, ensure, error},
    source::Source,
};

/// Lists in GGUF metadata that are longer than this are about tokens, not layers.
const LONGEST_LIST: usize = 4096;

/// Whether a path that a file gives stays inside the folder that it is joined to.
pub(crate) fn is_inside(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn parse_json(bytes: &[u8]) -> Result<Value> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, Invalid, "not JSON: it is not valid text");
    serde_json::from_str(&text).map_err(|cause| error!(Invalid, "not JSON: {cause}"))
}

/// Keys and values. A `null` counts as absent.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// What stands before each key in a message.
    prefix: String,
    values: Map<String, Value>,
}

impl Settings {
    /// Reads a JSON object. Errors about its keys name the file but not its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::parse(&name, &Source::open(path)?).map_err(|error| error.in_file(path))
    }

    /// Reads the JSON object that is the content of the file `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        Self::from_json(name, parse_json(bytes)?)
    }

    fn from_json(name: &str, json: Value) -> Result<Self> {
        let Value::Object(values) = json else { return Err(error!(Invalid, "not a JSON object")) };
        Ok(Self { prefix: format!("{name}: "), values })
    }

    /// Reads a JSON list of objects.
    pub fn open_list(path: &Path) -> Result<Vec<Self>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let list = parse_json(&Source::open(path)?).and_then(|json| match json {
            Value::Array(items) => items.into_iter().map(|item| Self::from_json(&name, item)).collect(),
            _ => Err(error!(Invalid, "not a JSON list")),
        });
        list.map_err(|error| error.in_file(path))
    }

    /// Fills in the keys that are not written at all from a JSON object.
    pub fn with_defaults(mut self, defaults: &str) -> Self {
        let defaults: Map<String, Value> =
            serde_json::from_str(defaults).expect("the defaults are a constant");
        for (key, value) in defaults {
            self.values.entry(key).or_insert(value);
        }
        self
    }

    pub fn open_if_present(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::open(path)).transpose()
    }

    /// The keys that start with `prefix`, without it. What no setting needs, such as a long list, becomes an
    /// empty list.
    pub fn from_metadata(metadata: &Metadata, prefix: &str) -> Self {
        let values = metadata.iter().filter_map(|(key, value)| {
            let key = key.strip_prefix(prefix)?;
            let json = match value {
                crate::Value::Array(Array::Bool(list)) if list.len() <= LONGEST_LIST => {
                    Some(list.clone().into())
                }
                crate::Value::Array(Array::I32(list)) if list.len() <= LONGEST_LIST => {
                    Some(list.clone().into())
                }
                crate::Value::Array(Array::U32(list)) if list.len() <= LONGEST_LIST => {
                    Some(list.clone().into())
                }
                scalar => (scalar.as_u64().map(Value::from))
                    .or_else(|| scalar.as_f64().filter(|number| number.is_finite()).map(Value::from))
                    .or_else(|| scalar.as_bool().map(Value::from))
                    .or_else(|| scalar.as_str().map(Value::from)),
            };
            Some((key.to_owned(), json.unwrap_or(Value::Array(Vec::new()))))
        });
        Self { prefix: prefix.to_owned(), values: values.collect() }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn is_list(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(Value::is_array)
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

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    /// A list of [`whole`](Self::whole) numbers, in which `true` counts as 1.
    pub fn wholes(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let whole = |item: &Value| {
            Some(u32::try_from(item.as_u64().or(item.as_bool().map(u64::from))?).ok()? as usize)
        };
        self.typed(key, "a list of whole numbers", |value| value.as_array()?.iter().map(whole).collect())
    }

    /// A number for each of `layers`, from a list or from one value for all.
    pub fn each_layer(&self, key: &str, layers: usize) -> Result<Option<Vec<usize>>> {
        if !self.is_list(key) {
            return Ok(self.whole(key)?.map(|value| vec![value; layers]));
        }
        let list = self.wholes(key)?.unwrap_or_default();
        ensure!(list.len() >= layers, Invalid, "{}{key} does not cover {layers} layers", self.prefix);
        Ok(Some(list[..layers].to_vec()))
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

    /// The error for a kind of model that is not one of those that are `known`.
    pub fn not_among<'a>(&self, key: &str, known: impl Iterator<Item = &'a str>) -> Error {
        let stated = Quoted(self.text(key).ok().flatten().unwrap_or_default());
        let known = known.collect::<Vec<_>>().join(", ");
        error!(Unsupported, "{}{key} = {stated} is not supported: Redpoll runs {known}", self.prefix)
    }

    /// Refuses `key` unless it is absent or has one of the `harmless` values.
    pub fn allow_only(&self, key: &str, harmless: &[Value]) -> Result<()> {
        let Some(value) = self.values.get(key).filter(|value| !value.is_null()) else { return Ok(()) };
        let same = |other: &Value| other == value || (other.is_number() && other.as_f64() == value.as_f64());
        if harmless.iter().any(same) { Ok(()) } else { Err(self.unsupported(key)) }
    }
}
