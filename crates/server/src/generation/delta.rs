//! A choice's events, gathered.

use redpoll::{Completion, FinishReason, Logprobs, StreamEvent};

/// The most memory that a byte of text, and one log-probability, take while they are written as JSON.
const TEXT_COST: usize = 16;
const LOGPROB_COST: usize = 400;

/// What a choice has produced since its last delta. One that is not streamed has only one.
#[derive(Debug, Default)]
pub struct Delta {
    /// The choice's place in the response.
    pub index: usize,
    pub has_token: bool,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    pub prompt_logprobs: Vec<Logprobs>,
    /// The tokens, if their log-probabilities were asked for.
    pub scored: Vec<ScoredToken>,
    pub end: Option<Box<Completion>>,
}

#[derive(Debug)]
pub struct CallDelta {
    pub index: usize,
    /// The call's id and its tool's name, if it starts here.
    pub opening: Option<(String, String)>,
    pub arguments: String,
}

#[derive(Debug)]
pub struct ScoredToken {
    pub id: u32,
    pub bytes: Vec<u8>,
    pub logprobs: Logprobs,
}

/// A part of a delta, for dialects whose replies are lists of blocks.
#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Reasoning(&'a str),
    Text(&'a str),
    Call {
        id: &'a str,
        name: &'a str,
    },
    /// More of the last call's.
    Arguments(&'a str),
}

impl Delta {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    /// Returns the memory that the event will take as JSON.
    pub fn add(&mut self, event: StreamEvent) -> usize {
        let cost_of = |logprobs: &Logprobs| (1 + logprobs.top.len()) * LOGPROB_COST;
        match event {
            StreamEvent::Token { id, bytes, logprobs, .. } => {
                self.has_token = true;
                let cost = bytes.len() * TEXT_COST + logprobs.as_ref().map_or(0, cost_of);
                self.scored.extend(logprobs.map(|logprobs| ScoredToken { id, bytes, logprobs }));
                return cost;
            }
            StreamEvent::PromptLogprobs(logprobs) => {
                self.prompt_logprobs = logprobs;
                return self.prompt_logprobs.iter().map(cost_of).sum();
            }
            StreamEvent::Reasoning(piece) => self.reasoning.push_str(&piece),
            StreamEvent::Text(piece) => self.text.push_str(&piece),
            StreamEvent::ToolCall { index, id, name, .. } => {
                self.calls.push(CallDelta { index, opening: Some((id, name)), arguments: String::new() });
            }
            StreamEvent::ToolArguments { index, piece, .. } => match self.calls.last_mut() {
                Some(call) if call.index == index => call.arguments.push_str(&piece),
                _ => self.calls.push(CallDelta { index, opening: None, arguments: piece }),
            },
            _ => {}
        }
        0
    }

    pub fn has_output(&self) -> bool {
        self.has_token || self.pieces().next().is_some()
    }

    /// Those that are not empty, in the order in which a model writes them.
    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let calls = self.calls.iter().flat_map(|call| {
            let opening = call.opening.as_ref().map(|(id, name)| Piece::Call { id, name });
            opening.into_iter().chain([Piece::Arguments(&call.arguments)])
        });
        let pieces = [Piece::Reasoning(&self.reasoning), Piece::Text(&self.text)].into_iter().chain(calls);
        pieces.filter(|piece| !matches!(piece, Piece::Reasoning("") | Piece::Text("") | Piece::Arguments("")))
    }

    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.end.as_ref().map(|completion| completion.finish_reason)
    }
}
