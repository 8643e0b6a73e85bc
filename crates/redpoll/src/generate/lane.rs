//! A state and the tokens that it is to read. A request has one, or two under guidance.

use super::request::Encoded;
use crate::{Model, Output, Result, Segment, State};

/// In a long text, RWKV's state is cached every this many tokens. A Llama's can be cut back instead.
const SNAPSHOT_INTERVAL: usize = 1024;

/// A state, and the tokens of a prompt that it has read.
#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub tokens: Vec<u32>,
    pub state: State,
}

pub(super) struct Lane {
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    pub state: State,
    /// How many of the tokens the state has read.
    pub read: usize,
    /// How many more it reads in this step.
    pub rows: usize,
    /// Where its state is worth keeping, in falling order. No step reads across one.
    marks: Vec<usize>,
}

impl Lane {
    /// `start` has read fewer of the prompt's tokens than all.
    pub fn new(model: &Model, prompt: Encoded, start: Option<(usize, State)>) -> Result<Self> {
        let (read, state) = start.map_or_else(|| model.new_state().map(|state| (0, state)), Ok)?;
        let Encoded { tokens, mut marks, .. } = prompt;
        if !marks.is_empty() && model.info().context.is_none() {
            marks.extend((0..tokens.len()).step_by(SNAPSHOT_INTERVAL));
        }
        marks.retain(|&mark| mark > read && mark < tokens.len());
        marks.sort_unstable_by(|a, b| b.cmp(a));
        marks.dedup();
        Ok(Self { tokens, state, read, rows: 0, marks })
    }

    pub fn unread(&self) -> usize {
        self.tokens.len() - self.read
    }

    /// The most tokens that it can read in one step.
    pub fn run(&self) -> usize {
        self.marks.last().map_or(self.unread(), |mark| mark - self.read)
    }

    pub fn segment(&mut self) -> Segment<'_> {
        let output = if self.rows == self.unread() { Output::LastLogits } else { Output::Nothing };
        Segment::new(&mut self.state, &self.tokens[self.read..][..self.rows], output)
    }

    /// Notes that the step's rows have been read, and returns whether that reached a mark.
    pub fn advance(&mut self) -> bool {
        self.read += std::mem::take(&mut self.rows);
        self.marks.pop_if(|mark| *mark == self.read).is_some()
    }

    pub fn has_marks_left(&self) -> bool {
        !self.marks.is_empty()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { tokens: self.tokens[..self.read].into(), state: self.state.clone() }
    }
}
