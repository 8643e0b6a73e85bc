//! Instruction sets. Each file here holds primitives and tile sizes; the algorithms are written
//! once, over [`Simd`], with vectors of 16 lanes whatever the width of the registers.

use std::{
    fmt,
    ops::{Add, Div, Mul, Sub},
};

/// Implements the four arithmetic operators of a float vector made of an array of registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ty, $each:ident, $($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self($each!(i => $intrinsic(self.0[i], other.0[i])))
            }
        }
    )*};
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

/// Lanes in a vector.
pub(crate) const LANES: usize = 16;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Level);

/// Each variant holds the proof that its instructions exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(avx512::Avx512<true>),
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(amx::Detected),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true>),
}

/// Evaluates `$body`, compiled for the instruction set, with `$simd` bound to its [`Simd`].
///
/// Sets that differ only in a dot instruction share one copy of the body, which does not use it.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        dispatch!(@levels $isa.without_dot(), $simd, $body, Portable all(),
            Avx2 target_arch = "x86_64", Avx512 target_arch = "x86_64", Neon target_arch = "aarch64")
    };
    (@levels $isa:expr, $simd:ident, $body:expr, $($level:ident $target:meta),*) => {
        match $isa.0 {
            $(
                #[cfg($target)]
                $crate::isa::Level::$level($simd) => $crate::isa::Simd::enter($simd, #[inline(always)] || $body),
            )*
            #[allow(unreachable_patterns, reason = "`dispatch_dot!` lists every set")]
            _ => unreachable!("the set has no dot instruction"),
        }
    };
}

/// [`dispatch!`] for a body that calls [`Simd::dot`] or [`Simd::dot_signed`], or prepares their inputs.
macro_rules! dispatch_dot {
    ($isa:expr, |$simd:ident| $body:expr) => {
        dispatch!(@levels $isa.without_tiles(), $simd, $body, Portable all(),
            Avx2 target_arch = "x86_64", Avx2Vnni target_arch = "x86_64",
            Avx512 target_arch = "x86_64", Avx512Vnni target_arch = "x86_64",
            Neon target_arch = "aarch64", NeonDot target_arch = "aarch64")
    };
}

impl Isa {
    /// The instruction sets of this CPU, slowest first.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(Level::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Level::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Level::Avx512Vnni),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            amx::Detected::detect().map(Level::Amx),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Level::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Level::NeonDot),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The fastest instruction set of this CPU.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Portable(portable::Portable)))
    }

    /// The instruction set called `name`, if this CPU has it.
    pub fn named(name: &str) -> Option<Self> {
        Self::available().into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name))
    }

    /// The name that [`Isa::named`] takes.
    pub fn name(self) -> &'static str {
        fn name_of<S: Simd>(_: S) -> &'static str {
            S::NAME
        }
        if self.has_tiles() { "avx512-amx" } else { dispatch_dot!(self, |simd| name_of(simd)) }
    }

    pub(crate) fn has_tiles(self) -> bool {
        self != self.without_tiles()
    }

    /// Whether one register holds a whole vector.
    pub(crate) fn has_wide_vectors(self) -> bool {
        match self.without_dot().0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => true,
            _ => false,
        }
    }

    /// Its tiles, if it has them and the system lets them be used.
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    pub(crate) fn amx(self) -> Option<amx::Amx> {
        if let Level::Amx(detected) = self.0 { detected.permitted() } else { None }
    }

    /// The same set less any tiles.
    #[inline(always)]
    pub(crate) fn without_tiles(self) -> Self {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        if let Level::Amx(amx::Detected(vectors)) = self.0 {
            return Self(Level::Avx512Vnni(vectors));
        }
        self
    }

    /// The same set less its dot instruction.
    #[inline(always)]
    pub(crate) fn without_dot(self) -> Self {
        Self(match self.without_tiles().0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2Vnni(simd) => Level::Avx2(simd.without_dot()),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni(simd) => Level::Avx512(simd.without_dot()),
            #[cfg(target_arch = "aarch64")]
            Level::NeonDot(simd) => Level::Neon(simd.without_dot()),
            level => level,
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How much of a product stays in registers. No result depends on it.
pub(crate) struct Tiles {
    /// Whether there are registers for both halves of a panel, and for several vectors of a
    /// recurrence, at once.
    pub roomy: bool,
    /// Tokens in a tile of quantized weights.
    pub int_tokens: usize,
    /// Up to this many tokens unpack four-bit weights in registers, once for each four of them,
    /// which then costs less than a copy in the cache. It is 0, or at least 8.
    pub few_tokens: usize,
    /// Tokens in a tile of float weights.
    pub float_tokens: usize,
}

/// An instruction set's primitives. A value of the type proves that the CPU has them, and vectors
/// can be made only from such a value, so everything here is safe to call.
///
/// Callers must be `#[inline(always)]` all the way up to [`Simd::enter`], or each primitive
/// becomes a function call.
pub(crate) trait Simd: Copy {
    /// 16 `f32`.
    type Floats: Floats;
    /// 16 `i32`, or the same bits as 16 quads of bytes.
    type Ints: Copy;

    const NAME: &'static str;
    const TILES: Tiles;
    /// What [`Simd::dot_signed`] adds to each weight, where the instruction wants them unsigned.
    const SIGNED_OFFSET: i32;
    /// Whether [`Simd::dot`] sums in 16 bits, for want of an instruction.
    const SHORT_SUMS: bool = false;

    /// Calls `kernel` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[u16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[u16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    fn splat(self, value: f32) -> Self::Floats;

    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Ints;
    fn to_bytes(self, bytes: Self::Ints) -> [u8; 4 * LANES];
    fn splat_int(self, value: i32) -> Self::Ints;
    fn to_floats(self, ints: Self::Ints) -> Self::Floats;
    /// In each byte, moves the `len` bits at `from` to `to` and clears the rest.
    fn bit_field(self, bytes: Self::Ints, from: u32, len: u32, to: u32) -> Self::Ints;
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Puts each value in both 16-bit halves of its lane.
    fn load_short_pairs(self, values: &[i8; LANES]) -> Self::Ints;
    /// `a · b + c` in 16-bit halves of lanes, which wrap.
    fn mul_add_shorts(self, a: Self::Ints, b: Self::Ints, c: Self::Ints) -> Self::Ints;
    /// In each 16 bytes, byte `j` of quad `q` of result `r` is byte `4r + q` of `lines[j]`. Three of these
    /// change nothing.
    fn interleave(self, lines: [Self::Ints; 4]) -> [Self::Ints; 4];
    /// Bit `i` is set if byte `i` is not zero.
    #[inline(always)]
    fn nonzero_bits(self, bytes: &[u8; 32]) -> u32 {
        (0..32).fold(0, |bits, i| bits | (u32::from(bytes[i] != 0) << i))
    }
    /// Replaces each byte of `indices`, which is below 16, by that entry of `table`.
    fn look_up(self, table: &[i8; 16], indices: Self::Ints) -> Self::Ints;

    /// Adds to each lane the dot product of its four `codes` (0 to 63) and four signed `inputs`. With
    /// [`Simd::SHORT_SUMS`], a lane of `series` is two 16-bit sums that wrap: the low one takes the first
    /// two products, and the high one the last two. Without that, `codes` may also be
    /// any signed weights plus [`Simd::SIGNED_OFFSET`].
    fn dot(self, series: Self::Ints, codes: Self::Ints, inputs: Self::Ints) -> Self::Ints;
    /// Each lane's whole sum, after a series of [`Simd::dot`].
    #[inline(always)]
    fn dot_close(self, series: Self::Ints) -> Self::Ints {
        series
    }
    /// [`Simd::dot_close`], times `factors` from [`Simd::load_short_pairs`].
    fn dot_close_times(self, series: Self::Ints, factors: Self::Ints) -> Self::Ints;
    /// Adds to each lane the dot product of its four signed `weights`, each plus
    /// [`Simd::SIGNED_OFFSET`], and four `inputs` (−127 to 127).
    fn dot_signed(self, sums: Self::Ints, weights: Self::Ints, inputs: Self::Ints) -> Self::Ints;

    #[inline(always)]
    fn zero(self) -> Self::Floats {
        self.splat(0.0)
    }

    /// Loads the 16 values from `values[at]` on, with zeros for those past the end.
    #[inline(always)]
    fn load_at(self, values: &[f32], at: usize) -> Self::Floats {
        match values.get(at..at + LANES).and_then(<[f32]>::first_chunk) {
            Some(whole) => self.load(whole),
            None => self.load(&padded_tail(values, at)),
        }
    }
}

#[cold]
fn padded_tail(values: &[f32], at: usize) -> [f32; LANES] {
    std::array::from_fn(|lane| values.get(at + lane).copied().unwrap_or(0.0))
}

#[cold]
fn store_tail(lanes: [f32; LANES], values: &mut [f32], at: usize) {
    values.iter_mut().skip(at).zip(lanes).for_each(|(value, lane)| *value = lane);
}

/// A vector of 16 `f32`.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn to_array(self) -> [f32; LANES];
    /// Rounds to nearest.
    fn to_f16(self) -> [u16; LANES];
    /// Converts whole numbers from −127 to 127.
    fn to_i8(self) -> [i8; LANES];
    /// `self · factor + addend`, rounded once where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// A NaN in `other` is passed on.
    fn max(self, other: Self) -> Self;
    /// A NaN in `other` is passed on.
    fn min(self, other: Self) -> Self;
    /// Shifts each lane's bits left by 23, so that its low bits become a float's exponent.
    fn low_bits_to_exponent(self) -> Self;
    /// Replaces each pair of lanes 1 apart by their sum and difference, then those 2, 4 and 8 apart.
    fn hadamard(self) -> Self;
    /// Adds lanes 8 apart, then 4, 2 and 1 apart.
    fn sum(self) -> f32;
    fn largest(self) -> f32;

    /// Stores the lanes from `values[at]` on, dropping those past the end.
    #[inline(always)]
    fn store_at(self, values: &mut [f32], at: usize) {
        match values.get_mut(at..at + LANES).and_then(<[f32]>::first_chunk_mut) {
            Some(whole) => *whole = self.to_array(),
            None => store_tail(self.to_array(), values, at),
        }
    }
}

/// The byte whose `len` bits at `to` are set.
#[inline(always)]
const fn field_mask(len: u32, to: u32) -> u8 {
    ((1 << len) - 1) << to
}

/// For [`Floats::hadamard`]: −1 in the later lane of each pair that are `distance` apart, and otherwise 1.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const fn butterfly_signs<const N: usize>(distance: usize) -> [f32; N] {
    let mut signs = [1.0; N];
    let mut lane = 0;
    while lane < N {
        if lane & distance != 0 {
            signs[lane] = -1.0;
        }
        lane += 1;
    }
    signs
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
