//! Rules for calls, from a model's [`CallSyntax`] and the tools' schemas.

use redpoll_text::{CallSyntax, Mark, Pairs, Piece, Signature, TextMarks, ValueKind};
use serde_json::{Value, json};

use super::{
    SPACE,
    keywords::{self, Schema},
    lark::{literal, one_of},
    schema::{self, MAX_PROPERTIES},
    values::{Members, Shared, Values, in_any_order},
};
use crate::{Error, Result, Tool};

/// The white space between two words of a mark.
const MARK_SPACE: &str = r" |\n{1,2}[ \t]{0,32}";
/// A union is searched this far for a string.
const MAX_BRANCHES: usize = 64;

/// What calls a reply may hold.
#[derive(Clone)]
pub(crate) struct Calls {
    pub tools: Vec<Tool>,
    pub syntax: CallSyntax,
    pub is_parallel: bool,
}

impl Calls {
    /// The rule for a turn's calls. What it takes to read them is added to `signatures`.
    pub(super) fn rule(&self, shared: &mut Shared, signatures: &mut Vec<Signature>) -> Result<String> {
        shared.is_python = self.syntax.pairs.is_some();
        for (name, body) in [
            ("SPACE", format!("/{SPACE}/")),
            ("MARK_SPACE", format!("/{MARK_SPACE}/")),
            ("COMMA", r#"SPACE? "," SPACE?"#.into()),
            ("COLON", r#"SPACE? ":" SPACE?"#.into()),
            ("OPEN_OBJECT", r#""{" SPACE?"#.into()),
            ("CLOSE_OBJECT", r#"SPACE? "}""#.into()),
            ("OPEN_LIST", r#""[" SPACE?"#.into()),
            ("CLOSE_LIST", r#"SPACE? "]""#.into()),
        ] {
            shared.lark.define(name, &body);
        }
        let mut alternatives = Vec::new();
        for tool in &self.tools {
            let mut signature = Signature { name: tool.name.clone(), ..Signature::default() };
            let root = schema::of_arguments(&tool.parameters, tool.strict)?;
            let mut values = Values::new(shared, &root, tool.strict);
            let arguments = match &self.syntax.pairs {
                Some(pairs) => PairRules { values, pairs }.arguments(&mut signature)?,
                None => values.value(&root)?,
            };
            let name = format!("{} {}", literal(&tool.name), spelled(&self.syntax.after_name));
            alternatives.push(format!("{} {arguments}", shared.lark.terminal(&name)));
            signatures.push(signature);
        }
        let lark = &mut shared.lark;
        let call = lark.rule(&alternatives.join(" | "));
        let mut frames = Vec::new();
        for frame in &self.syntax.frames {
            let between = frame.between.as_ref().filter(|_| self.is_parallel);
            // White space must not commit the model to another call: it may be about to end its turn.
            let closer = match (frame.closer.is_blank(), between) {
                (true, None) => String::new(),
                (true, Some(_)) => "GAP?".into(),
                (false, None) => lark.terminal(&format!("MARK_SPACE? {}", without_last_gap(&frame.closer))),
                (false, Some(_)) => {
                    lark.terminal(&format!("MARK_SPACE? {} GAP?", without_last_gap(&frame.closer)))
                }
            };
            let between = between.map(|mark| lark.terminal(&format!("MARK_SPACE? {}", spelled(mark))));
            let more = between.map(|between| format!("({between} {call})*")).unwrap_or_default();
            frames.push(format!("{} {call} {more} {closer}", lark.terminal(&spelled(&frame.opener))));
        }
        Ok(lark.rule(&frames.join(" | ")))
    }
}

/// A mark, as part of a terminal.
fn spelled(mark: &Mark) -> String {
    one_of(mark.spellings().iter().map(|pieces| sequence(pieces)))
}

fn without_last_gap(mark: &Mark) -> String {
    one_of(
        mark.spellings().iter().map(|pieces| sequence(pieces.strip_suffix(&[Piece::Gap]).unwrap_or(pieces))),
    )
}

fn sequence(pieces: &[Piece]) -> String {
    let spell = |piece: &Piece| match piece {
        Piece::Word(word) => literal(word),
        Piece::Gap => "MARK_SPACE?".into(),
        Piece::Id => "/[A-Za-z0-9_-]{1,40}/".into(),
    };
    if pieces.is_empty() { literal("") } else { pieces.iter().map(spell).collect::<Vec<_>>().join(" ") }
}

/// Writes the rules of one tool whose arguments come as [`Pairs`].
struct PairRules<'a> {
    values: Values<'a>,
    pairs: &'a Pairs,
}

/// The strings that a value with no quotes can be, and the other types that it may spell.
struct Text {
    /// `None` for any.
    choices: Option<Vec<String>>,
    other_types: Vec<&'static str>,
}

impl PairRules<'_> {
    fn arguments(&mut self, signature: &mut Signature) -> Result<String> {
        let schema = self.root()?;
        let members = Members::of(&schema);
        let mut listed = Vec::new();
        for &(name, schema) in &members.listed {
            let (rule, kind) = self.pair(&literal(name), schema)?;
            signature.kinds.insert(name.into(), kind);
            listed.push(rule);
        }
        let mut other = None;
        if let Some(schema) = members.others {
            let mut key = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/".to_owned();
            if !members.names.is_empty() {
                key = format!("({key} & ~{})", one_of(members.names.iter().map(|name| literal(name))));
            }
            let (rule, kind) = self.pair(&key, schema)?;
            signature.other_kind = kind;
            other = Some(rule);
        }
        let separator = self.optional(&self.pairs.separator);
        Ok(in_any_order(&mut self.values.shared.lark, &listed, members.required, other, &separator, "\"\""))
    }

    /// The schema of the arguments, as one that has only [`Members`] whose names can be written.
    fn root(&self) -> Result<Schema> {
        let values = &self.values;
        let mut schema = keywords::limits(values.root, values.is_strict);
        schema.shift_remove("type");
        let mut schema = values.resolve(&schema.into());
        if values.is_strict && !values.has_only_members(&schema) {
            return Err(Error::invalid(
                "this model writes arguments one by one, so their object can have only `properties`, \
                 `additionalProperties` and up to 64 `required`",
            ));
        }
        schema = keywords::shape(&schema);
        let names = Members::of(&schema).names;
        match names.iter().find(|name| !self.pairs.can_write(name)) {
            Some(name) if values.is_strict => {
                Err(Error::invalid(format!("this model cannot write the name {name:?}")))
            }
            None if names.len() <= MAX_PROPERTIES => Ok(schema),
            _ => Ok(Schema::new()),
        }
    }

    fn pair(&mut self, key: &str, schema: &Value) -> Result<(String, ValueKind)> {
        let pairs = self.pairs;
        let text = pairs.text.as_ref().and_then(|marks| Some((marks, self.text(schema, marks)?)));
        let before = text.as_ref().map_or(&pairs.before_value, |(marks, _)| &marks.start);
        // White space after the mark of a text is part of the text.
        let before = if text.is_some() { without_last_gap(before) } else { spelled(before) };
        let head = format!("MARK_SPACE? {} {key} {before}", spelled(&pairs.before_key));
        let head = self.values.shared.lark.terminal(&head);
        let Some((marks, Text { choices, other_types })) = text else {
            let value = self.values.value(schema)?;
            return Ok((format!("{head} {value} {}", self.optional(&pairs.after_value)), ValueKind::Literal));
        };
        let lark = &mut self.values.shared.lark;
        let value = match choices {
            None => lark.text_until(&marks.end),
            Some(choices) => {
                let choices = one_of(choices.iter().map(|choice| literal(choice)));
                let [first, last, end] =
                    [&marks.first_pad, &marks.last_pad, &marks.end].map(|text| literal(text));
                lark.terminal(&format!("{first}? {choices} {last}? {end}"))
            }
        };
        Ok((format!("{head} {value}"), ValueKind::Text(other_types)))
    }

    /// The terminal of a mark, or nothing if it is blank.
    fn optional(&mut self, mark: &Mark) -> String {
        if mark.is_blank() {
            return String::new();
        }
        self.values.shared.lark.terminal(&format!("MARK_SPACE? {}", without_last_gap(mark)))
    }

    /// `None` if the value is no string, or if only as JSON can it be held to a strict tool's schema.
    fn text(&self, schema: &Value, marks: &TextMarks) -> Option<Text> {
        let (mut choices, mut other_types, mut is_free) = (Vec::new(), Vec::new(), false);
        let mut has_limits = false;
        for branch in self.branches(schema)? {
            let types = keywords::types(&branch)?;
            if let Some(listed) = keywords::choices(&branch) {
                for choice in listed {
                    match choice {
                        Value::Null if types.contains(&"null") => other_types.push("null"),
                        Value::String(text) if types.contains(&"string") => choices.push(text.clone()),
                        _ => return None,
                    }
                }
            } else {
                is_free |= types.contains(&"string");
                has_limits |= branch.keys().any(|keyword| keyword != "type");
                other_types.extend(types.into_iter().filter(|&name| name != "string"));
            }
        }
        if is_free {
            return (!has_limits || !self.values.is_strict).then_some(Text { choices: None, other_types });
        }
        let is_plain = |choice: &String| choice == choice.trim() && !choice.contains(&marks.end);
        if choices.is_empty()
            || !choices.iter().all(is_plain)
            || other_types.iter().any(|&name| name != "null")
        {
            return None;
        }
        if !other_types.is_empty() {
            choices.extend(["null", "None"].map(String::from));
        }
        Some(Text { choices: Some(choices), other_types })
    }

    /// The schemas of which `schema` is the union. `None` if there are too many.
    fn branches(&self, schema: &Value) -> Option<Vec<Schema>> {
        let (mut pending, mut branches) = (vec![schema.clone()], Vec::new());
        for _ in 0..MAX_BRANCHES {
            let Some(next) = pending.pop() else { return Some(branches) };
            let mut next = self.values.resolve(Some(&next).filter(|next| **next != json!(false))?);
            match next.get_mut("anyOf").map(Value::take) {
                Some(Value::Array(parts)) if next.len() == 1 => pending.extend(parts),
                _ => branches.push(next),
            }
        }
        None
    }
}
