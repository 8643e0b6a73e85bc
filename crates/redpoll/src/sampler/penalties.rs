//! Penalties on tokens that have already appeared.

#[derive(Clone, Copy, Debug)]
pub struct Penalties {
    /// Divides the positive logits, and multiplies the negative ones, of the last `window` tokens.
    pub repeat: f32,
    pub window: usize,
    /// A generated token loses `presence + frequency · count`.
    pub presence: f32,
    pub frequency: f32,
    /// Multiplies every count after each token.
    pub decay: f32,
}

/// The tokens generated so far, in rising order, each with its decayed count.
#[derive(Clone, Debug, Default)]
pub struct Counts(Vec<(u32, f32)>);

impl Penalties {
    pub const NONE: Self = Self { repeat: 1.0, window: 64, presence: 0.0, frequency: 0.0, decay: 1.0 };

    fn need_counts(&self) -> bool {
        self.presence != 0.0 || self.frequency != 0.0
    }

    pub(super) fn apply(&self, logits: &mut [f32], history: &[u32], counts: &Counts, scratch: &mut Vec<u32>) {
        if self.repeat != 1.0 {
            scratch.clear();
            scratch.extend(&history[history.len().saturating_sub(self.window)..]);
            scratch.sort_unstable();
            scratch.dedup();
            for &token in &*scratch {
                let logit = &mut logits[token as usize];
                *logit = if *logit > 0.0 { *logit / self.repeat } else { *logit * self.repeat };
            }
        }
        for &(token, count) in &counts.0 {
            logits[token as usize] -= self.presence + self.frequency * count;
        }
    }
}

impl Counts {
    pub fn reserve(&mut self, penalties: &Penalties, tokens: usize) {
        if penalties.need_counts() {
            self.0.reserve(tokens);
        }
    }

    pub fn add(&mut self, penalties: &Penalties, token: u32) {
        if penalties.need_counts() {
            self.0.iter_mut().for_each(|(_, count)| *count *= penalties.decay);
            match self.0.binary_search_by_key(&token, |&(token, _)| token) {
                Ok(index) => self.0[index].1 += 1.0,
                Err(index) => self.0.insert(index, (token, 1.0)),
            }
        }
    }
}
