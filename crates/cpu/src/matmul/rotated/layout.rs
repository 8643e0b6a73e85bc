//! Where a panel of a rotated type keeps each bit.
//!
//! A panel is a sequence of chunks, each covering up to 16 groups of 64 columns:
//!
//! | Lines | Hold |
//! |---|---|
//! | 2 | the 32 rows' scales |
//! | 1 for two groups; none in R8 | their sub-scales, a byte each |
//! | 16, 20 or 32 for each group | its two runs of codes, laid out as any other type's are |

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::{
    backend::BackendError,
    blocks::RUN,
    rotated::{CHUNK, CHUNK_GROUPS, GROUP, Group, Rotated, unrotate},
};

use crate::{
    isa::{LANES, Simd},
    matmul::{
        ahead::Ahead,
        layout::{Codes, PANEL, QUADS},
        packed::{self, load_codes},
        run::for_each_quad,
    },
    memory::Line,
};

const SCALE_LINES: usize = 2;
/// Lines in a group that has a byte for each weight.
pub(super) const GROUP_LINES: usize = GROUP * PANEL / Line::BYTES;

const fn header_lines(bits: usize, groups: usize) -> usize {
    SCALE_LINES + if bits == 8 { 0 } else { groups.div_ceil(2) }
}

const fn chunk_lines(bits: usize, groups: usize) -> usize {
    header_lines(bits, groups) + groups * GROUP_LINES * bits / 8
}

pub const fn panel_lines(bits: usize, columns: usize) -> usize {
    let last_groups = columns % CHUNK / GROUP;
    let last = if last_groups == 0 { 0 } else { chunk_lines(bits, last_groups) };
    columns / CHUNK * chunk_lines(bits, CHUNK_GROUPS) + last
}

/// One chunk of a panel.
#[derive(Clone, Copy)]
pub(super) struct Chunk<'a> {
    scales: &'a [Line; SCALE_LINES],
    sub_scales: &'a [[[i8; LANES]; 2]],
    pub codes: &'a [Line],
    groups: usize,
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    pub fn new(bits: usize, lines: &'a [Line], columns: usize) -> Self {
        let groups = columns / GROUP;
        let (header, codes) = lines.split_at(header_lines(bits, groups));
        let (scales, sub_scales) = header.split_first_chunk().expect("a header has the scales");
        Self { scales, sub_scales: cast_slice(sub_scales), codes, groups }
    }

    /// The chunks of a `panel` of `columns`.
    fn all(bits: usize, panel: &'a [Line], columns: usize) -> impl Iterator<Item = Self> {
        let starts = (0..columns).step_by(CHUNK);
        let chunks = panel.chunks(chunk_lines(bits, CHUNK_GROUPS)).zip(starts);
        chunks.map(move |(lines, start)| Self::new(bits, lines, CHUNK.min(columns - start)))
    }

    /// The bound lets the compiler drop the checks on a token's inputs.
    #[inline(always)]
    pub fn groups(&self) -> usize {
        self.groups.min(CHUNK_GROUPS)
    }

    #[inline(always)]
    pub fn scales<S: Simd>(&self, s: S, half: usize) -> S::Floats {
        s.load(self.scales[half].part(0))
    }

    #[inline(always)]
    pub fn sub_scales<S: Simd>(&self, s: S, group: usize, half: usize) -> S::Ints {
        s.load_short_pairs(&self.sub_scales[group][half])
    }

    /// The lines of run `index`, if each code takes `BITS`.
    #[inline(always)]
    pub fn run<const BITS: usize>(&self, index: usize) -> &'a [Line] {
        &self.codes[index * 2 * BITS..][..2 * BITS]
    }

    /// The same chunk in `scratch`, with a byte for each code.
    #[inline(always)]
    pub fn unpacked<S: Simd, const BITS: usize>(self, s: S, ahead: &Ahead, scratch: &'a mut [Line]) -> Self {
        self.widened::<S, BITS, false>(s, 0, ahead, scratch)
    }

    /// The same chunk in `scratch`, with each byte `sub_scale · level + offset`.
    #[inline(always)]
    pub fn multiplied_out<S: Simd, const BITS: usize>(
        self,
        s: S,
        offset: i32,
        ahead: &Ahead,
        scratch: &'a mut [Line],
    ) -> Self {
        self.widened::<S, BITS, true>(s, offset, ahead, scratch)
    }

    /// Two bytes are multiplied as one 16-bit number. With 128 added, each result is from 0 to 255, so
    /// whatever one carries into the other on the way is taken back.
    #[inline(always)]
    fn widened<S: Simd, const BITS: usize, const MULTIPLIES: bool>(
        self,
        s: S,
        offset: i32,
        ahead: &Ahead,
        scratch: &'a mut [Line],
    ) -> Self {
        let bytes = &mut scratch[..self.groups() * GROUP_LINES];
        s.enter(
            #[inline(always)]
            || {
                let splat_shorts = |short: u16| s.splat_int(bytemuck::cast([short; 2]));
                let middle = splat_shorts(0x8080);
                let minus_zero = splat_shorts((0x0101u16 << (BITS - 1)).wrapping_neg());
                for (index, lines) in bytes.as_chunks_mut::<{ 2 * QUADS }>().0.iter_mut().enumerate() {
                    if index % 2 == 0 {
                        ahead.step();
                    }
                    let run = self.run::<BITS>(index);
                    let factors = [self.sub_scales(s, index / 2, 0), self.sub_scales(s, index / 2, 1)];
                    let starts = [
                        s.mul_add_shorts(minus_zero, factors[0], middle),
                        s.mul_add_shorts(minus_zero, factors[1], middle),
                    ];
                    for_each_quad!(quad => {
                        for half in 0..2 {
                            let mut line = load_codes(s, const { Codes::plain(BITS) }, run, quad, half);
                            if MULTIPLIES {
                                line = s.mul_add_shorts(line, factors[half], starts[half]);
                                line = if offset == 0 { s.xor(line, middle) } else { line };
                            }
                            lines[2 * quad + half].0 = s.to_bytes(line);
                        }
                    });
                }
            },
        );
        Self { codes: bytes, ..self }
    }

    /// Group `index` of the row in `lane`, as a file has it.
    fn group(&self, bits: usize, index: usize, lane: usize) -> Group {
        let run = |run: usize| packed::unpack_codes(Codes::plain(bits), &self.codes[run * 2 * bits..], lane);
        Group {
            codes: bytemuck::cast([run(2 * index), run(2 * index + 1)]),
            sub_scale: if bits == 8 { 1 } else { self.sub_scales[index].as_flattened()[lane] },
        }
    }

    fn scale(&self, lane: usize) -> f32 {
        cast_slice(self.scales)[lane]
    }
}

/// Packs up to 32 `rows` of `row_bytes` each into a zeroed `panel`.
pub fn pack(
    rotated: Rotated,
    rows: &[u8],
    row_bytes: usize,
    columns: usize,
    panel: &mut [Line],
) -> Result<(), BackendError> {
    match rotated.bits {
        4 => pack_bits::<4>(rows, row_bytes, columns, panel),
        5 => pack_bits::<5>(rows, row_bytes, columns, panel),
        _ => pack_bits::<8>(rows, row_bytes, columns, panel),
    }
}

fn pack_bits<const BITS: usize>(
    rows: &[u8],
    row_bytes: usize,
    columns: usize,
    panel: &mut [Line],
) -> Result<(), BackendError> {
    let rotated = Rotated { bits: BITS };
    for (index, chunk) in panel.chunks_mut(chunk_lines(BITS, CHUNK_GROUPS)).enumerate() {
        let groups = CHUNK.min(columns - index * CHUNK) / GROUP;
        let (header, codes) = chunk.split_at_mut(header_lines(BITS, groups));
        let (scales, sub_scales) = header.split_at_mut(SCALE_LINES);
        for (scale, row) in cast_slice_mut(scales).iter_mut().zip(rows.chunks_exact(row_bytes)) {
            *scale = rotated.scale(row, index);
        }
        for (group, lines) in codes.chunks_exact_mut(4 * BITS).enumerate() {
            let mut runs = [[[0; PANEL]; QUADS]; GROUP / RUN];
            for (lane, row) in (0..PANEL).zip(rows.chunks_exact(row_bytes)) {
                let Group { codes, sub_scale } = rotated.read(row, index * CHUNK_GROUPS + group);
                // The ways to multiply would disagree about its weights.
                if !rotated.sub_scales().contains(&sub_scale) {
                    return Err(BackendError::new(format!("R{BITS} cannot have a sub-scale of {sub_scale}")));
                }
                if BITS < 8 {
                    cast_slice_mut(sub_scales)[group * PANEL + lane] = sub_scale;
                }
                for (quad, codes) in runs.as_flattened_mut().iter_mut().zip(codes.as_chunks().0) {
                    quad[lane] = u32::from_ne_bytes(*codes);
                }
            }
            for (quads, lines) in runs.iter().zip(lines.chunks_exact_mut(2 * BITS)) {
                packed::pack_codes(const { Codes::plain(BITS) }, quads, lines);
            }
        }
    }
    Ok(())
}

/// The inverse of [`pack`], for the row in `lane`.
pub fn unpack_row(rotated: Rotated, panel: &[Line], columns: usize, lane: usize, row: &mut [u8]) {
    for (index, chunk) in Chunk::all(rotated.bits, panel, columns).enumerate() {
        rotated.set_scale(row, index, chunk.scale(lane));
        for group in 0..chunk.groups {
            rotated.write(&chunk.group(rotated.bits, group, lane), row, index * CHUNK_GROUPS + group);
        }
    }
}

/// Expands the row in `lane`, and undoes its rotation.
pub fn read_row(rotated: Rotated, panel: &[Line], lane: usize, values: &mut [f32]) {
    for (chunk, values) in Chunk::all(rotated.bits, panel, values.len()).zip(values.chunks_mut(CHUNK)) {
        for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
            *values = rotated.values(&chunk.group(rotated.bits, group, lane), chunk.scale(lane));
        }
    }
    unrotate(values);
}
