//! What a schema's keywords ask for, and how to ask for less.

use serde_json::{Map, Value, json};

pub type Schema = Map<String, Value>;

pub const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];
pub const OF_STRINGS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
pub const OF_NUMBERS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
pub const OF_ARRAYS: [&str; 5] = ["items", "minItems", "maxItems", "prefixItems", "additionalItems"];
pub const OF_OBJECTS: [&str; 6] =
    ["properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"];
/// The keywords at which llguidance divides a schema into parts that it reads separately.
pub const APPLICATORS: [&str; 6] = ["const", "enum", "allOf", "anyOf", "oneOf", "$ref"];
pub const UNENFORCEABLE: [&str; 16] = [
    "not",
    "if",
    "then",
    "else",
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
const FORMATS: [&str; 10] =
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"];

/// The keywords of `schema` that limit a value: no annotations or definitions. Unless `is_strict`, they
/// are only those that stand a chance of being enforced.
pub fn limits(schema: &Value, is_strict: bool) -> Schema {
    let groups: [&[&str]; 7] =
        [&["type"], &OF_STRINGS, &OF_NUMBERS, &OF_ARRAYS, &OF_OBJECTS, &APPLICATORS, &UNENFORCEABLE];
    let mut limits = Schema::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        let is_limit = groups.iter().any(|group| group.contains(&keyword.as_str()));
        if is_limit && (is_strict || is_promising(keyword, value)) {
            let keyword = if keyword == "oneOf" && !is_strict { "anyOf" } else { keyword };
            limits.insert(keyword.into(), value.clone());
        }
    }
    limits
}

fn is_promising(keyword: &str, value: &Value) -> bool {
    match keyword {
        "format" => FORMATS.iter().any(|format| value == format),
        "multipleOf" => value.is_u64(),
        "minProperties" | "maxProperties" => false,
        _ => !UNENFORCEABLE.contains(&keyword),
    }
}

/// The types that `schema` names, or all. `None` if what it names are not types.
pub fn types(schema: &Schema) -> Option<Vec<&'static str>> {
    let known = |name: &Value| TYPES.into_iter().find(|known| name == known);
    match schema.get("type") {
        None => Some(TYPES.into_iter().filter(|&name| name != "integer").collect()),
        Some(Value::Array(names)) if !names.is_empty() => names.iter().map(known).collect(),
        Some(name) => Some(vec![known(name)?]),
    }
}

/// The names under `required`.
pub fn required(schema: &Schema) -> impl Iterator<Item = &str> {
    schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

/// The values of its `enum` or `const`, if it lists them and asks for nothing more but their type.
pub fn choices(schema: &Schema) -> Option<&[Value]> {
    let values = match schema.get("enum") {
        Some(values) => values.as_array()?,
        None => std::slice::from_ref(schema.get("const")?),
    };
    (schema.len() == 1 + usize::from(schema.contains_key("type"))).then_some(values)
}

/// Only the types and members of `schema`. It allows all that `schema` does, and can always be enforced.
pub fn shape(schema: &Schema) -> Schema {
    let is_kept = |keyword: &str, value: &Value| match keyword {
        "type" => types(schema).is_some(),
        "properties" => value.is_object(),
        "required" => value.is_array(),
        "additionalProperties" => !schema.contains_key("patternProperties"),
        "items" => value.is_object() && !schema.contains_key("prefixItems"),
        _ => false,
    };
    let mut shape = schema.clone();
    shape.retain(|keyword, value| is_kept(keyword, value));
    shape
}

/// What a `$ref` points to, if that is in `root`.
pub fn target<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?.trim_end_matches('/'))
}

/// A part of `root` as a schema of its own, which defines all that it refers to.
pub fn detached(root: &Value, part: &Schema, is_strict: bool) -> Schema {
    let mut copier = Copier { root, is_strict, references: Vec::new() };
    let mut schema = copier.copy(&part.clone().into());
    let mut definitions = Schema::new();
    while let Some(target) = copier.references.get(definitions.len()).and_then(|next| target(root, next)) {
        let definition = copier.copy(target);
        definitions.insert(definitions.len().to_string(), definition);
    }
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    if let Value::Object(schema) = schema { schema } else { Schema::new() }
}

/// Copies the [`limits`] of schemas, and numbers their references.
struct Copier<'a> {
    root: &'a Value,
    is_strict: bool,
    references: Vec<Value>,
}

impl Copier<'_> {
    fn copy(&mut self, schema: &Value) -> Value {
        if !schema.is_object() {
            return schema.clone();
        }
        let mut copy = limits(schema, self.is_strict);
        copy.retain(|keyword, value| keyword != "$ref" || target(self.root, value).is_some());
        for (keyword, value) in &mut copy {
            match (keyword.as_str(), value) {
                ("$ref", reference) => *reference = json!(format!("#/$defs/{}", self.number(reference))),
                ("properties" | "patternProperties", Value::Object(members)) => {
                    members.values_mut().for_each(|member| *member = self.copy(member));
                }
                ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(members)) => {
                    members.iter_mut().for_each(|member| *member = self.copy(member));
                }
                ("items" | "additionalItems" | "additionalProperties", member) => *member = self.copy(member),
                _ => {}
            }
        }
        copy.into()
    }

    fn number(&mut self, reference: &Value) -> usize {
        self.references.iter().position(|known| known == reference).unwrap_or_else(|| {
            self.references.push(reference.clone());
            self.references.len() - 1
        })
    }
}
