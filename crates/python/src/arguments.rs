//! Python values, as the engine takes them.

use pyo3::{
    prelude::*,
    types::{PyBool, PyBytes, PyFloat, PyInt, PyMapping, PyString},
};
use redpoll::{GenerateOptions, Message, Prompt};
use serde_json::{Number, Value};

use crate::error::invalid;

/// Deeper than any schema, and shallow enough for the stack when a list contains itself.
const MAX_DEPTH: usize = 100;

/// Prompts, messages and options go to the engine as JSON, so that it alone knows their names.
pub struct Json(pub Value);

impl Json {
    pub fn messages(&self) -> redpoll::Result<Vec<Message>> {
        Prompt::messages_from_json(&self.0)
    }

    pub fn generate_options(&self) -> redpoll::Result<GenerateOptions> {
        GenerateOptions::default().with_json(&self.0)
    }
}

impl FromPyObject<'_, '_> for Json {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        to_json(&object, MAX_DEPTH).map(Self)
    }
}

fn to_json(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    let Some(depth) = depth.checked_sub(1) else {
        return Err(invalid(format!("an argument is nested more than {MAX_DEPTH} deep")));
    };
    if object.is_none() {
        Ok(Value::Null)
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Ok(flag.is_true().into())
    } else if let Ok(text) = object.cast::<PyString>() {
        Ok(text.to_str().map_err(invalid)?.into())
    } else if object.is_instance_of::<PyInt>() {
        let number = object.extract::<i128>().ok().and_then(Number::from_i128);
        number.map(Value::Number).ok_or_else(|| invalid(format!("{object} does not fit in 64 bits")))
    } else if let Ok(float) = object.cast::<PyFloat>() {
        // JSON has no infinity, but these limits become it again as `f32`. A bias of −∞ is a ban.
        let number = Number::from_f64(float.value().clamp(f64::MIN, f64::MAX));
        number.map(Value::Number).ok_or_else(|| invalid("an argument is NaN"))
    } else if let Ok(mapping) = object.cast::<PyMapping>() {
        let entry = |item: Bound<'_, PyAny>| {
            let key = item.get_item(0)?.str()?.to_str().map_err(invalid)?.to_owned();
            Ok((key, to_json(&item.get_item(1)?, depth)?))
        };
        mapping.items()?.iter().map(entry).collect::<PyResult<_>>().map(Value::Object)
    } else if object.hasattr("tolist")? {
        // NumPy's arrays and scalars.
        to_json(&object.call_method0("tolist")?, depth)
    } else if let (Ok(items), false) = (object.try_iter(), object.is_instance_of::<PyBytes>()) {
        items.map(|item| to_json(&item?, depth)).collect()
    } else {
        Err(invalid(format!("an argument cannot be of type {}", object.get_type().name()?)))
    }
}

/// Refuses a negative count by name, where PyO3 would raise a bare `OverflowError`.
pub fn count<T: TryFrom<i128>>(name: &str, value: i128) -> PyResult<T> {
    value.try_into().map_err(|_| invalid(format!("{name} cannot be {value}")))
}

pub fn token_ids(tokens: Vec<i128>) -> PyResult<Vec<u32>> {
    tokens.into_iter().map(|token| count("a token", token)).collect()
}
