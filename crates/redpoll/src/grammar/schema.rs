//! Prepares a JSON Schema for llguidance.
//!
//! llguidance refuses most of what it cannot enforce. This refuses or mends the rest, and bounds the work.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{
    SPACE, cause,
    keywords::{self, APPLICATORS},
};
use crate::{Error, Result};

const MAX_BYTES: usize = 64 << 10;
/// The most subschemas, once every `$ref` is copied in and every choice multiplied out.
const MAX_EXPANDED: u64 = 200_000;
/// llguidance's work grows with the square of an object's properties and patterns, and with the cube of
/// its properties if it must count them. Objects can be merged, so these limit the whole schema.
pub const MAX_PROPERTIES: usize = 1000;
const MAX_COUNTED_PROPERTIES: usize = 128;
const MAX_PATTERN_PROPERTIES: usize = 64;

/// llguidance's formats allow the year 0, February 29 of any year, and a leap second in any minute.
const REAL_DATE: &str = concat!(
    r"^(?:[1-9]\d{3}-(?:0[13-9]|1\d|02-(?:[01]|2[0-8]))",
    r"|(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)-02-29)",
);
const REAL_TIME: &str = r"^(?:[\d-]{10}[tT])?\d\d:\d\d:[0-5]";

/// Stands for the float after 0, whose hundreds of digits would make a needlessly large grammar.
const SMALLEST: f64 = 1e-30;
/// llguidance holds bounds as floats and then as `i64`, so larger ones are rounded or overflow.
const LARGEST: f64 = ((1u64 << 53) - 1) as f64;

/// A schema that llguidance enforces in full, if it takes it.
pub struct Prepared {
    pub schema: Value,
    /// How many it has, with every `$ref` and choice expanded.
    pub subschemas: u64,
}

pub fn of_answer(text: &str) -> Result<Value> {
    Ok(prepare(parse(text)?)?.schema)
}

/// The schema of a tool's arguments, not yet [prepared](prepare). They are an object, with no others than
/// the listed ones unless the schema allows for them.
pub fn of_arguments(text: &str, is_strict: bool) -> Result<Value> {
    let mut schema = parse(text)?;
    if schema.insert("type".into(), json!("object")).is_some_and(|own| own != "object") && is_strict {
        return Err(Error::invalid("their `type` must be \"object\""));
    }
    let mut widening =
        APPLICATORS.iter().chain(&["additionalProperties", "patternProperties", "minProperties"]);
    let lists_required = |listed: &Value| keywords::required(&schema).all(|name| listed.get(name).is_some());
    if !widening.any(|&keyword| schema.contains_key(keyword))
        && schema.get("properties").is_some_and(lists_required)
    {
        schema.insert("additionalProperties".into(), json!(false));
    }
    if is_strict {
        // Its parts are prepared one by one, but only here can a fault be given its place in the whole.
        prepare(schema.clone())?;
    }
    Ok(schema.into())
}

fn parse(text: &str) -> Result<Map<String, Value>> {
    if text.len() > MAX_BYTES {
        return Err(Error::invalid(format!("it has {} bytes, and the limit is {MAX_BYTES}", text.len())));
    }
    match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(schema)) => Ok(schema),
        Ok(Value::Bool(true)) => Ok(Map::new()),
        Ok(_) => Err(Error::invalid("it is not a JSON object")),
        Err(error) => Err(Error::invalid(format!("it is not JSON: {error}"))),
    }
}

pub fn prepare(mut schema: Map<String, Value>) -> Result<Prepared> {
    // Under an old draft, llguidance would pass over newer keywords in silence.
    let draft = schema.shift_remove("$schema");
    let is_old = draft
        .as_ref()
        .and_then(Value::as_str)
        .is_some_and(|url| url.contains("/draft-0") || url.contains("2019"));
    let mut root = Value::Object(schema);
    let mut survey = Survey {
        root: &root,
        is_old,
        sizes: HashMap::new(),
        additions: Vec::new(),
        wide_bounds: Vec::new(),
        totals: Totals::default(),
    };
    let size = survey.visit(String::new())?;
    survey.totals.check()?;
    let Survey { additions, wide_bounds, .. } = survey;
    for pointer in wide_bounds {
        if let Some(bound) = root.pointer_mut(&pointer) {
            *bound = json!(bound.as_f64().map(|bound| LARGEST.copysign(bound)));
        }
    }
    for (pointer, addition) in additions {
        if let Some(Value::Object(schema)) = root.pointer_mut(&pointer)
            && let Value::Array(parts) = schema.entry("allOf").or_insert(json!([]))
        {
            parts.push(addition);
        }
    }
    // This replaces any options that came with the schema, which could turn checks off. With `\u`, an
    // additional property could spell the name of a listed one, and so escape that one's schema.
    root["x-guidance"] = json!({"whitespace_pattern": SPACE, "json_allowed_escapes": "nrbtf\\\""});
    Ok(Prepared { schema: root, subschemas: size.subschemas })
}

/// Lets a prepared schema of free text have `\u` escapes, which many models write in calls.
pub fn with_unicode_escapes(mut schema: Value) -> Value {
    let is_free =
        |keyword: &String| ["type", "minLength", "maxLength", "x-guidance"].contains(&keyword.as_str());
    if schema["type"] == "string" && schema.as_object().is_some_and(|schema| schema.keys().all(is_free)) {
        schema["x-guidance"] =
            json!({"whitespace_pattern": SPACE, "json_allow_general_unicode_escapes": true});
    }
    schema
}

/// How large a schema becomes as a list of alternatives.
#[derive(Clone, Copy)]
struct Size {
    alternatives: u64,
    subschemas: u64,
}

impl Size {
    const NONE: Self = Self { alternatives: 0, subschemas: 0 };
    const ONE: Self = Self { alternatives: 1, subschemas: 1 };

    fn or(self, other: Self) -> Self {
        Self {
            alternatives: self.alternatives + other.alternatives,
            subschemas: self.subschemas + other.subschemas,
        }
    }

    /// Each alternative of one is merged with a copy of each of the other.
    fn and(self, other: Self) -> Result<Self> {
        let subschemas = self.subschemas * other.alternatives + other.subschemas * self.alternatives;
        if subschemas > MAX_EXPANDED {
            return Err(Error::invalid(format!("it expands to more than {MAX_EXPANDED} subschemas")));
        }
        Ok(Self { alternatives: self.alternatives * other.alternatives, subschemas })
    }
}

/// What all the objects of a schema have.
#[derive(Default)]
struct Totals {
    properties: usize,
    patterns: usize,
    are_counted: bool,
}

impl Totals {
    fn add(&mut self, schema: &Map<String, Value>) {
        let len = |keyword| match schema.get(keyword) {
            Some(Value::Object(entries)) => entries.len(),
            Some(Value::Array(items)) => items.len(),
            _ => 0,
        };
        self.properties += len("properties").max(len("required"));
        self.patterns += len("patternProperties");
        self.are_counted |= schema.contains_key("minProperties") || schema.contains_key("maxProperties");
    }

    fn check(&self) -> Result<()> {
        let counted = if self.are_counted { self.properties } else { 0 };
        let limits = [
            (self.properties, MAX_PROPERTIES, "properties"),
            (counted, MAX_COUNTED_PROPERTIES, "properties along with `minProperties` or `maxProperties`"),
            (self.patterns, MAX_PATTERN_PROPERTIES, "patterns in `patternProperties`"),
        ];
        match limits.into_iter().find(|(count, limit, _)| count > limit) {
            Some((count, limit, what)) => {
                Err(Error::invalid(format!("it has {count} {what}, and the limit is {limit}")))
            }
            None => Ok(()),
        }
    }
}

/// A walk over every subschema that can be reached.
struct Survey<'a> {
    root: &'a Value,
    /// Its draft is before 2020-12.
    is_old: bool,
    /// By JSON pointer.
    sizes: HashMap<String, Size>,
    /// Stricter schemas to add, and where.
    additions: Vec<(String, Value)>,
    /// Where there are bounds to tighten to [`LARGEST`], such as those of a 64-bit integer.
    wide_bounds: Vec<String>,
    totals: Totals,
}

impl Survey<'_> {
    fn visit(&mut self, pointer: String) -> Result<Size> {
        let (None, Some(Value::Object(schema))) = (self.sizes.get(&pointer), self.root.pointer(&pointer))
        else {
            return Ok(self.sizes.get(&pointer).copied().unwrap_or(Size::ONE));
        };
        // A reference back to it is not copied in.
        self.sizes.insert(pointer.clone(), Size::ONE);
        self.totals.add(schema);
        let (mut own, mut parts) = (Size::ONE, Vec::new());
        for (keyword, value) in schema {
            if let Some(why) = self.objection(&pointer, schema, keyword, value) {
                return Err(Error::invalid(cause(format!("`{keyword}` at #{pointer} {why}"))));
            }
            let additions = reinforcements(schema, keyword, value);
            self.additions.extend(additions.into_iter().map(|addition| (pointer.clone(), addition)));
            match (keyword.as_str(), value) {
                ("$ref", Value::String(target)) => {
                    parts.push(self.visit(target[1..].trim_end_matches('/').into())?)
                }
                ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) if is_wide(value) => {
                    self.wide_bounds.push(format!("{pointer}/{keyword}"));
                }
                ("enum", Value::Array(values)) => {
                    parts.push(values.iter().fold(Size::NONE, |sum, _| sum.or(Size::ONE)))
                }
                ("allOf", _) => parts.extend(self.visit_members(&pointer, keyword, value)?),
                ("anyOf" | "oneOf", _) => {
                    parts.push(
                        self.visit_members(&pointer, keyword, value)?.into_iter().fold(Size::NONE, Size::or),
                    );
                }
                ("properties" | "patternProperties" | "prefixItems", _) | ("items", Value::Array(_)) => {
                    let members = self.visit_members(&pointer, keyword, value)?;
                    own.subschemas += members.iter().map(|size| size.subschemas).sum::<u64>();
                }
                ("items" | "additionalItems" | "additionalProperties", _) => {
                    own.subschemas += self.visit(format!("{pointer}/{keyword}"))?.subschemas;
                }
                _ => {}
            }
        }
        let size = parts.into_iter().try_fold(Size::ONE.and(own)?, Size::and)?;
        self.sizes.insert(pointer, size);
        Ok(size)
    }

    /// Visits the schemas in the list or object under `keyword`.
    fn visit_members(&mut self, pointer: &str, keyword: &str, members: &Value) -> Result<Vec<Size>> {
        let keys: Vec<_> = match members {
            Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
            Value::Object(entries) => {
                entries.keys().map(|key| key.replace('~', "~0").replace('/', "~1")).collect()
            }
            _ => Vec::new(),
        };
        keys.iter().map(|key| self.visit(format!("{pointer}/{keyword}/{key}"))).collect()
    }

    /// Why llguidance would take this keyword, and yet allow output that breaks it.
    fn objection(
        &self,
        pointer: &str,
        schema: &Map<String, Value>,
        keyword: &str,
        value: &Value,
    ) -> Option<&'static str> {
        let is_divided = || APPLICATORS.iter().any(|&applicator| schema.contains_key(applicator));
        let required = || schema.get("required").and_then(Value::as_array).map_or(0, Vec::len) as u64;
        match (keyword, value) {
            // llguidance reads a pointer without its escapes, and from the root whatever an `$id` says.
            ("$ref", Value::String(target)) => match target.strip_prefix('#') {
                Some(path)
                    if !path.contains(['~', '%'])
                        && (path.is_empty() || self.root.pointer(path).is_some()) =>
                {
                    self.is_under_id(pointer).then_some("is inside a subschema with its own `$id`")
                }
                _ => Some("must point into the schema itself, as in \"#/$defs/name\", with no escapes"),
            },
            ("minProperties", _) if value.as_u64() > Some(required().max(1)) => {
                Some("is above both 1 and the number of required properties, so a key could be repeated")
            }
            ("prefixItems", _)
                if self.is_old
                    || schema.contains_key("additionalItems")
                    || schema.get("items").is_some_and(Value::is_array) =>
            {
                Some("is mixed with a draft from before 2020-12")
            }
            ("additionalItems", _) if is_divided() => {
                Some("is in the form of an old draft, beside `$ref`, `enum` or a combination of schemas")
            }
            ("const" | "enum", _) => unwritable(value),
            ("minimum" | "exclusiveMinimum", _) if value.as_f64() > Some(LARGEST) => Some("is beyond 2^53"),
            ("maximum" | "exclusiveMaximum", _) if value.as_f64().is_some_and(|bound| bound < -LARGEST) => {
                Some("is beyond -2^53")
            }
            _ => None,
        }
    }

    fn is_under_id(&self, pointer: &str) -> bool {
        let ends =
            pointer.match_indices('/').map(|(end, _)| end).chain([pointer.len()]).filter(|&end| end > 0);
        let mut ids = ends.filter_map(|end| self.root.pointer(&pointer[..end])?.get("$id")?.as_str());
        ids.any(|id| !id.starts_with('#'))
    }
}

/// What llguidance needs besides this keyword, to enforce it.
fn reinforcements(schema: &Map<String, Value>, keyword: &str, value: &Value) -> Vec<Value> {
    let patterns = |patterns: &[&str]| patterns.iter().map(|pattern| json!({"pattern": pattern})).collect();
    // Between 0 and 0.5, it allows 0 itself. Moving the bound to the next float mends that, and
    // also keeps out the long decimals that would round to it.
    let beyond = |inclusive: &str, sign: f64| {
        let bound = if *value == true { schema.get(inclusive) } else { Some(value) };
        let moved = |bound: f64| if bound == 0.0 { SMALLEST } else { (sign * bound).next_up() };
        bound
            .filter(|bound| !is_wide(bound))
            .and_then(Value::as_f64)
            .map(|bound| json!({keyword: sign * moved(bound)}))
            .into_iter()
            .collect()
    };
    match (keyword, value.as_str()) {
        ("format", Some("date")) => patterns(&[REAL_DATE]),
        ("format", Some("time")) => patterns(&[REAL_TIME]),
        ("format", Some("date-time")) => patterns(&[REAL_DATE, REAL_TIME]),
        ("exclusiveMinimum", _) => beyond("minimum", 1.0),
        ("exclusiveMaximum", _) => beyond("maximum", -1.0),
        _ => Vec::new(),
    }
}

fn is_wide(bound: &Value) -> bool {
    bound.as_f64().is_some_and(|bound| bound.abs() > LARGEST)
}

/// Why llguidance would write something else for this constant. It holds numbers as floats, and drops
/// the characters that need `\u`.
fn unwritable(value: &Value) -> Option<&'static str> {
    let in_text = |text: &str| {
        let needs_number = |c: char| c.is_ascii_control() && !"\n\r\t\u{8}\u{c}".contains(c);
        text.contains(needs_number).then_some("has a control character that only `\\u` can write")
    };
    match value {
        Value::Number(number) => {
            number.as_i128().filter(|integer| integer.abs() > 1 << 53).map(|_| "has an integer beyond 2^53")
        }
        Value::String(text) => in_text(text),
        Value::Array(items) => items.iter().find_map(unwritable),
        Value::Object(entries) => {
            entries.iter().find_map(|(key, value)| in_text(key).or_else(|| unwritable(value)))
        }
        _ => None,
    }
}
