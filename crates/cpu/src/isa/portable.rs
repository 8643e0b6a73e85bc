//! Plain Rust for any CPU, which the compiler vectorises as far as the target's baseline allows.

use half::f16;
use redpoll_core::blocks::half_to_single;

use super::{Floats, LANES, Simd, Tiles, field_mask};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
pub(crate) struct F32x16([f32; LANES]);

macro_rules! each {
    ($i:ident => $lane:expr) => {{
        let mut lanes = [Default::default(); LANES];
        for $i in 0..LANES {
            lanes[$i] = $lane;
        }
        lanes
    }};
}

macro_rules! lanewise {
    ($($trait:ident $method:ident),*) => {$(
        impl std::ops::$trait for F32x16 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each!(i => self.0[i].$method(other.0[i])))
            }
        }
    )*};
}

lanewise!(Add add, Sub sub, Mul mul, Div div);

impl Simd for Portable {
    type Floats = F32x16;
    type Ints = [i32; LANES];

    const NAME: &'static str = "portable";
    // A product costs so much more than unpacking here that one kernel serves any number of tokens.
    const TILES: Tiles = Tiles { roomy: false, int_tokens: 1, few_tokens: 0, float_tokens: 2 };
    const SIGNED_OFFSET: i32 = 0;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> F32x16 {
        F32x16(*values)
    }

    #[inline]
    fn load_f16(self, values: &[u16; LANES]) -> F32x16 {
        F32x16(each!(i => half_to_single(values[i])))
    }

    #[inline]
    fn load_bf16(self, values: &[u16; LANES]) -> F32x16 {
        F32x16(each!(i => f32::from_bits(u32::from(values[i]) << 16)))
    }

    #[inline]
    fn load_i8(self, values: &[i8; LANES]) -> F32x16 {
        F32x16(each!(i => f32::from(values[i])))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F32x16 {
        F32x16([value; LANES])
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Ints {
        bytemuck::cast(*bytes)
    }

    #[inline(always)]
    fn to_bytes(self, bytes: Self::Ints) -> [u8; 4 * LANES] {
        bytemuck::cast(bytes)
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    #[inline(always)]
    fn to_floats(self, ints: Self::Ints) -> F32x16 {
        F32x16(each!(i => ints[i] as f32))
    }

    #[inline(always)]
    fn bit_field(self, bytes: Self::Ints, from: u32, len: u32, to: u32) -> Self::Ints {
        let mask = i32::from_ne_bytes([field_mask(len, to); 4]);
        each!(i => ((bytes[i] >> from) << to) & mask)
    }

    #[inline(always)]
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        each!(i => a[i].wrapping_add(b[i]))
    }

    #[inline(always)]
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        each!(i => a[i] | b[i])
    }

    #[inline(always)]
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        each!(i => a[i] ^ b[i])
    }

    #[inline]
    fn load_short_pairs(self, values: &[i8; LANES]) -> Self::Ints {
        bytemuck::cast(values.map(|value| [i16::from(value); 2]))
    }

    #[inline]
    fn mul_add_shorts(self, a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints {
        let [a, b, c]: [[i16; 2 * LANES]; 3] = bytemuck::cast([a, b, c]);
        bytemuck::cast::<[i16; 2 * LANES], _>(std::array::from_fn(|i| {
            a[i].wrapping_mul(b[i]).wrapping_add(c[i])
        }))
    }

    #[inline(never)]
    fn interleave(self, lines: [Self::Ints; 4]) -> [Self::Ints; 4] {
        let lines = lines.map(|line| self.to_bytes(line));
        let quad = |at: usize| i32::from_ne_bytes([lines[0][at], lines[1][at], lines[2][at], lines[3][at]]);
        std::array::from_fn(|result| each!(i => quad(i / 4 * 16 + 4 * result + i % 4)))
    }

    #[inline(never)]
    fn look_up(self, table: &[i8; 16], indices: Self::Ints) -> Self::Ints {
        bytemuck::cast(self.to_bytes(indices).map(|index| table[usize::from(index & 15)]))
    }

    #[inline(always)]
    fn dot(self, series: Self::Ints, codes: Self::Ints, inputs: Self::Ints) -> Self::Ints {
        self.dot_signed(series, codes, inputs)
    }

    #[inline(always)]
    fn dot_close_times(self, series: Self::Ints, factors: Self::Ints) -> Self::Ints {
        each!(i => series[i].wrapping_mul(factors[i] >> 16))
    }

    /// Works on the even and the odd bytes as 16-bit lanes, which every vector unit multiplies.
    /// Two products sum to at most 2 · 128 · 127, which fits.
    #[inline]
    fn dot_signed(self, sums: Self::Ints, weights: Self::Ints, inputs: Self::Ints) -> Self::Ints {
        let [weights, inputs]: [[i16; 2 * LANES]; 2] = bytemuck::cast([weights, inputs]);
        let mut pairs = [0i16; 2 * LANES];
        for i in 0..2 * LANES {
            let even = (weights[i] << 8 >> 8).wrapping_mul(inputs[i] << 8 >> 8);
            pairs[i] = even.wrapping_add((weights[i] >> 8).wrapping_mul(inputs[i] >> 8));
        }
        let pairs: [i32; LANES] = bytemuck::cast(pairs);
        each!(i => sums[i].wrapping_add(pairs[i] << 16 >> 16).wrapping_add(pairs[i] >> 16))
    }
}

impl F32x16 {
    #[inline(always)]
    fn reduce(self, join: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.0;
        for distance in [8, 4, 2, 1] {
            for i in 0..distance {
                lanes[i] = join(lanes[i], lanes[i + distance]);
            }
        }
        lanes[0]
    }
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

impl Floats for F32x16 {
    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    fn to_f16(self) -> [u16; LANES] {
        self.0.map(|lane| f16::from_f32(lane).to_bits())
    }

    #[inline]
    fn to_i8(self) -> [i8; LANES] {
        each!(i => self.0[i] as i8)
    }

    /// Rounds twice: a fused multiply-add in software is some fifty times slower.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(each!(i => larger(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(each!(i => if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] }))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(each!(i => f32::from_bits(self.0[i].to_bits() << 23)))
    }

    fn hadamard(self) -> Self {
        let mut x = self.0;
        for distance in [1, 2, 4, 8] {
            x = each!(i => if i & distance == 0 { x[i] + x[i ^ distance] } else { x[i ^ distance] - x[i] });
        }
        Self(x)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.reduce(|a, b| a + b)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.reduce(larger)
    }
}
