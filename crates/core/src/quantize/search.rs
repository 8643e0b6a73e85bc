//! Searches for the scales and minimums of least squared error.
//!
//! As a function of the scale, the error has a local minimum for every way of assigning codes. So
//! the search rounds the values on several grids near the one that spans their extremes, moves each
//! grid to the least-squares fit of its codes, and keeps the best. The winner is then rounded to what
//! the type can store and measured again.

use std::array::from_fn;

use half::f16;

use super::grid::{Grid, Groups, LANES, Lanes};
use super::{Codes, TILE, larger, reciprocal, smaller};
use crate::blocks::{RUN, Run, Scale};
use crate::{Coding, Scales};

const ZEROS: Lanes = [0.0; LANES];

/// Scales tried for a group without a minimum.
const SCALES: usize = 12;

/// For a group with a minimum: how many steps its least and its greatest value may lie beyond the
/// ends of the grid. Every pair is tried.
const OVERHANGS: [f32; 4] = [-0.45, -0.1, 0.25, 0.6];

/// The blocks of a type with one scale, and perhaps one minimum, for 32 values.
pub(super) fn plain(tile: &[f32; TILE], coding: Coding) -> [Run; LANES] {
    let codes = Codes::of(coding);
    let groups = Groups::<RUN>::new(tile, 0, codes);
    let single = coding.scales == Scales::Single;
    let stored = |lanes: Lanes| if single { lanes } else { lanes.map(to_half) };
    // The grid that spans the extremes competes too, so that no block loses by the search.
    let (mut best, found) = if codes.has_minimum() {
        let (scale, offset) = span(&groups, f32::INFINITY, 0.0, 0.0);
        (groups.measure(stored(scale), stored(offset)), best_line(&groups, f32::INFINITY))
    } else {
        (groups.measure(stored(reach(&groups, codes.lowest)), ZEROS), best_scale(&groups))
    };
    best.keep_better(groups.measure(stored(found.scale), stored(found.offset)));
    let encoded = groups.encode(&best);
    from_fn(|g| Run {
        codes: encoded[g],
        scale: if single { Scale::Single(best.scale[g]) } else { Scale::Half(f16::from_f32(best.scale[g])) },
        min: f16::from_f32(best.offset[g]),
        ..Run::ZERO
    })
}

/// A block of Q4_K or Q5_K, whose scales and minimums are 6-bit multiples of two shared units.
pub(super) fn nested_affine(tile: &[f32; TILE], codes: Codes) -> [Run; LANES] {
    const FACTORS: Codes = Codes { lowest: 0.0, highest: 63.0 };
    let groups = Groups::<RUN>::new(tile, 0, codes);
    // The factors are unsigned, so all offsets have one sign.
    let ideal = best_line(&groups, 0.0);
    let scale_unit = unit(ideal.scale.into_iter().fold(0.0, larger) / FACTORS.highest);
    let offset_unit = unit(ideal.offset.into_iter().fold(0.0, smaller) / FACTORS.highest);

    let mut best = Grid { scale: ZEROS, offset: ZEROS, error: [f32::INFINITY; LANES] };
    for scale_step in [0.0, -1.0, 1.0] {
        let scale = multiples(ideal.scale, scale_unit, FACTORS, scale_step);
        // The offset makes up for the rounded scale, so that the middle of the grid stays put.
        let centred = from_fn(|g| ideal.offset[g] + (ideal.scale[g] - scale[g]) * codes.highest / 2.0);
        for offset_step in [-0.5, 0.5] {
            best.keep_better(groups.measure(scale, multiples(centred, offset_unit, FACTORS, offset_step)));
        }
    }
    let encoded = groups.encode(&best);
    from_fn(|g| Run {
        codes: encoded[g],
        scale: Scale::Half(f16::from_f32(scale_unit)),
        sub_scales: [factor(best.scale[g], scale_unit, FACTORS); 2],
        min: f16::from_f32(-offset_unit),
        sub_mins: [-factor(best.offset[g], offset_unit, FACTORS); 2],
    })
}

/// A block of Q6_K, whose scale for every 16 values is a signed 8-bit multiple of a shared unit.
pub(super) fn nested_symmetric(tile: &[f32; TILE], codes: Codes) -> [Run; LANES] {
    const FACTORS: Codes = Codes { lowest: -128.0, highest: 127.0 };
    const HALF: usize = RUN / 2;
    let halves = [0, HALF].map(|start| Groups::<HALF>::new(tile, start, codes));
    let ideal = halves.each_ref().map(|groups| best_scale(groups).scale);
    let extreme = ideal.as_flattened().iter().fold(0.0f32, |a, &b| if b.abs() > a.abs() { b } else { a });
    let scale_unit = unit(extreme / FACTORS.lowest);

    let best: [Grid; 2] = from_fn(|half| {
        let measure = |step| halves[half].measure(multiples(ideal[half], scale_unit, FACTORS, step), ZEROS);
        let mut best = measure(0.0);
        best.keep_better(measure(-1.0));
        best.keep_better(measure(1.0));
        best
    });
    let encoded: [_; 2] = from_fn(|half| halves[half].encode(&best[half]));
    from_fn(|g| Run {
        codes: from_fn(|i| encoded[i / HALF][g][i % HALF]),
        scale: Scale::Half(f16::from_f32(scale_unit)),
        sub_scales: from_fn(|half| factor(best[half].scale[g], scale_unit, FACTORS)),
        ..Run::ZERO
    })
}

fn best_scale<const N: usize>(groups: &Groups<N>) -> Grid {
    // Clipping the extreme by up to a step can pay; so can leaving the outermost codes unused.
    let lowest = groups.codes.lowest;
    let (first, stride) = if lowest > -127.0 { (lowest - 0.8, 0.2 - lowest / 160.0) } else { (lowest, 1.0) };
    let mut best = groups.fit_scale(reach(groups, first));
    for trial in 1..SCALES {
        best.keep_better(groups.fit_scale(reach(groups, first + stride * trial as f32)));
    }
    best
}

fn best_line(groups: &Groups<RUN>, ceiling: f32) -> Grid {
    let mut best = Grid { scale: ZEROS, offset: ZEROS, error: [f32::INFINITY; LANES] };
    for below in OVERHANGS {
        for above in OVERHANGS {
            let (scale, offset) = span(groups, ceiling, below, above);
            best.keep_better(groups.fit_line(scale, offset, ceiling));
        }
    }
    best.keep_better(groups.fit_line(best.scale, best.offset, ceiling));
    best
}

/// The scales that put each group's value of largest magnitude at `code`.
fn reach<const N: usize>(groups: &Groups<N>, code: f32) -> Lanes {
    let Groups { least, most, .. } = groups;
    from_fn(|g| if -least[g] > most[g] { least[g] } else { most[g] } / code)
}

/// The scales and offsets that leave each group's extremes `below` and `above` steps off the grid.
fn span(groups: &Groups<RUN>, ceiling: f32, below: f32, above: f32) -> (Lanes, Lanes) {
    let least = groups.least.map(|least| smaller(least, ceiling));
    let scale: Lanes = from_fn(|g| (groups.most[g] - least[g]) / (groups.codes.highest + below + above));
    (scale, from_fn(|g| least[g] + below * scale[g]))
}

fn to_half(x: f32) -> f32 {
    f16::from_f32(x).to_f32()
}

/// `x` as an `f16`, rounded away from zero. Units are often subnormal, where rounding down would put
/// the largest scale well out of the factors' reach.
fn unit(x: f32) -> f32 {
    let nearest = f16::from_f32(x);
    f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32().abs() < x.abs())).to_f32()
}

/// The multiples of `unit` that are nearest to `step` units above `targets`.
fn multiples(targets: Lanes, unit: f32, factors: Codes, step: f32) -> Lanes {
    targets.map(|target| unit * factors.nearest(target * reciprocal(unit) + step))
}

fn factor(multiple: f32, unit: f32, factors: Codes) -> i8 {
    factors.nearest(multiple * reciprocal(unit)) as i8
}
