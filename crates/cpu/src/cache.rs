//! A transformer's keys and values, in pages that forks of a sequence share.

use std::{ops::Range, sync::Arc};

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
        self.pages.len() * self.page_lines() * Line::BYTES
    }

    pub(crate) fn shape(&self) -> CacheShape {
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
