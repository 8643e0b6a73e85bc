//! Separates `<think>…</think>` from the answer while a reply streams.

use super::Thinking;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

/// The reasoning and the answer in one piece of a reply. Either may be empty; reasoning comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split<'a> {
    /// Text from inside the tags.
    pub reasoning: &'a str,
    /// Text for the user.
    pub answer: &'a str,
}

/// Sorts a streamed reply into reasoning and answer, dropping the tags and the white space around them.
///
/// Only a tag at the very start opens reasoning. The result does not depend on how the reply is cut.
#[derive(Clone, Debug)]
pub struct ReasoningSplitter {
    state: State,
    /// Drop white space at the ends of the answer too. In RWKV's format it belongs to the template.
    trims_answer: bool,
    /// Nothing but white space has arrived in this state.
    fresh: bool,
    held: String,
    reasoning: String,
    answer: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The reply may yet open with a tag.
    Undecided,
    /// The prompt ended one `>` short of a tag.
    InsideTag {
        opening: bool,
    },
    Reasoning,
    Answer,
}

impl ReasoningSplitter {
    /// The text that closes reasoning. To end it early, make the model read this and push it here too.
    pub const END_OF_REASONING: &str = CLOSE;

    /// The text that opens reasoning.
    pub const START_OF_REASONING: &str = OPEN;

    /// A splitter for which all text is the answer, unchanged: the one for raw prompts.
    pub fn answer_only() -> Self {
        Self { fresh: false, ..Self::new(State::Answer, false) }
    }

    pub(super) fn after_rwkv_prompt(thinking: Thinking) -> Self {
        let state = match thinking {
            Thinking::Unspecified => State::Undecided,
            _ => State::InsideTag { opening: thinking == Thinking::On },
        };
        Self::new(state, true)
    }

    pub(super) fn after_prompt(prompt: &str) -> Self {
        Self::new(if prompt.trim_end().ends_with(OPEN) { State::Reasoning } else { State::Undecided }, false)
    }

    /// For the rest of a turn that starts with `text`.
    pub(super) fn within_turn(text: &str) -> Self {
        let is_open = text.trim_start().starts_with(OPEN) && !text.contains(CLOSE);
        Self { fresh: false, ..Self::new(if is_open { State::Reasoning } else { State::Answer }, false) }
    }

    fn new(state: State, trims_answer: bool) -> Self {
        let buffer = || String::with_capacity(256);
        Self { state, trims_answer, fresh: true, held: buffer(), reasoning: buffer(), answer: buffer() }
    }

    /// Also drops the white space at the ends of the answer.
    #[must_use]
    pub fn trimming(self) -> Self {
        Self { trims_answer: true, ..self }
    }

    /// Whether the model is reasoning now.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning | State::InsideTag { opening: true })
    }

    /// Whether the reasoning so far ends in what may become a tag.
    pub fn is_inside_tag(&self) -> bool {
        matches!(self.state, State::InsideTag { .. }) || self.held.contains('<')
    }

    /// Takes the next piece of the reply and returns the text whose place is now certain.
    pub fn push(&mut self, text: &str) -> Split<'_> {
        self.reasoning.clear();
        self.answer.clear();
        self.held.push_str(text);
        while self.step() {}
        Split { reasoning: &self.reasoning, answer: &self.answer }
    }

    /// Ends the reply and returns what was held back. A tag that was cut short is dropped; a lone `<` is text.
    pub fn finish(&mut self) -> Split<'_> {
        self.reasoning.clear();
        self.answer.clear();
        match (self.state, self.held.trim()) {
            (State::Reasoning, "<") => self.reasoning.push_str(&self.held),
            (State::Undecided, rest @ ("" | "<")) => {
                self.answer.push_str(if self.trims_answer { rest } else { &self.held });
            }
            _ => {}
        }
        self.held.clear();
        Split { reasoning: &self.reasoning, answer: &self.answer }
    }

    /// Moves what it can out of `held`, and returns whether the state changed.
    fn step(&mut self) -> bool {
        let blank = self.held.len() - self.held.trim_start().len();
        let rest = &self.held[blank..];
        match self.state {
            State::Undecided if rest.starts_with(OPEN) => self.enter(State::Reasoning, blank + OPEN.len()),
            State::Undecided if OPEN.starts_with(rest) => return false,
            State::Undecided => (self.state, self.fresh) = (State::Answer, self.trims_answer),
            State::InsideTag { .. } if rest.is_empty() => return false,
            State::InsideTag { opening } => {
                let skipped = blank + usize::from(rest.starts_with('>'));
                self.enter(if opening { State::Reasoning } else { State::Answer }, skipped);
            }
            State::Reasoning | State::Answer if self.fresh => {
                self.fresh = rest.is_empty();
                self.held.drain(..blank);
                return !self.fresh;
            }
            State::Reasoning => {
                let Some(end) = self.held.find(CLOSE) else {
                    let tag = self.held.rfind('<').filter(|&start| CLOSE.starts_with(&self.held[start..]));
                    let certain = self.held[..tag.unwrap_or(self.held.len())].trim_end().len();
                    self.reasoning.push_str(self.held.drain(..certain).as_str());
                    return false;
                };
                self.reasoning.push_str(self.held[..end].trim_end());
                self.enter(State::Answer, end + CLOSE.len());
            }
            State::Answer => {
                let certain = if self.trims_answer { self.held.trim_end().len() } else { self.held.len() };
                self.answer.push_str(self.held.drain(..certain).as_str());
                return false;
            }
        }
        true
    }

    fn enter(&mut self, state: State, skipped: usize) {
        self.held.drain(..skipped);
        (self.state, self.fresh) = (state, true);
    }
}
