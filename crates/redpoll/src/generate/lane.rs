//! A state and the tokens that it is to read. A request has one, or two under guidance.

use std::{borrow::Cow, fmt, mem, sync::Arc};

use super::{Request, request::Encoded};
use crate::{Model, Output, Result, Runner, Segment, State, cache::PrefixCache};

/// In a long text, a state that cannot go back is cached every this many tokens.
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
    /// The last of those rows: tokens that may come next.
    pub guesses: Vec<u32>,
    /// The unread tokens and the guesses, as one list for the runner.
    input: Vec<u32>,
    /// The state before the guesses, and what it had read, if it may be unable to go back.
    fork: Option<(State, usize)>,
    /// It went back to its fork, and reads the tokens since then with its next step.
    pub is_behind: bool,
    /// For a conversation: its states at the prompt's last mark, and at the end.
    snapshots: Option<Vec<Arc<Snapshot>>>,
    /// Other requests wait for its state at this length, so no step may read across it.
    pub pause_at: Option<usize>,
    is_scored: bool,
    uses_cache: bool,
    /// It gives the cache a state only every [`SNAPSHOT_INTERVAL`] tokens.
    spares_cache: bool,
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
    /// One from the cache's folder, which has read the first of the prompt's tokens.
    pub from_folder: Option<State>,
    pub keeps_snapshots: bool,
    /// The logits after every token of the prompt are needed.
    pub is_scored: bool,
}

/// The cache takes a state's position for the number of tokens that it has read. And no other request starts
/// from a conversation's origin.
fn uses_cache(origin: Option<&State>, keeps_snapshots: bool) -> bool {
    origin.is_none_or(|origin| origin.position() == 0 && !keeps_snapshots)
}

/// The most that a cached state may have read. The last token is always read, because logits are not kept,
/// and a conversation wants the state at the last mark.
fn reusable(prompt: &Encoded, keeps_snapshots: bool) -> &[u32] {
    if keeps_snapshots { prompt.shared_tokens() } else { &prompt.tokens[..prompt.tokens.len() - 1] }
}

impl Lane {
    /// The tokens that a request's first lane would look for in a cache.
    pub fn wanted_from_cache(request: &Request) -> Option<&[u32]> {
        let is_scored = request.reply.prompt_alternatives.is_some();
        (uses_cache(request.origin.as_deref(), request.keeps_snapshots) && !is_scored)
            .then(|| reusable(&request.prompt, request.keeps_snapshots))
    }

    /// Goes on from the setup's start or from the cache, whichever has read more.
    pub fn new(
        model: &Model,
        prompt: Encoded,
        setup: Setup,
        cache: Option<&mut PrefixCache>,
    ) -> Result<Self> {
        let Setup { origin, start, from_folder, keeps_snapshots, is_scored } = setup;
        let uses_cache = uses_cache(origin.as_deref(), keeps_snapshots);
        let cache = cache.filter(|_| uses_cache);
        let has_cache = cache.is_some();
        let wanted = reusable(&prompt, keeps_snapshots);
        // A conversation has its own states. Once its tokens take more than a state does, an entry for each
        // turn would be mostly tokens, and a turn would cost more the longer the conversation is.
        let spares_cache =
            start.as_ref().is_some_and(|start| size_of_val(&*start.tokens) > start.state.bytes());
        let in_memory = cache
            .filter(|_| !is_scored && !spares_cache)
            .and_then(|cache| cache.find(origin.as_ref(), wanted));
        let hit = in_memory.into_iter().chain(from_folder).max_by_key(State::position);
        let known = start.as_ref().map_or(0, |start| start.tokens.len());
        let (read, state) = match (hit.filter(|hit| hit.position() > known), start) {
            (Some(hit), _) => (hit.position(), hit),
            (None, Some(start)) => (known, start.state.clone()),
            (None, None) => (0, first_state(model, origin.as_deref())?),
        };

        let last_mark = prompt.shared_tokens().len();
        let Encoded { tokens, mut marks, .. } = prompt;
        // Where states can go back, the last entry in the cache serves all its prefixes.
        if has_cache && !model.rewinds() {
            marks.extend((0..last_mark).step_by(SNAPSHOT_INTERVAL));
        } else {
            marks.retain(|&mark| mark == last_mark && (keeps_snapshots || has_cache));
        }
        marks.retain(|&mark| mark > read);
        marks.sort_unstable_by(|a, b| b.cmp(a));
        marks.dedup();
        let mut lane = Self {
            tokens,
            state,
            read,
            rows: 0,
            guesses: Vec::new(),
            input: Vec::new(),
            fork: None,
            is_behind: false,
            snapshots: keeps_snapshots.then(Vec::new),
            pause_at: None,
            is_scored,
            uses_cache,
            spares_cache,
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
        !self.state.is_spoilt && self.state.position() == self.start_position() + self.read
    }

    fn start_position(&self) -> usize {
        self.origin().map_or(0, State::position)
    }

    /// The position of a state that has read all its tokens.
    pub fn end_position(&self) -> usize {
        self.start_position() + self.tokens.len()
    }

    /// Has the planned step read `guesses` after its own tokens.
    pub fn add_guesses(&mut self, guesses: impl Iterator<Item = u32>, rewinds: bool) {
        self.guesses.extend(guesses);
        if !self.guesses.is_empty() {
            self.input.clear();
            self.input.extend(self.tokens[self.read..].iter().chain(&self.guesses));
            self.rows = self.input.len();
            self.fork = (!rewinds).then(|| (self.state.clone(), self.read));
        }
    }

    /// After the step's tokens have been chosen, takes the guesses that were not kept out of the state.
    pub fn drop_guesses(&mut self) {
        let fork = self.fork.take();
        if self.guesses.is_empty() {
            return;
        }
        self.guesses.clear();
        let position = self.end_position() - 1;
        match fork {
            Some((state, read)) if position < self.state.earliest() => {
                self.state = state;
                self.read = read;
                self.is_behind = true;
            }
            _ => {
                self.state.truncate(position);
                self.read = self.tokens.len() - 1;
            }
        }
    }

    /// Brings a state that is behind to where it would be had there been no guesses.
    pub fn catch_up(&mut self, runner: &mut Runner) -> Result<()> {
        if mem::take(&mut self.is_behind) {
            let end = self.tokens.len() - 1;
            runner.forward(&mut [Segment::new(
                &mut self.state,
                &self.tokens[self.read..end],
                Output::Nothing,
            )])?;
            self.read = end;
        }
        Ok(())
    }

    pub fn origin(&self) -> Option<&State> {
        self.origin.as_deref()
    }

    /// The most tokens that it can read in one step.
    pub fn run(&self) -> usize {
        let stops = self.marks.last().copied().into_iter().chain(self.pause_at);
        stops.fold(self.tokens.len(), usize::min) - self.read
    }

    /// Forgets what it has read, to free its state's memory. `is_scored` is for the second reading.
    pub fn start_again(&mut self, model: &Model, is_scored: bool) -> Result<()> {
        self.state = first_state(model, self.origin())?;
        self.read = 0;
        self.is_behind = false;
        self.is_scored &= is_scored;
        Ok(())
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        let (origin, state) = (self.origin.clone(), self.state.clone());
        Arc::new(Snapshot { origin, tokens: self.tokens[..self.read].into(), state })
    }

    pub fn segment(&mut self) -> Segment<'_> {
        if !self.guesses.is_empty() {
            return Segment::new(&mut self.state, &self.input, Output::AllLogits);
        }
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
        self.read += mem::take(&mut self.rows) - self.guesses.len();
        self.is_behind = false;
        if self.marks.pop_if(|mark| *mark == self.read).is_some() {
            self.keep(cache);
        } else if self.pause_at == Some(self.read) && self.unread() > 1 {
            // Prompts part here, so later ones are likely to as well.
            self.offer_to(cache);
        }
    }

    /// Whether the cache should have its state as it is now.
    fn is_worth_caching(&self) -> bool {
        self.uses_cache && (!self.spares_cache || self.read.is_multiple_of(SNAPSHOT_INTERVAL))
    }

    fn offer_to(&self, cache: Option<&mut PrefixCache>) {
        if let Some(cache) = cache.filter(|_| self.is_worth_caching()) {
            cache.insert(self.origin.as_ref(), &self.tokens[..self.read], Cow::Borrowed(&self.state));
        }
    }

    /// Gives the state to the cache, and from the last mark on to the conversation.
    fn keep(&mut self, cache: Option<&mut PrefixCache>) {
        self.offer_to(cache);
        if self.snapshots.is_some() && self.marks.is_empty() {
            let snapshot = self.snapshot();
            self.snapshots.get_or_insert_default().push(snapshot);
        }
    }

    /// Keeps its last state, which the cache takes without a copy, and returns a conversation's snapshots.
    pub fn finish(mut self, cache: Option<&mut PrefixCache>) -> Vec<Arc<Snapshot>> {
        self.keep(None);
        if let Some(cache) = cache.filter(|_| self.is_worth_caching()) {
            cache.insert(self.origin.as_ref(), &self.tokens[..self.read], Cow::Owned(self.state));
        }
        self.snapshots.unwrap_or_default()
    }
}

fn first_state(model: &Model, origin: Option<&State>) -> Result<State> {
    origin.map_or_else(|| model.new_state(), |origin| Ok(origin.clone()))
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.fmt(f)
    }
}
