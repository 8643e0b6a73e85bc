//! Measures how well evenly spaced points fit groups of values.
//!
//! Each group is one lane of every array here, so the loops vectorise with no sum across lanes.

use std::array::from_fn;

use super::{Codes, TILE, larger, low_byte, reciprocal, smaller};

/// Groups that are fitted at once.
pub(super) const LANES: usize = 8;

/// In a group with no minimum, a value's error counts `1 + EMPHASIS · (value / extreme)²` times.
/// Equal weights clip the largest values too readily: this lowers Q4_0's KL by 6% on SmolLM2-360M
/// and 4% on the 135M, and 6 or 20 do about the same.
const EMPHASIS: f32 = 2.0;

/// One number for each group.
pub(super) type Lanes = [f32; LANES];

/// For each group, the points `scale · code + offset` and their squared error.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub scale: Lanes,
    pub offset: Lanes,
    pub error: Lanes,
}

impl Grid {
    /// Takes `other`'s points for the groups that they fit better. A NaN error never wins.
    #[inline(always)]
    pub fn keep_better(&mut self, other: Self) {
        let pick = |theirs: Lanes, ours: Lanes| {
            from_fn(|g| if other.error[g] < self.error[g] { theirs[g] } else { ours[g] })
        };
        *self = Self {
            scale: pick(other.scale, self.scale),
            offset: pick(other.offset, self.offset),
            error: pick(other.error, self.error),
        };
    }
}

/// [`LANES`] groups of `N` values, and the codes that they may take.
pub(super) struct Groups<const N: usize> {
    values: [Lanes; N],
    pub codes: Codes,
    pub least: Lanes,
    pub most: Lanes,
}

impl<const N: usize> Groups<N> {
    /// Group `g` is the `N` values from `start + 32 g`.
    pub fn new(tile: &[f32; TILE], start: usize, codes: Codes) -> Self {
        let values: [Lanes; N] = from_fn(|i| from_fn(|g| tile[start + g * (TILE / LANES) + i]));
        let least = values.iter().fold(values[0], |kept, x| from_fn(|g| smaller(x[g], kept[g])));
        let most = values.iter().fold(values[0], |kept, x| from_fn(|g| larger(x[g], kept[g])));
        Self { values, codes, least, most }
    }

    /// Calls `visit(group, code, miss)` for each value, where `miss` is in units of the scale.
    #[inline(always)]
    fn round_each(&self, scale: Lanes, offset: Lanes, mut visit: impl FnMut(usize, f32, f32)) {
        let inverse = scale.map(|scale| reciprocal(nonzero(scale)));
        for x in &self.values {
            for g in 0..LANES {
                let steps = (x[g] - offset[g]) * inverse[g];
                let code = self.codes.nearest(steps);
                visit(g, code, steps - code);
            }
        }
    }

    /// These very points, with their error.
    #[inline(never)]
    pub fn measure(&self, scale: Lanes, offset: Lanes) -> Grid {
        let mut error = [0.0; LANES];
        self.round_each(scale, offset, |g, _, miss| error[g] += miss * miss);
        Grid { scale, offset, error: from_fn(|g| error[g] * nonzero(scale[g]) * nonzero(scale[g])) }
    }

    /// Rounds to the points of `scale`, then gives the least-squares scale for those codes, with
    /// [`EMPHASIS`] on the large values.
    #[inline(never)]
    pub fn fit_scale(&self, scale: Lanes) -> Grid {
        let offset = [0.0; LANES];
        let [mut qq, mut qm, mut mm] = [[0.0; LANES]; 3];
        let per_step: Lanes = from_fn(|g| scale[g] * reciprocal(larger(-self.least[g], self.most[g])));
        self.round_each(scale, offset, |g, code, miss| {
            let size = (code + miss) * per_step[g];
            let weight = 1.0 + EMPHASIS * size * size;
            qq[g] += weight * code * code;
            qm[g] += weight * code * miss;
            mm[g] += weight * miss * miss;
        });
        let slope: Lanes = from_fn(|g| qm[g] * reciprocal(qq[g]));
        Grid {
            scale: from_fn(|g| scale[g] * (1.0 + slope[g])),
            offset,
            error: from_fn(|g| (mm[g] - slope[g] * qm[g]) * scale[g] * scale[g]),
        }
    }

    /// Rounds to the given points, then gives the least-squares scale and offset for those codes,
    /// with the offset at most `ceiling`.
    #[inline(never)]
    pub fn fit_line(&self, scale: Lanes, offset: Lanes, ceiling: f32) -> Grid {
        // Regressing the misses rather than the values keeps small errors from cancelling away.
        let [mut q, mut m, mut qq, mut qm, mut mm] = [[0.0; LANES]; 5];
        self.round_each(scale, offset, |g, code, miss| {
            q[g] += code;
            m[g] += miss;
            qq[g] += code * code;
            qm[g] += code * miss;
            mm[g] += miss * miss;
        });
        let n = N as f32;
        let mut grid = Grid { scale, offset, error: mm };
        for g in 0..LANES {
            let free = (qq[g] * m[g] - q[g] * qm[g]) * reciprocal(n * qq[g] - q[g] * q[g]);
            let shift = smaller(free, (ceiling - offset[g]) / nonzero(scale[g]));
            let along = qm[g] - shift * q[g];
            let slope = along * reciprocal(qq[g]);
            grid.scale[g] = scale[g] * (1.0 + slope);
            grid.offset[g] = offset[g] + scale[g] * shift;
            grid.error[g] = (mm[g] + shift * (n * shift - 2.0 * m[g]) - slope * along) * scale[g] * scale[g];
        }
        grid
    }

    /// Each group's unsigned codes on `grid`.
    pub fn encode(&self, grid: &Grid) -> [[u8; N]; LANES] {
        let (inverse, zero) = (grid.scale.map(reciprocal), f32::from(self.codes.zero()));
        let mut codes = [[0; LANES]; N];
        for (codes, x) in codes.iter_mut().zip(&self.values) {
            for g in 0..LANES {
                codes[g] = low_byte(self.codes.nearest((x[g] - grid.offset[g]) * inverse[g]) + zero);
            }
        }
        from_fn(|g| from_fn(|i| codes[i][g]))
    }
}

/// Misses are measured in units of the scale, so a scale of zero is taken as a vanishing one.
#[inline(always)]
fn nonzero(scale: f32) -> f32 {
    if scale == 0.0 { 1e-12 } else { scale }
}
