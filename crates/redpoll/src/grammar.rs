//! Compiles schemas and tools with llguidance, to a matcher that says which tokens may come next.

mod calls;
mod keywords;
mod lark;
mod schema;
#[cfg(test)]
mod tests;
mod values;

use std::{sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::GrammarInit,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use redpoll_text::{CallSyntax, Signature, Tokenizer};

pub(crate) use self::calls::Calls;
use self::values::Shared;
use crate::{Error, ErrorKind, Result};

/// Every grammar starts with the last byte of `</think>`, because a token may hold both that and the
/// start of the answer. Where the model is not to write it, the matcher is given it.
pub(crate) const LEAD: &str = ">";
/// All the white space that may stand between two parts of JSON: enough to indent, too little to loop in.
const SPACE: &str = r" |\n[ \t]{0,32}";
/// llguidance recurses once for each property and `$ref`, of which a schema may have thousands.
const STACK_BYTES: usize = 128 << 20;
/// llguidance numbers a grammar's symbols in 16 bits.
const MAX_SYMBOLS: usize = 65_000;

/// What the enforced part of a reply may be: calls, or an answer, or either.
pub(crate) struct Form {
    pub schema: Option<String>,
    pub calls: Option<Calls>,
}

impl Form {
    /// Whether it has a tool that is not strict.
    pub fn can_be_lax(&self) -> bool {
        self.calls.iter().flat_map(|calls| &calls.tools).any(|tool| !tool.strict)
    }
}

/// A [`Form`] that is ready to be enforced.
pub(crate) struct Compiled {
    /// It has yet to be given the [`LEAD`].
    pub matcher: Matcher,
    pub signatures: Vec<Signature>,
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
        let frames = |name| syntax.is_some_and(|syntax| syntax.uses(name));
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

    /// The start of `bytes` in the model's own tokens, each as long as can be.
    pub fn longest_tokens(&self, bytes: &[u8]) -> Vec<u32> {
        let tokens = self.factory.tok_env().tok_trie().greedy_tokenize(bytes);
        tokens.into_iter().take_while(|&token| token < self.vocab_size).collect()
    }

    /// Enforces as much of the schemas of tools that are not strict as llguidance can.
    pub fn compile(&self, form: &Form) -> Result<Compiled> {
        with_large_stack(|| {
            let retry = |error| if form.can_be_lax() { self.build(form, true) } else { Err(error) };
            self.build(form, false).or_else(retry).map_err(|error| self.blame(form, error))
        })
    }

    /// Holds tools that are not strict only to the types and names of their arguments. It allows all that
    /// [`compile`](Self::compile) does.
    pub fn compile_lax(&self, form: &Form) -> Result<Compiled> {
        with_large_stack(|| self.build(form, true))
    }

    fn build(&self, form: &Form, is_lax: bool) -> Result<Compiled> {
        let failure = |error| Error::invalid(cause(error));
        let mut shared = Shared::new(is_lax);
        let (mut bodies, mut signatures) = (Vec::new(), Vec::new());
        if let Some(text) = &form.schema {
            bodies.push(shared.lark.json(schema::of_answer(text)?));
        }
        if let Some(calls) = &form.calls {
            bodies.push(calls.rule(&mut shared, &mut signatures)?);
        }
        let mut lark = shared.lark;
        lark.define("GAP", r"/[ \n]{1,4}/");
        lark.define("start", &format!("\"{LEAD}\" GAP? {}", lark::one_of(bodies)));

        let (environment, limits) = (self.factory.tok_env().clone(), self.factory.limits().clone());
        let (grammar, lexer) =
            GrammarInit::Serialized(lark.finish()).to_internal(Some(environment), limits).map_err(failure)?;
        if grammar.num_symbols() > MAX_SYMBOLS && grammar.optimize().num_symbols() > MAX_SYMBOLS {
            return Err(Error::invalid(format!("the grammar is past the limit of {MAX_SYMBOLS} symbols")));
        }
        let parser = self.factory.create_parser_from_init_default(GrammarInit::Internal(grammar, lexer));
        let matcher = Matcher::new(Ok(parser.map_err(failure)?));
        // A schema that only refers to itself compiles, but nothing can start it.
        let mut trial = matcher.clone();
        trial.consume_tokens(&self.spell(LEAD.as_bytes())).map_err(failure)?;
        let mask = trial.compute_mask().map_err(failure)?;
        if !(b'!'..=u8::MAX).any(|byte| mask.is_allowed(self.vocab_size + u32::from(byte))) {
            return Err(Error::invalid("it cannot be met"));
        }
        Ok(Compiled { matcher, signatures })
    }

    /// Finds the schema that fails by itself, to name it.
    fn blame(&self, form: &Form, error: Error) -> Error {
        let refuse = |what: &str, why: Error, field| {
            Error::invalid(format!("{what} cannot be enforced: {why}")).about(field)
        };
        let Some(calls) = &form.calls else { return refuse("the schema", error, "json_schema") };
        if form.schema.is_some()
            && let Err(error) = self.build(&Form { schema: form.schema.clone(), calls: None }, true)
        {
            return refuse("the schema", error, "json_schema");
        }
        for tool in &calls.tools {
            let alone = Calls { tools: vec![tool.clone()], syntax: calls.syntax.clone(), ..*calls };
            if let Err(error) = self.build(&Form { schema: None, calls: Some(alone) }, true) {
                return refuse(&format!("the parameters of {}", tool.name), error, "tools");
            }
        }
        refuse("the tools together", error, "tools")
    }
}

fn with_large_stack(compile: impl FnOnce() -> Result<Compiled> + Send) -> Result<Compiled> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("redpoll-schema".into()).stack_size(STACK_BYTES);
        let failed = |why: &str| Error::new(ErrorKind::Device, format!("cannot compile the schema: {why}"));
        let thread = builder.spawn_scoped(scope, compile).map_err(|error| failed(&error.to_string()))?;
        thread.join().map_err(|_| failed("llguidance panicked"))?
    })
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
