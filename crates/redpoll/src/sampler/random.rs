//! Random generators. Each request has its own, so its neighbours never change its draws.

/// A generator and its state.
#[derive(Clone, Copy, Debug)]
pub enum Random {
    /// SplitMix64, whose streams are unrelated even for neighbouring seeds.
    SplitMix(u64),
    /// llama2.c's xorshift*, which gives 24 bits.
    Xorshift(u64),
}

impl Random {
    /// A number in [0, 1).
    pub fn next(&mut self) -> f64 {
        let precision = if matches!(self, Self::SplitMix(_)) { 53 } else { 24 };
        (self.bits() >> (64 - precision)) as f64 / (1u64 << precision) as f64
    }

    pub fn bits(&mut self) -> u64 {
        match self {
            Self::SplitMix(state) => {
                *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
                let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
                let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
                mixed ^ mixed >> 31
            }
            Self::Xorshift(state) => {
                *state ^= *state >> 12;
                *state ^= *state << 25;
                *state ^= *state >> 27;
                state.wrapping_mul(0x2545_f491_4f6c_dd1d)
            }
        }
    }

    /// An unrelated stream for each `label`. Seed 1's second is not seed 2's first.
    pub fn branch(mut self, label: u64) -> Self {
        Self::SplitMix(Self::SplitMix(self.bits() ^ label).bits())
    }
}
