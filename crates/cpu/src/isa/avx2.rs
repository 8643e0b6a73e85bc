//! AVX2 with FMA and F16C, and optionally AVX-VNNI. A vector is two registers.

use std::{arch::asm, arch::x86_64::*, mem::transmute};

use super::{Floats, LANES, Simd, Tiles, butterfly_signs, field_mask};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub(crate) struct F32x16([__m256; 2]);

#[derive(Clone, Copy)]
pub(crate) struct I32x16([__m256i; 2]);

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self(()))
    }

    pub fn without_dot(self) -> Avx2<false> {
        Avx2(())
    }
}

macro_rules! avx2 {
    ($intrinsics:expr) => {
        // SAFETY: every method here has an `Avx2` or a vector made from one, so `detect` found the
        // instructions; VNNI ones are behind `if VNNI`. Loads read within their array, unaligned,
        // and transmutes are between plain numbers of equal size.
        unsafe { $intrinsics }
    };
}

macro_rules! each {
    ($i:ident => $register:expr) => {
        avx2!([
            {
                let $i = 0;
                $register
            },
            {
                let $i = 1;
                $register
            }
        ])
    };
}

operators!(F32x16, each, Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
#[inline(never)]
fn enter_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Hides a running integer sum from the optimiser, which would otherwise regroup the additions,
/// compute every product first and spill them.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is a comment.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = F32x16;
    type Ints = I32x16;

    const NAME: &'static str = if VNNI { "avx2-vnni" } else { "avx2" };
    const TILES: Tiles = Tiles {
        roomy: false,
        int_tokens: if VNNI { 6 } else { 4 },
        few_tokens: if VNNI { 8 } else { 16 },
        float_tokens: 6,
    };
    const SIGNED_OFFSET: i32 = if VNNI { 128 } else { 0 };
    const SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        avx2!(if VNNI { enter_vnni(kernel) } else { enter(kernel) })
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> F32x16 {
        F32x16(each!(i => _mm256_loadu_ps(values.as_ptr().add(8 * i))))
    }

    #[inline(always)]
    fn load_f16(self, values: &[u16; LANES]) -> F32x16 {
        F32x16(each!(i => _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * i).cast()))))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[u16; LANES]) -> F32x16 {
        let wide = each!(i => _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * i).cast())));
        F32x16(each!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide[i]))))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> F32x16 {
        self.to_floats(I32x16(
            each!(i => _mm256_cvtepi8_epi32(_mm_loadl_epi64(values.as_ptr().add(8 * i).cast()))),
        ))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F32x16 {
        F32x16([avx2!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> I32x16 {
        I32x16(each!(i => _mm256_loadu_si256(bytes.as_ptr().add(32 * i).cast())))
    }

    #[inline(always)]
    fn to_bytes(self, bytes: I32x16) -> [u8; 4 * LANES] {
        avx2!(transmute::<[__m256i; 2], [u8; 64]>(bytes.0))
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> I32x16 {
        I32x16([avx2!(_mm256_set1_epi32(value)); 2])
    }

    #[inline(always)]
    fn to_floats(self, ints: I32x16) -> F32x16 {
        F32x16(each!(i => _mm256_cvtepi32_ps(ints.0[i])))
    }

    #[inline(always)]
    fn bit_field(self, bytes: I32x16, from: u32, len: u32, to: u32) -> I32x16 {
        let by = avx2!(_mm_cvtsi32_si128(from.abs_diff(to) as i32));
        let moved = each!(i => if from > to { _mm256_srl_epi16(bytes.0[i], by) } else { _mm256_sll_epi16(bytes.0[i], by) });
        I32x16(each!(i => _mm256_and_si256(moved[i], _mm256_set1_epi8(field_mask(len, to) as i8))))
    }

    #[inline(always)]
    fn add_ints(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(each!(i => _mm256_add_epi32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn or(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(each!(i => _mm256_or_si256(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn xor(self, a: I32x16, b: I32x16) -> I32x16 {
        I32x16(each!(i => _mm256_xor_si256(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn load_short_pairs(self, values: &[i8; LANES]) -> I32x16 {
        let eights = each!(i => _mm_loadl_epi64(values.as_ptr().add(8 * i).cast()));
        I32x16(each!(i => _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(eights[i], eights[i]))))
    }

    #[inline(always)]
    fn mul_add_shorts(self, a: I32x16, b: I32x16, c: I32x16) -> I32x16 {
        I32x16(each!(i => _mm256_add_epi16(_mm256_mullo_epi16(a.0[i], b.0[i]), c.0[i])))
    }

    #[inline(always)]
    fn interleave(self, [a, b, c, d]: [I32x16; 4]) -> [I32x16; 4] {
        let low = each!(i => [_mm256_unpacklo_epi8(a.0[i], b.0[i]), _mm256_unpacklo_epi8(c.0[i], d.0[i])]);
        let high = each!(i => [_mm256_unpackhi_epi8(a.0[i], b.0[i]), _mm256_unpackhi_epi8(c.0[i], d.0[i])]);
        [
            I32x16(each!(i => _mm256_unpacklo_epi16(low[i][0], low[i][1]))),
            I32x16(each!(i => _mm256_unpackhi_epi16(low[i][0], low[i][1]))),
            I32x16(each!(i => _mm256_unpacklo_epi16(high[i][0], high[i][1]))),
            I32x16(each!(i => _mm256_unpackhi_epi16(high[i][0], high[i][1]))),
        ]
    }

    #[inline(always)]
    fn nonzero_bits(self, bytes: &[u8; 32]) -> u32 {
        let zeros =
            avx2!(_mm256_cmpeq_epi8(_mm256_loadu_si256(bytes.as_ptr().cast()), _mm256_setzero_si256()));
        !avx2!(_mm256_movemask_epi8(zeros)) as u32
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indices: I32x16) -> I32x16 {
        let table = avx2!(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())));
        I32x16(each!(i => _mm256_shuffle_epi8(table, indices.0[i])))
    }

    #[inline(always)]
    fn dot(self, series: I32x16, codes: I32x16, inputs: I32x16) -> I32x16 {
        I32x16(each!(i => if VNNI {
            _mm256_dpbusd_avx_epi32(series.0[i], codes.0[i], inputs.0[i])
        } else {
            pinned(_mm256_add_epi16(series.0[i], _mm256_maddubs_epi16(codes.0[i], inputs.0[i])))
        }))
    }

    #[inline(always)]
    fn dot_close(self, series: I32x16) -> I32x16 {
        if VNNI {
            return series;
        }
        I32x16(each!(i => _mm256_madd_epi16(series.0[i], _mm256_set1_epi16(1))))
    }

    #[inline(always)]
    fn dot_close_times(self, series: I32x16, factors: I32x16) -> I32x16 {
        I32x16(each!(i => if VNNI {
            _mm256_mullo_epi32(series.0[i], _mm256_srai_epi32::<16>(factors.0[i]))
        } else {
            _mm256_madd_epi16(series.0[i], factors.0[i])
        }))
    }

    #[inline(always)]
    fn dot_signed(self, sums: I32x16, weights: I32x16, inputs: I32x16) -> I32x16 {
        if VNNI {
            let unsigned = each!(i => _mm256_xor_si256(weights.0[i], _mm256_set1_epi8(i8::MIN)));
            return self.dot(sums, I32x16(unsigned), inputs);
        }
        // Offset weights would saturate the 16-bit sums; magnitudes reach only 2 · 128 · 127.
        let signed_inputs = each!(i => _mm256_sign_epi8(inputs.0[i], weights.0[i]));
        let pairs = each!(i => _mm256_maddubs_epi16(_mm256_abs_epi8(weights.0[i]), signed_inputs[i]));
        let sums = self.add_ints(sums, self.dot_close(I32x16(pairs)));
        I32x16(each!(i => pinned(sums.0[i])))
    }
}

/// Joins lanes 4 apart, then 2 and 1 apart.
macro_rules! reduce_eight {
    ($register:expr, $join:ident) => {{
        let eight = $register;
        let four = $join(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $join(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($join(two, _mm_movehdup_ps(two)))
    }};
}

pub(super) use reduce_eight;

impl Floats for F32x16 {
    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        avx2!(transmute::<[__m256; 2], [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        let halves = each!(i => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[i]));
        avx2!(transmute::<[__m128i; 2], [u16; LANES]>(halves))
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        let ints = each!(i => _mm256_cvtps_epi32(self.0[i]));
        let shorts = each!(i => _mm_packs_epi32(_mm256_castsi256_si128(ints[i]), _mm256_extracti128_si256::<1>(ints[i])));
        avx2!(transmute::<__m128i, [i8; LANES]>(_mm_packs_epi16(shorts[0], shorts[1])))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(each!(i => _mm256_fmadd_ps(self.0[i], factor.0[i], addend.0[i])))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(each!(i => _mm256_max_ps(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(each!(i => _mm256_min_ps(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(each!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0[i])))))
    }

    #[inline(always)]
    fn hadamard(self) -> Self {
        let signs = const { [butterfly_signs::<8>(1), butterfly_signs(2), butterfly_signs(4)] };
        let x = self.0;
        let x = each!(i => _mm256_fmadd_ps(x[i], _mm256_loadu_ps(signs[0].as_ptr()), _mm256_permute_ps::<0xb1>(x[i])));
        let x = each!(i => _mm256_fmadd_ps(x[i], _mm256_loadu_ps(signs[1].as_ptr()), _mm256_permute_ps::<0x4e>(x[i])));
        let partners = each!(i => _mm256_permute2f128_ps::<1>(x[i], x[i]));
        let [low, high] = each!(i => _mm256_fmadd_ps(x[i], _mm256_loadu_ps(signs[2].as_ptr()), partners[i]));
        Self(avx2!([_mm256_add_ps(low, high), _mm256_sub_ps(low, high)]))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        avx2!(reduce_eight!(_mm256_add_ps(self.0[0], self.0[1]), _mm_add_ps))
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        avx2!(reduce_eight!(_mm256_max_ps(self.0[0], self.0[1]), _mm_max_ps))
    }
}
