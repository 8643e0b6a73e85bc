//! Compiles schemas and tools with llguidance, to a matcher that says which tokens may come next.

mod schema;

use std::{fmt::Write, sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use redpoll_text::{CallSyntax, Repetition, Tokenizer};
use serde_json::{Value, json};

use crate::{Error, ErrorKind, Result, Tool};

/// Every grammar starts with the last byte of `</think>`, because a token may hold both that and the
/// start of the answer. Where the model is not to write it, the matcher is given it.
pub(crate) const LEAD: &str = ">";
/// All the white space that may stand between two parts of JSON: enough to indent, too little to loop in.
const SPACE: &str = r" |\n[ \t]{0,32}";
/// llguidance recurses once for each property and `$ref`, of which a schema may have thousands.
const STACK_BYTES: usize = 128 << 20;

/// What the enforced part of a reply may be: calls, or an answer, or either.
#[derive(Clone, Copy)]
pub(crate) struct Form<'a> {
    pub schema: Option<&'a str>,
    pub calls: Option<Calls<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Calls<'a> {
    pub tools: &'a [Tool],
    pub syntax: &'a CallSyntax,
    pub is_parallel: bool,
}

/// A model's vocabulary, as llguidance needs it.
///
/// After the model's ids come 256 more, one for each byte, so that a matcher can be given part of a token.
pub(crate) struct Compiler {
    factory: ParserFactory,
    vocab_size: u32,
    /// The control tokens that frame calls. Grammars know them by their names, and the others not at all.
    pub tags: Vec<u32>,
}

impl Compiler {
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, syntax: Option<&CallSyntax>) -> Result<Self> {
        let (vocab_size, mut tags) = (vocab_size as u32, Vec::new());
        let frames =
            |name| syntax.is_some_and(|syntax| syntax.opener.contains(name) || syntax.closer.contains(name));
        let spelling = |id| match (tokenizer.control_name(id), tokenizer.token_bytes(id)) {
            _ if tokenizer.eos().contains(&id) => Vec::new(),
            (Some(name), _) if frames(name) => {
                tags.push(id);
                name.into()
            }
            // That byte is in no UTF-8 text, and marks llguidance's own control tokens.
            (_, bytes) if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            (_, bytes) => bytes.into(),
        };
        let mut words: Vec<Vec<u8>> = (0..vocab_size).map(spelling).collect();
        words.extend((0..=u8::MAX).map(|byte| vec![byte]));
        // llguidance needs a token that ends the text, and a model may have none.
        words.push(b"\xff<end>".into());
        let info = TokRxInfo::new(words.len() as u32, words.len() as u32 - 1);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| {
            Error::new(
                ErrorKind::Unsupported,
                format!("the vocabulary cannot be constrained: {}", cause(error)),
            )
        })?;
        // Verbose errors would repeat the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, vocab_size, tags })
    }

    /// The bytes that a grammar sees in a token.
    pub fn bytes_of(&self, token: u32) -> &[u8] {
        self.factory.tok_env().tok_trie().token(token)
    }

    /// Tokens that give `bytes` to a matcher.
    pub fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        bytes.iter().map(|&byte| self.vocab_size + u32::from(byte)).collect()
    }

    /// A matcher that has yet to be given the [`LEAD`].
    pub fn compile(&self, form: Form<'_>) -> Result<Matcher> {
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("redpoll-schema".into()).stack_size(STACK_BYTES);
            let failed =
                |why: &str| Error::new(ErrorKind::Device, format!("cannot compile the schema: {why}"));
            let thread =
                builder.spawn_scoped(scope, || self.build(form).map_err(|error| self.blame(form, error)));
            thread
                .map_err(|error| failed(&error.to_string()))?
                .join()
                .map_err(|_| failed("llguidance panicked"))?
        })
    }

    fn build(&self, form: Form<'_>) -> Result<Matcher> {
        let failure = |error| Error::invalid(cause(error));
        let named = |name: String, schema: Value| GrammarWithLexer {
            name: Some(name),
            ..GrammarWithLexer::from_json_schema(schema)
        };
        let mut grammars = vec![GrammarWithLexer::from_lark(lark(form))];
        if let Some(text) = form.schema {
            grammars.push(named("answer".into(), schema::of_answer(text)?));
        }
        for (index, tool) in form.calls.iter().flat_map(|calls| calls.tools).enumerate() {
            grammars.push(named(format!("tool_{index}"), schema::of_arguments(&tool.parameters)?));
        }
        let parser = self.factory.create_parser(TopLevelGrammar { grammars, max_tokens: None });
        let matcher = Matcher::new(Ok(parser.map_err(failure)?));
        // A schema that only refers to itself compiles, but nothing can start it.
        let mut trial = matcher.clone();
        trial.consume_tokens(&self.spell(LEAD.as_bytes())).map_err(failure)?;
        let mask = trial.compute_mask().map_err(failure)?;
        if !(b'!'..=u8::MAX).any(|byte| mask.is_allowed(self.vocab_size + u32::from(byte))) {
            return Err(Error::invalid("it cannot be met"));
        }
        Ok(matcher)
    }

    /// Finds the schema that fails by itself, to name it.
    fn blame(&self, form: Form<'_>, error: Error) -> Error {
        let refuse = |what: &str, why: Error, field| {
            Error::invalid(format!("{what} cannot be enforced: {why}")).about(field)
        };
        let Some(calls) = form.calls else { return refuse("the schema", error, "json_schema") };
        if form.schema.is_some()
            && let Err(error) = self.build(Form { calls: None, ..form })
        {
            return refuse("the schema", error, "json_schema");
        }
        for tools in calls.tools.chunks(1) {
            if let Err(error) = self.build(Form { schema: None, calls: Some(Calls { tools, ..calls }) }) {
                return refuse(&format!("the parameters of {}", tools[0].name), error, "tools");
            }
        }
        refuse("the tools together", error, "tools")
    }
}

/// The grammar around the schemas, in llguidance's dialect of Lark.
fn lark(Form { schema, calls }: Form<'_>) -> String {
    let bodies: Vec<_> = [schema.map(|_| "@answer"), calls.map(|_| "calls")].into_iter().flatten().collect();
    let mut text = format!("start: \"{LEAD}\" GAP? ({})\nGAP: /[ \\n]{{1,4}}/\n", bodies.join(" | "));
    let Some(Calls { tools, syntax, is_parallel }) = calls else { return text };

    // These words in order, with or without white space between them.
    let spaced = |words: &str| {
        words.split_whitespace().map(|word| json!(word).to_string()).collect::<Vec<_>>().join(" SPACE? ")
    };
    let mut rule = |name: &str, body: &str| _ = writeln!(text, "{name}: {body}");
    let CallSyntax { opener, closer, key, repetition } = syntax;
    rule("SPACE", &format!("/{SPACE}/"));
    rule("OPEN", &format!("{} SPACE?", spaced(&format!(r#"{opener} {{ "name" :"#))));
    rule("CLOSE", &format!("SPACE? {}", spaced(&format!("}} {closer}"))));
    match repetition {
        // A gap must not commit the model to another call: it may be about to end its turn.
        Repetition::Whole if is_parallel => rule("calls", "(OPEN call CLOSE GAP?)+"),
        Repetition::Separated(separator) if is_parallel => {
            rule("NEXT", &format!("SPACE? {} SPACE?", spaced(&format!(r#"}} {separator} {{ "name" :"#))));
            rule("calls", "OPEN call (NEXT call)* CLOSE");
        }
        _ => rule("calls", "OPEN call CLOSE"),
    }
    let alternatives: Vec<_> = (0..tools.len()).map(|index| format!("NAME_{index} @tool_{index}")).collect();
    rule("call", &alternatives.join(" | "));
    for (index, Tool { name, .. }) in tools.iter().enumerate() {
        rule(&format!("NAME_{index}"), &format!("{} SPACE?", spaced(&format!(r#""{name}" , "{key}" :"#))));
    }
    text
}

/// An error of llguidance as one line, without advice about options that Redpoll does not offer.
pub(crate) fn cause(error: impl ToString) -> String {
    let text = error.to_string();
    if text.contains("coerce_one_of") {
        return "the branches of `oneOf` may overlap; use `anyOf`".into();
    }
    let text = text
        .split("<backtrace>")
        .next()
        .unwrap_or_default()
        .replace("Unimplemented keys", "unsupported keywords");
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    line.chars().filter(|character| !character.is_control()).take(300).collect()
}
