//! A state and the tokens that it is to read. A request has one, or two under guidance.

use std::{borrow::Cow, fmt, mem, sync::Arc};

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
    snapshots: Option<Vec<Arc<Snapshot>>>,
    /// Others wait for its state before the last token, so it must stop there.
    pub is_awaited: bool,
    is_scored: bool,
    uses_cache: bool,
    origin: Option<Arc<State>>,
    /// Where its state is worth keeping, in falling order. No step reads across one.
    marks: Vec<usize>,
}

/// Where a lane begins, and what is wanted of it.
#[derive(Default)]
pub(super) struct Setup {
    /// The state before the prompt, if not the model's initial one.
    pub origin: Option<Arc<State>>,
    /// A state that has read the first tokens after that.
    pub start: Option<Arc<Snapshot>>,
    pub keeps_snapshots: bool,
    /// The logits after every token of the prompt are needed.
    pub is_scored: bool,
}

impl Lane {
    /// Goes on from the setup's start or from the cache, whichever has read more.
    pub fn new(
        model: &Model,
        prompt: Encoded,
        setup: Setup,
        cache: Option<&mut PrefixCache>,
    ) -> Result<Self> {
        let Setup { origin, start, keeps_snapshots, is_scored } = setup;
        // The cache takes a state's position for the number of tokens that it has read. And no other
        // request starts from a conversation's origin.
        let uses_cache = origin.as_ref().is_none_or(|origin| origin.position() == 0 && !keeps_snapshots);
        let (cache, last_mark) = (cache.filter(|_| uses_cache), prompt.shared_tokens().len());
        let Encoded { tokens, mut marks, .. } = prompt;
        // A Llama's last entry in the cache serves all its prefixes, but RWKV's state cannot be cut back.
        if cache.is_some() && model.info().flat_state_len.is_some() {
            marks.extend((0..last_mark).step_by(SNAPSHOT_INTERVAL));
        } else {
            marks.retain(|&mark| mark == last_mark && (keeps_snapshots || cache.is_some()));
        }

        // A conversation wants the state at the last mark, so a hit must not pass it.
        let wanted = if keeps_snapshots { &tokens[..=last_mark] } else { &tokens };
        let known = start.as_ref().map_or(0, |start| start.tokens.len());
        let hit = cache
            .filter(|_| !is_scored)
            .and_then(|cache| cache.longest_prefix_after(origin.as_ref(), wanted));
        let (read, state) = match (hit.filter(|hit| hit.position() > known), start, &origin) {
            (Some(hit), ..) => (hit.position(), hit),
            (None, Some(start), _) => (known, start.state.clone()),
            (None, None, Some(origin)) => (0, State::clone(origin)),
            (None, None, None) => (0, model.new_state()?),
        };
        marks.retain(|&mark| mark > read);
        marks.sort_unstable_by(|a, b| b.cmp(a));
        marks.dedup();
        let mut lane = Self {
            tokens,
            state,
            read,
            rows: 0,
            snapshots: keeps_snapshots.then(Vec::new),
            is_awaited: false,
            is_scored,
            uses_cache,
            origin,
            marks,
        };
        lane.keep(None);
        Ok(lane)
    }

    pub fn unread(&self) -> usize {
        self.tokens.len() - self.read
    }

    /// Whether its state has read exactly the tokens that it should have, which a failed step can undo.
    pub fn is_intact(&self) -> bool {
        let start = self.origin.as_ref().map_or(0, |origin| origin.position());
        !self.state.is_spoilt && self.state.position() == start + self.read
    }

    /// The most tokens that it can read in one step.
    pub fn run(&self) -> usize {
        let most = if self.is_awaited { self.unread() - 1 } else { self.unread() };
        self.marks.last().map_or(most, |mark| most.min(mark - self.read))
    }

    /// Whether its tokens, and the state before them, are these.
    pub fn reads(&self, origin: &Option<Arc<State>>, tokens: &[u32]) -> bool {
        self.origin.as_ref().map(Arc::as_ptr) == origin.as_ref().map(Arc::as_ptr) && self.tokens == tokens
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        let (origin, state) = (self.origin.clone(), self.state.clone());
        Arc::new(Snapshot { origin, tokens: self.tokens[..self.read].into(), state })
    }

    pub fn segment(&mut self) -> Segment<'_> {
        let output = if self.is_scored {
            Output::AllLogits
        } else if self.rows == self.unread() {
            Output::LastLogits
        } else {
            Output::Nothing
        };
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
    fn keep(&mut self, cache: Option<&mut PrefixCache>) {
        if let Some(cache) = cache.filter(|_| self.uses_cache) {
            cache.insert_after(self.origin.as_ref(), &self.tokens[..self.read], Cow::Borrowed(&self.state));
        }
        if self.snapshots.is_some() && self.marks.is_empty() {
            let snapshot = self.snapshot();
            self.snapshots.get_or_insert_default().push(snapshot);
        }
    }

    /// Keeps its last state, which the cache takes without a copy, and returns a conversation's snapshots.
    pub fn finish(mut self, cache: Option<&mut PrefixCache>) -> Vec<Arc<Snapshot>> {
        self.keep(None);
        if let Some(cache) = cache.filter(|_| self.uses_cache) {
            cache.insert_after(self.origin.as_ref(), &self.tokens[..self.read], Cow::Owned(self.state));
        }
        self.snapshots.unwrap_or_default()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.fmt(f)
    }
}
