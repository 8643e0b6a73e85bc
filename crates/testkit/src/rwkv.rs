//! RWKV models in memory, with the names, shapes and stored forms of rwkv.cpp's ggmf files.

mod forward;
mod generate;
mod ggmf;

pub use generate::RwkvSpec;

use crate::Tensors;

/// The generations of RWKV, as rwkv.cpp numbers them.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V4,
    V5_1,
    V5_2,
    V6,
    V7,
}

impl Version {
    /// Oldest first.
    pub const ALL: [Self; 5] = [Self::V4, Self::V5_1, Self::V5_2, Self::V6, Self::V7];
}

/// An RWKV model, from [`RwkvSpec::build`] or [`Rwkv::read`].
#[derive(Clone, Debug, PartialEq)]
pub struct Rwkv {
    /// Everything about the model follows from these.
    pub tensors: Tensors,
    round_activations: bool,
}

impl Rwkv {
    /// Makes runs round the input of each quantized matrix to 8 bits, with a scale per 32 values.
    pub fn with_8_bit_activations(self) -> Self {
        Self { round_activations: true, ..self }
    }

    /// The generation, known by a tensor that no earlier one has.
    pub fn version(&self) -> Version {
        let markers = [
            ("r_k", Version::V7),
            ("time_maa_x", Version::V6),
            ("gate.weight", Version::V5_2),
            ("ln_x.weight", Version::V5_1),
        ];
        let found =
            markers.iter().find(|(name, _)| self.tensors.contains_key(&format!("blocks.0.att.{name}")));
        found.map_or(Version::V4, |&(_, version)| version)
    }

    /// Rows of the embedding.
    pub fn vocab(&self) -> usize {
        self.tensors["emb.weight"].shape[0]
    }

    /// Columns of the embedding.
    pub fn width(&self) -> usize {
        self.tensors["emb.weight"].shape[1]
    }

    /// Number of blocks.
    pub fn layers(&self) -> usize {
        self.tensors.keys().filter(|name| name.ends_with(".ln1.weight")).count()
    }
}
