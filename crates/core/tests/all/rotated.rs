//! The rotated types, against the description in `docs/quantization.md`.

use redpoll_core::{
    DType,
    blocks::dequantize,
    quantize::{Rounding, quantize},
    rotated::{rotate, unrotate},
};

/// The manual's generator, from any seed.
fn generator(mut state: u32) -> impl Iterator<Item = u32> {
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state
    })
}

fn uniforms(seed: u32, len: usize) -> Vec<f32> {
    generator(seed).take(len).map(|bits| bits as i32 as f32 / 2f32.powi(31)).collect()
}

/// The rotation as a product with its matrix, in `f64`.
fn plainly_rotated(row: &[f32]) -> Vec<f64> {
    let mut row: Vec<f64> = row.iter().map(|&value| value.into()).collect();
    for chunk in row.chunks_mut(1024) {
        let span = 1 << chunk.len().ilog2();
        let mut starts = vec![0, chunk.len() - span];
        starts.dedup();
        for start in starts {
            let signs = generator(0).map(|bits| if bits >> 31 == 1 { -1.0 } else { 1.0 });
            let signed: Vec<f64> =
                chunk[start..start + span].iter().zip(signs).map(|(x, sign)| x * sign).collect();
            for i in 0..span {
                let term = |j: usize| if (i & j).count_ones() % 2 == 1 { -signed[j] } else { signed[j] };
                chunk[start + i] = (0..span).map(term).sum::<f64>() / (span as f64).sqrt();
            }
        }
    }
    row
}

fn distance(a: &[f32], b: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    let squares: f64 = a.iter().zip(b).map(|(&a, b)| (f64::from(a) - b.into()).powi(2)).sum();
    (squares / a.iter().map(|&a| f64::from(a).powi(2)).sum::<f64>()).sqrt()
}

#[test]
fn the_rotation_is_the_documented_one_and_can_be_undone() {
    for len in [64, 192, 576, 1024, 1024 + 320] {
        let row = uniforms(len as u32, len);
        let mut values = row.clone();
        rotate(&mut values);
        assert!(distance(&values, plainly_rotated(&row)) < 1e-6, "{len}");
        unrotate(&mut values);
        assert!(distance(&values, row) < 1e-6, "{len}");
    }
}

#[test]
fn any_bytes_of_a_row_mean_what_is_documented() {
    for (dtype, group_bytes) in [(DType::R4, 33), (DType::R5, 41), (DType::R8, 64)] {
        let groups: Vec<u8> = generator(7).take(19 * group_bytes).map(|bits| (bits >> 24) as u8).collect();
        let value = |group: &[u8], j: usize| {
            let nibble = i32::from(group[1 + j % 32] >> (j / 32 * 4) & 15);
            let level = match dtype {
                DType::R4 => nibble - 8,
                DType::R5 => nibble + 16 * i32::from(group[33 + j % 8] >> (j / 8) & 1) - 16,
                _ => return f32::from(group[j] as i8),
            };
            f32::from(group[0] as i8) * level as f32
        };
        let (mut row, mut expected) = (Vec::new(), Vec::new());
        for (chunk, scale) in groups.chunks(16 * group_bytes).zip([0.25f32, -0.75]) {
            row.extend(scale.to_le_bytes().iter().chain(chunk));
            expected.extend(
                chunk.chunks(group_bytes).flat_map(|group| (0..64).map(move |j| scale * value(group, j))),
            );
        }
        let mut values = [0.0; 19 * 64];
        dequantize(dtype, &row, &mut values);
        assert!(distance(&expected, plainly_rotated(&values)) < 1e-6, "{dtype}");
    }
}

#[test]
fn plain_rounding_is_as_close_as_the_bits_allow_despite_an_outlier() {
    for (dtype, limit) in [(DType::R4, 0.12), (DType::R5, 0.065), (DType::R8, 0.01)] {
        for size in [1e-20, 1.0, 1e4] {
            let mut row: Vec<_> = uniforms(3, 1600).iter().map(|value| value * size).collect();
            row[77] = 6.0 * size;
            let mut bytes = vec![0xa5; dtype.bytes_for(row.len()).unwrap()];
            quantize(dtype, Rounding::default(), &row, &mut bytes);
            let mut values = vec![0.0; row.len()];
            dequantize(dtype, &bytes, &mut values);
            assert!(distance(&row, values) < limit, "{dtype} at {size}");
        }
    }
}
