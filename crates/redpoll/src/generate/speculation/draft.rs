//! Guesses from a small model with the same vocabulary.

use std::borrow::Cow;

use super::odds::{GRADES, Guesses, Odds, Source};
use crate::{
    CacheOptions, Error, Model, Output, Result, Runner, Segment, State,
    arch::STEP_ROWS,
    budget::Budget,
    cache::PrefixCache,
    sampler::{Logits, Sampler},
};

/// The least probability, by the draft's own logits, of each grade but the lowest.
const GRADE_FLOORS: [f32; GRADES - 1] = [0.25, 0.45, 0.65, 0.88];

/// After this many wrong guesses in a row the draft rests, for twice as many steps after each further one.
const PATIENCE: u32 = 4;
const LONGEST_REST: u32 = 128;

/// The logit of ids that only the larger model's vocabulary is padded with.
const NEVER: f32 = -1e30;

/// Fails unless each token means the same in both models. Their padding may differ.
pub(crate) fn check_draft(model: &Model, draft: &Model, name: &str) -> Result<()> {
    let tokenizers = [model.tokenizer()?, draft.tokenizer()?];
    let ids = 0..model.info().vocab_size.min(draft.info().vocab_size) as u32;
    let differs = |&id: &u32| tokenizers[0].token_bytes(id) != tokenizers[1].token_bytes(id);
    match ids.into_iter().find(differs) {
        None => Ok(()),
        Some(id) => {
            let message = format!("the draft model {name} has another vocabulary: token {id} differs");
            Err(Error::invalid(message).about("draft"))
        }
    }
}

/// A draft model, as one scheduler runs it.
pub(crate) struct Draft {
    /// It borrows the threads of the scheduler's runner.
    runner: Runner,
    cache: PrefixCache,
    /// As long as the main model's vocabulary.
    padded: Vec<f32>,
    logits: Logits,
    /// One of its steps, as a share of one of the main model's.
    cost: f32,
}

/// One sequence's part in a [`Draft`].
#[derive(Default)]
pub(super) struct Drafting {
    /// It has read only tokens that were chosen, never a guess.
    state: Option<State>,
    misses: u32,
    rest: u32,
}

impl Drafting {
    pub fn learn(&mut self, is_right: bool) {
        self.misses = if is_right { 0 } else { self.misses + 1 };
        if let Some(excess) = self.misses.checked_sub(PATIENCE) {
            self.rest = 2u32.saturating_pow(excess).min(LONGEST_REST);
        }
    }

    /// Whether the draft should run in this step. If not, the step counts towards its rest.
    pub fn is_due(&mut self) -> bool {
        let is_due = self.rest == 0;
        self.rest = self.rest.saturating_sub(1);
        is_due
    }
}

impl Draft {
    pub fn new(draft: &Model, main: &Model, budget: &Budget) -> Result<Self> {
        let vocab_size = main.info().vocab_size;
        Ok(Self {
            runner: Runner::new(draft, 1),
            cache: PrefixCache::new(draft, &CacheOptions::default(), budget)?,
            padded: vec![NEVER; vocab_size],
            logits: Logits::new(vocab_size),
            cost: draft.memory() as f32 / main.memory() as f32,
        })
    }

    /// A sequence's state, and the fork that reads its guesses.
    pub(super) fn state_bytes(&self, tokens: usize) -> u64 {
        let model = self.runner.model();
        (model.state_bytes(tokens) + model.state_bytes(1)) as u64
    }

    /// Guesses what follows `tokens`. A draft that fails, as at the end of its context, only guesses less.
    pub(super) fn guess(
        &mut self,
        drafting: &mut Drafting,
        tokens: &[u32],
        sampler: &Sampler,
        threads: &mut Runner,
        list: (&mut Odds, &mut Guesses),
    ) {
        self.runner.swap_pool(threads.cpu.pool());
        if self.try_guess(drafting, tokens, sampler.clone(), list).is_err() {
            *drafting = Drafting { rest: LONGEST_REST, ..Drafting::default() };
        }
        self.runner.swap_pool(threads.cpu.pool());
    }

    /// `sampler` is a copy of the sequence's, so both draw the same random numbers, and agree more often.
    fn try_guess(
        &mut self,
        drafting: &mut Drafting,
        tokens: &[u32],
        mut sampler: Sampler,
        (odds, guesses): (&mut Odds, &mut Guesses),
    ) -> Result<()> {
        let known = drafting.state.take().or_else(|| self.cache.find(None, &tokens[..tokens.len() - 1]));
        let state = drafting.state.insert(known.map_or_else(|| self.runner.model().new_state(), Ok)?);
        let unread = &tokens[state.position()..];
        // A long prompt is read over several steps, so that the stream does not stall.
        if unread.len() > STEP_ROWS {
            self.runner.forward(&mut [Segment::new(state, &unread[..STEP_ROWS], Output::Nothing)])?;
            return Ok(());
        }
        self.read(state, unread)?;
        let mut fork = state.clone();
        loop {
            let log_sum = self.logits.log_sum();
            let token = sampler.sample(&mut self.logits, tokens, |_| true)?;
            let probability = (self.padded[token as usize] - log_sum).exp();
            let grade = GRADE_FLOORS.iter().filter(|&&floor| probability >= floor).count();
            // The next guess would cost a step of the draft whether or not it is then worth a row.
            if !guesses.push(token, Source::Draft(grade), odds) || guesses.margin() < 2.0 * self.cost {
                return Ok(());
            }
            self.read(&mut fork, &[token])?;
        }
    }

    fn read(&mut self, state: &mut State, tokens: &[u32]) -> Result<()> {
        let own = self.runner.eval(state, tokens)?;
        let len = own.len().min(self.padded.len());
        self.padded[..len].copy_from_slice(&own[..len]);
        self.logits.set(&self.padded, None)
    }

    /// Keeps a finished sequence's state, so that the conversation's next turn is not read from its start.
    pub(super) fn keep(&mut self, drafting: Drafting, tokens: &[u32]) {
        if let Some(state) = drafting.state {
            self.cache.insert(None, &tokens[..state.position()], Cow::Owned(state));
        }
    }
}
