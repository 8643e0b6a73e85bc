//! One run of a quantized panel: putting a file's rows into it, and taking them out as rows or as
//! vectors. [`Codes`] has the layout.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::f16;
use redpoll_core::{
    Scales, Table,
    blocks::{self, Blocks, RUN, Scale},
};

use super::{
    layout::{Codes, Field, KERNELS, PANEL, QUADS, SmallFactors},
    run::{Arithmetic, Run, for_each_quad},
};
use crate::{
    isa::{LANES, Simd},
    memory::Line,
};

const EACH_BYTE: u32 = 0x0101_0101;

impl Field {
    /// Its bits in each byte of a quad, once they are shifted down.
    #[inline(always)]
    fn mask(self) -> u32 {
        EACH_BYTE * ((1 << self.len) - 1)
    }

    /// Fills it in `lines` with the bits of each lane's quad of `codes`, from bit `from` up.
    #[inline(always)]
    fn put(self, layout: Codes, codes: &[u32; LANES], from: u32, lines: &mut [[u32; LANES]]) {
        let line = &mut lines[self.line];
        for lane in 0..LANES {
            line[lane] |= ((flip_bytes(layout, codes[lane]) >> from) & self.mask()) << self.shift;
        }
    }
}

/// Turns a quad of unsigned codes into what a panel holds, and back.
#[inline(always)]
fn flip_bytes(layout: Codes, quad: u32) -> u32 {
    if layout.bits == 8 { quad ^ (0x80 * EACH_BYTE) } else { quad }
}

/// Packs up to 32 rows of `row_bytes` each into a zeroed panel for kernel `K`.
pub(super) fn pack<const K: usize>(blocks: &Blocks, rows: &[u8], row_bytes: usize, panel: &mut [Line]) {
    let layout = const { KERNELS[K] };
    let runs = panel.len() / layout.block_lines() * layout.scales.block_runs();
    for index in 0..runs {
        let block = &mut panel[layout.lines(index)..][..layout.block_lines()];
        let mut quads = [[0u32; PANEL]; QUADS];
        for (lane, row) in (0..PANEL).zip(rows.chunks_exact(row_bytes)) {
            let run = blocks.read(row, index);
            for (quad, codes) in quads.iter_mut().zip(run.codes.as_chunks().0) {
                quad[lane] = u32::from_ne_bytes(*codes);
            }
            pack_factors(layout, &run, block, index, lane);
        }
        pack_codes(layout, &quads, &mut block[layout.first_code_line(index)..]);
    }
}

/// Puts each row's `quads` of unsigned codes into a run's zeroed `lines` of codes.
#[inline(always)]
pub(super) fn pack_codes(layout: Codes, quads: &[[u32; PANEL]; QUADS], lines: &mut [Line]) {
    let lines: &mut [[u32; LANES]] = cast_slice_mut(&mut lines[..layout.code_lines()]);
    for_each_quad!(quad => {
        for (half, codes) in quads[quad].as_chunks::<LANES>().0.iter().enumerate() {
            let [low, high] = layout.fields(quad, half);
            low.put(layout, codes, 0, lines);
            high.put(layout, codes, low.len, lines);
        }
    });
}

/// The inverse of [`pack_codes`], for the row in `lane`.
pub(super) fn unpack_codes(layout: Codes, lines: &[Line], lane: usize) -> [u8; RUN] {
    let lines: &[[u32; LANES]] = cast_slice(lines);
    let read = |field: Field| (lines[field.line][lane % LANES] >> field.shift) & field.mask();
    let quads: [u32; QUADS] = std::array::from_fn(|quad| {
        let [low, high] = layout.fields(quad, lane / LANES);
        flip_bytes(layout, read(low) | (read(high) << low.len))
    });
    cast(quads)
}

#[inline(always)]
fn pack_factors(layout: Codes, run: &blocks::Run, block: &mut [Line], index: usize, lane: usize) {
    match run.scale {
        Scale::Half(scale) => cast_slice_mut(block)[lane] = scale.to_bits(),
        Scale::Single(scale) => cast_slice_mut(block)[lane] = scale,
    }
    if layout.has_minimum() {
        cast_slice_mut(block)[PANEL + lane] = run.min.to_bits();
    }
    let small: &mut [[i8; PANEL]] = cast_slice_mut(&mut block[layout.small_factor_line(index)].0);
    for side in 0..2 {
        small[side][lane] = match layout.small_factors() {
            SmallFactors::ScaleAndMinimum => [run.sub_scales[0], run.sub_mins[0]][side],
            SmallFactors::TwoScales => run.sub_scales[side],
            SmallFactors::TwoOfEach => run.sub_scales[side] | (-run.sub_mins[side] << 4),
            SmallFactors::TwoRuns if side == index % 2 => run.sub_scales[0],
            SmallFactors::TwoRuns | SmallFactors::None => continue,
        };
    }
}

/// The inverse of [`pack`], for run `index` of the row in `lane`.
pub(super) fn unpack(layout: Codes, panel: &[Line], index: usize, lane: usize) -> blocks::Run {
    let block = &panel[layout.lines(index)..];
    let mut run = blocks::Run::ZERO;
    run.codes = unpack_codes(layout, &block[layout.first_code_line(index)..], lane);
    run.scale = match layout.scales {
        Scales::Single => Scale::Single(cast_slice(block)[lane]),
        _ => Scale::Half(f16::from_bits(cast_slice(block)[lane])),
    };
    if layout.has_minimum() {
        run.min = f16::from_bits(cast_slice(block)[PANEL + lane]);
    }
    let small = [lane, PANEL + lane].map(|at| block[layout.small_factor_line(index)].0[at] as i8);
    match layout.small_factors() {
        SmallFactors::None => {}
        SmallFactors::ScaleAndMinimum => {
            run.sub_scales = [small[0]; 2];
            run.sub_mins = [small[1]; 2];
        }
        SmallFactors::TwoScales => run.sub_scales = small,
        SmallFactors::TwoOfEach => {
            run.sub_scales = small.map(|byte| byte & 15);
            run.sub_mins = small.map(|byte| -((byte >> 4) & 15));
        }
        SmallFactors::TwoRuns => run.sub_scales = [small[index % 2]; 2],
    }
    run
}

/// One quad of one half from a run's `lines` of codes, with a byte for each code.
#[inline(always)]
pub(super) fn load_codes<S: Simd>(s: S, layout: Codes, lines: &[Line], quad: usize, half: usize) -> S::Ints {
    let [low, high] = layout.fields(quad, half);
    let bytes = s.load_bytes(&lines[low.line].0);
    if layout.bits == 8 {
        return bytes;
    }
    let low_bits = s.bit_field(bytes, low.shift, low.len, 0);
    if high.len == 0 {
        return low_bits;
    }
    s.or(low_bits, s.bit_field(s.load_bytes(&lines[high.line].0), high.shift, high.len, low.len))
}

/// A run as a matrix for kernel `K` holds it.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a, const K: usize> {
    /// Of the run's block.
    header: &'a [Line],
    small_factors: &'a Line,
    /// Which of the runs that share `small_factors` this is.
    sharer: usize,
    codes: &'a [Line],
    table: &'a Table,
}

impl<'a, const K: usize> Packed<'a, K> {
    const LAYOUT: Codes = KERNELS[K];

    /// Run `index` of `panel`. Only codes that are looked up use `table`.
    #[inline(always)]
    pub fn of(panel: &'a [Line], index: usize, table: &'a Table) -> Self {
        let layout = Self::LAYOUT;
        let block = &panel[layout.lines(index)..][..layout.block_lines()];
        Self {
            header: &block[..layout.header_lines()],
            small_factors: &block[layout.small_factor_line(index)],
            sharer: index % layout.sharing_runs(),
            codes: &block[layout.first_code_line(index)..][..layout.code_lines()],
            table,
        }
    }

    /// The same run with other lines of `codes`.
    #[inline(always)]
    pub fn with_codes(self, codes: &'a [Line]) -> Self {
        Self { codes: &codes[..Self::LAYOUT.code_lines()], ..self }
    }

    /// The small factors on one `side` of their line.
    #[inline(always)]
    fn small<S: Simd>(self, s: S, side: usize, half: usize) -> S::Floats {
        s.load_i8(self.small_factors.part(2 * side + half))
    }

    /// The same, where each is the four bits at `shift` of its byte.
    #[inline(always)]
    fn nibbles<S: Simd>(self, s: S, side: usize, half: usize, shift: u32) -> S::Floats {
        let line = s.bit_field(s.load_bytes(&self.small_factors.0), shift, 4, 0);
        s.load_i8(&cast::<_, [[i8; LANES]; 4]>(s.to_bytes(line))[2 * side + half])
    }
}

impl<const K: usize> Run for Packed<'_, K> {
    const ARITHMETIC: Arithmetic = Arithmetic::of(Self::LAYOUT);

    #[inline(always)]
    fn codes<S: Simd>(self, s: S, quad: usize, half: usize) -> S::Ints {
        let codes = load_codes(s, Self::LAYOUT, self.codes, quad, half);
        if const { Self::LAYOUT.is_looked_up() } { s.look_up(&self.table.levels, codes) } else { codes }
    }

    #[inline(always)]
    fn scale<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats {
        if const { matches!(Self::LAYOUT.scales, Scales::Single) } {
            return s.load(self.header[half].part(0));
        }
        let mut of_block = s.load_f16(self.header[0].part(half));
        if const { Self::LAYOUT.is_looked_up() && Self::LAYOUT.scales.are_nested() } {
            of_block = of_block * s.splat(self.table.unit);
        }
        match const { Self::LAYOUT.small_factors() } {
            SmallFactors::None => of_block,
            SmallFactors::ScaleAndMinimum | SmallFactors::TwoScales => of_block * self.small(s, group, half),
            SmallFactors::TwoOfEach => of_block * self.nibbles(s, group, half, 0),
            SmallFactors::TwoRuns => of_block * self.small(s, self.sharer, half),
        }
    }

    #[inline(always)]
    fn minimum<S: Simd>(self, s: S, group: usize, half: usize) -> S::Floats {
        let of_block = s.load_f16(self.header[1].part(half));
        match const { Self::LAYOUT.small_factors() } {
            SmallFactors::ScaleAndMinimum => of_block * self.small(s, 1, half),
            SmallFactors::TwoOfEach => (s.zero() - of_block) * self.nibbles(s, group, half, 4),
            _ => of_block,
        }
    }
}
