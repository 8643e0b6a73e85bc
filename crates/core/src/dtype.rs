//! The element types of stored tensors. `types.rs` describes each one.

mod coding;
mod types;

use std::{fmt, str::FromStr};

pub use self::{
    coding::{Coding, Levels, NESTED_RUNS, Scales, Table},
    types::{ALL_TYPES, DType},
};
use crate::{
    blocks::Blocks,
    rotated::{CHUNK, Rotated, SCALE_BYTES},
};

/// All that is known of one weight type.
#[derive(Clone, Copy)]
pub struct Descriptor {
    block_len: usize,
    block_bytes: usize,
    /// llama.cpp's label for a GGUF file whose matrices mostly have this type.
    pub file_type: Option<u32>,
    /// `None` for the float types and the rotated ones.
    pub blocks: Option<Blocks>,
    pub(crate) rotated: Option<Rotated>,
}

impl Descriptor {
    /// The descriptor of `dtype`.
    pub const fn of(dtype: DType) -> &'static Self {
        &types::DESCRIPTORS[dtype as usize]
    }
}

/// The type that a file calls `name`, even if it is not one of [`DType::NAMED`].
pub fn stored_type(name: &str) -> Option<DType> {
    ALL_TYPES.iter().copied().find(|dtype| dtype.to_string() == name)
}

impl DType {
    /// Values in one block: 1 for the float types.
    pub const fn block_len(self) -> usize {
        Descriptor::of(self).block_len
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        Descriptor::of(self).block_bytes
    }

    /// Whether values are stored as integer codes with scales.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether it is one of Redpoll's own types, [`DType::ROTATED`].
    pub const fn is_rotated(self) -> bool {
        Rotated::of(self).is_some()
    }

    /// The size of `len` values, or `None` if they are not whole blocks or the size overflows. In a
    /// rotated type they are one row, which also holds its scales.
    pub fn bytes_for(self, len: usize) -> Option<usize> {
        if !len.is_multiple_of(self.block_len()) {
            return None;
        }
        let scales = if self.is_rotated() { len.div_ceil(CHUNK) * SCALE_BYTES } else { 0 };
        (len / self.block_len()).checked_mul(self.block_bytes())?.checked_add(scales)
    }

    /// The memory that `stored` bytes of a file take on a CPU, to within 4%.
    pub fn loaded_bytes(self, stored: u64) -> u64 {
        self.widened_bytes(stored).unwrap_or(stored)
    }

    /// The memory that `stored` bytes of a file take on a CPU, if this type is widened while loading.
    ///
    /// The IQ1, IQ2 and IQ3 types are: their code books are looked up once, which changes no value.
    /// Every other type stays within 4% of its size, and gives `None`.
    pub fn widened_bytes(self, stored: u64) -> Option<u64> {
        let coding = Descriptor::of(self).blocks?.coding;
        let code_bytes = coding.bits * self.block_len() / 8;
        let factor_bytes = size_of::<half::f16>() + coding.scales.groups() * NESTED_RUNS;
        let blocks = stored / self.block_bytes() as u64;
        (code_bytes > self.block_bytes()).then(|| blocks.saturating_mul((code_bytes + factor_bytes) as u64))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A name that is not one of [`DType::NAMED`] or [`DType::ROTATED`].
#[derive(Clone, Debug, thiserror::Error)]
pub struct UnknownDType {
    name: String,
    /// Whether it is the name of a type that is only read.
    is_read: bool,
}

impl fmt::Display for UnknownDType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        if self.is_read {
            write!(f, "files in {name:?} run, but Redpoll does not quantize to that type")?;
        } else {
            write!(f, "unknown weight type {name:?}")?;
        }
        write!(f, ": use one of {:?}", [DType::NAMED, DType::ROTATED].concat())
    }
}

/// Other programs' names for types. llama.cpp's are for mixtures, and stand for the type that they have most of.
const OTHER_NAMES: [(&str, DType); 13] = [
    ("FP32", DType::F32),
    ("FP16", DType::F16),
    ("Q4_K_S", DType::Q4_K),
    ("Q4_K_M", DType::Q4_K),
    ("Q5_K_S", DType::Q5_K),
    ("Q5_K_M", DType::Q5_K),
    ("Q2_K_S", DType::Q2_K),
    ("Q3_K_S", DType::Q3_K),
    ("Q3_K_M", DType::Q3_K),
    ("Q3_K_L", DType::Q3_K),
    ("IQ2_M", DType::IQ2_S),
    ("IQ3_XS", DType::IQ3_S),
    ("IQ3_M", DType::IQ3_S),
];

impl FromStr for DType {
    type Err = UnknownDType;

    /// Letter case is ignored. rwkv.cpp's `FP32` and `FP16` are understood, and so are llama.cpp's
    /// `Q4_K_S`, `Q4_K_M`, `Q5_K_S` and `Q5_K_M`.
    fn from_str(name: &str) -> Result<Self, UnknownDType> {
        let upper = name.to_ascii_uppercase();
        let other = OTHER_NAMES.iter().find(|(other, _)| *other == upper).map(|&(_, dtype)| dtype);
        match other.or_else(|| stored_type(&upper)) {
            Some(dtype) if Self::NAMED.contains(&dtype) || dtype.is_rotated() => Ok(dtype),
            known => Err(UnknownDType { name: name.to_owned(), is_read: known.is_some() }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_any_case() {
        assert_eq!("q4_k".parse::<DType>().unwrap(), DType::Q4_K);
        assert_eq!("Fp16".parse::<DType>().unwrap(), DType::F16);
        assert_eq!("q4_k_m".parse::<DType>().unwrap(), DType::Q4_K);
        assert_eq!("Q5_K_S".parse::<DType>().unwrap(), DType::Q5_K);
        for (name, cause) in
            [("Q3_K", "does not quantize"), ("iq2_m", "does not quantize"), ("Q7", "unknown")]
        {
            let message = name.parse::<DType>().unwrap_err().to_string();
            assert!([name, cause, "Q8_0"].iter().all(|part| message.contains(part)), "{message}");
        }
    }

    #[test]
    fn sizes_need_whole_blocks_and_must_fit() {
        assert_eq!(DType::Q5_1.bytes_for(64), Some(48));
        assert_eq!(DType::Q6_K.bytes_for(576), None);
        assert_eq!(DType::F32.bytes_for(usize::MAX), None);
    }
}
