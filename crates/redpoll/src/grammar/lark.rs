//! Writes a grammar in llguidance's dialect of Lark.

use std::{collections::HashMap, fmt::Write};

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

/// Rules and terminals under generated names. Equal ones are defined once.
#[derive(Default)]
pub struct Lark {
    text: String,
    count: usize,
    names_by_body: HashMap<String, String>,
    /// Those that llguidance's own compiler turns into rules.
    schemas: Vec<GrammarWithLexer>,
}

impl Lark {
    /// A name for a rule that is [defined](Self::define) later, so that it can refer to itself.
    pub fn declare(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        _ = writeln!(self.text, "{name}: {body}");
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.named("r", "", body)
    }

    /// Text that the lexer takes in one piece, and as far as it can.
    pub fn terminal(&mut self, body: &str) -> String {
        self.named("T", "", body)
    }

    /// Any text, up to and with the first `end`.
    pub fn text_until(&mut self, end: &str) -> String {
        self.named("r", "[lazy]", &format!("/(?s:.*)/ {}", literal(end)))
    }

    /// JSON under a schema that has been prepared for llguidance.
    pub fn json(&mut self, schema: Value) -> String {
        let name = format!("json{}", self.schemas.len());
        let rule = self.rule(&format!("@{name}"));
        self.schemas
            .push(GrammarWithLexer { name: Some(name), ..GrammarWithLexer::from_json_schema(schema) });
        rule
    }

    pub fn finish(mut self) -> TopLevelGrammar {
        self.schemas.insert(0, GrammarWithLexer::from_lark(self.text));
        TopLevelGrammar { grammars: self.schemas, max_tokens: None }
    }

    fn named(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        let key = [prefix, attributes, body].concat();
        if let Some(name) = self.names_by_body.get(&key) {
            return name.clone();
        }
        self.count += 1;
        let name = format!("{prefix}{}", self.count);
        self.define(&format!("{name}{attributes}"), body);
        self.names_by_body.insert(key, name.clone());
        name
    }
}

/// Exactly `text`.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// Any of `alternatives`.
pub fn one_of(alternatives: impl IntoIterator<Item = String>) -> String {
    format!("({})", alternatives.into_iter().collect::<Vec<_>>().join(" | "))
}
