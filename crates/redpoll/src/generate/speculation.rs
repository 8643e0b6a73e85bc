//! Guesses at a reply's next tokens, which one step then checks together.
//!
//! Decoding is bound by reading the weights, so a step of several tokens costs little more than a step of
//! one. A guess is kept only if the sampler chooses that very token from the logits before it, and those
//! are the same bits with or without guesses. So guessing changes the time, and never a result.

mod draft;
mod forced;
mod lookup;
mod odds;

pub(crate) use self::draft::{Draft, check_draft};
use self::{
    draft::Drafting,
    odds::{Guesses, Odds},
};
use super::sequence::Sequence;
use crate::Runner;

/// The most rows in a step that has guesses.
pub(super) const MOST_ROWS: usize = 16;

/// A larger batch uses each reading of the weights well enough already.
const MOST_SEQUENCES: usize = 4;

/// What a guess adds to a step, as a share of a step of one row. A guess is made if it is likelier than
/// this to be kept.
const ROW_COST: f32 = 0.3;

/// Where a state cannot go back, a wrong guess also has the right ones before it read again.
const UNDO_COST: f32 = 0.15;

/// Guesses that cost nothing to make go before a draft model's when they are this likely to be right.
const TRUST_IN_TEXT: f32 = 0.7;

/// One sequence's record of guessing.
#[derive(Default)]
pub(super) struct Guesser {
    odds: Odds,
    guesses: Guesses,
    drafting: Drafting,
    /// The memory that guessing takes.
    pub bytes: u64,
}

impl Guesser {
    /// Learns from the token that was chosen whether its next guess was right.
    pub fn learn(&mut self, token: u32) {
        if let Some(is_right) = self.guesses.check(token, &mut self.odds) {
            self.drafting.learn(is_right);
        }
    }

    /// Gives the draft model's state to its cache.
    pub fn finish(self, tokens: &[u32], draft: &mut Draft) {
        draft.keep(self.drafting, tokens);
    }
}

/// Adds guesses to the planned step, if it has rows to spare.
pub(super) fn add_guesses(running: &mut [Sequence], runner: &mut Runner, mut draft: Option<&mut Draft>) {
    let is_quiet = running.len() <= MOST_SEQUENCES && running.iter().all(Sequence::is_decoding);
    // A state on a GPU would have to be fetched in order to go back.
    if !is_quiet || runner.model().info().gpu_layers > 0 {
        return;
    }
    let share = MOST_ROWS / running.len().max(1);
    let rewinds = runner.model().rewinds();
    // Each guess delays every sequence in the step, and serves only one.
    let crowding = 0.1 * running.len().saturating_sub(1) as f32;
    let cost = ROW_COST + crowding + if rewinds { 0.0 } else { UNDO_COST };
    for sequence in running {
        let [lane] = &sequence.lanes[..] else { continue };
        let most = share.saturating_sub(lane.rows).min(sequence.tokens_left().saturating_sub(1));
        if lane.rows == 0 || most == 0 {
            continue;
        }
        let fork_bytes = if rewinds { 0 } else { runner.model().state_bytes(0) as u64 };
        let draft_bytes = draft.as_ref().map_or(0, |draft| draft.state_bytes(lane.tokens.len() + MOST_ROWS));
        if !sequence.reserve_for_guessing(fork_bytes + draft_bytes) {
            continue;
        }
        let Sequence { lanes, guesser, sampler, reply, .. } = sequence;
        let Guesser { odds, guesses, drafting, .. } = guesser;
        let lane = &mut lanes[0];
        guesses.start(most, cost);
        lookup::guess(&lane.tokens, odds, guesses);
        // Earlier text also knows how the model cuts it, and goes on past what is forced.
        if guesses.first_chance() < TRUST_IN_TEXT
            && let forced @ [_, ..] = &reply.forced_by_grammar()[..]
        {
            guesses.start(most, cost);
            forced::guess(forced, odds, guesses);
        }
        if let Some(draft) = &mut draft
            && guesses.first_chance() < TRUST_IN_TEXT
            && drafting.is_due()
        {
            guesses.start(most, cost);
            draft.guess(drafting, &lane.tokens, sampler, runner, (odds, guesses));
        }
        lane.add_guesses(guesses.worth_checking(), rewinds);
    }
}
