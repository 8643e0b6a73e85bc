//! JSON values, and Python's spelling of them.

use serde_json::Value;

/// Turns a value into JSON while it streams. JSON passes unchanged.
#[derive(Clone, Debug, Default)]
pub struct ValueReader {
    depth: usize,
    /// The one that opened the string that is being read.
    quote: Option<char>,
    is_escaped: bool,
    /// Within `True`, `False` or `None`, whose JSON has been written.
    is_in_constant: bool,
}

impl ValueReader {
    /// Whether a string, list or object has yet to close.
    pub fn is_open(&self) -> bool {
        self.depth > 0 || self.quote.is_some()
    }

    /// Takes a character, and adds what it stands for to `json`.
    pub fn push(&mut self, character: char, json: &mut String) {
        match self.quote {
            Some(quote) => self.push_in_string(character, quote, json),
            None => self.push_between_strings(character, json),
        }
    }

    fn push_in_string(&mut self, character: char, quote: char, json: &mut String) {
        match character {
            _ if self.is_escaped => {
                self.is_escaped = false;
                json.extend((character != '\'').then_some('\\'));
                json.push(character);
            }
            '\\' => self.is_escaped = true,
            _ if character == quote => {
                self.quote = None;
                json.push('"');
            }
            '"' | '\0'..' ' => push_escaped(character.encode_utf8(&mut [0; 4]), json),
            _ => json.push(character),
        }
    }

    fn push_between_strings(&mut self, character: char, json: &mut String) {
        self.is_in_constant &= character.is_ascii_lowercase();
        let constant = match character {
            _ if self.is_in_constant => return,
            'T' => "true",
            'F' => "false",
            'N' => "null",
            _ => "",
        };
        if !constant.is_empty() {
            self.is_in_constant = true;
            return json.push_str(constant);
        }
        match character {
            '"' | '\'' => self.quote = Some(character),
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        json.push(if character == '\'' { '"' } else { character });
    }
}

/// Adds `text` as the inside of a JSON string.
pub fn push_escaped(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// JSON as Python's `json.dumps` spaces it, which is how models have seen most of it.
pub fn spaced_json(value: &Value) -> String {
    spaced(value, &Value::to_string)
}

pub fn python(value: &Value) -> String {
    spaced(value, &|scalar| match scalar {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        _ => scalar.to_string(),
    })
}

fn spaced(value: &Value, scalar: &dyn Fn(&Value) -> String) -> String {
    match value {
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spaced(item, scalar)).collect();
            format!("[{}]", items.join(", "))
        }
        Value::Object(entries) => {
            let entry = |(key, item): (&String, _)| {
                format!("{}: {}", Value::from(key.as_str()), spaced(item, scalar))
            };
            format!("{{{}}}", entries.iter().map(entry).collect::<Vec<_>>().join(", "))
        }
        _ => scalar(value),
    }
}
