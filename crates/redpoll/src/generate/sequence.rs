//! A request that is running.

use std::time::Instant;

use super::{Completion, Event, FinishReason, Logprobs, Request, RequestId, lane::Lane, reply::Reply};
use crate::{
    Result,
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
    guidance_scale: f32,
    sampler: Sampler,
    reply: Reply,
    context: usize,
    started: Instant,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, mut cache: Option<&mut PrefixCache>) -> Result<Self> {
        let Request { model, prompt, guidance, mut sampler, mut reply, start, keeps_snapshots } = request;
        let mut lanes =
            vec![Lane::new(&model, prompt, start.as_deref(), keeps_snapshots, cache.as_deref_mut())?];
        let guidance_scale = guidance.as_ref().map_or(1.0, |(scale, _)| *scale);
        if let Some((_, negative)) = guidance {
            lanes.push(Lane::new(&model, negative, None, false, cache)?);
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

    /// Follows up a step. `outputs` gives the logits of each lane that had rows, in turn.
    pub fn advance<'a>(
        &mut self,
        outputs: &mut impl Iterator<Item = &'a [f32]>,
        logits: &mut Logits,
        mut cache: Option<&mut PrefixCache>,
        emit: &mut dyn FnMut(Event<'_>),
    ) {
        let (mut rows, was_reading) = ([None; 2], self.reply.completion.tokens.is_empty());
        for (index, lane) in self.lanes.iter_mut().enumerate().filter(|(_, lane)| lane.rows > 0) {
            rows[index] = outputs.next();
            lane.advance(cache.as_deref_mut());
        }
        let main = &self.lanes[0];
        if was_reading && rows.iter().any(Option::is_some) {
            self.reply.completion.prompt_time = self.started.elapsed();
            emit(Event::Reading { done: main.read, total: main.tokens.len() });
        }
        if let (0, [Some(own), negative]) = (main.unread(), rows) {
            self.outcome = self.generate(own, negative, logits, emit).transpose();
            let completion = &mut self.reply.completion;
            completion.generation_time = self.started.elapsed().saturating_sub(completion.prompt_time);
        }
    }

    /// Adds a token, and returns why it is the last, if it is.
    fn generate(
        &mut self,
        own: &[f32],
        negative: Option<&[f32]>,
        logits: &mut Logits,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<FinishReason>> {
        if self.reply.max_tokens == 0 {
            return Ok(Some(FinishReason::Length));
        }
        let guidance = negative.map(|negative| (self.guidance_scale, negative));
        logits.set(own, guidance)?;
        let token = match self.reply.forced_token() {
            Some(token) => token,
            None => self.sampler.sample(logits, &self.lanes[0].tokens)?,
        };
        let mut logprobs = None;
        if let Some(count) = self.reply.alternatives {
            // Sampling has changed them.
            logits.set(own, guidance)?;
            let log_sum = logits.log_sum();
            let top = logits.highest(count).map(|(token, logit)| (token, logit - log_sum)).collect();
            logprobs = Some(Logprobs { chosen: logits.values()[token as usize] - log_sum, top });
        }
        self.lanes.iter_mut().for_each(|lane| lane.tokens.push(token));
        let is_full = self.lanes.iter().any(|lane| lane.state.position() >= self.context);
        Ok(self.reply.push(token, logprobs, emit).or(is_full.then_some(FinishReason::Length)))
    }

    /// Ends a sequence that has its outcome.
    pub fn finish(
        mut self,
        cache: Option<&mut PrefixCache>,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Result<Completion> {
        let reason = self.outcome.unwrap_or(Ok(FinishReason::Cancelled))?;
        self.lanes[0].keep(cache);
        self.reply.completion.snapshots = self.lanes[0].snapshots.take().unwrap_or_default();
        Ok(self.reply.finish(reason, emit))
    }
}
