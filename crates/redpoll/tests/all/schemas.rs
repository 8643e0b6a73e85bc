//! Answers that are held to a JSON Schema, from models that would write noise.

use redpoll::{
    CacheOptions, Completion, FinishReason, GenerateOptions, LoadOptions, Message, Model, Prompt, Request,
    Scheduler,
};
use redpoll_testkit::{RwkvSpec, Version, fixtures};
use serde_json::{Value, json};

use crate::{
    support::open,
    text_support::{assert_same, complete, finish_all, models, saying},
    validator::assert_valid,
};

/// All have a longest instance, so that noise reaches its end.
fn bounded_schemas() -> [Value; 5] {
    let word = json!({"type": "string", "minLength": 1, "maxLength": 4});
    [
        json!({
            "type": "object",
            "properties": {
                "n\"é": {"$ref": "#/$defs/word"},
                "age": {"type": "integer", "minimum": -3, "maximum": 120},
                "extra": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
            },
            "required": ["n\"é", "age"],
            "additionalProperties": false,
            "$defs": {"word": word},
        }),
        json!({"type": "array", "items": {"enum": ["</think>", "a b", "鳥\n", 7]}, "minItems": 1, "maxItems": 3}),
        json!({"type": "integer", "minimum": 1, "maximum": 999}),
        word,
        // Under this draft llguidance does not know `const`.
        json!({"$schema": "http://json-schema.org/draft-04/schema#", "const": {"a": [" "]}}),
    ]
}

fn noise(schema: &Value) -> GenerateOptions {
    let options = GenerateOptions::default().temperature(1.0).top_p(1.0).top_k(0).max_tokens(600);
    options.json_schema(schema.to_string())
}

#[track_caller]
fn assert_meets(schema: &Value, completion: &Completion) {
    assert_eq!(completion.finish_reason, FinishReason::Stop, "{completion:?}");
    assert_valid(schema, &completion.text);
    assert_eq!(completion.text, completion.text.trim());
}

/// Runs every schema under options that could each spoil it.
fn check_noise(model: &Model, seeds: u64) {
    let (mut scheduler, tokenizer) = (Scheduler::new(model, 1), model.tokenizer().unwrap());
    let quote = *tokenizer.encode("\"").unwrap().last().unwrap();
    for (first, schema) in (0..).zip(bounded_schemas()) {
        for seed in first..first + seeds {
            let (options, mut prompt) = (noise(&schema).seed(seed), Prompt::from(Message::user("Hi")));
            let eager_to_end = |options: GenerateOptions| {
                tokenizer.eos().iter().fold(options, |options, &end| options.logit_bias(end, 50.0))
            };
            let options = match seed % 6 {
                0 => eager_to_end(options).stop("\"").stop("1").stop(" ").stop_token(quote),
                1 => eager_to_end(options).thinking_budget(3).stop("<"),
                2 => options.thinking(false).guidance(2.0, "no"),
                3 => options.temperature(0.0).repeat_penalty(2.0),
                4 => tokenizer.eos().iter().copied().fold(options, GenerateOptions::ban),
                _ => {
                    prompt = "Raw:".into();
                    options
                }
            };
            assert_meets(&schema, &complete(&mut scheduler, prompt, &options));
        }
    }
}

fn tiny(vocab: usize) -> redpoll_testkit::Rwkv {
    RwkvSpec { vocab, width: 16, layers: 1, ..RwkvSpec::new(Version::V7) }.build()
}

#[test]
fn noise_validates_with_bytes_and_byte_level_bpe() {
    models().iter().for_each(|model| check_noise(model, 18));
}

#[test]
fn noise_validates_with_the_world_vocabulary() {
    check_noise(&open(tiny(65_536).file()), 3);
}

#[test]
fn noise_validates_with_sentencepiece_and_merged_bpe() {
    let Some(folder) = fixtures() else { return };
    for (file, vocab) in [("llama2-tokenizer.model", 32_000), ("20B_tokenizer.json", 50_304)] {
        let options = LoadOptions::default().tokenizer(folder.join("tokenizers").join(file));
        check_noise(&Model::open(tiny(vocab).file(), &options).unwrap(), 2);
    }
}

#[test]
fn any_object_is_an_object_and_white_space_cannot_loop() {
    for model in models() {
        let plain = noise(&json!({})).json_object();
        let closing =
            b"\"}]".iter().fold(plain.clone(), |options, &byte| options.logit_bias(byte.into(), 6.0));
        let blank = b" \n\t".iter().fold(plain, |options, &byte| options.logit_bias(byte.into(), 100.0));
        for options in
            (0..10).map(|seed| closing.clone().seed(seed)).chain([blank.logit_bias(b'}'.into(), 50.0)])
        {
            assert_meets(&json!({"type": "object"}), &model.generate(Message::user("Hi"), &options).unwrap());
        }
    }
}

#[test]
fn what_llguidance_would_let_through_is_kept_out() {
    let [model, _] = models();
    let wanting = |schema: &Value, bytes: &[u8], seed| {
        let options = bytes
            .iter()
            .fold(noise(schema).seed(seed), |options, &byte| options.logit_bias(byte.into(), 8.0));
        model.generate("?", &options).unwrap()
    };
    let date = json!({"type": "string", "format": "date"});
    let dates: Vec<_> = (0..60).map(|seed| wanting(&date, b"029", seed)).collect();
    dates.iter().for_each(|completion| assert_meets(&date, completion));
    assert!(dates.iter().any(|completion| completion.text.contains("-02-2")));
    // The key "\u0066" would be a second "f".
    let schema =
        json!({"type": "object", "properties": {"f": {"const": 1}}, "additionalProperties": {"const": 2}});
    assert!((0..10).all(|seed| !wanting(&schema, b"\\u06\"", seed).text.replace("\\\\", "").contains("\\u")));
    for format in ["date-time", "time", "uuid", "email"] {
        Request::new(&model, "?", &noise(&json!({"type": "string", "format": format}))).unwrap();
    }
}

#[test]
fn numbers_keep_within_their_bounds() {
    let [model, _] = models();
    let mut scheduler = Scheduler::new(&model, 1);
    for (low, high) in [(0.0, 0.5), (-0.5, 0.0), (16.0, 16.25), (-3.01, -3.0), (-1.0, 1.0), (0.25, 9.0)] {
        for (lower, upper) in [("exclusiveMinimum", "maximum"), ("minimum", "exclusiveMaximum")] {
            let schema = json!({"type": "number", lower: low, upper: high});
            // One stops as soon as it may, and the others write digits until a float has no more.
            for (byte, bias) in [(b'!', 100.0), (b'0', 9.0), (b'9', 9.0)] {
                let options = noise(&schema).seed(1).logit_bias(byte.into(), bias).frequency_penalty(0.2);
                assert_meets(&schema, &complete(&mut scheduler, "?", &options));
            }
        }
    }
}

#[test]
fn wide_bounds_are_tightened_and_what_cannot_be_written_is_refused() {
    let [model, _] = models();
    let mut scheduler = Scheduler::new(&model, 1);
    for schema in [
        json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
        json!({"type": "integer", "minimum": 0, "exclusiveMaximum": u64::MAX}),
        json!({"type": "number", "exclusiveMinimum": f64::MIN, "maximum": -1}),
        json!({"const": "a\n\t\u{8}\u{85}b"}),
    ] {
        for byte in *b"9-!" {
            let options = noise(&schema).seed(1).logit_bias(byte.into(), 9.0).frequency_penalty(0.2);
            assert_meets(&schema, &complete(&mut scheduler, "?", &options));
        }
    }
    for (schema, word) in [
        (json!({"type": "integer", "minimum": 1e19}), "minimum"),
        (json!({"type": "integer", "minimum": (1u64 << 53) + 1}), "minimum"),
        (json!({"type": "number", "exclusiveMaximum": -1e19}), "exclusiveMaximum"),
        (json!({"enum": ["x", "x\u{1b}[0m"]}), "control character"),
        (json!({"const": {"a": ["\u{7f}"]}}), "control character"),
    ] {
        let error = Request::new(&model, "?", &noise(&schema)).unwrap_err();
        assert!(error.to_string().contains(word), "{error}");
    }
}

#[test]
fn a_token_may_hold_both_the_end_of_the_reasoning_and_the_start_of_the_answer() {
    let schema = json!({"enum": ["Yes", "No"]});
    let reply = |pieces: &[&str]| {
        let options = noise(&schema).temperature(0.0).thinking(true).logit_bias(63, 1.0);
        let completion = saying(pieces).generate(Message::user("Hi"), &options).unwrap();
        assert_meets(&schema, &completion);
        (completion.reasoning, completion.text)
    };
    assert_eq!(reply(&[">-", "So", "</", "th", "ink", ">\"", "Yes", "\""]), ("-So".into(), "\"Yes\"".into()));
    // `>(` would close the reasoning and break the schema, so `>`, the next best, is taken.
    assert_eq!(reply(&[">-", "So", "</", "th", "ink", ">("]).0, "-So");
}

#[test]
fn an_answer_is_the_same_alone_batched_and_cached() {
    for model in models() {
        let cases = bounded_schemas().map(|schema| noise(&schema).seed(3).logprobs(1));
        let mut scheduler = Scheduler::new(&model, 2).cache(&CacheOptions::default()).unwrap();
        for _ in 0..2 {
            for options in &cases {
                scheduler.submit(Request::new(&model, Message::user("Hi"), options).unwrap());
            }
            // This one has no way to start.
            let doomed = noise(&json!({"const": true})).ban(b't'.into());
            let doomed = scheduler.submit(Request::new(&model, "?", &doomed).unwrap());
            let mut results = finish_all(&mut scheduler);
            assert_eq!(results.remove(&doomed).unwrap().unwrap_err().field(), Some("logit_bias"));
            for (result, options) in results.into_values().zip(&cases) {
                assert_same(&result.unwrap(), &model.generate(Message::user("Hi"), options).unwrap());
            }
        }
    }
}

#[test]
fn schemas_that_cannot_be_enforced_are_refused_by_name() {
    let [model, _] = models();
    let doubling = (1..60).map(|n| {
        let half = json!({"type": "object", "$ref": format!("#/$defs/{}", n - 1)});
        (n.to_string(), json!({"type": "object", "properties": {"a": half, "b": half}}))
    });
    let doubling: Value = doubling.chain([("0".into(), json!({}))]).collect();
    let many = |count: usize| (0..count).map(|n| (n.to_string(), json!({}))).collect::<Value>();
    let cases = [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"properties": {"a": {"not": {}}}}), "not"),
        (json!({"if": {}, "x-guidance": {"lenient": true}}), "if"),
        (
            json!({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {}}),
            "dependentRequired",
        ),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "oneOf"),
        (json!({"type": "string", "format": "bird"}), "bird"),
        (json!({"type": "string", "pattern": "(?=a)"}), "look-around"),
        (json!({"minProperties": 2}), "minProperties"),
        (json!({"const": [9_007_199_254_740_993_u64]}), "const"),
        (json!({"$ref": "other.json"}), "$ref"),
        (json!({"items": {"$ref": "#/$defs/missing"}}), "`$ref` at #/items"),
        (json!({"items": {"$id": "inner", "items": {"$ref": "#"}}}), "$id"),
        (json!({"$ref": "#/$defs/59", "$defs": doubling}), "expands"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "#"}), "cannot be met"),
        (json!({"description": "x".repeat(70_000)}), "65536"),
        (json!({"properties": many(1001)}), "limit is 1000"),
        (json!({"properties": many(129), "minProperties": 1}), "limit is 128"),
        (json!({"patternProperties": many(65)}), "limit is 64"),
        (json!([]), "not a JSON object"),
    ];
    for (schema, cause) in
        cases.iter().map(|(schema, cause)| (schema.to_string(), *cause)).chain([("{".into(), "not JSON")])
    {
        let error =
            Request::new(&model, "?", &GenerateOptions::default().json_schema(schema)).expect_err(cause);
        assert!(error.to_string().contains(cause) && !error.to_string().contains('\n'), "{cause}: {error}");
        assert_eq!(error.field(), Some("json_schema"));
    }
}

#[test]
fn the_deepest_schemas_that_fit_do_not_overflow_the_stack() {
    let [model, _] = models();
    let chain: Vec<_> =
        (1..3300).map(|n| json!({"$ref": format!("#/d/{n}")})).chain([json!({"const": 1})]).collect();
    let chain = json!({"$ref": "#/d/0", "d": chain});
    let wide = json!({"type": "object", "required": (0..1000).map(|n| n.to_string()).collect::<Value>()});
    assert_eq!(Request::new(&model, "?", &noise(&chain)).unwrap_err().field(), Some("json_schema"));
    assert!(model.generate("?", &noise(&wide).max_tokens(20)).unwrap().text.starts_with('{'));
}
