//! The operators of Llama's descendants: norms of heads, GELU, convolutions and the delta rule.

use redpoll_core::{
    DType,
    backend::{
        Activation, Backend, Convolution, Experts, FixedShape, GatedDelta, Input, Linear, SlotShape, Weights,
    },
};
use redpoll_gpu::Gpu;
use redpoll_testkit::Rng;

use crate::{
    recurrences::random_flat,
    rig::{FIRST_LAYER, LAYERS, Subject, begin, devices, one_device},
};

fn norms<B: Subject>(backend: &mut B, heads: usize, size: usize) -> Vec<f32> {
    let (rng, width) = (&mut Rng::new(1), heads * size);
    let (mut x, mut out) = (backend.normals(rng, 3, width), backend.normals(rng, 3, width));
    let (head_norm, row_norm) =
        (backend.random_norm(rng, size, false), backend.random_norm(rng, width, false));
    backend.norm_heads(&mut x, &head_norm);
    backend.add_norm(&x, &row_norm, &mut out);
    [x, out].iter().flat_map(|buffer| backend.values(buffer, 3 * width)).collect()
}

#[test]
fn norms_of_heads_and_added_norms() {
    for (heads, size) in [(3, 7), (2, 256)] {
        agree!(devices(), size, 1e-5, |backend| norms(backend, heads, size));
    }
}

fn activated<B: Subject>(backend: &mut B, activation: Activation) -> Vec<f32> {
    let values = [0.0, 1e-20, 0.3, 0.9, 2.0, 3.5, 11.0, 89.0, 1e15].map(|x| [x, -x]).concat();
    let one = Weights::new(DType::F32, [1, 1], &const { 1f32.to_le_bytes() });
    let (matrix, x) = (backend.matrix(one).unwrap(), backend.buffer(1, &values));
    let mut out = backend.used_buffer();
    backend.linear(&mut [Linear::store(&matrix, Input::Plain(&x), &mut out).then(activation)]);
    backend.values(&out, values.len())
}

#[test]
fn both_forms_of_gelu() {
    for activation in [Activation::Gelu, Activation::GeluTanh] {
        agree!(one_device(), format!("{activation:?}"), 1e-5, |backend| activated(backend, activation));
    }
}

/// Every output of a convolution and then the delta rule over some steps, and then the states.
fn history<B: Subject>(
    backend: &mut B,
    [key_heads, heads, keys, values]: [usize; 4],
    longest: usize,
) -> Vec<f32> {
    let (rng, mut seen) = (&mut Rng::new(2), Vec::new());
    let width = 2 * key_heads * keys + heads * values;
    let shape = FixedShape { heads, keys, values, ..FixedShape::convolution(width, 4) };
    let mut flat = random_flat(rng, shape);
    let mut states = [(); 2].map(|()| backend.state(SlotShape::Fixed(shape)));
    for state in &mut states {
        flat.rotate_left(7);
        B::import_flat(state, &flat);
    }
    for positions in [[0..longest, 0..1], [0..1, 0..2]] {
        let (mut segments, rows) = begin(backend, &mut states, &positions);
        for layer in FIRST_LAYER..LAYERS {
            let [x, times] = &[(); 2].map(|()| backend.normals(rng, rows, width));
            let taps = &backend.uniforms(rng, 4 * width, -1.0..1.0);
            let times = (layer == FIRST_LAYER).then_some(times);
            let activation = if times.is_some() { Activation::Identity } else { Activation::Silu };
            let [mut qkv, mut out] = [(); 2].map(|()| backend.used_buffer());
            backend.convolve(&mut segments, Convolution { layer, x, times, taps, activation }, &mut qkv);

            let rate = &backend.buffer(heads, &rng.uniforms(rows * heads, 0.0, 1.0));
            let time_step = &backend.buffer(heads, &rng.normals(rows * heads, 3.0));
            let (decay, norm) =
                (&backend.uniforms(rng, heads, -0.5..0.0), &backend.random_norm(rng, values, false));
            let op = GatedDelta { layer, qkv: &qkv, key_heads, rate, time_step, decay, norm };
            backend.gated_delta(&mut segments, op, &mut out);
            seen.extend(backend.values(&qkv, rows * width));
            seen.extend(backend.values(&out, rows * heads * values));
        }
    }
    for state in &states {
        B::export_flat(state, &mut flat);
        seen.extend(&flat);
    }
    seen
}

#[test]
fn convolutions_and_the_delta_rule_over_several_sequences() {
    // More tokens than one dispatch takes.
    agree!(devices(), "odd", 1e-4, |backend| history(backend, [2, 6, 7, 5], 160));
    agree!(one_device(), "Qwen3.5's", 1e-4, |backend| history(backend, [1, 2, 128, 128], 5));
    agree!(one_device(), "more channels than threads", 1e-4, |backend| history(backend, [1, 1, 3, 261], 3));
}

#[test]
fn experts_are_an_error() {
    for device in one_device() {
        let mut gpu = Gpu::new(device);
        let (x, mut out) = (&gpu.buffer(1, &[1.0]), gpu.buffer(1, &[2.0]));
        gpu.add_experts(
            Experts { x, scores: x, experts: &[], chosen: 1, normalised: true, shared: None },
            &mut out,
        );
        assert!(gpu.read(&out, &mut [0.0]).unwrap_err().message.contains("only on the CPU"));
    }
}
