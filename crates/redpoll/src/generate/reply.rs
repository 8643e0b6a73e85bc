//! Generated tokens to text, reasoning, calls, and the reason to end.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use redpoll_text::{ReasoningSplitter, Split, TextStream, Tokenizer};

use super::{
    Completion, Event, FinishReason, GenerateOptions, Logprobs, Token, guide::Guide, request::Encoded,
};
use crate::{
    Result,
    language::Language,
    sampler::{Logits, Random},
};

/// Past its budget, reasoning gets this many tokens to finish a character or its closing tag.
const GRACE_TOKENS: usize = 4;

pub(super) struct Reply {
    tokenizer: Tokenizer,
    stream: TextStream,
    splitter: ReasoningSplitter,
    guide: Option<Box<Guide>>,
    stop_tokens: Vec<u32>,
    /// The request's own stop strings, which are the first of the stream's.
    stop_strings: Vec<String>,
    /// The control tokens that stand for their names, because a stop string has those in it.
    named_controls: Vec<u32>,
    /// Decides whether a token's leading space is only SentencePiece's mark of a text's start.
    previous: Option<u32>,
    /// Until it is spent: the most tokens of reasoning, and those that then close it.
    thinking_budget: Option<(usize, Vec<u32>)>,
    /// The tokens that come next, whatever the model would choose.
    forced: VecDeque<u32>,
    pub max_tokens: usize,
    pub alternatives: Option<usize>,
    pub prompt_alternatives: Option<usize>,
    pub completion: Completion,
}

impl Reply {
    pub fn new(
        language: &Language,
        options: &GenerateOptions,
        prompt: &Encoded,
        is_chat: bool,
        random: Random,
    ) -> Result<Self> {
        let (tokenizer, Encoded { tokens: prompt, splitter, prefill, .. }) =
            (language.tokenizer.0.clone(), prompt);
        // Each turn of a conversation needs new ids for its calls, even under one seed.
        let random = random.branch(BuildHasherDefault::<DefaultHasher>::default().hash_one(prompt));
        let guide = Guide::new(language, options, splitter, prefill, random)?.map(Box::new);
        let mut stops = if is_chat { language.template()?.stop_strings() } else { Vec::new() };
        let (mut stop_tokens, mut forced) = (tokenizer.eos().to_vec(), Vec::new());
        let mut stop_strings = Vec::new();
        match &guide {
            // Only the grammar ends such a reply. If reasoning is to come first, it must be opened.
            Some(guide) if guide.is_strict => {
                stops.clear();
                if !guide.is_enforcing() && !splitter.is_reasoning() {
                    forced = language.encode_raw(ReasoningSplitter::START_OF_REASONING, false)?;
                }
            }
            _ => {
                stop_strings.clone_from(&options.stops);
                stop_tokens.extend(&options.stop_tokens);
            }
        }
        let thinking_budget = match options.thinking_budget {
            Some(budget) => Some((budget, language.encode_raw(ReasoningSplitter::END_OF_REASONING, false)?)),
            None => None,
        };
        Ok(Self {
            stream: TextStream::new(stop_strings.iter().chain(&stops)),
            // The white space before a call is not text.
            splitter: if guide.is_some() { splitter.clone().trimming() } else { splitter.clone() },
            guide,
            stop_tokens,
            named_controls: stop_strings.iter().flat_map(|stop| controls_in(language, stop)).collect(),
            stop_strings,
            previous: prompt.last().copied().filter(|_| !is_chat || !prefill.is_empty()),
            thinking_budget,
            forced: forced.into(),
            max_tokens: options.token_limit(is_chat),
            alternatives: options.logprobs,
            prompt_alternatives: options.prompt_logprobs,
            tokenizer: tokenizer.clone(),
            completion: Completion {
                tokenizer,
                scored_prompt: options.prompt_logprobs.map(|_| prompt[1..].to_vec()).unwrap_or_default(),
                text: String::new(),
                reasoning: String::new(),
                tool_calls: Vec::new(),
                tokens: Vec::new(),
                logprobs: Vec::new(),
                prompt_logprobs: Vec::new(),
                finish_reason: FinishReason::Length,
                stop_string: None,
                prompt_tokens: prompt.len(),
                cached_tokens: 0,
                guesses_made: 0,
                guesses_kept: 0,
                prompt_time: Duration::ZERO,
                generation_time: Duration::ZERO,
                snapshots: Vec::new(),
            },
        })
    }

    /// A copy for another of a request's choices.
    pub fn branch(&self, label: u64) -> Self {
        Self {
            tokenizer: self.tokenizer.clone(),
            stream: self.stream.clone(),
            splitter: self.splitter.clone(),
            guide: self.guide.as_ref().map(|guide| Box::new(guide.branch(label))),
            stop_tokens: self.stop_tokens.clone(),
            stop_strings: self.stop_strings.clone(),
            named_controls: self.named_controls.clone(),
            thinking_budget: self.thinking_budget.clone(),
            forced: self.forced.clone(),
            completion: self.completion.clone(),
            ..*self
        }
    }

    /// Makes room for `tokens` of ordinary length.
    pub fn reserve(&mut self, tokens: usize) {
        self.completion.tokens.reserve(tokens);
        self.completion.text.reserve(8 * tokens);
        if self.splitter.is_reasoning() {
            self.completion.reasoning.reserve(8 * tokens);
        }
    }

    /// The token that must come next, if the model has no choice.
    pub fn forced_token(&mut self) -> Option<u32> {
        if let Some((budget, closing)) = &self.thinking_budget
            && let Some(excess) = self.completion.tokens.len().checked_sub(*budget)
            && self.splitter.is_reasoning()
            && (excess >= GRACE_TOKENS
                || !(self.stream.is_inside_character() || self.splitter.is_inside_tag()))
        {
            self.forced.extend(closing);
            self.thinking_budget = None;
        }
        self.forced.pop_front()
    }

    /// One way to spell the text that must come next under a schema or in a call.
    pub fn forced_by_grammar(&self) -> Vec<u32> {
        self.guide.as_ref().map_or_else(Vec::new, |guide| guide.forced())
    }

    /// Bans the tokens that a schema or a call rules out, but for those that [`admits`](Self::admits) does.
    pub fn restrict(&mut self, logits: &mut Logits) -> Result<()> {
        self.guide.as_mut().map_or(Ok(()), |guide| guide.restrict(logits, &self.stop_tokens))
    }

    /// Whether a token that has been drawn may stand.
    pub fn admits(&mut self, id: u32) -> bool {
        let Some(guide) = &mut self.guide else { return true };
        self.stop_tokens.contains(&id)
            || guide.admits(bytes_of(&self.tokenizer, self.previous, id, guide.is_tag(id)))
    }

    /// Takes the next token, and returns why it is the last, if it is.
    pub fn push(
        &mut self,
        id: u32,
        logprobs: Option<Logprobs>,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<FinishReason>> {
        let Self { tokenizer, stream, splitter, guide, completion, .. } = self;
        let enforcer = guide.as_ref().filter(|guide| guide.is_enforcing());
        let was_free = enforcer.is_none();
        let mut ends = enforcer.map_or_else(|| self.stop_tokens.contains(&id), |guide| !guide.allows(id));
        let is_named =
            self.named_controls.contains(&id) || guide.as_ref().is_some_and(|guide| guide.is_tag(id));
        let bytes = if ends { &[] } else { bytes_of(tokenizer, self.previous.replace(id), id, is_named) };
        completion.tokens.push(id);
        completion.logprobs.extend(logprobs);
        emit(Event::Token(Token { id, bytes, logprobs: completion.logprobs.last() }));

        let free = match guide {
            Some(guide) if !ends => guide.push(id, bytes)?,
            _ => bytes,
        };
        deliver(splitter.push(stream.push(free)), completion, emit);
        if let Some(index) = stream.stopped_by() {
            completion.stop_string = self.stop_strings.get(index).cloned();
            ends = true;
        }
        if let Some(guide) = guide.as_mut().filter(|guide| guide.is_enforcing() && !ends) {
            if was_free {
                flush(stream, splitter, completion, emit);
                self.thinking_budget = None;
                self.forced.clear();
            }
            guide.deliver(completion, emit);
            ends = guide.is_complete();
        }
        Ok(match ends {
            true if completion.tool_calls.is_empty() => Some(FinishReason::Stop),
            true => Some(FinishReason::ToolCalls),
            false => (completion.tokens.len() >= self.max_tokens).then_some(FinishReason::Length),
        })
    }

    /// Delivers the text that was held back.
    pub fn finish(mut self, reason: FinishReason, emit: &mut dyn FnMut(Event<'_>)) -> Completion {
        let held = self.guide.as_mut().map(|guide| guide.take_held()).unwrap_or_default();
        deliver(self.splitter.push(self.stream.push(&held)), &mut self.completion, emit);
        flush(&mut self.stream, &mut self.splitter, &mut self.completion, emit);
        Completion { finish_reason: reason, ..self.completion }
    }
}

/// The control tokens whose names are in `text`.
fn controls_in(language: &Language, text: &str) -> Vec<u32> {
    let mut tokens = language.encode_raw(text, false).unwrap_or_default();
    tokens.retain(|&id| language.tokenizer.0.control_name(id).is_some_and(|name| text.contains(name)));
    tokens
}

/// What a token adds to a reply. Some vocabularies make control tokens of the tags around reasoning and
/// calls, which would otherwise have no text.
fn bytes_of(tokenizer: &Tokenizer, previous: Option<u32>, id: u32, is_named: bool) -> &[u8] {
    match tokenizer.control_name(id) {
        Some(tag) if is_named || matches!(tag, "<think>" | "</think>") => tag.as_bytes(),
        _ => tokenizer.token_bytes_after(previous, id),
    }
}

/// Ends the free text.
fn flush(
    stream: &mut TextStream,
    splitter: &mut ReasoningSplitter,
    completion: &mut Completion,
    emit: &mut dyn FnMut(Event<'_>),
) {
    deliver(splitter.push(stream.finish()), completion, emit);
    deliver(splitter.finish(), completion, emit);
}

fn deliver(
    Split { reasoning, answer }: Split<'_>,
    completion: &mut Completion,
    emit: &mut dyn FnMut(Event<'_>),
) {
    if !reasoning.is_empty() {
        completion.reasoning.push_str(reasoning);
        emit(Event::Reasoning(reasoning));
    }
    if !answer.is_empty() {
        completion.text.push_str(answer);
        emit(Event::Text(answer));
    }
}
