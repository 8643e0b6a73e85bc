//! Aligned storage, and sharing it between the tasks of one job.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;
use redpoll_core::backend::BackendError;

use crate::os;

/// One cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [u8; 64]);

impl Line {
    pub const BYTES: usize = 64;
    pub const ZERO: Self = Self([0; 64]);

    /// The `index`th `T` of the line.
    #[inline(always)]
    pub fn part<T: Pod>(&self, index: usize) -> &T {
        &bytemuck::cast_slice(slice::from_ref(self))[index]
    }
}

/// The first `len` values of `lines`, which grows if it is too short.
pub(crate) fn grown<T: Pod>(lines: &mut Vec<Line>, len: usize) -> &mut [T] {
    let bytes = len * size_of::<T>();
    if lines.len() * Line::BYTES < bytes {
        lines.resize(bytes.div_ceil(Line::BYTES), Line::ZERO);
    }
    bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(lines)[..bytes])
}

/// `len` zeroed lines, or an error where `vec!` would abort.
pub(crate) fn try_lines(len: usize) -> Result<Vec<Line>, BackendError> {
    let mut lines = Vec::new();
    lines.try_reserve_exact(len).map_err(|_| out_of_memory(len))?;
    lines.resize(len, Line::ZERO);
    Ok(lines)
}

fn out_of_memory(lines: usize) -> BackendError {
    BackendError::out_of_memory(format!(
        "out of memory: cannot allocate {} MiB more",
        lines.div_ceil((1 << 20) / Line::BYTES)
    ))
}

/// Hands out consecutive pieces of large mappings, so that small matrices share huge pages too.
#[derive(Default)]
pub(crate) struct Arena {
    unused: Option<Piece>,
}

/// Zeroed lines from an [`Arena`]. The mapping is freed with the last of its pieces.
pub(crate) struct Piece {
    map: Arc<MmapMut>,
    start: NonNull<Line>,
    len: usize,
}

// SAFETY: a piece owns its lines as a `Box<[Line]>` would.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

impl Arena {
    const MAPPING_LINES: usize = (64 << 20) / Line::BYTES;

    pub fn take(&mut self, len: usize) -> Result<Piece, BackendError> {
        let unused = match self.unused.take() {
            Some(unused) if unused.len >= len => unused,
            _ => Piece::map(len.max(Self::MAPPING_LINES))?,
        };
        // SAFETY: `len` is within the piece.
        let rest = unsafe { unused.start.add(len) };
        self.unused = Some(Piece { map: unused.map.clone(), start: rest, len: unused.len - len });
        Ok(Piece { len, ..unused })
    }
}

impl Piece {
    fn map(len: usize) -> Result<Self, BackendError> {
        let bytes = len.checked_mul(Line::BYTES).and_then(|bytes| bytes.checked_add(os::HUGE_PAGE));
        let mut map =
            bytes.and_then(|bytes| os::map_for_streaming(bytes).ok()).ok_or_else(|| out_of_memory(len))?;
        let skip = map.as_ptr().addr().next_multiple_of(os::HUGE_PAGE) - map.as_ptr().addr();
        let start = NonNull::from(&mut map[skip..]).cast();
        Ok(Self { map: Arc::new(map), start, len })
    }
}

impl Deref for Piece {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        // SAFETY: `map` keeps the lines alive, and pieces never overlap.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Piece {
    fn deref_mut(&mut self) -> &mut [Line] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// A mutable slice whose parts are written by different tasks.
pub(crate) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and `part` requires that threads use different elements.
unsafe impl<T: Send> Send for Shared<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live part may overlap `range`.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller has it alone.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// The address of element `index`, for prefetching.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }
}
