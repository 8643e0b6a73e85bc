//! Projections: the products, their inputs and what follows them.

use redpoll_core::{
    DType,
    backend::{Activation, Backend, Input, Linear, Shifted, Weights},
};
use redpoll_gpu::{Device, DeviceOptions, Gpu};
use redpoll_testkit::Rng;

use crate::{
    rig::{Subject, is_exhaustive, one_device, private, with_features},
    weights::{Stored, every_dtype, untied_inputs},
};

/// One token, a few, and more than a tile: each has its kernel.
const TOKENS: [usize; 3] = [1, 6, 67];

pub fn product<B: Subject>(backend: &mut B, stored: &Stored, matrix: &B::Matrix, tokens: usize) -> Vec<f32> {
    let x = backend.buffer(stored.columns, &untied_inputs(&mut Rng::new(1), tokens * stored.columns));
    let mut out = backend.used_buffer();
    backend.linear(&mut [Linear::store(matrix, Input::Plain(&x), &mut out)]);
    backend.values(&out, tokens * stored.rows)
}

fn products<B: Subject>(backend: &mut B, stored: &Stored, tokens: &[usize]) -> Vec<f32> {
    let matrix = stored.upload(backend);
    tokens.iter().flat_map(|&tokens| product(backend, stored, &matrix, tokens)).collect()
}

fn check_type(dtype: DType, device: &Option<Device>, tokens: &[usize]) {
    // The last width of each needs several turns of a workgroup's threads, and ends within one.
    let columns = match dtype.block_len() {
        1 => [1, 24, 533],
        32 => [32, 96, 2144],
        _ => [256, 512, 2304],
    };
    for (rows, columns) in [1, 70, 7].into_iter().zip(columns) {
        let stored = Stored::random(&mut Rng::new(2), dtype, rows, columns);
        agree!(device, format!("{dtype} {rows}×{columns}"), 3e-5, |backend| products(
            backend, &stored, tokens
        ));
    }
}

fn check_types(block_len: usize) {
    // One token and a few differ only in a constant. The groups below take a few, in four types.
    let (device, tokens) = (with_features(true), if is_exhaustive() { &TOKENS[..] } else { &[1, 67] });
    every_dtype()
        .filter(|dtype| dtype.block_len() == block_len)
        .for_each(|dtype| check_type(dtype, &device, tokens));
}

#[test]
fn float_types() {
    check_types(1);
}

#[test]
fn block_types() {
    check_types(32);
}

#[test]
fn k_types() {
    check_types(256);
}

#[test]
fn fallbacks_for_subgroups_and_packed_dots() {
    let device = with_features(false);
    if is_exhaustive() {
        return every_dtype().for_each(|dtype| check_type(dtype, &device, &TOKENS));
    }
    for (dtype, tokens) in [DType::Q6_K, DType::F16, DType::Q8_0].into_iter().zip(TOKENS) {
        check_type(dtype, &device, &[tokens]);
    }
}

#[test]
fn the_widest_and_very_tall_matrices() {
    // The tall one has more bands than one dimension of a dispatch takes.
    for (rows, columns, tokens) in [(2, 131_072, &[1, 25][..]), (262_150, 1, &[1])] {
        let stored = Stored::random(&mut Rng::new(3), DType::F32, rows, columns);
        agree!(one_device(), format!("{rows}×{columns}"), 2e-4, |backend| products(
            backend, &stored, tokens
        ));
    }
    for device in one_device() {
        let error =
            Stored::random(&mut Rng::new(3), DType::F32, 1, 131_073).try_upload(&mut Gpu::new(device));
        assert!(error.err().unwrap().message.contains("at most 131072"));
    }
}

/// Eight projections of mixed types, with every input and all that can follow a sum.
fn full_group<B: Subject>(backend: &mut B, dtypes: [DType; 2], width: usize, tokens: usize) -> Vec<f32> {
    let (rng, rows) = (&mut Rng::new(4), 45);
    let matrices: [_; 8] =
        std::array::from_fn(|i| Stored::random(rng, dtypes[i % 2], rows, width).upload(backend));
    // Every form of input gives the values `exact` or twice them, so that no rounding meets a tie.
    let exact: Vec<_> = untied_inputs(rng, tokens * width).iter().map(|value| value / 8.0).collect();
    let (shares, gaps) = (rng.uniforms(width, 0.0, 1.0), rng.normals(exact.len(), 0.2));
    let per_value = |value: &dyn Fn(usize) -> f32| (0..exact.len()).map(value).collect::<Vec<_>>();
    let current = per_value(&|i| exact[i] - shares[i % width] * gaps[i]);
    let [plain, previous, offset, left, right] = [
        per_value(&|i| exact[i]),
        per_value(&|i| current[i] + gaps[i]),
        per_value(&|i| exact[i] / gaps[i]),
        per_value(&|i| exact[i] / (1.0 + gaps[i])),
        per_value(&|i| 1.0 + gaps[i]),
    ]
    .map(|values| backend.buffer(width, &values));
    let x = Shifted { current: backend.buffer(width, &current), previous };
    let (share, bias) = (backend.vector(&shares).unwrap(), backend.uniforms(rng, rows, -1.0..1.0));
    let gate = backend.normals(rng, tokens, rows);
    let mut outputs: [_; 8] = std::array::from_fn(|_| backend.normals(rng, tokens, rows));
    let [a, b, c, d, e, f, g, h] = &mut outputs;
    backend.linear(&mut [
        Linear::store(&matrices[0], Input::Plain(&plain), a).then(Activation::Tanh),
        Linear::add(&matrices[1], Input::Plain(&plain), b).then(Activation::Sigmoid).gate(&gate),
        Linear::store(&matrices[2], x.mix(&share), c).bias(&bias).then(Activation::Silu),
        Linear::store(&matrices[3], x.mix(&share), d).then(Activation::ReluSquared),
        Linear::store(&matrices[4], x.mix(&share), e).bias(&bias).then(Activation::Decay6),
        Linear::store(&matrices[5], Input::Product(&left, &right), f).then(Activation::Decay7),
        Linear::add(&matrices[6], Input::Product(&left, &right), g).bias(&bias).gate(&gate),
        Linear::store(&matrices[7], Input::Mix { x: &x, share: &share, offset: Some(&offset) }, h),
    ]);
    outputs.iter().flat_map(|output| backend.values(output, tokens * rows)).collect()
}

#[test]
fn groups_with_every_input_and_epilogue() {
    for (dtypes, width) in
        [([DType::F32, DType::F16], 37), ([DType::Q4_0, DType::F16], 96), ([DType::F16, DType::Q5_1], 96)]
    {
        for tokens in TOKENS {
            let case = format!("{dtypes:?} for {tokens}");
            agree!(one_device(), case, 3e-5, |backend| full_group(backend, dtypes, width, tokens));
        }
    }
}

#[test]
fn matrices_larger_than_a_binding_are_split() {
    let device = private(DeviceOptions { binding: Some(2000), ..Default::default() });
    let dtypes = [DType::Q4_0, DType::F16];
    for tokens in [1, 30] {
        agree!(device, format!("{tokens} tokens"), 3e-5, |backend| full_group(backend, dtypes, 96, tokens));
    }
    let stored = Stored::random(&mut Rng::new(5), DType::Q4_0, 203, 64);
    agree!(device, "a table", 1e-6, |backend| crate::rows::embedded(backend, &stored));
}

#[test]
fn a_matrix_larger_than_one_transfer_arrives_whole() {
    // 4,099 columns need padding, so these 17 MB are also repacked on several threads.
    for columns in [4096, 4099] {
        let values: Vec<_> = (0..1030 * columns).map(|index| index as f32).collect();
        let weights = Weights::new(DType::F32, [1030, columns], bytemuck::cast_slice(&values));
        for device in one_device() {
            let (mut gpu, mut out, tokens) =
                (Gpu::new(device), Default::default(), [0, 511, 512, 1019, 1020, 1024, 1029]);
            let table = gpu.matrix(weights).unwrap();
            gpu.embed(&table, &tokens, &mut out);
            let expected = tokens.map(|token| &values[token as usize * columns..][..columns]).concat();
            assert!(gpu.values(&out, expected.len()) == expected, "{columns} columns");
        }
    }
}

fn activated<B: Subject>(backend: &mut B, activation: Activation, values: &[f32]) -> Vec<f32> {
    let one = Weights::new(DType::F32, [1, 1], &const { 1f32.to_le_bytes() });
    let (matrix, x, mut out) =
        (backend.matrix(one).unwrap(), backend.buffer(1, values), backend.used_buffer());
    backend.linear(&mut [Linear::store(&matrix, Input::Plain(&x), &mut out).then(activation)]);
    backend.values(&out, values.len())
}

#[test]
fn activations_of_huge_values_are_numbers() {
    use Activation::*;
    let values = [0.0, 1e-20, 0.3, 2.0, 11.0, 45.0, 89.0, 200.0, 1e6, 1e15].map(|x| [x, -x]).concat();
    for activation in [Tanh, Sigmoid, Silu, ReluSquared, Decay6, Decay7] {
        let expected = activated(&mut crate::rig::cpu(), activation, &values);
        for device in one_device() {
            for (actual, expected) in
                activated(&mut Gpu::new(device), activation, &values).iter().zip(&expected)
            {
                assert!(
                    (actual - expected).abs() <= 1e-5 * expected.abs().max(1.0),
                    "{activation:?}: {actual}, not {expected}"
                );
            }
        }
    }
}

#[test]
fn inputs_beyond_f16_and_runs_of_zeros() {
    let mut values = untied_inputs(&mut Rng::new(6), 96);
    values[..32].fill(0.0);
    values[32..64].iter_mut().for_each(|value| *value *= 1e9);
    values[64..].iter_mut().for_each(|value| *value *= 1e-37);
    for dtype in [DType::F16, DType::Q4_0] {
        let stored = Stored::random(&mut Rng::new(7), dtype, 9, 96);
        agree!(one_device(), dtype, 3e-5, |backend| {
            let (matrix, x, mut out) =
                (stored.upload(backend), backend.buffer(96, &values), backend.used_buffer());
            backend.linear(&mut [Linear::store(&matrix, Input::Plain(&x), &mut out)]);
            backend.values(&out, 9)
        });
    }
}
