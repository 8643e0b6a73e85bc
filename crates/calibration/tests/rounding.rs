//! Calibrated rounding, judged in `f64` by the error of the outputs on inputs that it has not seen.

use redpoll_calibration::{Damaged, Metric, Moments, Summed, Unusable};
use redpoll_core::{
    DType,
    backend::Weights,
    blocks::dequantize,
    quantize::{Rounding, quantize},
};
use redpoll_cpu::{Cpu, Isa};
use redpoll_testkit::{Rng, relative_error};

/// More than one task, and not whole lanes.
const ROWS: usize = 270;

/// Inputs as a model has them: mostly a few directions, with channels of very different sizes.
struct Inputs {
    directions: Vec<Vec<f32>>,
    sizes: Vec<f32>,
}

impl Inputs {
    fn new(rng: &mut Rng, columns: usize) -> Self {
        let mut sizes = rng.uniforms(columns, 0.5, 2.0);
        sizes[5] = 40.0;
        sizes[columns - 9] = 0.0;
        Self { directions: (0..12).map(|_| rng.normals(columns, 0.5)).collect(), sizes }
    }

    fn sample(&self, rng: &mut Rng, tokens: usize) -> Vec<f32> {
        let mut rows = rng.normals(tokens * self.sizes.len(), 0.4);
        for row in rows.chunks_mut(self.sizes.len()) {
            for direction in &self.directions {
                let amount = rng.normal();
                row.iter_mut().zip(direction).for_each(|(value, part)| *value += amount * part);
            }
            row.iter_mut().zip(&self.sizes).for_each(|(value, size)| *value *= size);
        }
        rows
    }
}

fn summed(cpu: &mut Cpu, columns: usize, rows: &[f32], at_a_time: usize) -> Result<Summed, Unusable> {
    let mut moments = Moments::new(columns);
    rows.chunks(at_a_time * columns).for_each(|rows| moments.add(cpu, rows).unwrap());
    moments.finish(cpu).unwrap()
}

/// The bytes of `weights` as `dtype`, and their balance.
fn calibrated(
    cpu: &mut Cpu,
    moments: &Summed,
    weights: &[f32],
    dtype: DType,
) -> Result<(Vec<u8>, Vec<f32>), Damaged> {
    let bytes: Vec<_> = weights.iter().flat_map(|weight| weight.to_le_bytes()).collect();
    let original = Weights::new(DType::F32, [ROWS, weights.len() / ROWS], &bytes);
    let metric = Metric::new(moments, dtype, cpu.pool()).unwrap();
    Ok((metric.round(&original, dtype, cpu.pool())?, metric.balance().unwrap_or_default().to_vec()))
}

fn expanded(dtype: DType, columns: usize, bytes: &[u8], balance: &[f32]) -> Vec<f32> {
    let mut values = vec![0.0; ROWS * columns];
    for (row, bytes) in values.chunks_mut(columns).zip(bytes.chunks(bytes.len() / ROWS)) {
        dequantize(dtype, bytes, row);
        row.iter_mut().zip(balance).for_each(|(value, factor)| *value *= factor);
    }
    values
}

fn outputs(weights: &[f32], inputs: &[f32], columns: usize) -> Vec<f64> {
    let dot = |row: &[f32], x: &[f32]| row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
    inputs.chunks(columns).flat_map(|x| weights.chunks(columns).map(move |row| dot(row, x))).collect()
}

#[test]
fn every_type_has_under_half_the_output_error_of_plain_rounding() {
    let (mut rng, cpu) = (Rng::new(1), &mut Cpu::new(Isa::best(), 2));
    // Both cross a strip of the moments. The first is no whole number of tiles, and has two windows to rotate.
    for columns in [576, 768] {
        let inputs = Inputs::new(&mut rng, columns);
        let moments = summed(cpu, columns, &inputs.sample(&mut rng, 2100), 100).unwrap();
        let (weights, unseen) = (rng.normals(ROWS * columns, 0.02), inputs.sample(&mut rng, 6));
        let exact = outputs(&weights, &unseen, columns);
        let types = [DType::NAMED, DType::ROTATED].concat();
        for dtype in types
            .into_iter()
            .filter(|dtype| dtype.is_quantized() && (dtype.block_len() == 256) == (columns == 768))
        {
            let (bytes, balance) = calibrated(cpu, &moments, &weights, dtype).unwrap();
            let mut plain = vec![0; bytes.len()];
            for (row, bytes) in weights.chunks(columns).zip(plain.chunks_mut(bytes.len() / ROWS)) {
                quantize(dtype, Rounding::LeastError, row, bytes);
            }
            let error = |bytes: &[u8], balance: &[f32]| {
                relative_error(&exact, &outputs(&expanded(dtype, columns, bytes, balance), &unseen, columns))
            };
            let (ours, plain) = (error(&bytes, &balance), error(&plain, &[]));
            assert!(ours < 0.5 * plain, "{dtype}: {ours:e} against {plain:e}");
        }
    }
}

#[test]
fn threads_and_the_sizes_of_calls_change_no_byte() {
    let mut rng = Rng::new(2);
    let rows = Inputs::new(&mut rng, 320).sample(&mut rng, 1100);
    let weights = rng.normals(ROWS * 320, 1.0);
    for dtype in [DType::Q4_0, DType::R4] {
        let [alone, together] = [(1, 1100), (3, 7)].map(|(threads, at_a_time)| {
            let cpu = &mut Cpu::new(Isa::best(), threads);
            let moments = summed(cpu, 320, &rows, at_a_time).unwrap();
            calibrated(cpu, &moments, &weights, dtype).unwrap()
        });
        assert!(alone == together, "{dtype}");
    }
}

#[test]
fn inputs_that_say_nothing_are_refused_by_their_cause() {
    let (mut rng, cpu) = (Rng::new(3), &mut Cpu::new(Isa::best(), 1));
    let sound = rng.normals(100 * 64, 1.0);
    let with = |value: f32| [&sound[..777], &[value], &sound[778..]].concat();
    for (rows, cause) in [
        (sound[..63 * 64].to_vec(), Unusable::TooFewTokens),
        (vec![0.0; 100 * 64], Unusable::AlwaysZero),
        (with(f32::NAN), Unusable::NotFinite),
        (with(f32::INFINITY), Unusable::NotFinite),
        (with(1e30), Unusable::NotFinite),
    ] {
        assert_eq!(summed(cpu, 64, &rows, 10).err(), Some(cause));
    }
    let wide = Moments::MOST_COLUMNS + 64;
    assert_eq!(summed(cpu, wide, &vec![1.0; wide], 1).err(), Some(Unusable::TooWide));
}

#[test]
fn one_input_repeated_and_rows_of_zeros_still_give_near_weights() {
    let (mut rng, cpu) = (Rng::new(4), &mut Cpu::new(Isa::best(), 1));
    let moments = summed(cpu, 256, &rng.normals(256, 1.0).repeat(200), 50).unwrap();
    let mut weights = rng.normals(ROWS * 256, 1.0);
    weights[256..3 * 256].fill(0.0);
    for dtype in [DType::Q4_0, DType::Q4_1, DType::Q4_K, DType::Q6_K, DType::R4, DType::R8] {
        let (bytes, balance) = calibrated(cpu, &moments, &weights, dtype).unwrap();
        let values = expanded(dtype, 256, &bytes, &balance);
        assert!(values[256..3 * 256].iter().all(|&value| value == 0.0), "{dtype}");
        // Four bits alone leave 0.09.
        assert!(relative_error(&weights, &values) < 0.15, "{dtype}");
    }
    for value in [f32::NAN, 1e5] {
        weights[260 * 256] = value;
        assert_eq!(calibrated(cpu, &moments, &weights, DType::R4).err(), Some(Damaged));
    }
}
