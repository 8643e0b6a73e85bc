//! A request that is running.

use std::time::Instant;

use super::{
    Completion, Event, FinishReason, Logprobs, Request, RequestId,
    lane::{Lane, Setup},
    reply::Reply,
};
use crate::{
    Outputs, Result,
    sampler::{Logits, Sampler},
    state::PrefixCache,
};

/// Room for this many tokens is made at the start. After that, the lists double as they fill.
const RESERVED_TOKENS: usize = 4096;

pub(super) struct Sequence {
    pub id: RequestId,
    /// The prompt's, then the negative prompt's.
    pub lanes: Vec<Lane>,
    /// The rows that it is granted in this step.
    pub quota: usize,
    pub outcome: Option<Result<FinishReason>>,
    next: Option<Next>,
    guidance_scale: f32,
    sampler: Sampler,
    reply: Reply,
    context: usize,
    started: Instant,
}

/// A token on its way, within one step.
enum Next {
    /// These segments of the step have its logits.
    Due {
        own: usize,
        negative: Option<usize>,
    },
    Chosen(Result<(u32, Option<Logprobs>)>),
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, mut cache: Option<&mut PrefixCache>) -> Result<Self> {
        let Request { model, prompt, guidance, mut sampler, mut reply, origin, start, keeps_snapshots } =
            request;
        // Guidance compares two prompts under one tuned state, but a conversation's origin is part of its prompt.
        let negative_setup =
            Setup { origin: origin.clone().filter(|_| !keeps_snapshots), ..Setup::default() };
        let setup = Setup { origin, start, keeps_snapshots, is_scored: reply.prompt_alternatives.is_some() };
        let mut lanes = vec![Lane::new(&model, prompt, setup, cache.as_deref_mut())?];
        let guidance_scale = guidance.as_ref().map_or(1.0, |(scale, _)| *scale);
        if let Some((_, negative)) = guidance {
            lanes.push(Lane::new(&model, negative, negative_setup, cache)?);
        }
        let room = reply.max_tokens.min(RESERVED_TOKENS);
        lanes.iter_mut().for_each(|lane| lane.tokens.reserve(room));
        sampler.reserve(room);
        reply.reserve(room);
        reply.completion.cached_tokens = lanes[0].read;
        Ok(Self {
            id,
            lanes,
            quota: 0,
            outcome: None,
            next: None,
            guidance_scale,
            sampler,
            reply,
            context: model.info().context.unwrap_or(usize::MAX),
            started: Instant::now(),
        })
    }

    /// Whether one token for each lane is all that it has left to read.
    pub fn is_decoding(&self) -> bool {
        self.lanes.iter().all(|lane| lane.unread() == 1)
    }

    /// Whether `request` could skip the reading that this has done or is doing.
    fn reads_for(&self, request: &Request) -> bool {
        self.reply.completion.tokens.is_empty()
            && request.start.is_none()
            && !request.keeps_snapshots
            && [None, self.reply.prompt_alternatives].contains(&request.reply.prompt_alternatives)
            && self.lanes[0].reads(&request.origin, &request.prompt.tokens)
    }

    /// Whether `request` should wait for this to read their prompt.
    pub fn is_awaited_by(&self, request: &Request) -> bool {
        self.lanes[0].unread() > 1 && self.reads_for(request)
    }

    /// When it has read all but the last token, gives that state to the requests with the same prompt.
    pub fn share_reading<'a>(&self, requests: impl Iterator<Item = &'a mut Request>) {
        let (main, mut snapshot) = (&self.lanes[0], None);
        if main.unread() > 1 || !self.reply.completion.tokens.is_empty() {
            return;
        }
        for request in requests.filter(|request| self.reads_for(request)) {
            request.start = Some(snapshot.get_or_insert_with(|| main.snapshot()).clone());
            if request.reply.prompt_alternatives.is_some() {
                request.reply.completion.prompt_logprobs.clone_from(&self.reply.completion.prompt_logprobs);
            }
        }
    }

    /// The most rows that it could use in one step.
    pub fn demand(&self) -> usize {
        self.lanes.iter().map(Lane::run).sum()
    }

    /// Shares its quota among its lanes. Their logits are needed together, so they read their last
    /// tokens in the same step.
    pub fn plan(&mut self) {
        let finishes = self.quota.min(self.demand()) == self.lanes.iter().map(Lane::unread).sum::<usize>();
        for lane in &mut self.lanes {
            lane.rows = lane.run().min(lane.unread() - usize::from(!finishes)).min(self.quota);
            self.quota -= lane.rows;
        }
    }

    /// Follows up a step. `segments` gives the index among `outputs` of each lane that had rows, in turn.
    pub fn advance(
        &mut self,
        (outputs, segments): (&Outputs, &mut impl Iterator<Item = usize>),
        logits: &mut Logits,
        mut cache: Option<&mut PrefixCache>,
        emit: &mut dyn FnMut(Event<'_>),
    ) {
        let (mut indices, was_reading) = ([None; 2], self.reply.completion.tokens.is_empty());
        for (index, lane) in self.lanes.iter_mut().enumerate().filter(|(_, lane)| lane.rows > 0) {
            indices[index] = segments.next();
            lane.advance(cache.as_deref_mut());
        }
        if was_reading && indices.iter().any(Option::is_some) {
            self.reply.completion.prompt_time = self.started.elapsed();
            emit(Event::Reading { done: self.lanes[0].read, total: self.lanes[0].tokens.len() });
        }
        let [Some(own), negative] = indices else { return };
        if was_reading && let Err(error) = self.score(outputs.get(own), logits, emit) {
            self.outcome = Some(Err(error));
        } else if self.lanes[0].unread() == 0 && self.reply.max_tokens == 0 {
            self.outcome = Some(Ok(FinishReason::Length));
        } else if self.lanes[0].unread() == 0 {
            self.next = Some(Next::Due { own, negative });
        }
    }

    /// Chooses its next token, if the step gave the logits for one. Any thread can do that.
    pub fn choose(&mut self, outputs: &Outputs, logits: &mut Logits) {
        if let Some(Next::Due { own, negative }) = self.next {
            let own = outputs.get(own);
            let last = &own[own.len() - logits.values().len()..];
            self.next =
                Some(Next::Chosen(self.sample(last, negative.map(|index| outputs.get(index)), logits)));
        }
    }

    /// Adds the token that it has chosen, if any.
    pub fn extend(&mut self, emit: &mut dyn FnMut(Event<'_>)) {
        let Some(Next::Chosen(chosen)) = self.next.take() else { return };
        self.outcome = chosen.and_then(|(token, logprobs)| self.push(token, logprobs, emit)).transpose();
        let completion = &mut self.reply.completion;
        completion.generation_time = self.started.elapsed().saturating_sub(completion.prompt_time);
    }

    /// Takes the log-probabilities of the prompt, if they are wanted, from the logits of a step's `rows`.
    fn score(&mut self, rows: &[f32], logits: &mut Logits, emit: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let Some(alternatives) = self.reply.prompt_alternatives else { return Ok(()) };
        let (main, scores) = (&self.lanes[0], &mut self.reply.completion.prompt_logprobs);
        for (row, &token) in rows.chunks(logits.values().len()).zip(&main.tokens[scores.len() + 1..]) {
            logits.set(row, None)?;
            scores.push(Logprobs::of(token, alternatives, logits));
        }
        if main.unread() == 0 {
            emit(Event::PromptLogprobs(scores));
        }
        Ok(())
    }

    fn sample(
        &mut self,
        own: &[f32],
        negative: Option<&[f32]>,
        logits: &mut Logits,
    ) -> Result<(u32, Option<Logprobs>)> {
        let guidance = negative.map(|negative| (self.guidance_scale, negative));
        logits.set(own, guidance)?;
        let token = match self.reply.forced_token() {
            Some(token) => token,
            None => {
                self.reply.restrict(logits)?;
                self.sampler.sample(logits, &self.lanes[0].tokens, |token| self.reply.admits(token))?
            }
        };
        let mut logprobs = None;
        if let Some(count) = self.reply.alternatives {
            // Sampling has changed them.
            logits.set(own, guidance)?;
            logprobs = Some(Logprobs::of(token, count, logits));
        }
        Ok((token, logprobs))
    }

    /// Adds a token, and returns why it is the last, if it is.
    fn push(
        &mut self,
        token: u32,
        logprobs: Option<Logprobs>,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<FinishReason>> {
        self.lanes.iter_mut().for_each(|lane| lane.tokens.push(token));
        let is_full = self.lanes.iter().any(|lane| lane.state.position() >= self.context);
        Ok(self.reply.push(token, logprobs, emit)?.or(is_full.then_some(FinishReason::Length)))
    }

    /// Ends a sequence that has its outcome.
    pub fn finish(
        mut self,
        cache: Option<&mut PrefixCache>,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Result<Completion> {
        let reason = self.outcome.unwrap_or(Ok(FinishReason::Cancelled))?;
        self.reply.completion.snapshots = self.lanes.swap_remove(0).finish(cache);
        Ok(self.reply.finish(reason, emit))
    }
}
