//! What holds for any values.

use proptest::prelude::*;
use redpoll_core::blocks::{Blocks, RUN, dequantize, multiply};
use redpoll_core::quantize::Rounding;
use redpoll_core::{ALL_TYPES, DType};

use crate::{squared_error, stored};

const ROUNDINGS: [Rounding; 2] = [Rounding::Extremes, Rounding::LeastError];

fn every_type() -> impl Iterator<Item = DType> {
    DType::NAMED.iter().copied().chain([DType::Q8_F32])
}

/// How many steps of `dtype` lie between the least and the greatest value, at worst.
fn steps(dtype: DType) -> f64 {
    match dtype {
        DType::Q4_0 | DType::Q4_1 | DType::Q4_K => 14.0,
        DType::Q5_0 | DType::Q5_1 | DType::Q5_K => 30.0,
        DType::Q6_K => 62.0,
        DType::Q8_0 | DType::Q8_F32 | DType::BF16 => 254.0,
        _ => 2048.0,
    }
}

/// 256 values, centred or not, from small to large.
fn tile() -> impl Strategy<Value = Vec<f32>> {
    let centre = prop_oneof![Just(0.0f32), -3.0f32..3.0];
    (prop::collection::vec(-1.0f32..1.0, 256), centre, -5..10)
        .prop_map(|(values, centre, power)| values.iter().map(|x| (x + centre) * 2f32.powi(power)).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_fields_of_a_type_cover_each_bit_once(bytes in prop::collection::vec(any::<u8>(), 256)) {
        for &dtype in ALL_TYPES.iter().filter(|dtype| dtype.is_quantized() && !dtype.is_rotated()) {
            let (blocks, block) = (Blocks::of(dtype), &bytes[..dtype.block_bytes()]);
            let mut written = vec![0; block.len()];
            for part in 0..dtype.block_len() / RUN {
                blocks.write(&blocks.read(block, part), &mut written, part);
            }
            prop_assert_eq!(written, block, "{}", dtype);
        }
    }

    #[test]
    fn doubling_a_block_is_exact_or_refused(bytes in prop::collection::vec(any::<u8>(), 256)) {
        for &dtype in ALL_TYPES.iter().filter(|dtype| dtype.is_quantized() && !dtype.is_rotated()) {
            let mut block = bytes[..dtype.block_bytes()].to_vec();
            let [mut before, mut after] = [(); 2].map(|()| vec![0.0; dtype.block_len()]);
            dequantize(dtype, &block, &mut before);
            if multiply(dtype, &mut block, 2.0) {
                dequantize(dtype, &block, &mut after);
                prop_assert_eq!(after, before.iter().map(|value| 2.0 * value).collect::<Vec<_>>(), "{}", dtype);
            } else {
                // Some factor is at least 2¹⁵, so some value is large.
                prop_assert!(!before.iter().all(|value| value.abs() < 4096.0), "{}", dtype);
            }
        }
    }

    #[test]
    fn values_come_back_within_half_a_step(values in tile()) {
        let largest = f64::from(values.iter().fold(0.0f32, |a, b| a.max(b.abs())));
        for dtype in every_type() {
            for rounding in ROUNDINGS {
                let typical = (squared_error(dtype, rounding, &values) / 256.0).sqrt();
                prop_assert!(typical <= largest / steps(dtype), "{dtype} {rounding:?}: {typical} of {largest}");
            }
        }
    }

    #[test]
    fn searching_never_loses_to_the_extremes(values in tile()) {
        for dtype in every_type().filter(|dtype| dtype.block_len() == 32) {
            for block in values.chunks(32) {
                let [extremes, searched] = ROUNDINGS.map(|rounding| squared_error(dtype, rounding, block));
                prop_assert!(searched <= extremes * 1.001, "{dtype}: {searched} > {extremes}");
            }
        }
    }

    #[test]
    fn blocks_do_not_depend_on_their_neighbours(first in tile(), second in tile()) {
        let values = [first, second].concat();
        for dtype in every_type() {
            for rounding in ROUNDINGS {
                let (head, tail) = values.split_at(dtype.block_len());
                let apart = [stored(dtype, rounding, head), stored(dtype, rounding, tail)].concat();
                prop_assert_eq!(stored(dtype, rounding, &values), apart, "{} {:?}", dtype, rounding);
            }
        }
    }

    #[test]
    fn a_block_of_any_bits_spoils_only_itself(wild in prop::collection::vec(prop::num::f32::ANY, 256), sound in tile()) {
        for dtype in every_type() {
            for rounding in ROUNDINGS {
                let both = stored(dtype, rounding, &[&wild[..dtype.block_len()], &sound].concat());
                prop_assert_eq!(&both[dtype.block_bytes()..], stored(dtype, rounding, &sound));
            }
        }
    }
}

#[test]
fn zeros_stay_zeros_and_constants_stay_close() {
    for dtype in every_type() {
        for rounding in ROUNDINGS {
            assert_eq!(squared_error(dtype, rounding, &[0.0; 256]), 0.0, "{dtype}");
            for constant in [-1.0, 1.0] {
                let typical = (squared_error(dtype, rounding, &[constant; 256]) / 256.0).sqrt();
                assert!(typical < 2e-3, "{dtype} {rounding:?} {constant}: {typical}");
            }
        }
    }
}
