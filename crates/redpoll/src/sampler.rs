//! From logits to a token. The order of the steps and the random generator are data.
//!
//! Nothing here sorts the vocabulary. A few vectorised passes find the tokens that could survive the
//! first filter, and each filter then selects its cutoff among those in linear time.

mod dense;
mod llama2c;
mod penalties;
mod random;
#[cfg(test)]
mod tests;

use self::penalties::Counts;
pub(crate) use self::{penalties::Penalties, random::Random};
use crate::{Error, Result};

/// One stage between adjusted logits and the draw.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Divides the logits.
    Temperature(f32),
    /// Keeps this many of the likeliest.
    TopK(usize),
    /// Keeps the fewest of the likeliest whose probabilities reach this sum.
    TopP(f32),
    /// Keeps those at least this many times as likely as the likeliest.
    MinP(f32),
    /// As `TopP`, but ranked by how near their surprise is to the entropy.
    Typical(f32),
}

/// How the token is picked.
#[derive(Clone, Debug)]
pub(crate) enum Draw {
    Greedy,
    /// The steps in order, then one of the remaining tokens by its probability.
    Weighted(Vec<Step>),
    /// Temperature and top-p with llama2.c's rounding, on which its draws depend.
    Llama2c {
        temperature: f32,
        top_p: f32,
    },
}

/// One request's settings, and what it has drawn so far.
#[derive(Clone, Debug)]
pub(crate) struct Sampler {
    /// Added to logits; −∞ bans a token.
    biases: Vec<(u32, f32)>,
    penalties: Penalties,
    counts: Counts,
    draw: Draw,
    random: Random,
}

/// The logits that are being sampled, and memory that all samplers share.
#[derive(Debug)]
pub(crate) struct Logits {
    values: Vec<f32>,
    /// Probabilities times a constant. Once there are candidates, only theirs are current.
    weights: Vec<f32>,
    /// In rising order, so that a draw does not depend on how a selection shuffles its input.
    candidates: Vec<u32>,
    /// A rank in the high half and an id in the low: the least is the best, and ties go to the lower id.
    keys: Vec<u64>,
}

impl Sampler {
    pub fn new(biases: Vec<(u32, f32)>, penalties: Penalties, draw: Draw, random: Random) -> Self {
        Self { biases, penalties, counts: Counts::default(), draw, random }
    }

    /// Makes room for `tokens` draws.
    pub fn reserve(&mut self, tokens: usize) {
        self.counts.reserve(&self.penalties, tokens);
    }

    /// Its random generator.
    pub fn random(&mut self) -> &mut Random {
        &mut self.random
    }

    /// Picks the token that follows `history`, which has the prompt too. It changes the logits. A token
    /// that `admits` turns down is banned, and another is picked.
    pub fn sample(
        &mut self,
        logits: &mut Logits,
        history: &[u32],
        mut admits: impl FnMut(u32) -> bool,
    ) -> Result<u32> {
        self.penalties.apply(&mut logits.values, history, &self.counts, &mut logits.candidates);
        for &(token, bias) in &self.biases {
            logits.values[token as usize] += bias;
        }
        loop {
            let token = self.pick(logits)?;
            if admits(token) {
                self.counts.add(&self.penalties, token);
                return Ok(token);
            }
            logits.ban(token);
        }
    }

    fn pick(&mut self, logits: &mut Logits) -> Result<u32> {
        let max = dense::max(&logits.values);
        if !max.is_finite() {
            return Err(
                Error::invalid("the bans, biases and penalties leave no token to choose").about("logit_bias")
            );
        }
        Ok(match &self.draw {
            Draw::Greedy => {
                dense::gather(&logits.values, max, &mut logits.candidates);
                logits.candidates[0]
            }
            Draw::Weighted(steps) => {
                logits.filter(steps, max);
                logits.draw(self.random.next())
            }
            &Draw::Llama2c { temperature, top_p } => {
                llama2c::draw(logits, max, temperature, top_p, self.random.next() as f32)
            }
        })
    }
}

impl Logits {
    pub fn new(vocab_size: usize) -> Self {
        Self {
            values: vec![0.0; vocab_size],
            weights: vec![0.0; vocab_size],
            candidates: Vec::with_capacity(vocab_size),
            keys: Vec::with_capacity(vocab_size),
        }
    }

    /// Takes the model's logits. Guidance makes them `scale · logits + (1 − scale) · negative`.
    pub fn set(&mut self, logits: &[f32], guidance: Option<(f32, &[f32])>) -> Result<()> {
        self.values.copy_from_slice(logits);
        if let Some((scale, negative)) = guidance {
            for (value, negative) in self.values.iter_mut().zip(negative) {
                *value = scale * *value + (1.0 - scale) * negative;
            }
        }
        if dense::all_finite(&self.values) { Ok(()) } else { Err(Error::not_finite()) }
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn ban(&mut self, token: u32) {
        self.values[token as usize] = f32::NEG_INFINITY;
    }

    /// Bans every token whose bit is clear in `mask`, which has 32 in each word, the lowest first.
    pub fn keep_only(&mut self, mask: &[u32]) {
        for (values, word) in self.values.chunks_mut(32).zip(mask) {
            for (bit, value) in values.iter_mut().enumerate() {
                *value = if word >> bit & 1 == 1 { *value } else { f32::NEG_INFINITY };
            }
        }
    }

    /// What to subtract from a logit to make it a log-probability.
    pub fn log_sum(&mut self) -> f32 {
        let max = dense::max(&self.values);
        (f64::from(max) + dense::exponentiate(&self.values, max, 1.0, &mut self.weights).ln()) as f32
    }

    /// The `count` highest logits and their tokens, the highest first.
    pub fn highest(&mut self, count: usize) -> impl Iterator<Item = (u32, f32)> {
        self.keys.clear();
        if count > 0 {
            let floor = dense::floor_of_highest(&self.values, count);
            dense::gather(&self.values, floor, &mut self.candidates);
            self.keys.extend(self.candidates.iter().map(|&id| key(-self.values[id as usize], id)));
            self.keys.sort_unstable();
        }
        self.keys.iter().take(count).map(|&key| (key as u32, self.values[key as u32 as usize]))
    }

    /// Leaves the candidates that survive `steps`, and their weights.
    fn filter(&mut self, steps: &[Step], max: f32) {
        let (temperature, steps) = match steps {
            [Step::Temperature(temperature), rest @ ..] => (*temperature, rest),
            steps => (1.0, steps),
        };
        // Until a filter has run, the total includes the tokens below the floor.
        let mut total = dense::exponentiate(&self.values, max, temperature, &mut self.weights);
        let floor = match *steps {
            [Step::TopK(count), ..] | [Step::TopP(_), Step::TopK(count @ ..=dense::MOST_HIGHEST), ..] => {
                dense::floor_of_highest(&self.weights, count)
            }
            [Step::TopP(p), ..] => dense::floor_of_share(&self.weights, total, p.into()),
            [Step::MinP(p), ..] => p,
            _ => 0.0,
        };
        dense::gather(&self.weights, floor.clamp(f32::MIN_POSITIVE, 1.0), &mut self.candidates);
        for &step in steps {
            match step {
                Step::Temperature(temperature) => self.reweigh(temperature),
                Step::TopK(count) => self.keep(count as f64, |_| 1.0, |weight| -weight),
                Step::TopP(p) => self.keep(f64::from(p) * total, f64::from, |weight| -weight),
                Step::MinP(p) => {
                    let floor = p * self.candidate_weights().fold(0.0, f32::max);
                    self.candidates.retain(|&id| self.weights[id as usize] >= floor);
                }
                Step::Typical(p) => {
                    // The total's logarithm is in both the surprise and the entropy, and cancels.
                    let mean = self
                        .candidate_weights()
                        .map(|w| f64::from(w * w.max(f32::MIN_POSITIVE).ln()))
                        .sum::<f64>()
                        / total;
                    self.keep(f64::from(p) * total, f64::from, |weight| (weight.ln() - mean as f32).abs());
                }
            }
            total = self.candidate_weights().map(f64::from).sum();
        }
    }

    fn candidate_weights(&self) -> impl Iterator<Item = f32> {
        self.candidates.iter().map(|&id| self.weights[id as usize])
    }

    fn reweigh(&mut self, temperature: f32) {
        let max = self.candidates.iter().map(|&id| self.values[id as usize]).fold(f32::MIN, f32::max);
        let scale = dense::exponent_scale(temperature);
        for &id in &self.candidates {
            self.weights[id as usize] = dense::exp2((self.values[id as usize] - max) * scale);
        }
    }

    /// Keeps the fewest candidates, lowest `rank` first, whose `size`s add up to `wanted`; at least one.
    fn keep(&mut self, mut wanted: f64, size: impl Fn(f32) -> f64, rank: impl Fn(f32) -> f32) {
        let weights = &self.weights;
        let key_of = |id: u32| key(rank(weights[id as usize]), id);
        self.keys.clear();
        self.keys.extend(self.candidates.iter().map(|&id| key_of(id)));
        // The last key to keep is always in `range`.
        let mut range = &mut self.keys[..];
        while range.len() > 1 {
            let middle = range.len() / 2;
            range.select_nth_unstable(middle);
            let (better, worse) = range.split_at_mut(middle);
            let sum: f64 = better.iter().map(|&key| size(weights[key as u32 as usize])).sum();
            (range, wanted) = if sum >= wanted { (better, wanted) } else { (worse, wanted - sum) };
        }
        let last = range[0];
        self.candidates.retain(|&id| key_of(id) <= last);
    }

    /// The candidate at `coin`, in [0, 1), of the way through their weights.
    fn draw(&self, coin: f64) -> u32 {
        let target = coin * self.candidate_weights().map(f64::from).sum::<f64>();
        let mut sum = 0.0;
        let passed = self.candidate_weights().position(|weight| {
            sum += f64::from(weight);
            sum > target
        });
        self.candidates[passed.unwrap_or(self.candidates.len() - 1)]
    }
}

/// An integer that sorts by `rank`, then by `id`.
fn key(rank: f32, id: u32) -> u64 {
    // Adding zero turns −0 into +0.
    let bits = (rank + 0.0).to_bits();
    let ordered = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
    u64::from(ordered) << 32 | u64::from(id)
}
