//! A paged slot: one attention layer's keys and values.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::{PAGE_TOKENS as PAGE, PagedShape};

use super::{Page, Result};
use crate::{matmul::PANEL, memory::Line};

/// A page holds, for each head, its keys and then its values, both as float panels for the matrix
/// kernel. Keys: a panel for each 32 tokens, a column for each channel. Values: a panel for each 32
/// channels, a column for each token.
#[derive(Clone)]
pub(crate) struct Paged {
    shape: PagedShape,
    /// How many pages have left the window and been freed.
    first_page: usize,
    pub(super) pages: Vec<Page>,
}

fn key_columns(shape: &PagedShape) -> usize {
    PAGE / PANEL * shape.head_size
}

fn head_lines(shape: &PagedShape) -> usize {
    let columns = key_columns(shape) + shape.head_size.div_ceil(PANEL) * PAGE;
    if shape.exact { 2 * columns } else { columns }
}

pub(super) fn page_lines(shape: &PagedShape) -> usize {
    shape.heads * head_lines(shape)
}

impl Paged {
    pub(super) fn new(shape: PagedShape) -> Self {
        Self { shape, first_page: 0, pages: Vec::new() }
    }

    pub fn shape(&self) -> PagedShape {
        self.shape
    }

    /// Columns of one head's keys in a page; its values follow them.
    pub fn key_columns(&self) -> usize {
        key_columns(&self.shape)
    }

    /// Makes the pages of `positions` exist, and this slot's own. It keeps what the first of them sees,
    /// so a slot can always go back to the start of its last step.
    pub(super) fn claim(&mut self, positions: Range<usize>) -> Result<()> {
        self.skip_to(positions.start);
        let start = positions.start / PAGE - self.first_page;
        let end = positions.end.div_ceil(PAGE) - self.first_page;
        while self.pages.len() < end {
            self.pages.push(Page::zeroed(page_lines(&self.shape))?);
        }
        self.pages[start..end].iter_mut().try_for_each(Page::claim)
    }

    /// Frees the pages that are out of the window after `len` tokens.
    pub(super) fn skip_to(&mut self, len: usize) {
        let passed = (self.shape.first_needed(len) / PAGE).saturating_sub(self.first_page);
        self.pages.drain(..passed.min(self.pages.len()));
        self.first_page += passed;
    }

    /// The fewest tokens after which it still has all that the next one sees.
    pub(super) fn earliest(&self) -> usize {
        match self.shape.window {
            Some(window) if self.first_page > 0 => self.first_page * PAGE + window - 1,
            _ => 0,
        }
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.pages.truncate(len.div_ceil(PAGE) - self.first_page);
    }

    pub(super) fn share_prefix(&mut self, other: &Self, len: usize) {
        for page in self.first_page.max(other.first_page)..len / PAGE {
            self.pages[page - self.first_page] = other.pages[page - other.first_page].clone();
        }
    }

    pub fn head(&self, page: usize, head: usize) -> &[Line] {
        let len = head_lines(&self.shape);
        &self.pages[page - self.first_page].lines()[head * len..][..len]
    }

    /// # Panics
    /// If the page was not claimed.
    pub fn head_mut(&mut self, page: usize, head: usize) -> &mut [Line] {
        let len = head_lines(&self.shape);
        &mut self.pages[page - self.first_page].lines_mut()[head * len..][..len]
    }
}

/// The portable form, with a token every `stride` bytes. Saved states hold it, so it must stay the same
/// whatever becomes of the pages.
impl Paged {
    pub(super) fn export(&self, positions: Range<usize>, bytes: &mut [u8], stride: usize) {
        if self.shape.exact {
            self.export_as::<4>(positions, bytes.as_chunks_mut().0, stride / 4);
        } else {
            self.export_as::<2>(positions, bytes.as_chunks_mut().0, stride / 2);
        }
    }

    pub(super) fn import(&mut self, positions: Range<usize>, bytes: &[u8], stride: usize) -> Result<()> {
        self.claim(positions.clone())?;
        if self.shape.exact {
            self.import_as::<4>(positions, bytes.as_chunks().0, stride / 4);
        } else {
            self.import_as::<2>(positions, bytes.as_chunks().0, stride / 2);
        }
        Ok(())
    }

    fn export_as<const N: usize>(&self, positions: Range<usize>, portable: &mut [[u8; N]], stride: usize) {
        for (page, head) in heads(self.shape, &positions) {
            let ours: &[[u8; N]] = cast_slice(self.head(page, head));
            for_each_entry(self.shape, &positions, (page, head), stride, |at, to| {
                portable[to] = little_endian(ours[at])
            });
        }
    }

    fn import_as<const N: usize>(&mut self, positions: Range<usize>, portable: &[[u8; N]], stride: usize) {
        let shape = self.shape;
        for (page, head) in heads(shape, &positions) {
            let ours: &mut [[u8; N]] = cast_slice_mut(self.head_mut(page, head));
            for_each_entry(shape, &positions, (page, head), stride, |at, from| {
                ours[at] = little_endian(portable[from])
            });
        }
    }
}

/// The page and the head of every part that holds some of `positions`.
fn heads(shape: PagedShape, positions: &Range<usize>) -> impl Iterator<Item = (usize, usize)> + use<> {
    let pages = positions.start / PAGE..positions.end.div_ceil(PAGE);
    pages.flat_map(move |page| (0..shape.heads).map(move |head| (page, head)))
}

/// Calls `visit(ours, portable)` with each entry's index in one head of a page, and in the portable form
/// of `positions`.
#[inline(always)]
fn for_each_entry(
    shape: PagedShape,
    positions: &Range<usize>,
    (page, head): (usize, usize),
    stride: usize,
    mut visit: impl FnMut(usize, usize),
) {
    let size = shape.head_size;
    for position in positions.start.max(page * PAGE)..positions.end.min((page + 1) * PAGE) {
        let token = position % PAGE;
        let key = (position - positions.start) * stride + head * size;
        let value = key + shape.heads * size;
        for channel in 0..size {
            visit((token / PANEL * size + channel) * PANEL + token % PANEL, key + channel);
            visit(PAGE * size + (channel / PANEL * PAGE + token) * PANEL + channel % PANEL, value + channel);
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
