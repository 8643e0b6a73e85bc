//! A transformer's keys and values, in pages that forks of a sequence share.

use std::{ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::{BackendError, CacheShape};

use crate::{
    matmul::PANEL,
    memory::{Line, try_lines},
};

/// Tokens in a page. Attention's softmax also advances a page at a time.
pub(crate) const PAGE: usize = 64;

/// One sequence's keys and values. Cloning it copies none of them.
///
/// A page holds, for each layer and head, its keys and then its values, both as float panels for
/// the matrix kernel. Keys: a panel for each 32 tokens, a column for each channel. Values: a panel
/// for each 32 channels, a column for each token.
#[derive(Clone)]
pub struct Cache {
    shape: CacheShape,
    pages: Vec<Arc<Vec<Line>>>,
}

impl Cache {
    /// An empty cache.
    pub fn new(shape: CacheShape) -> Self {
        Self { shape, pages: Vec::new() }
    }

    /// The memory of its pages, shared ones included.
    pub fn bytes(&self) -> usize {
        self.pages.len() * self.page_bytes()
    }

    /// The memory of one page.
    pub fn page_bytes(&self) -> usize {
        self.page_lines() * Line::BYTES
    }

    /// A number for each page, which is the same in every cache that shares the page.
    pub fn page_ids(&self) -> impl Iterator<Item = usize> {
        self.pages.iter().map(|page| Arc::as_ptr(page).addr())
    }

    /// Gives up its own copy of the pages that the first `len` tokens fill, for those of `other`,
    /// which must have read the same tokens.
    pub fn share_prefix(&mut self, other: &Self, len: usize) {
        self.pages[..len / PAGE].clone_from_slice(&other.pages[..len / PAGE]);
    }

    /// The shape that it was made with.
    pub fn shape(&self) -> CacheShape {
        self.shape
    }

    /// Columns of one head's keys in a page; its values follow them.
    pub(crate) fn key_columns(&self) -> usize {
        PAGE / PANEL * self.shape.head_size
    }

    fn head_lines(&self) -> usize {
        let columns = self.key_columns() + self.shape.head_size.div_ceil(PANEL) * PAGE;
        if self.shape.exact { 2 * columns } else { columns }
    }

    fn page_lines(&self) -> usize {
        self.shape.layers * self.shape.heads * self.head_lines()
    }

    fn head_range(&self, layer: usize, head: usize) -> Range<usize> {
        let start = (layer * self.shape.heads + head) * self.head_lines();
        start..start + self.head_lines()
    }

    /// Makes the pages of `positions` exist, and this cache's own.
    pub(crate) fn claim(&mut self, positions: Range<usize>) -> Result<(), BackendError> {
        let pages = positions.start / PAGE..positions.end.div_ceil(PAGE);
        while self.pages.len() < pages.end {
            self.pages.push(Arc::new(try_lines(self.page_lines())?));
        }
        for page in &mut self.pages[pages] {
            if Arc::get_mut(page).is_none() {
                let mut copy = try_lines(page.len())?;
                copy.copy_from_slice(page);
                *page = Arc::new(copy);
            }
        }
        Ok(())
    }

    /// Frees the pages that hold none of the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.pages.truncate(len.div_ceil(PAGE));
    }

    pub(crate) fn head(&self, page: usize, layer: usize, head: usize) -> &[Line] {
        &self.pages[page][self.head_range(layer, head)]
    }

    /// # Panics
    /// If the page was not claimed.
    pub(crate) fn head_mut(&mut self, page: usize, layer: usize, head: usize) -> &mut [Line] {
        let range = self.head_range(layer, head);
        &mut Arc::get_mut(&mut self.pages[page]).expect("the step claimed its pages")[range]
    }
}

/// The portable form: `[token][layer][keys, values][head][channel]`, little-endian, in the cache's
/// precision. Saved states hold it, so it must stay the same whatever becomes of the pages.
impl Cache {
    /// The bytes of one token in the portable form.
    pub fn token_bytes(&self) -> usize {
        self.shape.token_bytes()
    }

    /// Fills `bytes` with whole tokens from position `first` on, in the portable form of the layers
    /// from `first_layer` on.
    ///
    /// # Panics
    /// If the cache has no such tokens.
    pub fn export(&self, first_layer: usize, first: usize, bytes: &mut [u8]) {
        if self.shape.exact {
            self.export_as::<4>(first_layer, first, bytes);
        } else {
            self.export_as::<2>(first_layer, first, bytes);
        }
    }

    /// Stores what [`Cache::export`] wrote.
    pub fn import(&mut self, first_layer: usize, first: usize, bytes: &[u8]) -> Result<(), BackendError> {
        self.claim(self.extent(first_layer, first, bytes).1)?;
        if self.shape.exact {
            self.import_as::<4>(first_layer, first, bytes);
        } else {
            self.import_as::<2>(first_layer, first, bytes);
        }
        Ok(())
    }

    /// The shape and the positions of `bytes`.
    fn extent(&self, first_layer: usize, first: usize, bytes: &[u8]) -> (CacheShape, Range<usize>) {
        let shape = CacheShape { layers: self.shape.layers - first_layer, ..self.shape };
        assert!(bytes.len().is_multiple_of(shape.token_bytes()));
        (shape, first..first + bytes.len() / shape.token_bytes())
    }

    fn export_as<const N: usize>(&self, first_layer: usize, first: usize, bytes: &mut [u8]) {
        let ((shape, positions), flat) =
            (self.extent(first_layer, first, bytes), bytes.as_chunks_mut::<N>().0);
        for (page, layer, head) in heads(shape, &positions) {
            let ours: &[[u8; N]] = cast_slice(self.head(page, first_layer + layer, head));
            for_each_entry(shape, &positions, (page, layer, head), |at, to| {
                flat[to] = little_endian(ours[at])
            });
        }
    }

    fn import_as<const N: usize>(&mut self, first_layer: usize, first: usize, bytes: &[u8]) {
        let ((shape, positions), flat) = (self.extent(first_layer, first, bytes), bytes.as_chunks::<N>().0);
        for (page, layer, head) in heads(shape, &positions) {
            let ours: &mut [[u8; N]] = cast_slice_mut(self.head_mut(page, first_layer + layer, head));
            for_each_entry(shape, &positions, (page, layer, head), |at, from| {
                ours[at] = little_endian(flat[from])
            });
        }
    }
}

/// The page, layer and head of every part that holds some of `positions`.
fn heads(shape: CacheShape, positions: &Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> + use<> {
    (positions.start / PAGE..positions.end.div_ceil(PAGE)).flat_map(move |page| {
        (0..shape.layers * shape.heads).map(move |index| (page, index / shape.heads, index % shape.heads))
    })
}

/// Calls `visit(ours, flat)` with each entry's index in one head of a page, and in the portable form
/// of `positions`.
#[inline(always)]
fn for_each_entry(
    shape: CacheShape,
    positions: &Range<usize>,
    (page, layer, head): (usize, usize, usize),
    mut visit: impl FnMut(usize, usize),
) {
    let (size, width) = (shape.head_size, shape.heads * shape.head_size);
    for position in positions.start.max(page * PAGE)..positions.end.min((page + 1) * PAGE) {
        let slot = position % PAGE;
        let flat = ((position - positions.start) * shape.layers + layer) * 2 * width + head * size;
        for channel in 0..size {
            visit((slot / PANEL * size + channel) * PANEL + slot % PANEL, flat + channel);
            visit(
                PAGE * size + (channel / PANEL * PAGE + slot) * PANEL + channel % PANEL,
                flat + width + channel,
            );
        }
    }
}

/// Converts between native and little-endian order, either way.
fn little_endian<const N: usize>(mut bytes: [u8; N]) -> [u8; N] {
    if cfg!(target_endian = "big") {
        bytes.reverse();
    }
    bytes
}
