//! Intel's tile registers, which multiply 16 × 64 bytes by 64 × 16 in one instruction. Their intrinsics are
//! not stable yet, so this is assembly.

use std::{
    arch::{asm, x86_64::__cpuid_count},
    marker::PhantomData,
};

use bytemuck::Pod;

use super::avx512::Avx512;
use crate::{memory::Line, os};

/// The most rows in a tile.
pub(crate) const TILE_ROWS: usize = 16;

/// Proves that the CPU has tiles, and AVX-512 with VNNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Detected(pub Avx512<true>);

/// Proves that the system also lets this process use them.
#[derive(Clone, Copy)]
pub(crate) struct Amx(Avx512<true>);

impl Detected {
    pub fn detect() -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        let vectors = Avx512::detect()?;
        (__cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8).then_some(Self(vectors))
    }

    pub fn permitted(self) -> Option<Amx> {
        os::permit_tiles().then_some(Amx(self.0))
    }
}

impl Amx {
    pub fn vectors(self) -> Avx512<true> {
        self.0
    }

    /// Sets this thread's tiles up for `rows` of inputs, with `depth` bytes of each in one product.
    pub fn configure(self, rows: usize, depth: usize) -> Tiles {
        assert!((1..=TILE_ROWS).contains(&rows) && [32, 64].contains(&depth));
        // The palette, then from byte 16 each tile's bytes in a row, then from byte 48 its rows.
        let mut config = Line::ZERO;
        config.0[0] = 1;
        for tile in 0..8 {
            config.0[16 + 2 * tile] = if matches!(tile, 4 | 5) { depth } else { Line::BYTES } as u8;
            config.0[48 + tile] = if tile < 6 { rows } else { depth / 4 } as u8;
        }
        // SAFETY: `self` proves that the instruction may run, and it reads one valid configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly, preserves_flags)) };
        Tiles { rows, depth, thread: PhantomData }
    }
}

/// One thread's configured tiles: 0 to 3 are sums, 4 and 5 inputs, and 6 and 7 weights. The compiler
/// never uses them, so they keep their values between statements. A thread has one of these at a time.
pub(crate) struct Tiles {
    rows: usize,
    depth: usize,
    thread: PhantomData<*mut ()>,
}

impl Tiles {
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        // SAFETY: the tiles are configured.
        unsafe {
            asm!(
                "tilezero tmm0",
                "tilezero tmm1",
                "tilezero tmm2",
                "tilezero tmm3",
                options(nostack, nomem, preserves_flags)
            );
        }
    }

    /// Adds to the sums the products of signed bytes: the even and the odd lines of `weights`, with the
    /// 64 bytes at `offset` in each row of `first` and of `second`.
    #[inline(always)]
    pub fn add_products<T: Pod>(
        &mut self,
        weights: &[Line; 2 * TILE_ROWS],
        first: &[T],
        second: Option<&[T]>,
        offset: usize,
    ) {
        let rows = self.rows;
        let start = |inputs: &[T]| {
            assert!(inputs.len() == rows && offset + Line::BYTES <= size_of::<T>());
            inputs.as_ptr().wrapping_byte_add(offset)
        };
        // SAFETY: the tiles are configured, and each load reads at most 64 bytes of each row, within the
        // slice that it was given.
        unsafe {
            asm!(
                "tileloaddt1 tmm4, [{inputs} + {stride}]",
                inputs = in(reg) start(first),
                stride = in(reg) size_of::<T>(),
                options(nostack, readonly, preserves_flags),
            );
            self.load_weights::<0>(weights);
            if let Some(second) = second {
                asm!(
                    "tileloaddt1 tmm5, [{inputs} + {stride}]",
                    inputs = in(reg) start(second),
                    stride = in(reg) size_of::<T>(),
                    options(nostack, readonly, preserves_flags),
                );
            }
            self.load_weights::<1>(weights);
            asm!(
                "tdpbssd tmm0, tmm4, tmm6",
                "tdpbssd tmm1, tmm4, tmm7",
                options(nostack, nomem, preserves_flags)
            );
            if second.is_some() {
                asm!(
                    "tdpbssd tmm2, tmm5, tmm6",
                    "tdpbssd tmm3, tmm5, tmm7",
                    options(nostack, nomem, preserves_flags)
                );
            }
        }
    }

    /// Writes the sums of the first inputs, and of the second if there is room: for each row, those with
    /// the even lines and then those with the odd.
    #[inline(always)]
    pub fn store(&mut self, sums: &mut [[[Line; 2]; TILE_ROWS]]) {
        let mut sums = sums.iter_mut();
        macro_rules! store {
            ($even:literal, $odd:literal) => {
                if let Some(sums) = sums.next() {
                    // SAFETY: the tiles are configured, and both write at most 16 rows within `sums`.
                    unsafe {
                        asm!(
                            concat!("tilestored [{sums} + {pair}], ", $even),
                            concat!("tilestored [{sums} + {pair} + 64], ", $odd),
                            sums = in(reg) sums,
                            pair = in(reg) 2 * Line::BYTES,
                            options(nostack, preserves_flags),
                        );
                    }
                }
            };
        }
        store!("tmm0", "tmm1");
        store!("tmm2", "tmm3");
    }

    /// Takes the signed bytes at `offset` in each row of `inputs`, for [`Tiles::multiply_half`].
    #[inline(always)]
    pub fn load_inputs<T: Pod>(&mut self, inputs: &[T], offset: usize) {
        assert!(inputs.len() == self.rows && offset + self.depth <= size_of::<T>());
        // SAFETY: the tiles are configured, and the load reads each row within its element of `inputs`.
        unsafe {
            asm!(
                "tileloadd tmm4, [{inputs} + {stride}]",
                inputs = in(reg) inputs.as_ptr().wrapping_byte_add(offset),
                stride = in(reg) size_of::<T>(),
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    /// Takes the even lines of `weights` (`HALF` 0) or the odd, which are signed bytes.
    #[inline(always)]
    pub fn load_weights<const HALF: usize>(&mut self, weights: &[Line]) {
        assert!(HALF < 2 && weights.len() == 2 * self.depth / 4);
        // SAFETY: the tiles are configured, and the load reads every other line of `weights`.
        unsafe {
            asm!(
                "tileloadd tmm{half}, [{weights} + {pair}]",
                half = const 6 + HALF,
                weights = in(reg) weights.as_ptr().wrapping_add(HALF),
                pair = in(reg) 2 * Line::BYTES,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    /// Starts the product of those inputs with one half of those weights.
    #[inline(always)]
    pub fn multiply_half<const HALF: usize>(&mut self) {
        // SAFETY: the tiles are configured.
        unsafe {
            asm!(
                "tilezero tmm{sums}",
                "tdpbssd tmm{sums}, tmm4, tmm{half}",
                sums = const HALF,
                half = const 6 + HALF,
                options(nostack, nomem, preserves_flags),
            );
        }
    }

    /// Writes that product, with a line for each row of the inputs.
    #[inline(always)]
    pub fn store_half<const HALF: usize>(&mut self, sums: &mut [Line; TILE_ROWS]) {
        // SAFETY: the tiles are configured, and it writes at most 16 lines.
        unsafe {
            asm!(
                "tilestored [{sums} + {line}], tmm{half}",
                half = const HALF,
                sums = in(reg) sums,
                line = in(reg) Line::BYTES,
                options(nostack, preserves_flags),
            );
        }
    }
}

impl Drop for Tiles {
    /// Tiles in use make every switch of threads slower, and keep a core from deep sleep.
    fn drop(&mut self) {
        // SAFETY: the tiles were configured, so the instruction may run.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
