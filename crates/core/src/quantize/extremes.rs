//! Scales taken from a block's extreme values, with the arithmetic of rwkv.cpp's quantizer.

use half::f16;

use super::{Codes, larger, low_byte, reciprocal, round, smaller};
use crate::blocks::{RUN, Run, Scale};
use crate::{Coding, Scales};

/// One block of a type that has 32 values a block. Codes come from the scale before its rounding.
pub(super) fn run(coding: Coding, values: &[f32; RUN]) -> Run {
    let range = Codes::of(coding);
    let zero = f32::from(range.zero());
    let (least, most) = (reduce(values, smaller), reduce(values, larger));
    let magnitude = larger(least.abs(), most.abs());
    let eight_bits = coding.bits == 8;
    let (scale, min) = if eight_bits {
        (magnitude / range.highest, 0.0)
    } else if range.has_minimum() {
        ((most - least) / range.highest, least)
    } else {
        // Between opposite values of equal size, the first one wins.
        let extreme = values.iter().find(|&&value| value != 0.0 && value.abs() == magnitude);
        (extreme.unwrap_or(&0.0) / range.lowest, 0.0)
    };
    let inverse = reciprocal(scale);
    let codes = if eight_bits {
        values.map(|value| low_byte(round_half_away(value * inverse) + zero))
    } else {
        let (shift, top) = (zero + 0.5, zero + range.highest);
        values.map(|value| low_byte(smaller(floor((value - min) * inverse + shift), top)))
    };
    Run {
        codes,
        scale: if coding.scales == Scales::Single {
            Scale::Single(scale)
        } else {
            Scale::Half(f16::from_f32(scale))
        },
        min: f16::from_f32(min),
        ..Run::ZERO
    }
}

/// Folds in four lanes, since the compiler may not reorder a plain fold into vectors.
#[inline(always)]
fn reduce(values: &[f32; RUN], pick: impl Fn(f32, f32) -> f32) -> f32 {
    let fours = values.as_chunks::<4>().0.iter();
    let [a, b, c, d] =
        fours.fold([values[0]; 4], |kept, four| std::array::from_fn(|i| pick(four[i], kept[i])));
    pick(pick(a, b), pick(c, d))
}

#[inline(always)]
fn floor(x: f32) -> f32 {
    let nearest = round(x);
    nearest - if nearest > x { 1.0 } else { 0.0 }
}

/// Adding a whole 0.5 would carry the number just under a half up to 1.
#[inline(always)]
fn round_half_away(x: f32) -> f32 {
    floor(x.abs() + 0.5f32.next_down()).copysign(x)
}
