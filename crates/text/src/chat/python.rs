//! The Jinja environment of `transformers`, and the parts of Python that templates rely on.

use minijinja::{
    Environment, Error, ErrorKind, State, Value, escape_formatter,
    syntax::SyntaxConfig,
    value::{Kwargs, Tuple, ValueKind, from_args},
};

/// `tojson` refuses a value that is nested deeper or written longer.
const MAX_JSON_DEPTH: usize = 200;
const MAX_JSON_BYTES: usize = 256 << 20;

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(call_method);
    environment
        .set_formatter(|output, state, value| escape_formatter(output, state, &with_python_float(value)));
    environment.add_filter("string", |state: &State, value: &Value| {
        minijinja::filters::string(state, &with_python_float(value))
    });
    environment.add_filter("tojson", to_json);
    // MiniJinja can loop over none. Python cannot, and templates test `tools` that way.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // To Jinja, a sequence is whatever has a length and can be indexed.
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    Ok(environment)
}

/// The variable `fixed_unix_time` stops the clock, for a prompt that must be the same every day.
fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let now = match state.lookup("fixed_unix_time").and_then(|seconds| seconds.as_i64()) {
        Some(seconds) => {
            jiff::Timestamp::from_second(seconds).map_err(invalid)?.to_zoned(jiff::tz::TimeZone::UTC)
        }
        None => jiff::Zoned::now(),
    };
    jiff::fmt::strtime::format(format, &now).map_err(invalid)
}

fn invalid(error: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, error.to_string())
}

/// Adds to the methods that `minijinja-contrib` has.
fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from).to_vec()));
    match (value.as_str(), method) {
        (Some(text), "removeprefix" | "removesuffix" | "partition" | "rpartition") => {
            let (part,): (&str,) = from_args(arguments)?;
            Ok(match method {
                "removeprefix" => text.strip_prefix(part).unwrap_or(text).into(),
                "removesuffix" => text.strip_suffix(part).unwrap_or(text).into(),
                "partition" => triple(text.split_once(part).map_or([text, "", ""], |(a, b)| [a, part, b])),
                _ => triple(text.rsplit_once(part).map_or(["", "", text], |(a, b)| [a, part, b])),
            })
        }
        (Some(text), "rsplit") => {
            let (separator, splits): (&str, Option<i64>) = from_args(arguments)?;
            let count = splits
                .and_then(|splits| usize::try_from(splits).ok())
                .map_or(usize::MAX, |splits| splits + 1);
            let parts: Vec<_> = text.rsplitn(count, separator).collect();
            Ok(parts.into_iter().rev().collect())
        }
        (Some(text), "index") => {
            let (part,): (&str,) = from_args(arguments)?;
            let start = text.find(part).ok_or_else(|| invalid("substring not found"))?;
            Ok(text[..start].chars().count().into())
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (item,): (&Value,) = from_args(arguments)?;
            let index = value.try_iter()?.position(|other| other == *item);
            index.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// A float becomes the string that Python prints for it, such as `1e-07`. Other values stay.
fn with_python_float(value: &Value) -> Value {
    let is_float = value.is_number() && !value.is_integer();
    let Some(number) = is_float.then(|| f64::try_from(value.clone()).ok()).flatten() else {
        return value.clone();
    };
    // Rust's debug form turns to an exponent where Python does, but writes it with no sign or padding.
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}").into(),
        None => text.into(),
    }
}

/// `json.dumps`, with `ensure_ascii` off unless asked for. Jinja's own filter escapes HTML and sorts keys.
fn to_json(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let flag = |name| Ok::<_, Error>(options.get::<Option<Value>>(name)?.is_some_and(|flag| flag.is_true()));
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson's separators must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut writer = JsonWriter { text: String::new(), indent, comma, colon, sort_keys: flag("sort_keys")? };
    let ensure_ascii = flag("ensure_ascii")? || ensure_ascii.is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    writer.write(value, 0)?;
    if !ensure_ascii {
        return Ok(writer.text);
    }
    let escape = |unit| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    Ok(writer.text.encode_utf16().map(escape).collect())
}

struct JsonWriter {
    text: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl JsonWriter {
    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_JSON_DEPTH || self.text.len() > MAX_JSON_BYTES {
            return Err(invalid("tojson's value is too deep or too large"));
        }
        match value.kind() {
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => self.write_items(value, depth)?,
            ValueKind::Number => self.text += &with_python_float(value).to_string(),
            _ => self.text += &serde_json::to_string(value).map_err(invalid)?,
        }
        Ok(())
    }

    /// Writes a list, or a dictionary, whose items are its keys.
    fn write_items(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.comma;
            }
            self.start_line(depth + 1);
            if is_map {
                self.write(&item.to_string().into(), depth)?;
                self.text += &self.colon;
                self.write(&value.get_item(item)?, depth + 1)?;
            } else {
                self.write(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.start_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn start_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.text.push('\n');
            self.text += &" ".repeat(width * depth);
        }
    }
}
