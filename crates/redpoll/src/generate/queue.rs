//! Requests that wait: for a place in the batch, for memory, for the disk, or for another request to read
//! the start of their prompt.

use std::{
    borrow::Cow,
    collections::VecDeque,
    mem,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Instant,
};

use super::{Request, RequestId, lane::Lane, sequence::Sequence};
use crate::{
    Error, Model, Reservation, Result, State,
    budget::{Budget, MEMORY_PATIENCE},
    cache::{PrefixCache, common_len},
};

/// A request waits for another only to save reading this many tokens, or all of its prompt.
const WORTH_WAITING: usize = 32;

/// How far into the queue requests with the same prompt are looked for.
const LOOKAHEAD: usize = 1024;

#[derive(Default)]
pub(super) struct Queue {
    /// The oldest first.
    waiting: VecDeque<Waiting>,
}

struct Waiting {
    id: RequestId,
    request: Request,
    search: FolderSearch,
    /// Since when it has been first in line, with nothing running and yet too little memory.
    refused_since: Option<Instant>,
}

enum FolderSearch {
    NotBegun,
    Running(JoinHandle<Option<State>>),
    Done(Option<State>),
}

/// What a request needs in order to start.
pub(super) struct Admission<'a> {
    pub model: &'a Model,
    pub max_batch: usize,
    pub budget: &'a Budget,
    pub cache: Option<&'a mut PrefixCache>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn push(&mut self, id: RequestId, request: Request) {
        self.waiting.push_back(Waiting { id, request, search: FolderSearch::NotBegun, refused_since: None });
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let index = self.waiting.binary_search_by_key(&id, |waiting| waiting.id).ok()?;
        Some(self.waiting.remove(index)?.request)
    }

    /// Fills the batch in order. A request that waits for the disk or for another holds its place, and one
    /// that waits for memory holds up those behind it too.
    pub fn admit(
        &mut self,
        running: &mut Vec<Sequence>,
        mut needs: Admission<'_>,
        refuse: &mut dyn FnMut(RequestId, Error),
    ) {
        for sequence in &*running {
            self.hand_over(sequence, needs.max_batch);
        }
        let has_starved = running.iter().any(|sequence| sequence.starved_since.is_some());
        let mut held = 0;
        while !has_starved
            && running.len() + held < needs.max_batch
            && let Some(next) = self.waiting.get_mut(held)
        {
            if running.iter().any(|sequence| awaited_len(sequence, &next.request).is_some())
                || !next.has_searched(needs.cache.as_deref(), running.is_empty())
            {
                held += 1;
                continue;
            }
            let Some(memory) = next.reserve(&needs, running.is_empty()).transpose() else { break };
            let Some(next) = self.waiting.remove(held) else { break };
            let id = next.id;
            match memory.and_then(|memory| next.start(memory, needs.cache.as_deref_mut())) {
                Ok(sequence) => running.push(sequence),
                Err(error) => refuse(id, error),
            }
        }
        for sequence in running {
            let awaited =
                self.followers(sequence, needs.max_batch).filter_map(|next| awaited_len(sequence, next));
            sequence.lanes[0].pause_at = awaited.min();
        }
    }

    /// The requests that may start from `sequence`'s state. Each state that is handed over stays in memory
    /// until its requests start, so those far back in the queue get only that of their whole prompt.
    fn followers(&self, sequence: &Sequence, near: usize) -> impl Iterator<Item = &Request> {
        let reach = if sequence.has_replied() { 0 } else { LOOKAHEAD };
        let requests = self.waiting.iter().take(reach).map(|waiting| &waiting.request).enumerate();
        requests
            .filter(move |(place, next)| *place < near || is_same_prompt(sequence, next))
            .map(|(_, next)| next)
    }

    /// Gives `sequence`'s state to the requests for which it has read all that is worth waiting for.
    fn hand_over(&mut self, sequence: &Sequence, near: usize) {
        let lane = &sequence.lanes[0];
        let reach = if sequence.has_replied() { 0 } else { LOOKAHEAD };
        let mut snapshot = None;
        for (place, Waiting { request, .. }) in self.waiting.iter_mut().take(reach).enumerate() {
            let is_same = is_same_prompt(sequence, request);
            let slack = if is_same { 1 } else { WORTH_WAITING };
            if (place < near || is_same)
                && lane.read > request.start_len()
                && shared_len(sequence, request).is_some_and(|len| len - lane.read < slack)
            {
                request.start = Some(snapshot.get_or_insert_with(|| lane.snapshot()).clone());
                if request.reply.prompt_alternatives.is_some() {
                    request
                        .reply
                        .completion
                        .prompt_logprobs
                        .clone_from(&sequence.reply.completion.prompt_logprobs);
                }
            }
        }
    }
}

fn is_same_prompt(sequence: &Sequence, request: &Request) -> bool {
    sequence.lanes[0].tokens == request.prompt.tokens
}

/// How much of `request`'s prompt `sequence` is reading too, unless it has gone past that already. Both
/// leave their last token out, since a state holds no logits.
fn shared_len(sequence: &Sequence, request: &Request) -> Option<usize> {
    let lane = &sequence.lanes[0];
    let scores_serve = match request.reply.prompt_alternatives {
        None => true,
        wanted => wanted == sequence.reply.prompt_alternatives && is_same_prompt(sequence, request),
    };
    let can_follow = !sequence.has_replied()
        && !request.keeps_snapshots
        && scores_serve
        && request.model.is(&lane.state.model)
        && lane.origin().map(std::ptr::from_ref) == request.origin.as_ref().map(Arc::as_ptr);
    if !can_follow {
        return None;
    }
    let shorter = lane.tokens.len().min(request.prompt.tokens.len());
    Some(common_len(&lane.tokens, &request.prompt.tokens).min(shorter - 1)).filter(|&len| len >= lane.read)
}

/// The length at which `request` wants `sequence`'s state, if it should wait for that.
fn awaited_len(sequence: &Sequence, request: &Request) -> Option<usize> {
    let len = shared_len(sequence, request)?;
    let least_gain = if is_same_prompt(sequence, request) { 1 } else { WORTH_WAITING };
    (len > sequence.lanes[0].read && len >= request.start_len() + least_gain).then_some(len)
}

impl Waiting {
    /// Whether the cache's folder has been searched for it. That takes a thread of its own, unless the
    /// batch `is_idle` and so loses nothing by waiting.
    fn has_searched(&mut self, cache: Option<&PrefixCache>, is_idle: bool) -> bool {
        self.search = match mem::replace(&mut self.search, FolderSearch::Done(None)) {
            FolderSearch::NotBegun => {
                let wanted = Lane::wanted_from_cache(&self.request).filter(|_| self.request.origin.is_none());
                match cache.zip(wanted).and_then(|(cache, wanted)| cache.search_of_folder(wanted)) {
                    None => FolderSearch::Done(None),
                    Some(search) if is_idle => FolderSearch::Done(search()),
                    Some(search) => {
                        let thread = thread::Builder::new().name("redpoll-cache".into()).spawn(search);
                        thread.map_or(FolderSearch::Done(None), FolderSearch::Running)
                    }
                }
            }
            FolderSearch::Running(thread) if is_idle || thread.is_finished() => {
                FolderSearch::Done(thread.join().unwrap_or(None))
            }
            unchanged => unchanged,
        };
        matches!(self.search, FolderSearch::Done(_))
    }

    /// Its memory, or `None` if it is to wait for that.
    fn reserve(&mut self, needs: &Admission<'_>, is_idle: bool) -> Result<Option<Reservation>> {
        if !self.request.model.is(needs.model) {
            return Err(Error::invalid("the request was made for another model"));
        }
        let mut memory = needs.budget.reservation();
        let Err(error) = memory.resize(self.request.memory_to_start()) else { return Ok(Some(memory)) };
        self.refused_since = is_idle.then(|| self.refused_since.unwrap_or_else(Instant::now));
        let has_given_up = self.refused_since.is_some_and(|since| since.elapsed() > MEMORY_PATIENCE);
        if error.is_transient() && !has_given_up { Ok(None) } else { Err(error) }
    }

    fn start(self, memory: Reservation, mut cache: Option<&mut PrefixCache>) -> Result<Sequence> {
        let FolderSearch::Done(from_folder) = self.search else { unreachable!("it has searched") };
        if let (Some(state), Some(cache)) = (&from_folder, &mut cache) {
            cache.insert(None, &self.request.prompt.tokens[..state.position()], Cow::Borrowed(state));
        }
        Sequence::new(self.id, self.request, memory, from_folder, cache)
    }
}

impl Request {
    /// The tokens of its prompt that it need not read.
    fn start_len(&self) -> usize {
        self.start.as_ref().map_or(0, |start| start.tokens.len())
    }
}
