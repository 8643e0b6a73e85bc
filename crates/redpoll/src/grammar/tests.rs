//! Which texts a grammar of calls allows.

use redpoll_text::{CallPiece, CallReader, ChatTemplate, Tokenizer};
use serde_json::{Value, json};

use super::{Calls, Compiled, Compiler, Form, LEAD};
use crate::{Result, Tool};

const JSON: &str = "<c>{{ c.function | tojson }}</c>";
const XML: &str = "<c><f={{ c.function.name }}>{% for k, v in c.function.arguments | items %}\
    <p={{ k }}>\n{{ v }}\n</p>{% endfor %}</f></c>";
const PYTHON: &str = "<c>{{ c.function.name }}({% for k, v in c.function.arguments | items %}\
    {{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})</c>";

/// A grammar for calls to `f`, in a template that writes each call `c` with `call`.
struct Grammar {
    compiler: Compiler,
    form: Form,
    compiled: Compiled,
    /// What surrounds the arguments.
    frame: [&'static str; 2],
}

impl Grammar {
    fn new(call: &str, schema: &Value, is_strict: bool) -> Result<Self> {
        let source = format!(
            "{{{{ tools }}}}{{% for m in messages %}}{{{{ m.content }}}}\
             {{% for c in m.tool_calls %}}{call}{{% endfor %}}|{{% endfor %}}"
        );
        let syntax = ChatTemplate::jinja(&source)?.call_syntax();
        let tools = vec![Tool::new("f", "", schema.to_string()).with_strict(is_strict)];
        let compiler = Compiler::new(&Tokenizer::bytes(), 256, None)?;
        let form = Form { schema: None, calls: Some(Calls { tools, syntax, is_parallel: true }) };
        let frame = match call {
            XML => ["<c><f=f>", "</f></c>"],
            PYTHON => ["<c>f(", ")</c>"],
            _ => [r#"<c>{"name": "f", "arguments": "#, "}</c>"],
        };
        Ok(Self { compiled: compiler.compile(&form)?, compiler, form, frame })
    }

    /// The arguments that a client gets, if the grammar allows a call with these.
    fn read(&self, arguments: &str) -> Option<Value> {
        let text = [self.frame[0], arguments, self.frame[1]].concat();
        let mut matcher = self.compiled.matcher.deep_clone();
        for token in self.compiler.spell([LEAD, &text].concat().as_bytes()) {
            matcher.compute_mask().unwrap().is_allowed(token).then_some(())?;
            matcher.consume_token(token).unwrap();
        }
        matcher.is_accepting().unwrap().then_some(())?;
        let syntax = self.form.calls.as_ref()?.syntax.clone();
        let mut json = String::new();
        CallReader::new(syntax, self.compiled.signatures.clone()).push(&text, &mut |piece| {
            if let CallPiece::Arguments(piece) = piece {
                json.push_str(piece);
            }
        });
        Some(serde_json::from_str(&json).expect(&json))
    }

    fn allows(&self, arguments: &Value) -> bool {
        self.read(&arguments.to_string()).inspect(|read| assert_eq!(read, arguments)).is_some()
    }
}

fn taking(value: Value) -> Value {
    json!({"properties": {"v": value}, "required": ["v"]})
}

#[test]
fn properties_come_in_any_order_at_any_depth_and_only_once() {
    let number = json!({"type": "integer"});
    let point = json!({"type": "object", "properties": {"x": number, "y": number}, "required": ["x", "y"]});
    let schema = json!({
        "properties": {"a": number, "b": number, "path": {"type": "array", "items": {"$ref": "#/$defs/point"}}},
        "required": ["a"],
        "$defs": {"point": point},
    });
    for is_strict in [true, false] {
        let grammar = Grammar::new(JSON, &schema, is_strict).unwrap();
        assert!(grammar.allows(&json!({"path": [{"y": 1, "z": "more", "x": 2}], "b": 3, "a": 4})));
        assert!(grammar.allows(&json!({"a": 4})));
        for wrong in [
            r#"{"b": 3}"#,
            r#"{"a": 1, "a": 1}"#,
            r#"{"a": 1, "c": 1}"#,
            r#"{"a": 1,}"#,
            r#"{"a": 1, "path": [{"y": 1}]}"#,
            r#"{"a": 1, "path": [{"y": 1, "x": 2, "x": "two"}]}"#,
        ] {
            assert_eq!(grammar.read(wrong), None, "{wrong}");
        }
    }
}

#[test]
fn a_strict_tool_requires_all_of_more_properties_than_have_bits() {
    let all: Value = (0..70).map(|index| (format!("p{index}"), json!(0))).collect();
    let names: Vec<_> = all.as_object().unwrap().keys().collect();
    let grammar = Grammar::new(JSON, &json!({"required": names}), true).unwrap();
    assert!(grammar.allows(&all));
    assert_eq!(grammar.read(&all.to_string().replace(r#","p69":0"#, "")), None);
    assert!(Grammar::new(XML, &json!({"required": names}), true).is_err());
}

#[test]
fn what_cannot_be_enforced_is_loosened_and_the_rest_still_holds() {
    let text = |more: Value| json!({"allOf": [{"type": "string"}, more]});
    let long = "The feeder is empty again. ".repeat(3);
    for (schema, valid, invalid) in [
        (
            json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true}),
            json!(["a"]),
            json!([1]),
        ),
        (
            json!({"type": "object", "propertyNames": {}, "additionalProperties": {"const": 1}}),
            json!({"a": 1}),
            json!({"a": 2}),
        ),
        (json!({"type": "string", "format": "path", "maxLength": 3}), json!("a/b"), json!("a/b/c")),
        (json!({"type": "string", "pattern": "^(?!x).*$", "minLength": 2}), json!("ab"), json!("a")),
        (json!({"type": "string", "pattern": r"\S", "minLength": 64}), json!(long), json!("short")),
        (json!({"type": "number", "multipleOf": 0.07, "maximum": 1}), json!(0.14), json!(7)),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), json!(1), json!("1")),
        (json!({"type": "integer", "not": {"const": 1}}), json!(2), json!(0.5)),
        (json!({"type": "integer", "minimum": 1e19}), json!(10_000_000_000_000_000_000_u64), json!("a")),
        (json!({"type": "array", "items": {"$ref": "other.json"}}), json!([1]), json!(1)),
        (json!({"type": "array", "items": {"type": "dict"}}), json!([{}]), json!(1)),
        (
            json!({"type": "array", "prefixItems": [text(json!({"format": "cuid"}))]}),
            json!(["a"]),
            json!([1]),
        ),
    ] {
        let schema = taking(schema);
        let grammar = Grammar::new(JSON, &schema, false).unwrap();
        assert!(grammar.allows(&json!({"v": valid})) && !grammar.allows(&json!({"v": invalid})), "{schema}");
    }
    for (schema, keyword) in
        [(json!({"uniqueItems": true}), "uniqueItems"), (text(json!({"format": "cuid"})), "cuid")]
    {
        for call in [JSON, XML, PYTHON] {
            let error = Grammar::new(call, &taking(schema.clone()), true).err().unwrap().to_string();
            assert!(error.contains(keyword) && error.contains("parameters of f"), "{error}");
        }
    }
}

#[test]
fn no_schema_fails_a_tool_that_is_not_strict() {
    let looping = json!({"$ref": "#/properties/v"});
    for value in [
        looping.clone(),
        json!({"anyOf": [looping, {"type": "null"}]}),
        json!({"anyOf": []}),
        json!({"enum": []}),
        json!(false),
        json!(7),
        json!({"type": "array", "items": false, "minItems": 3, "maxItems": 2}),
        json!({"type": [], "properties": 1, "required": true, "items": [1], "minLength": "a"}),
        json!({"type": "object", "required": ["a"], "additionalProperties": false}),
    ] {
        for call in [JSON, XML, PYTHON] {
            Grammar::new(call, &taking(value.clone()), false)
                .unwrap_or_else(|error| panic!("{value}: {error}"));
        }
    }
}

#[test]
fn free_strings_may_have_unicode_escapes() {
    let grammar = Grammar::new(JSON, &taking(json!({"type": "string", "maxLength": 3})), true).unwrap();
    assert_eq!(grammar.read(r#"{"v": "S\u00e3\ud83d\udc26"}"#), Some(json!({"v": "Sã🐦"})));
    assert_eq!(grammar.read(r#"{"v": "\ud83d"}"#), None);
}

#[test]
fn a_value_without_quotes_gets_its_type_from_the_schema() {
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let short = json!({"type": "string", "maxLength": 2});
    for (schema, is_strict, text, expected) in [
        (json!({"type": "string"}), true, "12", Some(json!("12"))),
        (json!({"type": "string"}), true, " a\n\"b\" </q>\n", Some(json!(" a\n\"b\" </q>\n"))),
        (json!({"type": "integer"}), true, "12", Some(json!(12))),
        (json!({"type": "integer"}), false, "twelve", None),
        (json!({"type": "boolean"}), true, "True", Some(json!(true))),
        (optional.clone(), true, "None", Some(json!(null))),
        (optional, true, "12", Some(json!("12"))),
        (json!({}), true, "[1]", Some(json!([1]))),
        (json!({"enum": ["red", "reddish"]}), true, "red", Some(json!("red"))),
        (json!({"enum": ["red", "reddish"]}), false, "blue", None),
        (json!({"type": "array"}), true, "['a', None]", Some(json!(["a", null]))),
        (short.clone(), false, "abc", Some(json!("abc"))),
        (short.clone(), true, "abc", None),
        (short, true, "\"ab\"", Some(json!("ab"))),
    ] {
        let grammar = Grammar::new(XML, &taking(schema.clone()), is_strict).unwrap();
        let read = grammar.read(&format!("<p=v>\n{text}\n</p>"));
        assert_eq!(read, expected.map(|value| json!({"v": value})), "{schema} {text:?}");
    }
}

#[test]
fn python_arguments_are_held_to_the_schema() {
    let schema = json!({
        "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "object"}, "n": {"type": "number"}},
        "required": ["a"],
    });
    let grammar = Grammar::new(PYTHON, &schema, true).unwrap();
    let read = grammar.read(r#"n=-1.5e2, b={'k': [True, 'it\'s'], "l": None}, a='y'"#);
    assert_eq!(read, Some(json!({"n": -150.0, "b": {"k": [true, "it's"], "l": null}, "a": "y"})));
    for wrong in ["", "n=1", "a='z'", "a='x', a='x'", "a='x', c=1", "a='x', n='1'"] {
        assert_eq!(grammar.read(wrong), None, "{wrong}");
    }
}
