//! Packs a file's matrix into panels, and reads it back out.

use std::{ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use redpoll_core::{
    DType,
    backend::{BackendError, Weights},
    blocks::{RUN, Run, Scale, half_to_single, read_run},
    quantize::write_run,
};

use super::layout::{Codes, F16_SCALES, F32_SCALES, Layout, PANEL, QUADS, SUB_SCALES, quantized_types};
use crate::{
    Pool,
    isa::LANES,
    memory::{Arena, Line, Piece, Shared},
};

/// Weights in the order that the kernels read them. Clones share them.
#[derive(Clone)]
pub struct Matrix {
    dtype: DType,
    pub(super) layout: Layout,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    lines: Arc<Piece>,
}

impl Matrix {
    pub(crate) fn pack(
        weights: Weights<'_>,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self, BackendError> {
        let Weights { dtype, rows, columns, bytes } = weights;
        let layout = Layout::of(dtype)
            .ok_or_else(|| BackendError::new(format!("the CPU has no kernel for {dtype}")))?;
        let row_bytes = dtype.bytes_for(columns).expect("rows are whole blocks");
        assert!(rows > 0 && columns > 0 && bytes.len() == rows * row_bytes);
        let (panels, panel_lines) = (rows.div_ceil(PANEL), layout.panel_lines(columns));
        let mut lines = arena.take(panels * panel_lines)?;
        let shared = Shared::new(&mut lines);
        pool.run(panels, |panel| {
            // SAFETY: each task has its own panel.
            let target = unsafe { shared.part(panel * panel_lines..(panel + 1) * panel_lines) };
            let source = &bytes[panel * PANEL * row_bytes..rows.min((panel + 1) * PANEL) * row_bytes];
            pack_panel(dtype, source, row_bytes, target);
        });
        Ok(Self { dtype, layout, rows, columns, lines: Arc::new(lines) })
    }

    /// Writes the bytes that it was packed from over `bytes`, which must be as many zeros.
    pub fn unpack(&self, bytes: &mut [u8], pool: &mut Pool) {
        let row_bytes = self.dtype.bytes_for(self.columns).expect("rows are whole blocks");
        assert_eq!(bytes.len(), self.rows * row_bytes);
        let shared = Shared::new(bytes);
        pool.run(self.panels(), |index| {
            let (rows, panel) = (self.panel_rows(index), self.panel(index));
            // SAFETY: each task has its own panel's rows.
            let target = unsafe { shared.part(rows.start * row_bytes..rows.end * row_bytes) };
            for (lane, row) in target.chunks_exact_mut(row_bytes).enumerate() {
                match self.layout {
                    Layout::F32 => write_lane(cast_slice(panel), lane, row, f32::to_le_bytes),
                    Layout::F16 | Layout::BF16 => write_lane(cast_slice(panel), lane, row, u16::to_le_bytes),
                    Layout::Codes(codes) => (0..self.columns / RUN).for_each(|run| {
                        write_run(
                            self.dtype,
                            &unpack_run(codes, &panel[codes.lines(run)..], run, lane),
                            row,
                            run,
                        );
                    }),
                }
            }
        });
    }

    /// The memory that the weights take.
    pub fn bytes(&self) -> usize {
        self.lines.len() * Line::BYTES
    }

    #[inline(always)]
    pub(super) fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    pub(super) fn panel(&self, index: usize) -> &[Line] {
        let len = self.layout.panel_lines(self.columns);
        &self.lines[index * len..][..len]
    }

    /// All the panels.
    pub(super) fn lines(&self) -> &[Line] {
        &self.lines
    }

    /// The rows that panel `index` holds.
    #[inline(always)]
    pub(super) fn panel_rows(&self, index: usize) -> Range<usize> {
        index * PANEL..self.rows.min((index + 1) * PANEL)
    }

    /// Expands one row. An embedding is looked up this way, so a tied head needs no second copy.
    pub(crate) fn read_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.columns);
        let (panel, lane) = (self.panel(row / PANEL), row % PANEL);
        let halves = || cast_slice::<_, [u16; PANEL]>(panel).iter().map(|column| column[lane]);
        match self.layout {
            Layout::F32 => {
                let columns = cast_slice::<_, [f32; PANEL]>(panel);
                values.iter_mut().zip(columns).for_each(|(value, column)| *value = column[lane]);
            }
            Layout::F16 => {
                values.iter_mut().zip(halves()).for_each(|(value, bits)| *value = half_to_single(bits))
            }
            Layout::BF16 => {
                values
                    .iter_mut()
                    .zip(halves())
                    .for_each(|(value, bits)| *value = f32::from_bits(u32::from(bits) << 16));
            }
            Layout::Codes(codes) => {
                for (run, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
                    *values = unpack_run(codes, &panel[codes.lines(run)..], run, lane).values();
                }
            }
        }
    }
}

/// Packs up to 32 rows into a zeroed panel. Rows that are missing stay zero.
fn pack_panel(dtype: DType, source: &[u8], row_bytes: usize, panel: &mut [Line]) {
    // Each arm's type is a constant, which turns the bit positions into constants too.
    macro_rules! table {
        ($($name:ident $bits:literal $min:literal $scales:ident),*) => {
            match dtype {
                $(DType::$name => {
                    pack_codes(DType::$name, Codes { bits: $bits, min: $min, scales: $scales }, source, row_bytes, panel);
                })*
                DType::F32 => transpose(source, row_bytes, cast_slice_mut(panel), f32::from_le_bytes),
                _ => transpose(source, row_bytes, cast_slice_mut(panel), u16::from_le_bytes),
            }
        };
    }
    quantized_types!(table);
}

fn transpose<T, const N: usize>(
    source: &[u8],
    row_bytes: usize,
    columns: &mut [[T; PANEL]],
    read: impl Fn([u8; N]) -> T,
) {
    // Few enough columns that they stay in the first-level cache while all the rows pass.
    const STRIP: usize = 128;
    for (strip, columns) in columns.chunks_mut(STRIP).enumerate() {
        for (lane, row) in (0..PANEL).zip(source.chunks_exact(row_bytes)) {
            for (column, bytes) in columns.iter_mut().zip(&row.as_chunks().0[strip * STRIP..]) {
                column[lane] = read(*bytes);
            }
        }
    }
}

fn write_lane<T: Copy, const N: usize>(
    columns: &[[T; PANEL]],
    lane: usize,
    row: &mut [u8],
    write: impl Fn(T) -> [u8; N],
) {
    row.as_chunks_mut().0.iter_mut().zip(columns).for_each(|(bytes, column)| *bytes = write(column[lane]));
}

#[inline(always)]
fn pack_codes(dtype: DType, layout: Codes, source: &[u8], row_bytes: usize, panel: &mut [Line]) {
    let runs = row_bytes / dtype.block_bytes() * layout.runs_per_block();
    for index in 0..runs {
        let (header, rest) = panel[layout.lines(index)..].split_at_mut(layout.header_lines());
        let run_lines = &mut rest[layout.run_start(index) - layout.header_lines()..][..layout.run_lines()];
        let (sub_scales, code_lines) = run_lines.split_at_mut(layout.sub_scale_lines());
        let mut quads = [[0u32; PANEL]; QUADS];
        for (lane, row) in (0..PANEL).zip(source.chunks_exact(row_bytes)) {
            let run = read_run(dtype, row, index);
            for (quad, codes) in quads.iter_mut().zip(run.codes.as_chunks().0) {
                quad[lane] = u32::from_ne_bytes(*codes) ^ if layout.bits == 8 { 0x8080_8080 } else { 0 };
            }
            match run.scale {
                Scale::Half(scale) => cast_slice_mut(header)[lane] = scale.to_bits(),
                Scale::Single(scale) => cast_slice_mut(header)[lane] = scale,
            }
            if layout.min {
                cast_slice_mut(header)[PANEL + lane] = run.min.to_bits();
            }
            if let [line] = sub_scales {
                line.0[lane] = run.sub_scales[0] as u8;
                line.0[PANEL + lane] = if layout.min { run.sub_min } else { run.sub_scales[1] } as u8;
            }
        }
        let code_lines: &mut [[u32; LANES]] = cast_slice_mut(code_lines);
        for (quad, rows) in quads.iter().enumerate() {
            for (half, codes) in rows.as_chunks::<LANES>().0.iter().enumerate() {
                for (from, (line, to, len)) in [0, 4].into_iter().zip(layout.fields(quad, half)) {
                    let mask = 0x0101_0101 * ((1u32 << len) - 1);
                    for lane in 0..LANES {
                        code_lines[line][lane] |= ((codes[lane] >> from) & mask) << to;
                    }
                }
            }
        }
    }
}

/// The inverse of [`pack_codes`], for one row's run `index`, which lies in the first block of `block`.
fn unpack_run(layout: Codes, block: &[Line], index: usize, lane: usize) -> Run {
    let run_lines = &block[layout.run_start(index)..][..layout.run_lines()];
    let code_lines: &[[u32; LANES]] = cast_slice(&run_lines[layout.sub_scale_lines()..]);
    let mut codes = [0; RUN];
    for (quad, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let [low, high] = layout.fields(quad, lane / LANES).map(|(line, from, len)| {
            (code_lines[line][lane % LANES] >> from) & (0x0101_0101 * ((1u32 << len) - 1))
        });
        *codes = ((low | (high << 4)) ^ if layout.bits == 8 { 0x8080_8080 } else { 0 }).to_ne_bytes();
    }
    let half_at = |at: usize| f16::from_bits(cast_slice(block)[at]);
    let sub_at = |at: usize| if layout.scales == SUB_SCALES { run_lines[0].0[at] as i8 } else { 1 };
    Run {
        codes,
        zero: layout.zero() as u8,
        scale: match layout.scales {
            F32_SCALES => Scale::Single(cast_slice(block)[lane]),
            _ => Scale::Half(half_at(lane)),
        },
        sub_scales: [sub_at(lane), sub_at((layout.groups() - 1) * PANEL + lane)],
        min: if layout.min { half_at(PANEL + lane) } else { f16::ZERO },
        sub_min: sub_at(PANEL + lane),
    }
}
