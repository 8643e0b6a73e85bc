//! Every weight type: its size, its arithmetic, and where a block keeps each field.
//!
//! A quantized type's `fields` name the places of run `part` of a block. Reading and writing both
//! follow that one description; see [`Fields`].

use super::{
    Coding, Descriptor,
    Levels::{self, Centred, FromMinimum},
    Scales::{Half, Nested, NestedHalves, Single},
    Table,
};
use crate::{
    blocks::{
        Blocks,
        fields::{Book, Fields, Reader, Stored, Writer, bits},
    },
    rotated::{GROUP, Rotated},
};

macro_rules! weight_types {
    ($($(#[$doc:meta])* $name:ident = $descriptor:expr;)*) => {
        /// How a tensor's values are stored. Quantized types cut each row into blocks of equal size.
        #[allow(non_camel_case_types, reason = "the names that model files and their users have")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $name,)*
        }

        /// Every type that can be read.
        pub const ALL_TYPES: &[DType] = &[$(DType::$name),*];

        /// In the order of the variants.
        pub(super) static DESCRIPTORS: [Descriptor; ALL_TYPES.len()] = [$($descriptor),*];
    };
}

macro_rules! quantized {
    (
        bytes: $bytes:literal, file_type: $file_type:expr, coding: ($bits:literal, $levels:expr, $scales:expr),
        fields: |$block:ident, $part:pat_param| $fields:block
    ) => {{
        let coding = Coding { bits: $bits, levels: $levels, scales: $scales };
        #[inline(always)]
        fn fields($block: &mut impl Fields, $part: usize) $fields
        let blocks = Blocks {
            coding,
            bytes: $bytes,
            read: |bytes, part| {
                let mut reader = Reader::new(&bytes[..$bytes]);
                fields(&mut reader, part % $scales.block_runs());
                reader.run
            },
            write: |run, bytes, part| {
                fields(&mut Writer { run, bytes: &mut bytes[..$bytes] }, part % $scales.block_runs());
            },
        };
        let block_len = coding.block_len();
        Descriptor { block_len, block_bytes: $bytes, file_type: $file_type, blocks: Some(blocks), rotated: None }
    }};
}

const fn float(bytes: usize, file_type: u32) -> Descriptor {
    Descriptor { block_len: 1, block_bytes: bytes, file_type: Some(file_type), blocks: None, rotated: None }
}

const fn rotated(bits: usize) -> Descriptor {
    let rotated = Rotated { bits };
    let block_bytes = rotated.group_bytes();
    Descriptor { block_len: GROUP, block_bytes, file_type: None, blocks: None, rotated: Some(rotated) }
}

// A new type goes last, because programs may rely on the order of the variants.
weight_types! {
    /// IEEE single precision.
    F32 = float(4, 0);
    /// IEEE half precision.
    F16 = float(2, 1);
    /// The upper 16 bits of an `f32`.
    BF16 = float(2, 32);

    /// 4-bit codes with a scale per 32 values.
    Q4_0 = quantized! {
        bytes: 18, file_type: Some(2), coding: (4, Centred, Half),
        fields: |block, _| {
            block.scale(0);
            block.nibbles(2);
        }
    };
    /// 4-bit codes with a scale and a minimum per 32 values.
    Q4_1 = quantized! {
        bytes: 20, file_type: Some(3), coding: (4, FromMinimum, Half),
        fields: |block, _| {
            block.scale(0);
            block.min(2);
            block.nibbles(4);
        }
    };
    /// 5-bit codes with a scale per 32 values.
    Q5_0 = quantized! {
        bytes: 22, file_type: Some(8), coding: (5, Centred, Half),
        fields: |block, _| {
            block.scale(0);
            block.fifth_bits(2);
            block.nibbles(6);
        }
    };
    /// 5-bit codes with a scale and a minimum per 32 values.
    Q5_1 = quantized! {
        bytes: 24, file_type: Some(9), coding: (5, FromMinimum, Half),
        fields: |block, _| {
            block.scale(0);
            block.min(2);
            block.fifth_bits(4);
            block.nibbles(8);
        }
    };
    /// 8-bit codes with a scale per 32 values.
    Q8_0 = quantized! {
        bytes: 34, file_type: Some(7), coding: (8, Centred, Half),
        fields: |block, _| {
            block.scale(0);
            block.signed_bytes(2);
        }
    };
    /// 4-bit codes with a 6-bit scale and minimum per 32 values, in blocks of 256.
    Q4_K = quantized! {
        bytes: 144, file_type: Some(14), coding: (4, FromMinimum, Nested),
        fields: |block, part| {
            six_bit_factors(block, part);
            block.plane(0, bits(16 + part / 2 * 32, part % 2 * 4, 4));
        }
    };
    /// 5-bit codes with a 6-bit scale and minimum per 32 values, in blocks of 256.
    Q5_K = quantized! {
        bytes: 176, file_type: Some(16), coding: (5, FromMinimum, Nested),
        fields: |block, part| {
            six_bit_factors(block, part);
            block.plane(4, bits(16, part, 1));
            block.plane(0, bits(48 + part / 2 * 32, part % 2 * 4, 4));
        }
    };
    /// 6-bit codes with an 8-bit scale per 16 values, in blocks of 256.
    Q6_K = quantized! {
        bytes: 210, file_type: Some(18), coding: (6, Centred, NestedHalves),
        fields: |block, part| {
            block.plane(0, bits(part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 4));
            block.plane(4, bits(128 + part / 4 * 32, part % 4 * 2, 2));
            for group in 0..2 {
                block.sub_scale(group, Stored::AsItIs, [bits(192 + 2 * part + group, 0, 8)]);
            }
            block.scale(208);
        }
    };
    /// An `f32` scale, then 32 signed bytes: holds llama2.c's int8 weights without loss.
    /// It is never a target of quantizing, so it has no name to parse.
    Q8_F32 = quantized! {
        bytes: 36, file_type: None, coding: (8, Centred, Single),
        fields: |block, _| {
            block.single_scale(0);
            block.signed_bytes(4);
        }
    };

    /// 2-bit codes with a 4-bit scale and minimum per 16 values, in blocks of 256. It is only read.
    Q2_K = quantized! {
        bytes: 84, file_type: Some(10), coding: (2, FromMinimum, NestedHalves),
        fields: |block, part| {
            for group in 0..2 {
                block.sub_scale(group, Stored::AsItIs, [bits(2 * part + group, 0, 4)]);
                block.sub_min(group, [bits(2 * part + group, 4, 4)]);
            }
            block.plane(0, bits(16 + part / 4 * 32, part % 4 * 2, 2));
            block.scale(80);
            block.min(82);
        }
    };
    /// 3-bit codes with a 6-bit scale per 16 values, in blocks of 256. It is only read.
    Q3_K = quantized! {
        bytes: 110, file_type: Some(11), coding: (3, Centred, NestedHalves),
        fields: |block, part| {
            block.plane(2, bits(0, part, 1));
            block.plane(0, bits(32 + part / 4 * 32, part % 4 * 2, 2));
            for group in 0..2 {
                let index = 2 * part + group;
                let low = bits(96 + index % 8, index / 8 * 4, 4);
                let high = bits(104 + index % 4, index / 4 * 2, 2);
                block.sub_scale(group, Stored::Plus32, [low, high]);
            }
            block.scale(108);
        }
    };
    /// 4-bit codes for uneven levels, with a scale per 32 values. It is only read.
    IQ4_NL = quantized! {
        bytes: 18, file_type: Some(25), coding: (4, IQ4_LEVELS, Half),
        fields: |block, _| {
            block.scale(0);
            block.nibbles(2);
        }
    };
    /// The codes of `IQ4_NL` with a 6-bit scale per 32 values, in blocks of 256. It is only read.
    IQ4_XS = quantized! {
        bytes: 136, file_type: Some(30), coding: (4, IQ4_LEVELS, Nested),
        fields: |block, part| {
            block.scale(0);
            block.sub_scale(0, Stored::Plus32, [bits(4, 4 * part, 4), bits(2, 2 * part, 2)]);
            block.nibbles(8 + 16 * part);
        }
    };

    /// 3.44 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ3_S = quantized! {
        bytes: 110, file_type: Some(26), coding: (4, IQ3_S_LEVELS, Nested),
        fields: |block, part| {
            block.scale(0);
            for four in 0..8 {
                block.entry(four, IQ3_S_BOOK, [bits(2 + 8 * part + four, 0, 8), bits(66 + part, four, 1)]);
            }
            for eight in 0..4 {
                block.signs(eight, bits(74 + 4 * part + eight, 0, 8));
            }
            block.sub_scale(0, Stored::HalfOfOdd, [bits(106, 4 * part, 4)]);
        }
    };
    /// 3.06 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ3_XXS = quantized! {
        bytes: 98, file_type: Some(23), coding: (4, IQ3_XXS_LEVELS, Nested),
        fields: |block, part| {
            block.scale(0);
            for four in 0..8 {
                block.entry(four, IQ3_XXS_BOOK, [bits(2 + 8 * part + four, 0, 8)]);
            }
            signs_and_sub_scale(block, 66 + 4 * part);
        }
    };
    /// 2.56 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ2_S = quantized! {
        bytes: 82, file_type: Some(28), coding: (4, IQ2_LEVELS, NestedHalves),
        fields: |block, part| {
            block.scale(0);
            for eight in 0..4 {
                let index = [bits(2 + 4 * part + eight, 0, 8), bits(66 + part, 2 * eight, 2)];
                block.entry(eight, IQ2_S_BOOK, index);
                block.signs(eight, bits(34 + 4 * part + eight, 0, 8));
            }
            for group in 0..2 {
                block.sub_scale(group, Stored::HalfOfOdd, [bits(74 + part, 4 * group, 4)]);
            }
        }
    };
    /// 2.31 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ2_XS = quantized! {
        bytes: 74, file_type: Some(20), coding: (4, IQ2_LEVELS, NestedHalves),
        fields: |block, part| {
            block.scale(0);
            for eight in 0..4 {
                let at = 2 + 8 * part + 2 * eight;
                block.entry(eight, IQ2_XS_BOOK, [bits(at, 0, 9)]);
                block.signs(eight, bits(at, 9, 7));
            }
            for group in 0..2 {
                block.sub_scale(group, Stored::HalfOfOdd, [bits(66 + part, 4 * group, 4)]);
            }
        }
    };
    /// 2.06 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ2_XXS = quantized! {
        bytes: 66, file_type: Some(19), coding: (4, IQ2_LEVELS, Nested),
        fields: |block, part| {
            block.scale(0);
            for eight in 0..4 {
                block.entry(eight, IQ2_XXS_BOOK, [bits(2 + 8 * part + eight, 0, 8)]);
            }
            signs_and_sub_scale(block, 6 + 8 * part);
        }
    };
    /// 1.75 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ1_M = quantized! {
        bytes: 56, file_type: Some(31), coding: (4, IQ1_LEVELS, NestedHalves),
        fields: |block, part| {
            for eight in 0..4 {
                let index = 4 * part + eight;
                block.entry(eight, IQ1_BOOK, [bits(index, 0, 8), bits(32, 4 * index, 3)]);
                block.signs(eight, bits(32, 4 * index + 3, 1));
            }
            for group in 0..2 {
                let index = 2 * part + group;
                block.sub_scale(group, Stored::HalfOfOdd, [bits(48 + index / 4 * 2, index % 4 * 3, 3)]);
            }
            block.scale_in_pieces([48, 50, 52, 54].map(|at| bits(at, 12, 4)));
        }
    };
    /// 1.56 bits a value, from a code book. It is only read, and [widened](Self::widened_bytes).
    IQ1_S = quantized! {
        bytes: 50, file_type: Some(24), coding: (4, IQ1_LEVELS, Nested),
        fields: |block, part| {
            block.scale(0);
            let word = 34 + 2 * part;
            for eight in 0..4 {
                block.entry(eight, IQ1_BOOK, [bits(2 + 4 * part + eight, 0, 8), bits(word, 3 * eight, 3)]);
                block.signs(eight, bits(word, 15, 1));
            }
            block.sub_scale(0, Stored::HalfOfOdd, [bits(word, 12, 3)]);
        }
    };

    /// Rotated 4-bit codes with a scale per 1,024 values and an integer factor per 64. It is always calibrated.
    R4 = rotated(4);
    /// The same with 5-bit codes.
    R5 = rotated(5);
    /// Rotated 8-bit codes with a scale per 1,024 values.
    R8 = rotated(8);
}

impl DType {
    /// Redpoll's own types, which a user can ask for too. No other program reads them.
    pub const ROTATED: &[Self] = &[Self::R4, Self::R5, Self::R8];

    /// The types that a user can ask for by name and quantize to, and that other programs read.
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
}

/// The first 16 bytes of Q4_K and Q5_K. The first four sub-scales and sub-minimums are the low 6 bits
/// of bytes 4–7 and 8–11. The last four have their low nibbles in bytes 12–15, and their top two
/// bits in the spare bits of bytes 4–11.
#[inline(always)]
fn six_bit_factors(block: &mut impl Fields, part: usize) {
    block.scale(0);
    block.min(2);
    if part < 4 {
        block.sub_scale(0, Stored::AsItIs, [bits(4 + part, 0, 6)]);
        block.sub_min(0, [bits(8 + part, 0, 6)]);
    } else {
        block.sub_scale(0, Stored::AsItIs, [bits(8 + part, 0, 4), bits(part, 6, 2)]);
        block.sub_min(0, [bits(8 + part, 4, 4), bits(4 + part, 6, 2)]);
    }
}

/// The `u32` at byte `at` of IQ2_XXS and IQ3_XXS.
#[inline(always)]
fn signs_and_sub_scale(block: &mut impl Fields, at: usize) {
    for eight in 0..4 {
        block.signs(eight, bits(at, 7 * eight, 7));
    }
    block.sub_scale(0, Stored::HalfOfOdd, [bits(at, 28, 4)]);
}

// The levels and the code books are ggml's: see NOTICE.

const IQ4_LEVELS: Levels = Levels::Table(&Table {
    levels: [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    unit: 1.0,
});

// A code book gives the low three bits of a code, and a sign the fourth.
const IQ3_S_LEVELS: Levels = Levels::Table(&Table {
    levels: [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
    unit: 1.0,
});
const IQ3_XXS_LEVELS: Levels = Levels::Table(&Table {
    levels: [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62],
    unit: 0.25,
});
const IQ2_LEVELS: Levels =
    Levels::Table(&Table { levels: [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0], unit: 0.125 });
/// −1, 0 and 1, with an eighth added or, where the sign is set, subtracted.
const IQ1_LEVELS: Levels =
    Levels::Table(&Table { levels: [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0], unit: 0.125 });

const IQ3_S_BOOK: Book = Book::new(4, include_bytes!("../../data/iq3_s.bin"));
const IQ3_XXS_BOOK: Book = Book::new(4, include_bytes!("../../data/iq3_xxs.bin"));
const IQ2_S_BOOK: Book = Book::new(8, include_bytes!("../../data/iq2_s.bin"));
const IQ2_XS_BOOK: Book = Book::new(8, include_bytes!("../../data/iq2_xs.bin"));
const IQ2_XXS_BOOK: Book = Book::new(8, include_bytes!("../../data/iq2_xxs.bin"));
const IQ1_BOOK: Book = Book::new(8, include_bytes!("../../data/iq1.bin"));
