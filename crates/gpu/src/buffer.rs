//! Activations and vectors. Kernels address them in quads or in words.

use crate::heap::Block;

/// The offset of an optional operand that is absent.
pub(crate) const NONE: u32 = u32::MAX;

/// Rows of `f32` on a device, each padded to whole quads. It belongs to the [`crate::Gpu`] that wrote it.
#[derive(Default)]
pub struct Buffer {
    /// `None` before it is written, or if memory ran out; the step then fails.
    pub(crate) block: Option<Block>,
    pub(crate) rows: usize,
    pub(crate) width: usize,
}

impl Buffer {
    pub(crate) fn shape(&self) -> (usize, usize) {
        (self.rows, self.width)
    }

    pub(crate) fn quad(&self) -> u32 {
        self.block.as_ref().map_or(0, Block::quad)
    }

    pub(crate) fn word(&self) -> u32 {
        4 * self.quad()
    }

    pub(crate) fn row_quads(&self) -> u32 {
        self.width.div_ceil(4) as u32
    }

    pub(crate) fn row_words(&self) -> u32 {
        4 * self.row_quads()
    }
}

/// An `f32` weight for each channel, on a device. It must live until the steps that use it have run.
pub struct Vector {
    pub(crate) block: Block,
    pub(crate) len: usize,
}

impl Vector {
    pub(crate) fn quad(&self) -> u32 {
        self.block.quad()
    }

    pub(crate) fn word(&self) -> u32 {
        4 * self.quad()
    }
}
