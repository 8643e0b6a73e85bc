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
        match self {
            Self::SplitMix(state) => {
                *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
                let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
                let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
                ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
            }
            Self::Xorshift(state) => {
                *state ^= *state >> 12;
                *state ^= *state << 25;
                *state ^= *state >> 27;
                (state.wrapping_mul(0x2545_f491_4f6c_dd1d) >> 40) as f64 / f64::from(1 << 24)
            }
        }
    }
}
