//! Results recorded from other implementations, for inputs that these tests generate again.

use redpoll_core::blocks::dequantize;
use redpoll_core::quantize::Rounding;
use redpoll_core::{ALL_TYPES, DType};

use crate::{squared_error, stored};

fn noise(len: usize) -> Vec<u8> {
    let mut state = 9u32;
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    (0..len).map(next).collect()
}

/// Bell-shaped, and coarse enough to have many ties.
fn weights() -> Vec<f32> {
    noise(4 * 8192)
        .chunks(4)
        .map(|four| (four.iter().copied().map(f32::from).sum::<f32>() - 510.0) / 4096.0)
        .collect()
}

fn fnv(bytes: impl IntoIterator<Item = u8>) -> u32 {
    bytes.into_iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[test]
fn blocks_read_as_in_the_gguf_python_package() {
    for (dtype, samples, hash) in [
        (DType::Q4_0, [-0.01241684, 91.875], 0x615b3ee9),
        (DType::Q4_1, [0.01864022, 2978.3828], 0x6ecc3225),
        (DType::Q5_0, [0.01241684, 0.22595215], 0xec38d116),
        (DType::Q5_1, [0.039334953, -5142.0], 0x5a6df969),
        (DType::Q8_0, [-0.062084198, 49266.0], 0x00183f09),
        (DType::Q4_K, [0.75088966, 1.2056203], 0x6e328a5e),
        (DType::Q5_K, [1.8435715, 1.9733949], 0x247a33a1),
        (DType::Q6_K, [-84.12323, 114.47919], 0xe9071ac3),
    ] {
        let mut values = [0.0; 256];
        dequantize(dtype, &noise(dtype.bytes_for(256).unwrap()), &mut values);
        assert_eq!([values[5], values[250]], samples, "{dtype}");
        // Adding zero clears the sign of a zero.
        assert_eq!(fnv(values.iter().flat_map(|value| (value + 0.0).to_le_bytes())), hash, "{dtype}");
    }
}

/// Each hash is of what version 0.19.0's `gguf.dequantize` makes of the same bytes. There are enough
/// blocks to draw each entry of the largest code book 16 times, on average.
#[test]
fn every_type_and_code_book_reads_as_in_the_gguf_python_package() {
    let recorded = [
        (DType::Q4_0, 0xcebae751),
        (DType::Q4_1, 0xff5c2ba3),
        (DType::Q5_0, 0xeaef3194),
        (DType::Q5_1, 0x13b6998b),
        (DType::Q8_0, 0xfebb0fb9),
        (DType::Q4_K, 0x525dd722),
        (DType::Q5_K, 0x9143a4cb),
        (DType::Q6_K, 0xa24a2b78),
        (DType::Q2_K, 0x4c7d5167),
        (DType::Q3_K, 0x5af26f26),
        (DType::IQ4_NL, 0x34c9cbee),
        (DType::IQ4_XS, 0xabe684a5),
        (DType::IQ3_S, 0x0c3f06d4),
        (DType::IQ3_XXS, 0xfcca30e8),
        (DType::IQ2_S, 0x2926d64b),
        (DType::IQ2_XS, 0x30cc6e54),
        (DType::IQ2_XXS, 0xde097828),
        (DType::IQ1_M, 0x3fce1c1b),
        (DType::IQ1_S, 0xfd5970bf),
    ];
    for &dtype in ALL_TYPES
        .iter()
        .filter(|&&dtype| dtype.is_quantized() && !dtype.is_rotated() && dtype != DType::Q8_F32)
    {
        let mut values = vec![0.0; 1024 * 256];
        dequantize(dtype, &noise(dtype.bytes_for(values.len()).unwrap()), &mut values);
        // A random scale may not be finite, and a NaN's bits differ between CPUs.
        let comparable = values.iter().map(|value| if value.is_finite() { value + 0.0 } else { 0.0 });
        let hash = fnv(comparable.flat_map(f32::to_le_bytes));
        assert!(recorded.contains(&(dtype, hash)), "{dtype} gives {hash:#010x}");
    }
}

#[test]
fn rounding_from_the_extremes_gives_the_bytes_of_ggml() {
    for (dtype, hash) in [
        (DType::Q4_0, 0x4c1c6fa7),
        (DType::Q4_1, 0x0b49f0ef),
        (DType::Q5_0, 0x403b1a82),
        (DType::Q5_1, 0xbc1ec041),
        (DType::Q8_0, 0xa500886b),
    ] {
        assert_eq!(fnv(stored(dtype, Rounding::Extremes, &weights())), hash, "{dtype}");
    }
}

#[test]
fn the_search_has_less_error_than_ggml_without_an_importance_matrix() {
    for (dtype, theirs) in [
        (DType::Q4_0, 7.1561e-02),
        (DType::Q4_1, 6.1605e-02),
        (DType::Q5_0, 1.7606e-02),
        (DType::Q5_1, 1.4476e-02),
        (DType::Q8_0, 2.7661e-04),
        (DType::Q4_K, 5.0341e-02),
        (DType::Q5_K, 1.3136e-02),
        (DType::Q6_K, 2.9977e-03),
    ] {
        let ours = squared_error(dtype, Rounding::LeastError, &weights());
        assert!(ours < 0.98 * theirs, "{dtype}: {ours} against {theirs}");
    }
}
