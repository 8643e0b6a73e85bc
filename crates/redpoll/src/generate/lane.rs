//! A state and the tokens that it is to read. A request has one, or two under guidance.

use std::{fmt, mem, sync::Arc};

use super::request::Encoded;
use crate::{Model, Output, Result, Segment, State, state::PrefixCache};

/// In a long text, RWKV's state is cached every this many tokens.
const SNAPSHOT_INTERVAL: usize = 1024;

/// A state, and the tokens of a prompt that it has read.
pub(crate) struct Snapshot {
    /// The state before the tokens, if not the model's initial one.
    pub origin: Option<Arc<State>>,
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
    /// For a conversation: its states at the prompt's last mark, and at the end.
    pub snapshots: Option<Vec<Arc<Snapshot>>>,
    origin: Option<Arc<State>>,
    /// Where its state is worth keeping, in falling order. No step reads across one.
    marks: Vec<usize>,
}

impl Lane {
    /// Goes on from `start` or from the cache, whichever has read more.
    pub fn new(
        model: &Model,
        prompt: Encoded,
        start: Option<&Snapshot>,
        keeps_snapshots: bool,
        cache: Option<&mut PrefixCache>,
    ) -> Result<Self> {
        let origin = start.and_then(|start| start.origin.clone());
        let (cache, last_mark) = (cache.filter(|_| origin.is_none()), prompt.shared_tokens().len());
        let Encoded { tokens, mut marks, .. } = prompt;
        // A Llama's last entry in the cache serves all its prefixes, but RWKV's state cannot be cut back.
        if cache.is_some() && model.info().context.is_none() {
            marks.extend((0..last_mark).step_by(SNAPSHOT_INTERVAL));
        } else {
            marks.retain(|&mark| mark == last_mark && (keeps_snapshots || cache.is_some()));
        }

        // A conversation wants the state at the last mark, so a hit must not pass it.
        let wanted = if keeps_snapshots { &tokens[..=last_mark] } else { &tokens };
        let known = start.map_or(0, |start| start.tokens.len());
        let hit = cache.and_then(|cache| cache.longest_prefix(wanted)).filter(|hit| hit.position() > known);
        let (read, state) = match (hit, start) {
            (Some(hit), _) => (hit.position(), hit),
            (None, Some(start)) => (known, start.state.clone()),
            (None, None) => (0, model.new_state()?),
        };
        marks.retain(|&mark| mark > read);
        marks.sort_unstable_by(|a, b| b.cmp(a));
        marks.dedup();
        let mut lane =
            Self { tokens, state, read, rows: 0, snapshots: keeps_snapshots.then(Vec::new), origin, marks };
        lane.keep(None);
        Ok(lane)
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

    /// Notes that the step's rows have been read.
    pub fn advance(&mut self, cache: Option<&mut PrefixCache>) {
        self.read += mem::take(&mut self.rows);
        if self.marks.pop_if(|mark| *mark == self.read).is_some() {
            self.keep(cache);
        }
    }

    /// Gives the state to the cache, and from the last mark on to the conversation.
    pub fn keep(&mut self, cache: Option<&mut PrefixCache>) {
        let tokens = &self.tokens[..self.read];
        if let Some(cache) = cache.filter(|_| self.origin.is_none()) {
            cache.insert(tokens, &self.state);
        }
        if let Some(snapshots) = self.snapshots.as_mut().filter(|_| self.marks.is_empty()) {
            let (origin, state) = (self.origin.clone(), self.state.clone());
            snapshots.push(Arc::new(Snapshot { origin, tokens: tokens.into(), state }));
        }
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.fmt(f)
    }
}
