//! ARM NEON, and optionally its dot-product extension. A vector is four registers.

use std::{arch::aarch64::*, arch::asm, mem::transmute};

use super::{Floats, LANES, Simd, Tiles, butterfly_signs, field_mask};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon<const DOT: bool>(());

#[derive(Clone, Copy)]
pub(crate) struct F32x16([float32x4_t; 4]);

#[derive(Clone, Copy)]
pub(crate) struct I32x16([int32x4_t; 4]);

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        let found = std::arch::is_aarch64_feature_detected!("neon")
            && (!DOT || std::arch::is_aarch64_feature_detected!("dotprod"));
        found.then_some(Self(()))
    }

    pub fn without_dot(self) -> Neon<false> {
        Neon(())
    }
}

macro_rules! neon {
    ($intrinsics:expr) => {
        // SAFETY: every method here has a `Neon` or a vector made from one, so `detect` found the
        // instructions; `sdot` is behind `if DOT`. Loads read within their array, and transmutes
        // are between plain numbers of equal size.
        unsafe { $intrinsics }
    };
}

macro_rules! each {
    ($i:ident => $register:expr) => { each!(@ $i, $register, 0 1 2 3) };
    (@ $i:ident, $register:expr, $($index:literal)*) => {
        neon!([$({
            let $i = $index;
            $register
        }),*])
    };
}

operators!(F32x16, each, Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

#[inline(never)]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "dotprod")]
#[inline(never)]
fn enter_dot<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Its intrinsic is not stable yet.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction reads and writes only the named registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

/// Defines a function that is one conversion whose intrinsic is not stable yet.
macro_rules! conversion {
    (fn $name:ident -> $output:ty = $template:literal) => {
        #[target_feature(enable = "neon")]
        #[inline]
        fn $name(bits: int32x4_t) -> $output {
            let result;
            // SAFETY: the instruction reads and writes only the named registers.
            unsafe { asm!($template, lateout(vreg) result, in(vreg) bits, options(pure, nomem, nostack)) };
            result
        }
    };
}

conversion!(fn widen_low_f16 -> float32x4_t = "fcvtl {0:v}.4s, {1:v}.4h");
conversion!(fn widen_high_f16 -> float32x4_t = "fcvtl2 {0:v}.4s, {1:v}.8h");
conversion!(fn narrow_to_f16 -> uint16x4_t = "fcvtn {0:v}.4h, {1:v}.4s");

impl<const DOT: bool> Simd for Neon<DOT> {
    type Floats = F32x16;
    type Ints = I32x16;

    const NAME: &'static str = if DOT { "neon-dot" } else { "neon" };
    const TILES: Tiles = Tiles { roomy: false, int_tokens: 4, few_tokens: 8, float_tokens: 6 };
    const SIGNED_OFFSET: i32 = 0;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        if DOT { neon!(enter_dot(kernel)) } else { enter(kernel) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> F32x16 {
        F32x16(each!(i => vld1q_f32(values.as_ptr().add(4 * i))))
    }

    #[inline(always)]
    fn load_f16(self, values: &[u16; LANES]) -> F32x16 {
        let eights = each!(i => vreinterpretq_s32_u16(vld1q_u16(values.as_ptr().add(i / 2 * 8))));
        F32x16(each!(i => if i & 1 == 0 { widen_low_f16(eights[i]) } else { widen_high_f16(eights[i]) }))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[u16; LANES]) -> F32x16 {
        F32x16(each!(i => vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(values.as_ptr().add(4 * i))))))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> F32x16 {
        let eights = each!(i => vmovl_s8(vld1_s8(values.as_ptr().add(i / 2 * 8))));
        let ints = each!(i => if i & 1 == 0 { vmovl_s16(vget_low_s16(eights[i])) } else { vmovl_high_s16(eights[i]) });
        self.to_floats(I32x16(ints))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F32x16 {
        F32x16([neon!(vdupq_n_f32(value)); 4])
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> I32x16 {
        I32x16(each!(i => vreinterpretq_s32_u8(vld1q_u8(bytes.as_ptr().add(16 * i)))))
    }

    #[inline(always)]
    fn to_bytes(self, bytes: I32x16) -> [u8; 4 * LANES] {
        neon!(transmute::<[int32x4_t; 4], [u8; 64]>(bytes.0))
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> I32x16 {
        I32x16([neon!(vdupq_n_s32(value)); 4])
    }

    #[inline(always)]
    fn to_floats(self, ints: I32x16) -> F32x16 {
        F32x16(each!(i => vcvtq_f32_s32(ints.0[i])))
    }

    #[inline(always)]
    fn bit_field(self, bytes: I32x16, from: u32, len: u32, to: u32) -> I32x16 {
        let moved = each!(i => vshlq_u8(vreinterpretq_u8_s32(bytes.0[i]), vdupq_n_s8(to as i8 - from as i8)));
        I32x16(each!(i => vreinterpretq_s32_u8(vandq_u8(moved[i], vdupq_n_u8(field_mask(len, to))))))
    }

    #[inline(always)]
    fn add_ints(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(each!(i => vaddq_s32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn or(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(each!(i => vorrq_s32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn xor(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(each!(i => veorq_s32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn load_short_pairs(self, values: &[i8; LANES]) -> I32x16 {
        let eights = each!(i => vmovl_s8(vld1_s8(values.as_ptr().add(i / 2 * 8))));
        let pairs = each!(i => if i & 1 == 0 { vzip1q_s16(eights[i], eights[i]) } else { vzip2q_s16(eights[i], eights[i]) });
        I32x16(each!(i => vreinterpretq_s32_s16(pairs[i])))
    }

    #[inline(always)]
    fn mul_add_shorts(self, a: I32x16, b: I32x16, c: I32x16) -> I32x16 {
        let shorts = each!(i => [a, b, c].map(|vector| vreinterpretq_s16_s32(vector.0[i])));
        I32x16(each!(i => vreinterpretq_s32_s16(vmlaq_s16(shorts[i][2], shorts[i][0], shorts[i][1]))))
    }

    #[inline(always)]
    fn interleave(self, lines: [I32x16; 4]) -> [I32x16; 4] {
        let bytes = each!(i => lines.map(|line| vreinterpretq_u8_s32(line.0[i])));
        let low = each!(i => [0, 2].map(|j| vreinterpretq_u16_u8(vzip1q_u8(bytes[i][j], bytes[i][j + 1]))));
        let high = each!(i => [0, 2].map(|j| vreinterpretq_u16_u8(vzip2q_u8(bytes[i][j], bytes[i][j + 1]))));
        [
            I32x16(each!(i => vreinterpretq_s32_u16(vzip1q_u16(low[i][0], low[i][1])))),
            I32x16(each!(i => vreinterpretq_s32_u16(vzip2q_u16(low[i][0], low[i][1])))),
            I32x16(each!(i => vreinterpretq_s32_u16(vzip1q_u16(high[i][0], high[i][1])))),
            I32x16(each!(i => vreinterpretq_s32_u16(vzip2q_u16(high[i][0], high[i][1])))),
        ]
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indices: I32x16) -> I32x16 {
        let table = neon!(vld1q_s8(table.as_ptr()));
        I32x16(each!(i => vreinterpretq_s32_s8(vqtbl1q_s8(table, vreinterpretq_u8_s32(indices.0[i])))))
    }

    #[inline(always)]
    fn dot(self, series: I32x16, codes: I32x16, inputs: I32x16) -> I32x16 {
        self.dot_signed(series, codes, inputs)
    }

    #[inline(always)]
    fn dot_close_times(self, series: I32x16, factors: I32x16) -> I32x16 {
        I32x16(each!(i => vmulq_s32(series.0[i], vshrq_n_s32::<16>(factors.0[i]))))
    }

    #[inline(always)]
    fn dot_signed(self, sums: I32x16, weights: I32x16, inputs: I32x16) -> I32x16 {
        I32x16(each!(i => if DOT {
            sdot(sums.0[i], weights.0[i], inputs.0[i])
        } else {
            // Two products sum to at most 2 · 128 · 127, which fits in 16 bits.
            let (w, x) = (vreinterpretq_s8_s32(weights.0[i]), vreinterpretq_s8_s32(inputs.0[i]));
            vpadalq_s16(sums.0[i], vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)))
        }))
    }
}

impl Floats for F32x16 {
    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        neon!(transmute::<[float32x4_t; 4], [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        let fours = each!(i => narrow_to_f16(vreinterpretq_s32_f32(self.0[i])));
        neon!(transmute::<[uint16x4_t; 4], [u16; LANES]>(fours))
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        let [a, b, c, d] = each!(i => vqmovn_s32(vcvtnq_s32_f32(self.0[i])));
        let eights = neon!([vqmovn_s16(vcombine_s16(a, b)), vqmovn_s16(vcombine_s16(c, d))]);
        neon!(transmute::<[int8x8_t; 2], [i8; LANES]>(eights))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(each!(i => vfmaq_f32(addend.0[i], self.0[i], factor.0[i])))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(each!(i => vmaxq_f32(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(each!(i => vminq_f32(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(each!(i => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0[i])))))
    }

    #[inline(always)]
    fn hadamard(self) -> Self {
        let signs = const { [butterfly_signs::<4>(1), butterfly_signs(2)] };
        let x = self.0;
        let x = each!(i => vfmaq_f32(vrev64q_f32(x[i]), x[i], vld1q_f32(signs[0].as_ptr())));
        let [a, b, c, d] =
            each!(i => vfmaq_f32(vextq_f32::<2>(x[i], x[i]), x[i], vld1q_f32(signs[1].as_ptr())));
        let [a, b, c, d] = neon!([vaddq_f32(a, b), vsubq_f32(a, b), vaddq_f32(c, d), vsubq_f32(c, d)]);
        Self(neon!([vaddq_f32(a, c), vaddq_f32(b, d), vsubq_f32(a, c), vsubq_f32(b, d)]))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        let four = neon!(vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d)));
        neon!(vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four))))
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let [a, b, c, d] = self.0;
        neon!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, c), vmaxq_f32(b, d))))
    }
}
