//! A choice's events, gathered for another thread.

use std::time::Instant;

use redpoll::{Completion, Event, Logprobs};

/// What a choice has produced since its last delta. One that is not streamed has only one.
#[derive(Debug, Default)]
pub struct Delta {
    /// The choice's place in the response.
    pub index: usize,
    /// Whether the choice has had a delta before.
    pub follows: bool,
    pub token_count: usize,
    /// When the first and the last of those tokens were generated.
    pub span: Option<(Instant, Instant)>,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    pub prompt_logprobs: Vec<Logprobs>,
    /// The tokens, if their log-probabilities were asked for.
    pub scored: Vec<ScoredToken>,
    pub end: Option<redpoll::Result<Box<Completion>>>,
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

impl Delta {
    pub fn add(&mut self, event: Event<'_>) {
        match event {
            Event::Token(token) => {
                let now = Instant::now();
                self.span = Some((self.span.map_or(now, |(first, _)| first), now));
                self.token_count += 1;
                let scored = |logprobs| ScoredToken { id: token.id, bytes: token.bytes.into(), logprobs };
                self.scored.extend(token.logprobs.cloned().map(scored));
            }
            Event::Reasoning(piece) => self.reasoning.push_str(piece),
            Event::Text(piece) => self.text.push_str(piece),
            Event::PromptLogprobs(logprobs) => self.prompt_logprobs = logprobs.into(),
            Event::ToolCall { index, id, name, .. } => {
                let opening = Some((id.into(), name.into()));
                self.calls.push(CallDelta { index, opening, arguments: String::new() });
            }
            Event::ToolArguments { index, piece, .. } => match self.calls.last_mut() {
                Some(call) if call.index == index => call.arguments.push_str(piece),
                _ => self.calls.push(CallDelta { index, opening: None, arguments: piece.into() }),
            },
            Event::Finished(result) => self.end = Some(result),
            _ => {}
        }
    }

    pub fn completion(&self) -> Option<&Completion> {
        self.end.as_ref()?.as_deref().ok()
    }

    pub fn finish_reason(&self) -> Option<&'static str> {
        self.completion().map(|completion| completion.finish_reason.as_str())
    }
}
