//! The element types of stored tensors.

use std::{fmt, str::FromStr};

/// How a tensor's values are stored. Quantized types cut each row into blocks of equal size.
#[allow(non_camel_case_types, reason = "the names that model files and their users have")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper 16 bits of an `f32`.
    BF16,
    /// 4-bit codes with a scale per 32 values.
    Q4_0,
    /// 4-bit codes with a scale and a minimum per 32 values.
    Q4_1,
    /// 5-bit codes with a scale per 32 values.
    Q5_0,
    /// 5-bit codes with a scale and a minimum per 32 values.
    Q5_1,
    /// 8-bit codes with a scale per 32 values.
    Q8_0,
    /// 4-bit codes with a 6-bit scale and minimum per 32 values, in blocks of 256.
    Q4_K,
    /// 5-bit codes with a 6-bit scale and minimum per 32 values, in blocks of 256.
    Q5_K,
    /// 6-bit codes with an 8-bit scale per 16 values, in blocks of 256.
    Q6_K,
    /// An `f32` scale, then 32 signed bytes: holds llama2.c's int8 weights without loss.
    /// It is never a target of quantizing, so it has no name to parse.
    Q8_F32,
}

impl DType {
    /// The types that a user can ask for by name.
    pub const NAMED: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
    ];

    /// Values in one block: 1 for the float types.
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 1,
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::Q8_F32 => 32,
            Self::Q4_K | Self::Q5_K | Self::Q6_K => 256,
        }
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q8_F32 => 36,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// Whether values are stored as integer codes with scales.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The size of `len` values, or `None` if they are not whole blocks or the size overflows.
    pub fn bytes_for(self, len: usize) -> Option<usize> {
        if !len.is_multiple_of(self.block_len()) {
            return None;
        }
        (len / self.block_len()).checked_mul(self.block_bytes())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A name that is not one of [`DType::NAMED`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("unknown weight type {0:?}: use one of {names:?}", names = DType::NAMED)]
pub struct UnknownDType(String);

impl FromStr for DType {
    type Err = UnknownDType;

    /// Letter case is ignored, and rwkv.cpp's `FP32` and `FP16` are understood.
    fn from_str(name: &str) -> Result<Self, UnknownDType> {
        let upper = name.to_ascii_uppercase();
        let wanted = upper.strip_prefix("FP").map_or_else(|| upper.clone(), |bits| format!("F{bits}"));
        let found = Self::NAMED.iter().find(|dtype| dtype.to_string() == wanted);
        found.copied().ok_or_else(|| UnknownDType(name.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_any_case() {
        assert_eq!("q4_k".parse::<DType>().unwrap(), DType::Q4_K);
        assert_eq!("Fp16".parse::<DType>().unwrap(), DType::F16);
        let message = "Q3_K".parse::<DType>().unwrap_err().to_string();
        assert!(message.contains("\"Q3_K\"") && message.contains("Q8_0"), "{message}");
    }

    #[test]
    fn sizes_need_whole_blocks_and_must_fit() {
        assert_eq!(DType::Q5_1.bytes_for(64), Some(48));
        assert_eq!(DType::Q6_K.bytes_for(576), None);
        assert_eq!(DType::F32.bytes_for(usize::MAX), None);
    }
}
