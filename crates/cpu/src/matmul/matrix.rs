//! Packs a file's matrix into panels, and reads it back out.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::{
    DType, Levels, Table,
    backend::{BackendError, Weights},
    blocks::{Blocks, RUN, half_to_single},
};

use super::{
    ahead::STREAMS,
    layout::{KERNELS, Layout, PANEL, with_kernel},
    packed, rotated, sparse,
};
use crate::{
    Isa, Pool,
    memory::{Arena, Line, Piece, Shared},
};

/// The fewest places that a crossed matrix has for each thread. Fewer would leave their work uneven.
const CROSSED_PLACES: usize = 2;

/// Weights in the order that the kernels read them. Clones share them.
#[derive(Clone)]
pub struct Matrix {
    pub(crate) name: Arc<str>,
    dtype: DType,
    pub(super) layout: Layout,
    /// Whether the panels of its four streams are [crossed](sparse).
    pub(super) is_crossed: bool,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(super) balance: Option<Arc<[f32]>>,
    lines: Arc<Piece>,
}

impl Matrix {
    pub(crate) fn pack(
        weights: Weights<'_>,
        isa: Isa,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self, BackendError> {
        let Weights { dtype, rows, columns, bytes, name, balance, sparse_inputs } = weights;
        let layout = Layout::of(dtype)
            .ok_or_else(|| BackendError::new(format!("the CPU has no kernel for {dtype}")))?;
        let row_bytes = dtype.bytes_for(columns).expect("rows are whole blocks");
        assert!(rows > 0 && columns > 0 && bytes.len() == rows * row_bytes);
        assert!(balance.is_none_or(|balance| dtype.is_rotated() && balance.len() == columns));
        let panels = rows.div_ceil(PANEL);
        let panel_lines = layout.panel_lines(columns);
        let mut lines = arena.take(panels * panel_lines)?;
        let shared = Shared::new(&mut lines);
        let failure = OnceLock::new();
        pool.run(panels, |panel| {
            // SAFETY: each task has its own panel.
            let target = unsafe { shared.part(panel * panel_lines..(panel + 1) * panel_lines) };
            let source = &bytes[panel * PANEL * row_bytes..rows.min((panel + 1) * PANEL) * row_bytes];
            if let Err(error) = pack_panel(dtype, layout, source, columns, target) {
                failure.get_or_init(|| error);
            }
        });
        if let Some(error) = failure.into_inner() {
            return Err(BackendError::new(format!("tensor \"{name}\" is damaged: {error}")));
        }
        let is_crossed = sparse_inputs
            && matches!(layout, Layout::Codes(kernel) if KERNELS[kernel].can_be_crossed())
            && panels / STREAMS >= CROSSED_PLACES * pool.threads();
        if is_crossed {
            interleave_streams(isa, layout, &mut lines, panel_lines, 2, pool);
        }
        let balance = balance.map(Arc::from);
        Ok(Self {
            name: name.into(),
            dtype,
            layout,
            is_crossed,
            rows,
            columns,
            balance,
            lines: Arc::new(lines),
        })
    }

    /// Writes the bytes that it was packed from over `bytes`, which must be as many zeros.
    pub fn unpack(&self, bytes: &mut [u8], pool: &mut Pool) {
        let row_bytes = self.dtype.bytes_for(self.columns).expect("rows are whole blocks");
        assert_eq!(bytes.len(), self.rows * row_bytes);
        let panel_lines = self.layout.panel_lines(self.columns);
        let mut lines = Cow::Borrowed(self.lines());
        if self.is_crossed {
            interleave_streams(Isa::best(), self.layout, lines.to_mut(), panel_lines, 1, pool);
        }
        let shared = Shared::new(bytes);
        pool.run(self.panels(), |index| {
            let rows = self.panel_rows(index);
            let panel = &lines[index * panel_lines..][..panel_lines];
            // SAFETY: each task has its own panel's rows.
            let target = unsafe { shared.part(rows.start * row_bytes..rows.end * row_bytes) };
            for (lane, row) in target.chunks_exact_mut(row_bytes).enumerate() {
                match self.layout {
                    Layout::F32 => write_lane(cast_slice(panel), lane, row, f32::to_le_bytes),
                    Layout::F16 | Layout::BF16 => write_lane(cast_slice(panel), lane, row, u16::to_le_bytes),
                    Layout::Codes(kernel) => {
                        let blocks = Blocks::of(self.dtype);
                        for run in 0..self.columns / RUN {
                            blocks.write(&packed::unpack(KERNELS[kernel], panel, run, lane), row, run);
                        }
                    }
                    Layout::Rotated(rotated) => rotated::unpack_row(rotated, panel, self.columns, lane, row),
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

    /// The levels of a quantized matrix's codes, or zeros if they are not looked up.
    pub(super) fn table(&self) -> &'static Table {
        match Blocks::of(self.dtype).coding.levels {
            Levels::Table(table) => table,
            _ => &Table { levels: [0; 16], unit: 1.0 },
        }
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
        assert!(row < self.rows && values.len() == self.columns && !self.is_crossed);
        let panel = self.panel(row / PANEL);
        let lane = row % PANEL;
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
            Layout::Codes(kernel) => {
                let coding = Blocks::of(self.dtype).coding;
                for (run, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
                    *values = packed::unpack(KERNELS[kernel], panel, run, lane).values(coding);
                }
            }
            Layout::Rotated(rotated) => {
                rotated::read_row(rotated, panel, lane, values);
                let balance = self.balance.as_deref().unwrap_or_default();
                values.iter_mut().zip(balance).for_each(|(value, factor)| *value *= factor);
            }
        }
    }
}

/// Packs up to 32 rows into a zeroed panel. Rows that are missing stay zero.
fn pack_panel(
    dtype: DType,
    layout: Layout,
    rows: &[u8],
    columns: usize,
    panel: &mut [Line],
) -> Result<(), BackendError> {
    let row_bytes = dtype.bytes_for(columns).expect("rows are whole blocks");
    match layout {
        Layout::F32 => transpose(rows, row_bytes, cast_slice_mut(panel), f32::from_le_bytes),
        Layout::F16 | Layout::BF16 => transpose(rows, row_bytes, cast_slice_mut(panel), u16::from_le_bytes),
        Layout::Codes(kernel) => {
            with_kernel!(kernel, K => packed::pack::<K>(&Blocks::of(dtype), rows, row_bytes, panel));
        }
        Layout::Rotated(rotated) => rotated::pack(rotated, rows, row_bytes, columns, panel)?,
    }
    Ok(())
}

/// [`sparse::interleave_panels`] at each place of the four streams of a matrix.
fn interleave_streams(
    isa: Isa,
    layout: Layout,
    lines: &mut [Line],
    panel_lines: usize,
    times: usize,
    pool: &mut Pool,
) {
    let Layout::Codes(kernel) = layout else { unreachable!("only codes are crossed") };
    let stream_panels = lines.len() / panel_lines / STREAMS;
    let shared = Shared::new(lines);
    pool.run(stream_panels, |place| {
        let panels = std::array::from_fn(|stream| {
            let start = (stream * stream_panels + place) * panel_lines;
            // SAFETY: each task has its own panel of each stream.
            unsafe { shared.part(start..start + panel_lines) }
        });
        sparse::interleave_panels(isa, KERNELS[kernel], panels, times);
    });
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
