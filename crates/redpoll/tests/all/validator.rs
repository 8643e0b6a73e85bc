//! A plain JSON Schema validator for the keywords that the tests use. It shares nothing with llguidance.

use serde_json::Value;

#[track_caller]
pub fn assert_valid(schema: &Value, text: &str) {
    let value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text:?}"));
    assert!(is_valid(schema, schema, &value), "{text:?} breaks {schema}");
}

fn is_valid(root: &Value, schema: &Value, value: &Value) -> bool {
    let Value::Object(keywords) = schema else { return *schema == true };
    let meets = |schema: &Value, value: &Value| is_valid(root, schema, value);
    let (entries, items) =
        (|| value.as_object().into_iter().flatten(), || value.as_array().into_iter().flatten());
    keywords.iter().all(|(keyword, rule)| {
        let (list, bound) = (|| rule.as_array().unwrap().iter(), || rule.as_f64().unwrap());
        let length = value.as_str().map(|text| text.chars().count() as f64);
        let count = value.as_array().map(|items| items.len() as f64);
        match keyword.as_str() {
            "type" => has_type(value, rule.as_str().unwrap()),
            "const" => value == rule,
            "enum" => list().any(|option| option == value),
            "anyOf" => list().any(|option| meets(option, value)),
            "$ref" => meets(root.pointer(&rule.as_str().unwrap()[1..]).unwrap(), value),
            "properties" => entries().all(|(key, value)| rule.get(key).is_none_or(|rule| meets(rule, value))),
            "additionalProperties" => {
                entries().all(|(key, value)| schema["properties"].get(key).is_some() || meets(rule, value))
            }
            "required" => list().all(|key| value.get(key.as_str().unwrap()).is_some()),
            "items" => items().all(|item| meets(rule, item)),
            "minItems" => count.is_none_or(|count| count >= bound()),
            "maxItems" => count.is_none_or(|count| count <= bound()),
            "minLength" => length.is_none_or(|length| length >= bound()),
            "maxLength" => length.is_none_or(|length| length <= bound()),
            "minimum" => value.as_f64().is_none_or(|number| number >= bound()),
            "maximum" => value.as_f64().is_none_or(|number| number <= bound()),
            "exclusiveMinimum" => value.as_f64().is_none_or(|number| number > bound()),
            "exclusiveMaximum" => value.as_f64().is_none_or(|number| number < bound()),
            "format" if rule == "date" => is_date(value.as_str().unwrap()),
            "$defs" | "$schema" | "x-guidance" => true,
            _ => panic!("the validator does not know {keyword}"),
        }
    })
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number" || (name == "integer" && number.as_f64().unwrap().fract() == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn is_date(text: &str) -> bool {
    let parts: Vec<usize> = text.split('-').map(|part| part.parse().unwrap()).collect();
    let [year @ 1..=9999, month @ 1..=12, day @ 1..=31] = parts[..] else { return false };
    let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    day <= [31, 28 + usize::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1]
}

#[test]
fn the_validator_can_fail() {
    let schema = serde_json::json!({"properties": {"a": {"format": "date"}}, "required": ["a"], "additionalProperties": false});
    let check = |text| is_valid(&schema, &schema, &serde_json::from_str(text).unwrap());
    assert!(check(r#"{"a": "2024-02-29"}"#));
    assert!(![r#"{"a": "2023-02-29"}"#, r#"{"a": "2024-02-29", "b": 1}"#, "{}"].into_iter().any(check));
}
