//! Rules for the values of a tool's arguments.
//!
//! llguidance writes properties in the schema's order, and knows only JSON. So objects, lists and unions
//! get rules here, and llguidance compiles what is left: strings, numbers, and whatever is rarer.

use std::collections::{HashMap, HashSet};

use llguidance::api::{GrammarInit, GrammarWithLexer, ParserLimits, TopLevelGrammar};
use serde_json::{Value, json};

use super::{
    keywords::{self, APPLICATORS, OF_ARRAYS, OF_NUMBERS, OF_OBJECTS, OF_STRINGS, Schema, UNENFORCEABLE},
    lark::{Lark, literal, one_of},
    schema::{self, MAX_PROPERTIES},
};
use crate::{Error, Result};

/// The bits of a rule's parameter, each of which says that a property has been written.
const TRACKED_PROPERTIES: usize = 64;
/// Longer lists are left to llguidance.
const MAX_COUNTED_ITEMS: u64 = 1000;
/// A longer chain of references that add nothing is taken for a loop.
const MAX_HOPS: usize = 32;
/// For all the parts that llguidance compiles: their subschemas, and an eighth of their bytes.
const MAX_WORK: u64 = 500_000;

const JSON_STRING: &str = r#"/"([^"\\\x00-\x1F\x7F]|\\[nrbtf\\"])*"/"#;
/// Some templates show a string's line breaks as they are, so their models write them that way.
const PYTHON_STRING: &str = r#"/'([^'\\\x00-\x08\x0B-\x1F\x7F]|\\[nrbtf\\"'])*'/"#;

/// What the tools of one grammar share.
#[derive(Default)]
pub struct Shared {
    pub lark: Lark,
    /// Whether Python's spellings are allowed too.
    pub is_python: bool,
    /// Whether tools that are not strict are held to their [shapes](keywords::shape) alone.
    is_lax: bool,
    /// The rules of the parts that llguidance has been given, by their text and strictness.
    parts: HashMap<(String, bool), Option<String>>,
    work: u64,
    any: Option<String>,
}

impl Shared {
    pub fn new(is_lax: bool) -> Self {
        Self { is_lax, ..Self::default() }
    }
}

/// Writes the rules of one tool.
pub struct Values<'a> {
    pub shared: &'a mut Shared,
    pub root: &'a Value,
    pub is_strict: bool,
    /// The rules of the subschemas that references lead to.
    references: HashMap<String, String>,
}

/// An object's properties.
pub struct Members<'a> {
    /// The required ones come first.
    pub listed: Vec<(&'a str, &'a Value)>,
    pub required: usize,
    /// Every name that the schema gives, even to forbid it.
    pub names: Vec<&'a str>,
    /// The schema of properties with other names, if they are allowed.
    pub others: Option<&'a Value>,
}

impl<'a> Members<'a> {
    pub fn of(schema: &'a Schema) -> Self {
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let properties = schema.get("properties").and_then(Value::as_object);
        let required = keywords::required(schema).collect::<Vec<_>>();
        let mut names = required.clone();
        names.extend(properties.into_iter().flat_map(|properties| properties.keys().map(String::as_str)));
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(*name));
        let schema_of = |name: &str| properties.and_then(|properties| properties.get(name)).unwrap_or(others);
        let required = required.into_iter().collect::<HashSet<_>>().len();
        let mut listed: Vec<_> = names.iter().map(|&name| (name, schema_of(name))).collect();
        listed.extract_if(required.., |(_, schema)| **schema == false).for_each(drop);
        Self { listed, required, names, others: Some(others).filter(|others| **others != false) }
    }

    /// Whether [`in_any_order`] can make sure that all the required ones are there.
    pub fn can_be_tracked(&self) -> bool {
        self.required <= TRACKED_PROPERTIES
    }
}

impl<'a> Values<'a> {
    pub fn new(shared: &'a mut Shared, root: &'a Value, is_strict: bool) -> Self {
        Self { shared, root, is_strict, references: HashMap::new() }
    }

    /// The limits of `schema`, or of the one that it only points to or wraps.
    pub fn resolve(&self, schema: &Value) -> Schema {
        let mut limits = keywords::limits(schema, self.is_strict);
        for _ in 0..MAX_HOPS {
            let inner = match limits.iter().next().filter(|_| limits.len() == 1) {
                Some((keyword, reference)) if keyword == "$ref" => keywords::target(self.root, reference),
                Some((keyword, Value::Array(parts))) if keyword.ends_with("Of") && parts.len() == 1 => {
                    parts.first()
                }
                _ => None,
            };
            let Some(inner) = inner.filter(|inner| inner.is_object()) else { break };
            limits = keywords::limits(inner, self.is_strict);
        }
        limits
    }

    /// The rule for a value under `schema`.
    pub fn value(&mut self, schema: &Value) -> Result<String> {
        if *schema == false {
            return self.part(&Schema::from_iter([("enum".into(), json!([]))]));
        }
        // Only a reference can lead back to a subschema, or to one subschema from many places.
        let text = schema.to_string();
        if !text.contains("\"$ref\"") {
            return self.under(&self.resolve(schema));
        }
        let key = Value::from(keywords::limits(schema, self.is_strict)).to_string();
        if let Some(name) = self.references.get(&key) {
            return Ok(name.clone());
        }
        let name = self.shared.lark.declare();
        self.references.insert(key, name.clone());
        let body = self.under(&self.resolve(schema))?;
        self.shared.lark.define(&name, &body);
        Ok(name)
    }

    fn under(&mut self, schema: &Schema) -> Result<String> {
        if schema.is_empty() {
            return self.any();
        }
        let branches = schema.get("anyOf").and_then(Value::as_array).filter(|branches| branches.len() > 1);
        let is_compound =
            APPLICATORS.iter().chain(&UNENFORCEABLE).any(|&keyword| schema.contains_key(keyword));
        let alternatives: Vec<_> = match (branches, keywords::types(schema)) {
            (Some(branches), _) if schema.len() == 1 => {
                branches.iter().map(|branch| self.value(branch)).collect::<Result<_>>()?
            }
            (_, Some(types)) if !is_compound => {
                types.into_iter().map(|name| self.of_type(name, schema)).collect::<Result<_>>()?
            }
            _ => [vec![self.part(schema)?], self.python_choices(schema)].concat(),
        };
        Ok(self.shared.lark.rule(&one_of(alternatives)))
    }

    fn any(&mut self) -> Result<String> {
        if let Some(name) = &self.shared.any {
            return Ok(name.clone());
        }
        let name = self.shared.lark.declare();
        self.shared.any = Some(name.clone());
        let types = keywords::TYPES.into_iter().filter(|&name| name != "integer");
        let alternatives =
            types.map(|name| self.of_type(name, &Schema::new())).collect::<Result<Vec<_>>>()?;
        self.shared.lark.define(&name, &one_of(alternatives));
        Ok(name)
    }

    fn of_type(&mut self, name: &str, schema: &Schema) -> Result<String> {
        let relevant: &[&str] = match name {
            "null" => return Ok(self.constants(&["null"], &["None"])),
            "boolean" => return Ok(self.constants(&["true", "false"], &["True", "False"])),
            "string" => &OF_STRINGS,
            "array" => &OF_ARRAYS,
            "object" => &OF_OBJECTS,
            _ => &OF_NUMBERS,
        };
        let mut own = schema.clone();
        own.retain(|keyword, _| relevant.contains(&keyword.as_str()));
        own.insert("type".into(), name.into());
        match name {
            "array" => self.array(&own),
            "object" => self.object(&own),
            "string" if own.len() == 1 && self.shared.is_python => {
                Ok(one_of([self.part(&own)?, self.shared.lark.terminal(PYTHON_STRING)]))
            }
            _ => self.part(&own),
        }
    }

    fn constants(&mut self, json: &[&str], python: &[&str]) -> String {
        let python = if self.shared.is_python { python } else { &[] };
        self.shared.lark.terminal(&one_of(json.iter().chain(python).map(|word| literal(word))))
    }

    /// Python's spellings of what an `enum` or a `const` lists.
    fn python_choices(&mut self, schema: &Schema) -> Vec<String> {
        let choices = keywords::choices(schema).filter(|_| self.shared.is_python).unwrap_or_default();
        let types = keywords::types(schema).unwrap_or_default();
        let spell = |choice: &Value| match choice {
            Value::String(text) if types.contains(&"string") => single_quoted(text),
            Value::Bool(flag) if types.contains(&"boolean") => {
                Some(literal(if *flag { "True" } else { "False" }))
            }
            Value::Null if types.contains(&"null") => Some(literal("None")),
            _ => None,
        };
        let spellings: Vec<_> = choices.iter().filter_map(spell).collect();
        if spellings.is_empty() { Vec::new() } else { vec![self.shared.lark.terminal(&one_of(spellings))] }
    }

    fn array(&mut self, schema: &Schema) -> Result<String> {
        let count = |keyword| schema.get(keyword).map(|count| count.as_u64().unwrap_or(u64::MAX));
        let (least, most) = (count("minItems").unwrap_or(0), count("maxItems"));
        let items = schema.get("items").unwrap_or(&Value::Bool(true));
        let is_usual = (items.is_object() || *items == true)
            && !schema.contains_key("prefixItems")
            && least <= MAX_COUNTED_ITEMS
            && most.is_none_or(|most| {
                (least.max(2)..=MAX_COUNTED_ITEMS).contains(&most) || (least <= 1 && most == 1)
            });
        if !is_usual {
            return self.part(schema);
        }
        let item = self.value(items)?;
        let more = match most.map(|most| most - 1) {
            Some(0) => String::new(),
            Some(most) => format!("(COMMA {item}){{{},{most}}}", least.saturating_sub(1)),
            None => format!("(COMMA {item}){{{},}}", least.saturating_sub(1)),
        };
        let optional = if least == 0 { "?" } else { "" };
        Ok(self.shared.lark.rule(&format!("OPEN_LIST ({item} {more}){optional} CLOSE_LIST")))
    }

    /// Whether [`Members`] says all that there is to say of an object under `schema`.
    pub fn has_only_members(&self, schema: &Schema) -> bool {
        *schema == keywords::shape(schema) && (Members::of(schema).can_be_tracked() || !self.is_strict)
    }

    fn object(&mut self, schema: &Schema) -> Result<String> {
        let members = Members::of(schema);
        if !self.has_only_members(schema) {
            return self.part(schema);
        } else if members.names.len() > MAX_PROPERTIES {
            return self.any_object();
        }
        let mut listed = Vec::new();
        for (name, schema) in &members.listed {
            let key = format!("{} COLON", one_of(self.spellings_of_key(name)));
            listed.push(format!("{} {}", self.shared.lark.terminal(&key), self.value(schema)?));
        }
        let mut other = None;
        if let Some(schema) = members.others {
            // With an escape, a key in single quotes could be another spelling of a listed one.
            let mut key = if self.shared.is_python {
                format!(r"({JSON_STRING} | /'[\w .-]*'/)")
            } else {
                JSON_STRING.into()
            };
            if !members.names.is_empty() {
                let taken = members.names.iter().flat_map(|name| self.spellings_of_key(name));
                key = format!("({key} & ~{})", one_of(taken));
            }
            other = Some(format!(
                "{} {}",
                self.shared.lark.terminal(&format!("{key} COLON")),
                self.value(schema)?
            ));
        }
        let inside =
            in_any_order(&mut self.shared.lark, &listed, members.required, other, "COMMA", "CLOSE_OBJECT");
        Ok(self.shared.lark.rule(&format!("OPEN_OBJECT {inside}")))
    }

    fn any_object(&mut self) -> Result<String> {
        self.of_type("object", &Schema::new())
    }

    fn spellings_of_key(&self, name: &str) -> Vec<String> {
        let json = literal(&Value::from(name).to_string());
        [Some(json), single_quoted(name).filter(|_| self.shared.is_python)].into_iter().flatten().collect()
    }

    /// Gives `schema` to llguidance. If the tool is not strict, it is loosened until llguidance takes it.
    fn part(&mut self, schema: &Schema) -> Result<String> {
        if let Some(rule) = self.try_part(schema)? {
            return Ok(rule);
        }
        let mut looser = schema.clone();
        looser.retain(|keyword, _| !["pattern", "multipleOf"].contains(&keyword.as_str()));
        match self.try_part(&looser)? {
            Some(rule) => Ok(rule),
            None => self.under(&keywords::shape(schema)),
        }
    }

    /// `None` if the tool is not strict, and llguidance cannot have `schema`.
    fn try_part(&mut self, schema: &Schema) -> Result<Option<String>> {
        let is_type_alone =
            schema.len() == 1 && schema.contains_key("type") && keywords::types(schema).is_some();
        let is_needed = self.is_strict || is_type_alone;
        let is_spent = self.shared.work > MAX_WORK && !is_type_alone;
        if !is_needed && (is_spent || self.shared.is_lax) {
            return Ok(None);
        } else if is_spent {
            return Err(Error::invalid(format!("they expand to more than {MAX_WORK} subschemas")));
        }
        let part = keywords::detached(self.root, schema, self.is_strict);
        let key = (Value::from(part.clone()).to_string(), is_needed);
        self.shared.work += key.0.len() as u64 / 8;
        if let Some(known) = self.shared.parts.get(&key) {
            return Ok(known.clone());
        }
        let prepared = match schema::prepare(part) {
            Err(error) if is_needed => return Err(error),
            prepared => prepared.ok(),
        };
        self.shared.work += prepared.as_ref().map_or(0, |prepared| prepared.subschemas);
        let usable = prepared
            .map(|prepared| schema::with_unicode_escapes(prepared.schema))
            .filter(|schema| is_needed || compiles(schema));
        let rule = usable.map(|schema| self.shared.lark.json(schema));
        self.shared.parts.insert(key, rule.clone());
        Ok(rule)
    }
}

fn compiles(schema: &Value) -> bool {
    let grammars = vec![GrammarWithLexer::from_json_schema(schema.clone())];
    let grammar = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None });
    grammar.to_internal(None, ParserLimits::default()).is_ok()
}

/// `text` as Python writes it, if it needs no escapes.
fn single_quoted(text: &str) -> Option<String> {
    let needs_escape = |character: char| character.is_control() || "'\\".contains(character);
    (!text.contains(needs_escape)).then(|| literal(&format!("'{text}'")))
}

/// A rule for the `listed` members in any order, and any number of `other` ones among them, with
/// `separator` between two and `end` after all. The first `required` must be there.
///
/// A parameter remembers which have been written, so that none of the first 64 can come twice.
pub fn in_any_order(
    lark: &mut Lark,
    listed: &[String],
    required: usize,
    other: Option<String>,
    separator: &str,
    end: &str,
) -> String {
    if listed.is_empty() {
        let others = other.map(|other| format!("({other} ({separator} {other})*)?")).unwrap_or_default();
        return lark.rule(&format!("{others} {end}"));
    }
    let rest = lark.declare();
    let (mut firsts, mut nexts) = (Vec::new(), Vec::new());
    for (bit, member) in listed.iter().chain(&other).enumerate() {
        if bit < listed.len().min(TRACKED_PROPERTIES) {
            firsts.push(format!("{member} {rest}::{:#x}", 1u64 << bit));
            nexts.push(format!("{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        } else {
            firsts.push(format!("{member} {rest}::0x0"));
            nexts.push(format!("{separator} {member} {rest}::_"));
        }
    }
    if required == 0 {
        firsts.push(end.into());
        nexts.push(end.into());
    } else {
        nexts.push(format!("{end} %if is_ones([0:{}])", required.min(TRACKED_PROPERTIES)));
    }
    lark.define(&format!("{rest}::_"), &nexts.join(" | "));
    lark.rule(&firsts.join(" | "))
}
