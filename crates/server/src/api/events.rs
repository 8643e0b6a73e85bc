//! The text of a streamed reply: server-sent events, or lines of JSON.

use serde::Serialize;

use super::to_json;

/// Events that are ready to be sent.
pub struct Events(Option<String>);

/// An event whose object repeats its name.
#[derive(Serialize)]
struct Named<'a, T> {
    #[serde(rename = "type")]
    name: &'a str,
    #[serde(flatten)]
    fields: T,
}

impl Events {
    pub fn new() -> Self {
        Self(Some(String::new()))
    }

    /// Drops what is written. With it, a dialect builds a whole reply by the code that streams one.
    pub fn unsent() -> Self {
        Self(None)
    }

    pub fn data(&mut self, data: &impl Serialize) {
        self.raw("data: ");
        self.line(data);
        self.raw("\n");
    }

    pub fn named(&mut self, name: &str, fields: impl Serialize) {
        self.raw("event: ");
        self.raw(name);
        self.raw("\n");
        self.data(&Named { name, fields });
    }

    /// JSON lets some of Unicode's line ends through, and some clients split lines at them.
    pub fn line(&mut self, data: &impl Serialize) {
        let Some(text) = &mut self.0 else { return };
        for character in to_json(data).chars() {
            match character {
                '\u{85}' => text.push_str("\\u0085"),
                '\u{2028}' => text.push_str("\\u2028"),
                '\u{2029}' => text.push_str("\\u2029"),
                _ => text.push(character),
            }
        }
        text.push('\n');
    }

    pub fn raw(&mut self, raw: &str) {
        if let Some(text) = &mut self.0 {
            text.push_str(raw);
        }
    }

    pub fn into_text(self) -> String {
        self.0.unwrap_or_default()
    }
}
