//! Elementwise functions. They are our own polynomials, so that a value's result does not depend
//! on its lane or on the system's math library.

use redpoll_core::backend::Activation;

use crate::isa::{Floats, LANES, Simd};

/// Adding this to a float of magnitude below 2²² rounds it to a whole number, ties to even, and
/// leaves that number in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// `eˣ` to a relative error of 3e-7. It is exactly 0 below −87.7, exactly 1 at 0, and `e⁸⁸` above 88.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    // ln 2 in two parts, the first short enough that its product with n is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // x = n · ln 2 + r. The low bits of `biased` are n + 127, the exponent field of 2ⁿ.
    let x = s.splat(88.0).min(s.splat(-88.0).max(x));
    let biased = x.mul_add(s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER + 127.0));
    let n = biased - s.splat(ROUNDER + 127.0);
    let r = n.mul_add(s.splat(-LN_2[1]), n.mul_add(s.splat(-LN_2[0]), x));
    let mut series = s.splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = series.mul_add(r, s.splat(coefficient));
    }
    series * biased.low_bits_to_exponent()
}

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.splat(1.0) / (s.splat(1.0) + exp(s, s.zero() - x))
}

/// `max(x, 0) − ½|x| · erfc(|x| / √2)`, with formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let size = x.max(s.zero() - x);
    let z = size * s.splat(std::f32::consts::FRAC_1_SQRT_2);
    let t = s.splat(1.0) / z.mul_add(s.splat(0.327_591_1), s.splat(1.0));
    let mut series = s.splat(1.061_405_4);
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, s.splat(coefficient));
    }
    let erfc = series * t * exp(s, s.zero() - z * z);
    (size * s.splat(-0.5)).mul_add(erfc, s.zero().max(x))
}

/// `x · σ(2u)`, which equals `½x · (1 + tanh u)`.
#[inline(always)]
fn gelu_tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const TWICE_ROOT: f32 = 1.595_769_2; // 2√(2/π)
    x * sigmoid(s, x * (x * x).mul_add(s.splat(0.044_715 * TWICE_ROOT), s.splat(TWICE_ROOT)))
}

/// Applies `activation` to all of `values`.
#[inline(always)]
pub(crate) fn activate<S: Simd>(s: S, activation: Activation, values: &mut [[f32; LANES]]) {
    macro_rules! each {
        ($x:ident => $y:expr) => {
            for lanes in values {
                let $x = s.load(lanes);
                *lanes = $y.to_array();
            }
        };
    }
    match activation {
        Activation::Identity => {}
        Activation::Tanh => each!(x => sigmoid(s, x + x).mul_add(s.splat(2.0), s.splat(-1.0))),
        Activation::Sigmoid => each!(x => sigmoid(s, x)),
        Activation::Silu => each!(x => x * sigmoid(s, x)),
        Activation::Gelu => each!(x => gelu(s, x)),
        Activation::GeluTanh => each!(x => gelu_tanh(s, x)),
        Activation::ReluSquared => each!(x => s.zero().max(x) * s.zero().max(x)),
        Activation::Decay6 => each!(x => exp(s, s.zero() - exp(s, x))),
        Activation::Decay7 => each!(x => exp(s, s.splat(-0.606_531) * sigmoid(s, x))),
    }
}
