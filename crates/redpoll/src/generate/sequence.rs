//! A request that is running.

use std::time::Instant;

use super::{
    Completion, Event, FinishReason, Logprobs, Request, RequestId,
    lane::{Lane, Setup},
    reply::Reply,
    speculation::{Draft, Guesser},
};
use crate::{
    Model, Outputs, Reservation, Result, Runner, State,
    cache::PrefixCache,
    sampler::{Logits, Sampler},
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
    pub reply: Reply,
    /// For its states and its reply.
    pub memory: Reservation,
    /// Since when it has lacked the memory for its next step.
    pub starved_since: Option<Instant>,
    next: Option<Next>,
    guidance_scale: f32,
    pub sampler: Sampler,
    pub guesser: Guesser,
    context: usize,
    started: Instant,
}

/// A token on its way, within one step.
enum Next {
    Due(Place),
    Chosen(Place, Result<(u32, Option<Logprobs>)>),
}

/// Where a step's outputs have the logits for a token.
#[derive(Clone, Copy)]
struct Place {
    /// The segments of its lanes.
    own: usize,
    negative: Option<usize>,
    /// The step's guesses that come before it, all of which were right.
    guesses_before: usize,
}

impl Sequence {
    pub fn new(
        id: RequestId,
        request: Request,
        memory: Reservation,
        from_folder: Option<State>,
        mut cache: Option<&mut PrefixCache>,
    ) -> Result<Self> {
        let Request { model, prompt, guidance, mut sampler, mut reply, origin, start, keeps_snapshots } =
            request;
        // Guidance compares two prompts under one tuned state, but a conversation's origin is part of its prompt.
        let negative_setup =
            Setup { origin: origin.clone().filter(|_| !keeps_snapshots), ..Setup::default() };
        let setup = Setup {
            origin,
            start,
            from_folder,
            keeps_snapshots,
            is_scored: reply.prompt_alternatives.is_some(),
        };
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
            memory,
            starved_since: None,
            next: None,
            guidance_scale,
            sampler,
            guesser: Guesser::default(),
            reply,
            context: model.info().context.unwrap_or(usize::MAX),
            started: Instant::now(),
        })
    }

    /// Whether it has read its prompts, but for their last tokens.
    pub fn is_decoding(&self) -> bool {
        self.lanes.iter().all(|lane| lane.unread() == 1 || lane.is_behind)
    }

    /// The most tokens that it can still generate.
    pub fn tokens_left(&self) -> usize {
        let in_context = (self.context - self.lanes[0].end_position()).saturating_add(1);
        in_context.min(self.reply.max_tokens - self.reply.completion.tokens.len())
    }

    pub fn has_replied(&self) -> bool {
        !self.reply.completion.tokens.is_empty()
    }

    /// Frees its states. It reads all its tokens again before it goes on.
    pub fn start_again(&mut self, model: &Model) {
        self.guesser = Guesser::default();
        let is_reading = !self.has_replied();
        if is_reading {
            self.reply.completion.prompt_logprobs.clear();
        }
        if let Err(error) = self.lanes.iter_mut().try_for_each(|lane| lane.start_again(model, is_reading)) {
            self.outcome = Some(Err(error));
        }
    }

    /// The most rows that it could use in one step.
    pub fn demand(&self) -> usize {
        let sits_out = self.starved_since.is_some() || self.outcome.is_some();
        if sits_out { 0 } else { self.lanes.iter().map(Lane::run).sum() }
    }

    /// Shares its quota among its lanes. Their logits are needed together, so they read their last
    /// tokens in the same step.
    pub fn plan(&mut self) {
        let finishes = self.quota.min(self.demand()) == self.lanes.iter().map(Lane::unread).sum::<usize>();
        for lane in &mut self.lanes {
            lane.guesses.clear();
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
        let was_reading = !self.has_replied();
        let mut indices = [None; 2];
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
            self.next = Some(Next::Due(Place { own, negative, guesses_before: 0 }));
            self.reply.completion.guesses_made += self.lanes[0].guesses.len();
        }
    }

    /// Chooses its next token, if the step gave the logits for one. Any thread can do that.
    pub fn choose(&mut self, outputs: &Outputs, logits: &mut Logits) {
        let Some(Next::Due(place)) = self.next else { return };
        let rows_after = self.lanes[0].guesses.len() - place.guesses_before;
        let mut rows = outputs.get(place.own).rchunks(logits.values().len());
        let own = rows.nth(rows_after).expect("the step had a row for each guess, and one before them");
        let chosen = self.sample(own, place.negative.map(|index| outputs.get(index)), logits);
        self.next = Some(Next::Chosen(place, chosen));
    }

    /// Whether the step has the logits for another of its tokens.
    pub fn is_due(&self) -> bool {
        matches!(self.next, Some(Next::Due(_)))
    }

    /// Adds the token that it has chosen, if any. If that was guessed, the next is due.
    pub fn extend(&mut self, emit: &mut dyn FnMut(Event<'_>)) {
        let Some(Next::Chosen(place, chosen)) = self.next.take() else { return };
        let guess = self.lanes[0].guesses.get(place.guesses_before);
        let was_guessed = chosen.as_ref().is_ok_and(|(token, _)| guess == Some(token));
        self.outcome = chosen.and_then(|(token, logprobs)| self.push(token, logprobs, emit)).transpose();
        match self.outcome {
            None if was_guessed => {
                self.reply.completion.guesses_kept += 1;
                self.next = Some(Next::Due(Place { guesses_before: place.guesses_before + 1, ..place }));
            }
            Some(Err(_)) => {}
            _ => self.lanes[0].drop_guesses(),
        }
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
        self.guesser.learn(token);
        let is_full = self.lanes.iter().any(|lane| lane.end_position() > self.context);
        Ok(self.reply.push(token, logprobs, emit)?.or(is_full.then_some(FinishReason::Length)))
    }

    /// Ends a sequence that has its outcome.
    pub fn finish(
        mut self,
        runner: &mut Runner,
        cache: Option<&mut PrefixCache>,
        draft: Option<&mut Draft>,
        emit: &mut dyn FnMut(Event<'_>),
    ) -> Result<Completion> {
        let reason = self.outcome.unwrap_or(Ok(FinishReason::Cancelled))?;
        self.lanes[0].catch_up(runner)?;
        // The caches can have this memory now.
        drop(self.memory);
        if let Some(draft) = draft {
            self.guesser.finish(&self.lanes[0].tokens, draft);
        }
        self.reply.completion.snapshots = self.lanes.swap_remove(0).finish(cache);
        Ok(self.reply.finish(reason, emit))
    }
}
