//! The Python functions that `transformers` adds to Jinja.

use minijinja::{Error, ErrorKind, Value, value::Kwargs};

fn invalid(error: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, error.to_string())
}

pub fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
}

/// `json.dumps`, with `ensure_ascii` off unless asked for. Jinja's own filter escapes HTML and sorts keys.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson's separators must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let mut text = Layout { indent, comma, colon }.write(&json, 0);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        let escape =
            |unit| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        text = text.encode_utf16().map(escape).collect();
    }
    options.assert_all_used()?;
    Ok(text)
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn write(&self, json: &serde_json::Value, depth: usize) -> String {
        let (open, close, items): (_, _, Vec<String>) = match json {
            serde_json::Value::Array(items) if !items.is_empty() => {
                ('[', ']', items.iter().map(|item| self.write(item, depth + 1)).collect())
            }
            serde_json::Value::Object(entries) if !entries.is_empty() => {
                let entry = |(key, value): (&String, _)| {
                    format!("{}{}{}", serde_json::json!(key), self.colon, self.write(value, depth + 1))
                };
                ('{', '}', entries.iter().map(entry).collect())
            }
            _ => return json.to_string(),
        };
        let line =
            |depth| self.indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        let (inner, outer) = (line(depth + 1), line(depth));
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.comma)))
    }
}
