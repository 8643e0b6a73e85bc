//! Matrices, and how they get to the device.

use std::{ops::Range, sync::Arc, thread};

use redpoll_core::{DType, backend::Weights};

use crate::{
    Device, QUAD, Result,
    kernel::Access,
    layout::{BAND, Layout, repack},
    storage::Storage,
    transfer::Place,
};

/// With more, the tiled product's loops could pass [`crate::kernel::MOST_ITERATIONS`].
const MOST_COLUMNS: usize = 131_072;

/// Slabs double up to the first size, and are then an eighth of what came before, up to the second.
/// That bounds the unused end of the last one.
const SLAB_SIZES: [usize; 2] = [32 << 20, 256 << 20];

/// The most that is repacked at a time.
const REPACK_BYTES: usize = 16 << 20;

/// Less than this is not worth another thread.
const THREAD_BYTES: usize = 512 << 10;

/// Weights of shape `[outputs, inputs]` on a device.
pub struct Matrix {
    pub(crate) dtype: DType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) pieces: Vec<Piece>,
}

/// The bands of a matrix that lie in one slab.
pub(crate) struct Piece {
    pub slab: Arc<Storage>,
    offset: usize,
    pub bands: Range<usize>,
}

impl Piece {
    pub fn quad(&self) -> u32 {
        (self.offset / QUAD) as u32
    }
}

impl Matrix {
    pub(crate) fn steps(&self) -> u32 {
        Layout::of(self.dtype).steps(self.columns) as u32
    }

    pub(crate) fn band_quads(&self) -> u32 {
        (Layout::of(self.dtype).band_bytes(self.columns) / QUAD) as u32
    }
}

/// Lays matrices one after another, so that those of a layer share a slab and so a dispatch. A slab
/// is freed with the last of its matrices.
#[derive(Default)]
pub(crate) struct Slabs {
    /// The slab being filled, and how far.
    open: Option<(Arc<Storage>, usize)>,
    placed: usize,
    repacked: Vec<[u32; 4]>,
}

impl Slabs {
    pub fn upload(&mut self, device: &Device, weights: Weights<'_>) -> Result<Matrix> {
        let Weights { dtype, rows, columns, bytes, .. } = weights;
        let row_bytes = dtype.bytes_for(columns).expect("rows are whole blocks");
        assert_eq!(bytes.len(), rows * row_bytes);
        if columns > MOST_COLUMNS {
            return Err(
                device.error(format_args!("a matrix has {columns} inputs, and at most {MOST_COLUMNS} work"))
            );
        }
        let (layout, bands) = (Layout::of(dtype), if bytes.is_empty() { 0 } else { rows.div_ceil(BAND) });
        let (band_bytes, mut pieces, mut next) = (layout.band_bytes(columns), Vec::new(), 0);
        while next < bands {
            let piece = self.place(device, next..bands, band_bytes)?;
            let chunk_bands = (REPACK_BYTES / band_bytes).max(1);
            for first in piece.bands.clone().step_by(chunk_bands) {
                let end_row = rows.min(piece.bands.end.min(first + chunk_bands) * BAND);
                let stored = &bytes[first * BAND * row_bytes..end_row * row_bytes];
                let arranged =
                    if layout.is_as_stored(columns) { stored } else { self.repack(weights, stored) };
                let offset = piece.offset + (first - piece.bands.start) * band_bytes;
                device.upload(&[(Place { storage: &piece.slab, offset }, arranged)])?;
            }
            next = piece.bands.end;
            pieces.push(piece);
        }
        Ok(Matrix { dtype, rows, columns, pieces })
    }

    /// Finds room for at least the first of `bands`.
    fn place(&mut self, device: &Device, bands: Range<usize>, band_bytes: usize) -> Result<Piece> {
        let (slab, offset) = match self.open.take() {
            Some((slab, used)) if slab.len() - used >= band_bytes => (slab, used),
            _ => (self.new_slab(device, bands.len(), band_bytes)?, 0),
        };
        let count = bands.len().min((slab.len() - offset) / band_bytes);
        self.open = Some((slab.clone(), offset + count * band_bytes));
        self.placed += count * band_bytes;
        Ok(Piece { slab, offset, bands: bands.start..bands.start + count })
    }

    fn new_slab(&self, device: &Device, bands: usize, band_bytes: usize) -> Result<Arc<Storage>> {
        let limit = device.0.largest_slab;
        if band_bytes > limit {
            return Err(device.too_large(band_bytes, limit));
        }
        let needed = bands.min(limit / band_bytes) * band_bytes;
        let wanted =
            (2 * (self.placed + needed)).min(SLAB_SIZES[0]).max((self.placed / 8).min(SLAB_SIZES[1]));
        let spare = usize::try_from(device.0.budget / 64).unwrap_or(usize::MAX);
        let slab = Storage::empty(device, Access::Read);
        slab.grow(needed, wanted.min(needed.saturating_add(spare)).min(limit)).map(|()| slab)
    }

    /// Some `stored` rows of `weights` as whole bands.
    fn repack(&mut self, Weights { dtype, rows, columns, bytes, .. }: Weights<'_>, stored: &[u8]) -> &[u8] {
        let (stored_band, band_quads) =
            (bytes.len() / rows * BAND, Layout::of(dtype).band_bytes(columns) / QUAD);
        let bands = stored.len().div_ceil(stored_band);
        self.repacked.clear();
        self.repacked.resize(bands * band_quads, [0; 4]);
        let threads = match stored.len() / THREAD_BYTES {
            0 | 1 => 1,
            useful => thread::available_parallelism().map_or(1, |cores| cores.get().min(useful)),
        };
        let share = bands.div_ceil(threads);
        let shares = stored.chunks(share * stored_band).zip(self.repacked.chunks_mut(share * band_quads));
        let shares = std::sync::Mutex::new(shares);
        let next = || crate::lock(&shares).next();
        let work = || std::iter::from_fn(next).for_each(|(rows, bands)| repack(dtype, columns, rows, bands));
        thread::scope(|scope| {
            // The share of a thread that cannot start falls to the others.
            (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        bytemuck::cast_slice(&self.repacked)
    }
}
