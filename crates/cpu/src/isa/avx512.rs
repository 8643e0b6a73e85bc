//! AVX-512 F, BW, DQ and VL, and optionally VNNI. A vector is one register.

use std::{arch::asm, arch::x86_64::*, mem::transmute};

use super::{Floats, LANES, Simd, Tiles, avx2::reduce_eight, butterfly_signs, field_mask};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub(crate) struct F32x16([__m512; 1]);

#[derive(Clone, Copy)]
pub(crate) struct I32x16(__m512i);

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = super::avx2::Avx2::<false>::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        found.then_some(Self(()))
    }

    pub fn without_dot(self) -> Avx512<false> {
        Avx512(())
    }
}

macro_rules! avx512 {
    ($intrinsics:expr) => {
        // SAFETY: every method here has an `Avx512` or a vector made from one, so `detect` found
        // the instructions; VNNI ones are behind `if VNNI`. Loads read within their array,
        // unaligned, and transmutes are between plain numbers of equal size.
        unsafe { $intrinsics }
    };
}

macro_rules! each {
    ($i:ident => $register:expr) => {{
        let $i = 0;
        [avx512!($register)]
    }};
}

operators!(F32x16, each, Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
#[inline(never)]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
#[inline(never)]
fn enter_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Keeps the optimiser from regrouping a running sum, as in the AVX2 kernels.
#[target_feature(enable = "avx512f")]
#[inline]
fn pinned(mut sum: __m512i) -> __m512i {
    // SAFETY: the template is a comment.
    unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// One masked subtraction. Given the intrinsic, the optimiser negates all the bytes and then blends them.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn negated_where(mask: __mmask64, mut bytes: __m512i) -> __m512i {
    // SAFETY: the instruction reads and writes only the named registers.
    unsafe {
        asm!(
            "vpsubb {bytes} {{{mask}}}, {zero}, {bytes}",
            bytes = inout(zmm_reg) bytes,
            mask = in(kreg) mask,
            zero = in(zmm_reg) _mm512_setzero_si512(),
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    bytes
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = F32x16;
    type Ints = I32x16;

    const NAME: &'static str = if VNNI { "avx512-vnni" } else { "avx512" };
    const TILES: Tiles =
        Tiles { roomy: true, int_tokens: 6, few_tokens: if VNNI { 16 } else { 8 }, float_tokens: 12 };
    const SIGNED_OFFSET: i32 = if VNNI { 128 } else { 0 };
    const SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        avx512!(if VNNI { enter_vnni(kernel) } else { enter(kernel) })
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> F32x16 {
        F32x16([avx512!(_mm512_loadu_ps(values.as_ptr()))])
    }

    #[inline(always)]
    fn load_f16(self, values: &[u16; LANES]) -> F32x16 {
        F32x16([avx512!(_mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast())))])
    }

    #[inline(always)]
    fn load_bf16(self, values: &[u16; LANES]) -> F32x16 {
        let wide = avx512!(_mm512_cvtepu16_epi32(_mm256_loadu_si256(values.as_ptr().cast())));
        F32x16([avx512!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)))])
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> F32x16 {
        self.to_floats(I32x16(avx512!(_mm512_cvtepi8_epi32(_mm_loadu_si128(values.as_ptr().cast())))))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F32x16 {
        F32x16([avx512!(_mm512_set1_ps(value))])
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> I32x16 {
        I32x16(avx512!(_mm512_loadu_si512(bytes.as_ptr().cast())))
    }

    #[inline(always)]
    fn to_bytes(self, bytes: I32x16) -> [u8; 4 * LANES] {
        avx512!(transmute::<__m512i, [u8; 64]>(bytes.0))
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> I32x16 {
        I32x16(avx512!(_mm512_set1_epi32(value)))
    }

    #[inline(always)]
    fn to_floats(self, ints: I32x16) -> F32x16 {
        F32x16([avx512!(_mm512_cvtepi32_ps(ints.0))])
    }

    #[inline(always)]
    fn bit_field(self, bytes: I32x16, from: u32, len: u32, to: u32) -> I32x16 {
        let by = avx512!(_mm_cvtsi32_si128(from.abs_diff(to) as i32));
        let moved =
            avx512!(if from > to { _mm512_srl_epi16(bytes.0, by) } else { _mm512_sll_epi16(bytes.0, by) });
        I32x16(avx512!(_mm512_and_si512(moved, _mm512_set1_epi8(field_mask(len, to) as i8))))
    }

    #[inline(always)]
    fn add_ints(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(avx512!(_mm512_add_epi32(a.0, b.0)))
    }

    #[inline(always)]
    fn or(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(avx512!(_mm512_or_si512(a.0, b.0)))
    }

    #[inline(always)]
    fn xor(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(avx512!(_mm512_xor_si512(a.0, b.0)))
    }

    #[inline(always)]
    fn load_short_pairs(self, values: &[i8; LANES]) -> I32x16 {
        let wide = avx512!(_mm512_cvtepi8_epi32(_mm_loadu_si128(values.as_ptr().cast())));
        I32x16(avx512!(_mm512_mask_blend_epi16(0xaaaa_aaaa, wide, _mm512_slli_epi32::<16>(wide))))
    }

    #[inline(always)]
    fn mul_add_shorts(self, a: I32x16, b: I32x16, c: I32x16) -> I32x16 {
        I32x16(avx512!(_mm512_add_epi16(_mm512_mullo_epi16(a.0, b.0), c.0)))
    }

    #[inline(always)]
    fn interleave(self, [a, b, c, d]: [I32x16; 4]) -> [I32x16; 4] {
        let low = avx512!([_mm512_unpacklo_epi8(a.0, b.0), _mm512_unpacklo_epi8(c.0, d.0)]);
        let high = avx512!([_mm512_unpackhi_epi8(a.0, b.0), _mm512_unpackhi_epi8(c.0, d.0)]);
        avx512!([
            I32x16(_mm512_unpacklo_epi16(low[0], low[1])),
            I32x16(_mm512_unpackhi_epi16(low[0], low[1])),
            I32x16(_mm512_unpacklo_epi16(high[0], high[1])),
            I32x16(_mm512_unpackhi_epi16(high[0], high[1])),
        ])
    }

    #[inline(always)]
    fn nonzero_bits(self, bytes: &[u8; 32]) -> u32 {
        avx512!(_mm256_cmpneq_epi8_mask(_mm256_loadu_si256(bytes.as_ptr().cast()), _mm256_setzero_si256()))
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indices: I32x16) -> I32x16 {
        let table = avx512!(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())));
        I32x16(avx512!(_mm512_shuffle_epi8(table, indices.0)))
    }

    #[inline(always)]
    fn dot(self, series: I32x16, codes: I32x16, inputs: I32x16) -> I32x16 {
        I32x16(avx512!(if VNNI {
            _mm512_dpbusd_epi32(series.0, codes.0, inputs.0)
        } else {
            pinned(_mm512_add_epi16(series.0, _mm512_maddubs_epi16(codes.0, inputs.0)))
        }))
    }

    #[inline(always)]
    fn dot_close(self, series: I32x16) -> I32x16 {
        if VNNI {
            return series;
        }
        I32x16(avx512!(_mm512_madd_epi16(series.0, _mm512_set1_epi16(1))))
    }

    #[inline(always)]
    fn dot_close_times(self, series: I32x16, factors: I32x16) -> I32x16 {
        I32x16(avx512!(if VNNI {
            _mm512_mullo_epi32(series.0, _mm512_srai_epi32::<16>(factors.0))
        } else {
            _mm512_madd_epi16(series.0, factors.0)
        }))
    }

    #[inline(always)]
    fn dot_signed(self, sums: I32x16, weights: I32x16, inputs: I32x16) -> I32x16 {
        if VNNI {
            return self.dot(
                sums,
                I32x16(avx512!(_mm512_xor_si512(weights.0, _mm512_set1_epi8(i8::MIN)))),
                inputs,
            );
        }
        // Offset weights would saturate the 16-bit sums; magnitudes reach only 2 · 128 · 127.
        let negative = avx512!(_mm512_movepi8_mask(weights.0));
        let signed_inputs = avx512!(negated_where(negative, inputs.0));
        let pairs = avx512!(_mm512_maddubs_epi16(_mm512_abs_epi8(weights.0), signed_inputs));
        let sums = self.add_ints(sums, self.dot_close(I32x16(pairs)));
        I32x16(avx512!(pinned(sums.0)))
    }
}

impl F32x16 {
    #[inline(always)]
    fn halves(self) -> [__m256; 2] {
        avx512!([_mm512_castps512_ps256(self.0[0]), _mm512_extractf32x8_ps::<1>(self.0[0])])
    }
}

impl Floats for F32x16 {
    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        avx512!(transmute::<__m512, [f32; LANES]>(self.0[0]))
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        avx512!(transmute::<__m256i, [u16; LANES]>(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[0])))
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        avx512!(transmute::<__m128i, [i8; LANES]>(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(self.0[0]))))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(each!(i => _mm512_fmadd_ps(self.0[i], factor.0[i], addend.0[i])))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(each!(i => _mm512_max_ps(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(each!(i => _mm512_min_ps(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(each!(i => _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0[i])))))
    }

    #[inline(always)]
    fn hadamard(self) -> Self {
        let [mut x] = self.0;
        macro_rules! butterflies {
            ($distance:literal, $partners:expr) => {
                let signs = const { butterfly_signs::<LANES>($distance) };
                x = avx512!(_mm512_fmadd_ps(x, _mm512_loadu_ps(signs.as_ptr()), $partners));
            };
        }
        butterflies!(1, _mm512_permute_ps::<0xb1>(x));
        butterflies!(2, _mm512_permute_ps::<0x4e>(x));
        butterflies!(4, _mm512_shuffle_f32x4::<0xb1>(x, x));
        butterflies!(8, _mm512_shuffle_f32x4::<0x4e>(x, x));
        Self([x])
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [low, high] = self.halves();
        avx512!(reduce_eight!(_mm256_add_ps(low, high), _mm_add_ps))
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let [low, high] = self.halves();
        avx512!(reduce_eight!(_mm256_max_ps(low, high), _mm_max_ps))
    }
}
