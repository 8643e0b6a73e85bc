//! Holds a reply to its schema, or to its tools.
//!
//! Such a reply is free text, perhaps none, and then text that a grammar enforces to the end. A [`Gate`]
//! finds the border, which may be inside a token. A [`Scanner`] turns what follows into events.

use std::{mem, sync::Arc};

use llguidance::{Matcher, toktrie::SimpleVob};
use redpoll_text::{CallReader, Frame, ReasoningSplitter, TextStream, Thinking};

use super::{Completion, Event, GenerateOptions, ToolChoice, gate::Gate, scanner::Scanner};
use crate::{
    Error, Result, Tool,
    grammar::{Calls, Compiled, Compiler, Form, LEAD, cause},
    language::Language,
    sampler::{Logits, Random},
};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;
/// Of all the tools' descriptions and schemas.
const MAX_TOOL_BYTES: usize = 256 << 10;

pub(super) struct Guide {
    compiler: Arc<Compiler>,
    matcher: Matcher,
    /// While a laxer matcher could take over from one that gives up: their form, and the text so far.
    fallback: Option<(Arc<Form>, Vec<u8>)>,
    /// What to blame if the matcher gives up.
    field: &'static str,
    /// The reply cannot end as free text.
    pub is_strict: bool,
    /// Until the grammar takes over.
    gate: Option<Gate>,
    /// The tokens that the grammar allows next.
    mask: SimpleVob,
    /// The last token's bytes on each side of the gate.
    free: Vec<u8>,
    enforced: Vec<u8>,
    characters: TextStream,
    scanner: Scanner,
}

/// Checks all but the schemas.
pub(super) fn check_tools(options: &GenerateOptions) -> Result<()> {
    let (tools, refuse) = (&options.tools, |message: String| Err(Error::invalid(message).about("tools")));
    let bytes: usize = tools.iter().map(|tool| tool.description.len() + tool.parameters.len()).sum();
    if tools.len() > MAX_TOOLS {
        return refuse(format!("there are {} tools, and the limit is {MAX_TOOLS}", tools.len()));
    } else if bytes > MAX_TOOL_BYTES {
        return refuse(format!("the tools have {bytes} bytes, and the limit is {MAX_TOOL_BYTES}"));
    }
    for (index, name) in tools.iter().map(|tool| &tool.name).enumerate() {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return refuse(format!(
                "the name of tool {index} must be 1 to {MAX_NAME_BYTES} ASCII letters, digits and _-.:"
            ));
        } else if tools[..index].iter().any(|earlier| earlier.name == *name) {
            return refuse(format!("two tools are named {name}"));
        }
    }
    let is_missing = |name: &&String| tools.iter().all(|tool| tool.name != **name);
    let missing =
        |name: &str, field| Error::invalid(cause(format!("there is no tool named {name:?}"))).about(field);
    if let Some(name) = options.allowed_tools.iter().flatten().find(is_missing) {
        return Err(missing(name, "allowed_tools"));
    }
    match &options.tool_choice {
        Some(ToolChoice::Named(name)) if is_missing(&name) => Err(missing(name, "tool_choice")),
        Some(ToolChoice::Required | ToolChoice::Named(_)) if callable_tools(options).is_empty() => {
            Err(Error::invalid("a call is required, but no tools can be called").about("tool_choice"))
        }
        _ => Ok(()),
    }
}

fn callable_tools(options: &GenerateOptions) -> Vec<Tool> {
    let is_allowed =
        |tool: &&Tool| options.allowed_tools.as_ref().is_none_or(|names| names.contains(&tool.name));
    let is_chosen = |tool: &&Tool| match &options.tool_choice {
        Some(ToolChoice::Named(name)) => tool.name == *name,
        _ => true,
    };
    options.offered_tools().iter().filter(is_allowed).filter(is_chosen).cloned().collect()
}

fn must_call(options: &GenerateOptions) -> bool {
    matches!(options.tool_choice, Some(ToolChoice::Required | ToolChoice::Named(_)))
}

/// `None` if the options leave the whole reply free.
fn form(language: &Language, options: &GenerateOptions) -> Result<Option<Form>> {
    let tools = callable_tools(options);
    let schema = options.schema.clone().filter(|_| !must_call(options));
    if tools.is_empty() {
        return Ok(schema.is_some().then_some(Form { schema, calls: None }));
    }
    let mut syntax = language.template()?.call_syntax();
    let tokenizer = &language.tokenizer.0;
    tokenizer
        .eos()
        .iter()
        .filter_map(|&end| tokenizer.control_name(end))
        .for_each(|end| syntax.end_before(end));
    if schema.is_some() {
        syntax.frames.retain(|frame| start_unlike_json(frame).is_some());
    }
    if syntax.frames.is_empty() {
        let why = "this model's calls start as JSON does, so it takes a schema or optional tools, not both";
        return Err(Error::invalid(why).about("json_schema"));
    }
    let is_named = matches!(options.tool_choice, Some(ToolChoice::Named(_)));
    let is_parallel = options.parallel_tool_calls.unwrap_or(true) && !is_named;
    Ok(Some(Form { schema, calls: Some(Calls { tools, syntax, is_parallel }) }))
}

/// The start of the frame's opener, if no JSON starts that way.
fn start_unlike_json(frame: &Frame) -> Option<String> {
    let opener = frame.opener.written();
    let len = match opener.as_bytes() {
        [b'[', b'A'..=b'Z', ..] => 2,
        [first, ..] if !b"{[\"-0123456789tfn".contains(first) => 1,
        _ => return None,
    };
    Some(opener.chars().take(len).collect())
}

impl Guide {
    /// `None` if the options leave the whole reply free. `random` is for the ids of calls.
    pub fn new(
        language: &Language,
        options: &GenerateOptions,
        splitter: &ReasoningSplitter,
        prefill: &str,
        random: Random,
    ) -> Result<Option<Self>> {
        let Some(form) = form(language, options)? else { return Ok(None) };
        let compiler = language.compiler()?;
        let Compiled { matcher, signatures } = compiler.compile(&form)?;
        let has_schema = form.schema.is_some();
        let is_strict = has_schema || must_call(options);
        let reasons =
            splitter.is_reasoning() || (options.thinking_mode() == Thinking::On && prefill.is_empty());
        let gate = match &form.calls {
            Some(Calls { tools, syntax, .. }) if !is_strict => {
                let names: Vec<_> = tools.iter().map(|tool| tool.name.as_str()).collect();
                Some(Gate::at_call(splitter.clone(), syntax.triggers(&names)))
            }
            _ => reasons.then(|| Gate::after_reasoning(splitter.clone())),
        };
        let syntax = form.calls.as_ref().map(|calls| &calls.syntax);
        let starts_of_calls = match syntax {
            Some(syntax) if has_schema => syntax.frames.iter().filter_map(start_unlike_json).collect(),
            Some(_) => vec![String::new()],
            None => Vec::new(),
        };
        let reader = syntax.map(|syntax| CallReader::new(syntax.clone(), signatures));
        let mut guide = Self {
            compiler,
            matcher,
            fallback: form.can_be_lax().then(|| (Arc::new(form), Vec::new())),
            field: if has_schema { "json_schema" } else { "tools" },
            is_strict,
            gate,
            mask: SimpleVob::new(),
            free: Vec::new(),
            enforced: Vec::new(),
            characters: TextStream::new([""; 0]),
            scanner: Scanner::new(reader, starts_of_calls, random),
        };
        if guide.is_enforcing() && !splitter.is_inside_tag() {
            guide.consume(&guide.compiler.spell(LEAD.as_bytes()))?;
        }
        if guide.is_enforcing() && has_schema {
            guide.start_answer_with(prefill)?;
        }
        Ok(Some(guide))
    }

    /// Takes the part of an answer that the prompt already holds.
    fn start_answer_with(&mut self, prefill: &str) -> Result<()> {
        let answer =
            prefill.split_once(ReasoningSplitter::END_OF_REASONING).map_or(prefill, |(_, rest)| rest);
        if self.consume(&self.compiler.spell(answer.as_bytes())).is_err() || self.is_complete() {
            let why = "the message to continue is not an unfinished answer under the schema";
            return Err(Error::invalid(why).about("continue_final_message"));
        }
        self.scanner.skip(answer);
        Ok(())
    }

    /// A copy that shares no failure with it, and gives other ids.
    pub fn branch(&self, label: u64) -> Self {
        let mut scanner = self.scanner.clone();
        scanner.random = scanner.random.branch(label);
        Self {
            compiler: self.compiler.clone(),
            matcher: self.matcher.deep_clone(),
            fallback: self.fallback.clone(),
            gate: self.gate.clone(),
            mask: SimpleVob::new(),
            free: Vec::new(),
            enforced: Vec::new(),
            characters: self.characters.clone(),
            scanner,
            ..*self
        }
    }

    pub fn is_enforcing(&self) -> bool {
        self.gate.is_none()
    }

    /// Whether the grammar has been met, and allows nothing more.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    /// Whether this control token frames calls, and so stands for its name.
    pub fn is_tag(&self, token: u32) -> bool {
        self.compiler.tags.contains(&token)
    }

    /// The longest tokens that spell what the grammar allows no choice about.
    pub fn forced(&self) -> Vec<u32> {
        if !self.is_enforcing() {
            return Vec::new();
        }
        // Asking advances the parser, so a copy is asked.
        self.compiler.longest_tokens(&self.matcher.clone().compute_ff_bytes())
    }

    /// Bans what cannot come next. Once the grammar is met it bans nothing: the model may go on with a
    /// digit or another call, and anything else [ends](Self::allows) the reply.
    pub fn restrict(&mut self, logits: &mut Logits, ends: &[u32]) -> Result<()> {
        if !self.is_enforcing() {
            ends.iter().filter(|_| self.is_strict).for_each(|&token| logits.ban(token));
            return Ok(());
        }
        self.mask = match self.matcher.compute_mask() {
            Ok(mask) => mask,
            Err(error) => {
                self.fall_back(error)?;
                self.matcher.compute_mask().map_err(|error| self.failure(error))?
            }
        };
        if self.scanner.is_inside_json() {
            self.compiler.tags.iter().for_each(|&tag| self.mask.disallow_token(tag));
        }
        if !self.matcher.is_accepting().map_err(|error| self.failure(error))? {
            logits.keep_only(self.mask.as_slice());
        }
        Ok(())
    }

    /// Whether the grammar goes on with a token that was drawn after [`restrict`](Self::restrict).
    pub fn allows(&self, token: u32) -> bool {
        self.mask.is_allowed(token)
    }

    /// False for a token that would pass the gate, and then break the grammar.
    pub fn admits(&mut self, bytes: &[u8]) -> bool {
        let Some(mut gate) = self.gate.clone() else { return true };
        let Some(text) = gate.push(bytes, &mut Vec::new()) else { return true };
        let tokens = self.compiler.spell(&[LEAD.as_bytes(), &text].concat());
        // A matcher that has failed says so when it is given the token.
        self.matcher.validate_tokens(&tokens).ok().is_none_or(|valid| valid == tokens.len())
    }

    /// Takes a token that does not end the reply, and returns the free text that is now certain. The rest
    /// waits for [`deliver`](Self::deliver).
    pub fn push(&mut self, token: u32, bytes: &[u8]) -> Result<&[u8]> {
        self.free.clear();
        match &mut self.gate {
            None => {
                self.enforced.extend(self.compiler.bytes_of(token));
                self.consume(&[token])?;
            }
            Some(gate) => {
                if let Some(text) = gate.push(bytes, &mut self.free) {
                    self.gate = None;
                    self.enforced = [LEAD.as_bytes(), &text].concat();
                    self.consume(&self.compiler.spell(&self.enforced))?;
                }
            }
        }
        Ok(&self.free)
    }

    pub fn deliver(&mut self, completion: &mut Completion, emit: &mut dyn FnMut(Event<'_>)) {
        self.scanner.push(self.characters.push(&self.enforced), completion, emit);
        self.enforced.clear();
    }

    /// At the end of the reply: the free text that might have become a call.
    pub fn take_held(&mut self) -> Vec<u8> {
        self.gate.as_mut().map(|gate| mem::take(&mut gate.held)).unwrap_or_default()
    }

    fn consume(&mut self, tokens: &[u32]) -> Result<()> {
        if let Some((_, text)) = &mut self.fallback {
            text.extend(tokens.iter().flat_map(|&token| self.compiler.bytes_of(token)));
        }
        self.matcher.consume_tokens(tokens).or_else(|error| self.fall_back(error))
    }

    /// Replaces a matcher that has given up with a laxer one, if a tool that is not strict may be the cause.
    fn fall_back(&mut self, error: impl ToString) -> Result<()> {
        let Some((form, text)) = self.fallback.take() else { return Err(self.failure(error)) };
        self.matcher = self.compiler.compile_lax(&form).map_err(|error| self.failure(error))?.matcher;
        self.consume(&self.compiler.spell(&text))
    }

    fn failure(&self, error: impl ToString) -> Error {
        Error::invalid(format!("the schema is too complex, or cannot be met: {}", cause(error)))
            .about(self.field)
    }
}
