//! Generated tokens to text, reasoning, and the reason to end.

use std::{collections::VecDeque, time::Duration};

use redpoll_text::{ReasoningSplitter, Split, TextStream, Tokenizer};

use super::{Completion, Event, FinishReason, GenerateOptions, Logprobs, Token};
use crate::{Result, language::Language};

/// Past its budget, reasoning gets this many tokens to finish a character or its closing tag.
const GRACE_TOKENS: usize = 4;

pub(super) struct Reply {
    tokenizer: Tokenizer,
    stream: TextStream,
    splitter: ReasoningSplitter,
    stop_tokens: Vec<u32>,
    /// Decides whether a token's leading space is only SentencePiece's mark of a text's start.
    previous: Option<u32>,
    /// Until it is spent, the most tokens of reasoning.
    thinking_budget: Option<usize>,
    /// The tokens that close the reasoning, which are forced once the budget is spent.
    closing: VecDeque<u32>,
    pub max_tokens: usize,
    pub alternatives: Option<usize>,
    pub completion: Completion,
}

impl Reply {
    pub fn new(
        language: &Language,
        options: &GenerateOptions,
        splitter: ReasoningSplitter,
        prompt: &[u32],
        is_chat: bool,
    ) -> Result<Self> {
        let tokenizer = language.tokenizer.0.clone();
        let turn_ends = if is_chat { language.template()?.stop_strings() } else { Vec::new() };
        let closing = match options.thinking_budget {
            Some(_) => language.encode_raw(ReasoningSplitter::END_OF_REASONING, false)?,
            None => Vec::new(),
        };
        Ok(Self {
            stream: TextStream::new(turn_ends.iter().chain(&options.stops)),
            splitter,
            stop_tokens: [tokenizer.eos(), &options.stop_tokens].concat(),
            previous: prompt.last().copied().filter(|_| !is_chat),
            thinking_budget: options.thinking_budget,
            closing: closing.into(),
            max_tokens: options.token_limit(is_chat),
            alternatives: options.logprobs,
            tokenizer,
            completion: Completion {
                text: String::new(),
                reasoning: String::new(),
                tokens: Vec::new(),
                logprobs: Vec::new(),
                finish_reason: FinishReason::Length,
                prompt_tokens: prompt.len(),
                cached_tokens: 0,
                prompt_time: Duration::ZERO,
                generation_time: Duration::ZERO,
                snapshots: Vec::new(),
            },
        })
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
        if let Some(budget) = self.thinking_budget {
            let excess = self.completion.tokens.len().checked_sub(budget)?;
            let is_midway = self.stream.is_inside_character() || self.splitter.is_inside_tag();
            if !self.splitter.is_reasoning() || (is_midway && excess < GRACE_TOKENS) {
                return None;
            }
            self.thinking_budget = None;
        }
        self.closing.pop_front()
    }

    /// Takes the next token, and returns why it is the last, if it is.
    pub fn push(
        &mut self,
        id: u32,
        logprobs: Option<Logprobs>,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Option<FinishReason> {
        let ends = self.stop_tokens.contains(&id);
        let bytes = match self.tokenizer.control_name(id) {
            _ if ends => &[],
            // Some vocabularies make control tokens of these, which would otherwise have no text.
            Some(tag @ ("<think>" | "</think>")) => tag.as_bytes(),
            _ => self.tokenizer.token_bytes_after(self.previous.replace(id), id),
        };
        self.completion.tokens.push(id);
        self.completion.logprobs.extend(logprobs);
        emit(Event::Token(Token { id, bytes, logprobs: self.completion.logprobs.last() }));
        deliver(self.splitter.push(self.stream.push(bytes)), &mut self.completion, emit);
        if ends || self.stream.stopped_by().is_some() {
            return Some(FinishReason::Stop);
        }
        (self.completion.tokens.len() >= self.max_tokens).then_some(FinishReason::Length)
    }

    /// Delivers the text that was held back.
    pub fn finish(mut self, reason: FinishReason, emit: &mut dyn FnMut(Event<'_>)) -> Completion {
        deliver(self.splitter.push(self.stream.finish()), &mut self.completion, emit);
        deliver(self.splitter.finish(), &mut self.completion, emit);
        Completion { finish_reason: reason, ..self.completion }
    }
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
