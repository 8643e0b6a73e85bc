//! The one generation loop.

use std::{fmt, mem, ops::ControlFlow};

use redpoll_core::recycle;

use super::{
    Completion, Event, FinishReason, Request,
    lane::Lane,
    memory,
    queue::{Admission, Queue},
    sequence::Sequence,
    speculation::{self, Draft},
};
use crate::{
    CacheOptions, Error, Model, Reservation, Result, Runner, Segment, arch::STEP_ROWS, budget::Budget,
    cache::PrefixCache, sampler::Logits,
};

/// The prompt tokens in a step while another request is generating: enough for the matrix kernels'
/// full speed, and few enough that its stream does not stall.
pub(crate) const SHARED_STEP_ROWS: usize = 64;

/// Names a request within its [`Scheduler`]. Later requests have greater ids, and none is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

/// Runs many requests in one batch. They can be submitted and cancelled between any two steps, and
/// none changes another's result.
///
/// ```
/// use redpoll::{Event, GenerateOptions, Request, Scheduler};
/// # let file = redpoll_testkit::RwkvSpec::new(redpoll_testkit::Version::V7).build().file();
/// # let model = redpoll::Model::open(&file, &Default::default())?;
///
/// let mut scheduler = Scheduler::new(&model, 0);
/// for prompt in ["Once upon a time", "In the beginning"] {
///     scheduler.submit(Request::new(&model, prompt, &GenerateOptions::default().max_tokens(8))?);
/// }
/// while !scheduler.is_idle() {
///     scheduler.step(|id, event| match event {
///         Event::Text(piece) => println!("{id:?}: {piece}"),
///         Event::Finished(Err(error)) => eprintln!("{id:?}: {error}"),
///         _ => {}
///     });
/// }
/// # Ok::<(), redpoll::Error>(())
/// ```
pub struct Scheduler {
    runner: Runner,
    cache: Option<PrefixCache>,
    max_batch: usize,
    next_id: u64,
    budget: Budget,
    /// The runner keeps the scratch memory of its largest step.
    scratch: Reservation,
    is_speculating: bool,
    draft: Option<Draft>,
    queue: Queue,
    /// Those that were cancelled while they waited.
    withdrawn: Vec<(RequestId, Request)>,
    /// The oldest first.
    running: Vec<Sequence>,
    /// One for each thread.
    logits: Vec<Logits>,
    last_step_rows: usize,
    /// These two are kept for their memory.
    segments: Vec<Segment<'static>>,
    readers: Vec<usize>,
}

impl Scheduler {
    /// A scheduler on `threads`, the caller's included. 0 is one for each physical core.
    pub fn new(model: &Model, threads: usize) -> Self {
        Self::within(model, threads, &Budget::unlimited())
    }

    pub(crate) fn within(model: &Model, threads: usize, budget: &Budget) -> Self {
        let runner = Runner::new(model, threads);
        Self {
            runner,
            cache: None,
            max_batch: 16,
            next_id: 0,
            budget: budget.clone(),
            scratch: budget.lasting_reservation(),
            is_speculating: false,
            draft: None,
            queue: Queue::default(),
            withdrawn: Vec::new(),
            running: Vec::new(),
            logits: Vec::new(),
            last_step_rows: 0,
            segments: Vec::new(),
            readers: Vec::new(),
        }
    }

    /// Runs up to this many requests at once, 16 by default. Others wait their turn, and hold no state
    /// of their own.
    #[must_use]
    pub fn max_batch(self, requests: usize) -> Self {
        Self { max_batch: requests.max(1), ..self }
    }

    /// Keeps states in a prefix cache, so that a prompt which starts like an earlier one is not read
    /// again. Fails if the cache's folder cannot be used.
    pub fn cache(self, options: &CacheOptions) -> Result<Self> {
        Ok(Self { cache: Some(PrefixCache::new(self.runner.model(), options, &self.budget)?), ..self })
    }

    /// Has steps check guesses from earlier text, and from `draft` if there is one.
    pub(crate) fn speculate(self, draft: Option<&Model>) -> Result<Self> {
        let draft = draft.map(|draft| Draft::new(draft, self.runner.model(), &self.budget)).transpose()?;
        Ok(Self { is_speculating: true, draft, ..self })
    }

    /// The memory that its cache takes.
    pub fn cache_bytes(&self) -> u64 {
        self.cache.as_ref().map_or(0, PrefixCache::bytes)
    }

    /// How many requests are in the batch.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// How many requests wait for a place in the batch, or for another to read their prompt.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// How many tokens the model read in the last step, of prompts and of replies.
    pub fn last_step_rows(&self) -> usize {
        self.last_step_rows
    }

    /// Its runner, for other work between steps.
    pub fn runner(&mut self) -> &mut Runner {
        &mut self.runner
    }

    /// Queues a request for the next [`step`](Self::step).
    pub fn submit(&mut self, request: Request) -> RequestId {
        self.next_id += 1;
        self.queue.push(RequestId(self.next_id), request);
        RequestId(self.next_id)
    }

    /// Has the next step finish a request with what it has so far. Does nothing to a finished one.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.outcome = Some(Ok(FinishReason::Cancelled));
        } else if let Some(request) = self.queue.remove(id) {
            self.withdrawn.push((id, request));
        }
    }

    /// Whether every request has had its [`Event::Finished`].
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.queue.len() == 0 && self.withdrawn.is_empty()
    }

    /// Runs the model once: a token for every request that is generating, and a part of the others'
    /// prompts. A step that neither starts nor ends a request usually allocates nothing.
    pub fn step(&mut self, mut on_event: impl FnMut(RequestId, Event<'_>)) {
        self.retire(&mut on_event);
        memory::provide_for(&mut self.running, self.runner.model());
        self.admit(&mut on_event);
        self.plan();
        self.advance(&mut on_event);
        self.retire(&mut on_event);
    }

    /// Runs one request to its end, on an idle scheduler. `on_event` gets every event but the last,
    /// and can cancel the request by breaking.
    pub fn run(
        &mut self,
        request: Request,
        mut on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        if !self.is_idle() {
            return Err(Error::invalid("the scheduler has other requests, whose events `run` would lose"));
        }
        let id = self.submit(request);
        loop {
            let (mut result, mut cancels) = (None, false);
            self.step(|_, event| match event {
                Event::Finished(finished) => result = Some(finished),
                event => cancels |= on_event(event).is_break(),
            });
            match result {
                Some(result) => return result.map(|completion| *completion),
                None if cancels => self.cancel(id),
                None => {}
            }
        }
    }

    fn admit(&mut self, emit: &mut dyn FnMut(RequestId, Event<'_>)) {
        let needs = Admission {
            model: self.runner.model(),
            max_batch: self.max_batch,
            budget: &self.budget,
            cache: self.cache.as_mut(),
        };
        self.queue.admit(&mut self.running, needs, &mut |id, error| emit(id, Event::Finished(Err(error))));
    }

    /// How many of `wanted` rows a step can have besides `needed` ones, and at least one. Scratch memory
    /// is reserved for them, but never more than half of what is free, which is left for states.
    pub(crate) fn affordable_rows(&mut self, needed: usize, wanted: usize) -> usize {
        let bytes = |rows: usize| self.runner.model().scratch_bytes((needed + rows).min(STEP_ROWS)) as u64;
        let most = self.scratch.bytes().saturating_add(self.budget.free() / 2);
        let mut rows = wanted;
        while rows > 1 && bytes(rows) > most {
            rows /= 2;
        }
        if bytes(rows) > self.scratch.bytes() {
            self.scratch.set(bytes(rows));
            self.budget.trim_caches();
        }
        rows
    }

    /// Gives out the step's rows: one to each lane that is generating, and the rest to prompts.
    fn plan(&mut self) {
        self.readers.clear();
        let mut decoding_rows = 0;
        let mut prompt_rows = 0;
        for (index, sequence) in self.running.iter_mut().enumerate() {
            sequence.quota = 0;
            if sequence.is_decoding() {
                sequence.quota = sequence.demand();
                decoding_rows += sequence.quota;
            } else if sequence.demand() > 0 {
                prompt_rows += sequence.demand();
                self.readers.push(index);
            }
        }
        let most = if decoding_rows > 0 { SHARED_STEP_ROWS } else { STEP_ROWS };
        let rows = self.affordable_rows(decoding_rows, prompt_rows.min(most));
        self.share_among_readers(rows);
        self.running.iter_mut().for_each(Sequence::plan);
        if self.is_speculating && self.affordable_rows(0, speculation::MOST_ROWS) == speculation::MOST_ROWS {
            speculation::add_guesses(&mut self.running, &mut self.runner, self.draft.as_mut());
        }
        self.last_step_rows =
            self.running.iter().flat_map(|sequence| &sequence.lanes).map(|lane| lane.rows).sum();
    }

    /// The oldest prompt has first claim on half of the rows, so that it cannot starve. The rest go to the
    /// shortest first, so that a long one holds up nobody.
    fn share_among_readers(&mut self, mut rows: usize) {
        let Some(&oldest) = self.readers.first() else { return };
        let running = &mut self.running;
        running[oldest].quota = running[oldest].demand().min(rows / 2);
        rows -= running[oldest].quota;
        self.readers.sort_unstable_by_key(|&index| (running[index].lanes[0].unread(), index));
        for &index in &self.readers {
            let granted = (running[index].demand() - running[index].quota).min(rows);
            running[index].quota += granted;
            rows -= granted;
        }
    }

    fn advance(&mut self, emit: &mut dyn FnMut(RequestId, Event<'_>)) {
        let mut segments = recycle(mem::take(&mut self.segments));
        let lanes = self.running.iter_mut().flat_map(|sequence| &mut sequence.lanes);
        segments.extend(lanes.filter(|lane| lane.rows > 0).map(|lane| lane.segment()));
        let (mut indices, result) = (0..segments.len(), self.runner.forward(&mut segments).map(drop));
        self.segments = recycle(segments);
        if let Err(error) = result {
            return self.recover(&error);
        }
        let vocab_size = self.runner.model().info().vocab_size;
        self.logits.resize_with(self.runner.threads(), || Logits::new(vocab_size));
        let (outputs, pool) = self.runner.outputs_and_pool();
        for sequence in &mut self.running {
            let (id, cache) = (sequence.id, self.cache.as_mut());
            sequence
                .advance((outputs, &mut indices), &mut self.logits[0], cache, &mut |event| emit(id, event));
        }
        // Masks and samplers pass over the vocabulary for each request, which on one thread would cap a
        // large batch. A request whose guesses are right has several tokens to choose, one after another.
        while self.running.iter().any(Sequence::is_due) {
            pool.for_each(&mut self.running, &mut self.logits, |sequence, logits| {
                sequence.choose(outputs, logits)
            });
            for sequence in &mut self.running {
                let id = sequence.id;
                sequence.extend(&mut |event| emit(id, event));
            }
        }
    }

    /// Requests are checked beforehand, so a step fails only through its device, as when memory runs out.
    /// The requests that it left half-read fail. If there are none, the one that wants the most memory
    /// does, and the others try again.
    fn recover(&mut self, error: &Error) {
        let mut has_failed = false;
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.lanes.iter().all(Lane::is_intact))
        {
            (sequence.outcome, has_failed) = (Some(Err(error.clone())), true);
        }
        let in_step =
            self.running.iter_mut().filter(|sequence| sequence.lanes.iter().any(|lane| lane.rows > 0));
        let model = self.runner.model();
        let largest =
            in_step.max_by_key(|sequence| (model.state_bytes(sequence.lanes[0].tokens.len()), sequence.id));
        if let Some(sequence) = largest.filter(|_| !has_failed) {
            sequence.outcome = Some(Err(error.clone()));
        }
    }

    fn retire(&mut self, emit: &mut dyn FnMut(RequestId, Event<'_>)) {
        for (id, request) in self.withdrawn.drain(..) {
            let completion = request.reply.finish(FinishReason::Cancelled, &mut |_| {});
            emit(id, Event::Finished(Ok(Box::new(completion))));
        }
        for sequence in self.running.extract_if(.., |sequence| sequence.outcome.is_some()) {
            let id = sequence.id;
            let result =
                sequence.finish(&mut self.runner, self.cache.as_mut(), self.draft.as_mut(), &mut |event| {
                    emit(id, event)
                });
            emit(id, Event::Finished(result.map(Box::new)));
        }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Scheduler");
        fields.field("running", &self.running.len()).field("waiting", &self.queue.len());
        fields.finish_non_exhaustive()
    }
}
