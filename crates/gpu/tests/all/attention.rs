//! Attention, and the cache that it keeps.

use std::ops::Range;

use half::f16;
use redpoll_core::backend::{Attention, Backend, PagedShape, Segment, SlotShape};
use redpoll_gpu::{DeviceOptions, Gpu};
use redpoll_testkit::Rng;

use crate::rig::{FIRST_LAYER, LAYERS, Subject, begin, devices, is_exhaustive, one_device, private};

/// For each step, the positions that each sequence reads.
type Steps<'a> = &'a [&'a [Range<usize>]];

pub fn shape(heads: usize, head_size: usize, exact: bool) -> PagedShape {
    PagedShape { heads, head_size, exact, window: None }
}

pub fn random_tokens(rng: &mut Rng, shape: PagedShape, count: usize) -> Vec<u8> {
    let values = rng.normals(count * shape.token_bytes() / if shape.exact { 4 } else { 2 }, 1.0);
    if shape.exact {
        return bytemuck::cast_slice(&values).to_vec();
    }
    values.into_iter().flat_map(|value| f16::from_f32(value).to_le_bytes()).collect()
}

/// Keys and angles are short binary fractions. Rotating them is exact, so both back ends cache the same bits.
fn coarse(rng: &mut Rng, len: usize) -> Vec<f32> {
    rng.uniforms(len, -1.0, 1.0).iter().map(|value| (value * 256.0).round() / 256.0).collect()
}

fn exported<B: Subject>(state: &B::State, shape: PagedShape, positions: Range<usize>) -> Vec<u8> {
    let of_layer = |layer| {
        let mut bytes = vec![0; positions.len() * shape.token_bytes()];
        B::export_tokens(state, layer, positions.start, &mut bytes);
        bytes
    };
    (FIRST_LAYER..LAYERS).flat_map(of_layer).collect()
}

/// Every output of some steps, and then the caches. Each starts with the tokens before its first step.
fn history<B: Subject>(backend: &mut B, shape: PagedShape, group: usize, steps: Steps<'_>) -> Vec<f32> {
    let (rng, mut seen, width) = (&mut Rng::new(1), Vec::new(), shape.heads * shape.head_size);
    let mut states: Vec<_> = steps[0].iter().map(|_| backend.state(SlotShape::Paged(shape))).collect();
    for (state, positions) in states.iter_mut().zip(steps[0]) {
        for layer in FIRST_LAYER..LAYERS {
            B::import_tokens(state, layer, 0, &random_tokens(rng, shape, positions.start));
        }
    }
    for positions in steps {
        let (mut segments, rows) = begin(backend, &mut states, positions);
        // With a window, one layer turns a single pair of channels and the other none.
        let turned = if shape.window.is_some() { 2 } else { shape.head_size };
        let rotations = &backend.buffer(turned, &coarse(rng, rows * turned));
        let scale = 1.0 / (shape.head_size as f32).sqrt();
        for layer in FIRST_LAYER..LAYERS {
            let (query, value) =
                (&backend.normals(rng, rows, group * width), &backend.normals(rng, rows, width));
            let (key, mut out) = (&backend.buffer(width, &coarse(rng, rows * width)), backend.used_buffer());
            let rotations = (shape.window.is_none() || layer == FIRST_LAYER).then_some(rotations);
            backend.attention(
                &mut segments,
                Attention { layer, query, key, value, rotations, scale },
                &mut out,
            );
            seen.extend(backend.values(&out, rows * group * width));
        }
    }
    for (state, positions) in states.iter().zip(steps[steps.len() - 1]) {
        let first = positions.start.saturating_sub(3);
        let bytes = exported::<B>(state, shape, first..positions.end);
        if shape.exact {
            seen.extend(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        } else {
            seen.extend(bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()));
        }
    }
    seen
}

#[test]
fn heads_and_groups_of_awkward_sizes() {
    // The first sequence goes back, the second outgrows its block, and the third is cut into parts.
    let steps: Steps<'_> =
        &[&[0..70, 120..121, 300..303], &[65..66, 121..131, 0..0], &[66..67, 131..132, 303..304]];
    for (heads, size, exact, group) in
        [(3, 2, false, 1), (2, 22, true, 3), (2, 64, false, 4), (1, 256, false, 5)]
    {
        let devices = if size == 64 || is_exhaustive() { devices() } else { one_device() };
        agree!(devices, size, 5e-5, |backend| history(backend, shape(heads, size, exact), group, steps));
    }
}

#[test]
fn a_short_context_is_one_part() {
    agree!(devices(), "short", 5e-5, |backend| history(
        backend,
        shape(2, 64, false),
        2,
        &[&[0..1, 0..9], &[1..2, 9..10]]
    ));
}

#[test]
fn a_window_moves_on() {
    let steps: Steps<'_> =
        &[&[0..70, 300..303], &[70..200, 303..400], &[200..201, 400..520], &[201..300, 520..521]];
    for window in [5, 150] {
        let shape = PagedShape { window: Some(window), ..shape(2, 22, true) };
        agree!(one_device(), window, 5e-5, |backend| history(backend, shape, 3, steps));
    }
}

#[test]
fn a_window_stops_growing() {
    for device in one_device() {
        let shape = PagedShape { window: Some(100), ..shape(1, 8, false) };
        let mut gpu = Gpu::new(device);
        let state = &mut gpu.state(SlotShape::Paged(shape));
        for position in (0..2000).step_by(50) {
            gpu.begin(&mut [Segment { state, position, rows: 0..50 }]).unwrap();
            assert!(state.bytes() <= (LAYERS - FIRST_LAYER) * 256 * shape.token_bytes());
        }
    }
}

#[test]
fn a_long_context() {
    let steps: Steps<'_> = &[&[70_000..70_002, 0..1]];
    agree!(one_device(), "long", 2e-4, |backend| history(backend, shape(1, 2, false), 1, steps));
}

#[test]
fn a_context_is_limited_by_one_layers_share_of_a_binding() {
    let shape = shape(2, 64, false);
    let layer_bytes = shape.token_bytes();
    let device = private(DeviceOptions { binding: Some(200 * layer_bytes as u64), ..Default::default() });
    let steps: Steps<'_> = &[&[100..101, 127..128], &[101..102, 128..130], &[102..103, 130..200]];
    agree!(device, "full", 5e-5, |backend| history(backend, shape, 1, steps));
    if let Some(device) = device {
        let mut gpu = Gpu::new(&device);
        let state = &mut gpu.state(SlotShape::Paged(shape));
        assert!(gpu.begin(&mut [Segment { state, position: 0, rows: 0..201 }]).unwrap_err().out_of_memory);
        gpu.begin(&mut [Segment { state, position: 0, rows: 0..200 }]).unwrap();
    }
}

fn cached<B: Subject>(backend: &mut B, values: &[f32]) -> Vec<u8> {
    let (shape, width) = (shape(values.len() / 2, 2, false), values.len());
    let mut states = [backend.state(SlotShape::Paged(shape))];
    let (mut segments, _) = begin(backend, &mut states, &[0..1, 0..0]);
    let (x, rotations) = (&backend.buffer(width, values), &backend.buffer(2, &[1.0, 0.0]));
    let mut out = backend.used_buffer();
    for layer in FIRST_LAYER..LAYERS {
        backend.attention(
            &mut segments,
            Attention { layer, query: x, key: x, value: x, rotations: Some(rotations), scale: 0.7 },
            &mut out,
        );
    }
    assert!(backend.values(&out, width).iter().all(|value| value.is_finite()));
    exported::<B>(&states[0], shape, 0..1)
}

#[test]
fn halves_round_to_even_and_saturate() {
    let ties = [2049.0, 2051.0, -2049.0, 1.5 / 16_777_216.0, 2.5 / 16_777_216.0, 6.102e-5];
    let values = [&ties[..], &[1e9, -1e9, 65_520.0, 65_503.0, 0.1, -3e-6]].concat();
    for device in one_device() {
        assert_eq!(cached(&mut Gpu::new(device), &values), cached(&mut crate::rig::cpu(), &values));
    }
}

#[test]
fn tokens_come_back_exactly_and_clones_are_their_own() {
    for device in one_device() {
        for shape in [shape(3, 6, false), shape(2, 8, false), shape(1, 10, true)] {
            let [first, second] = [2, 3].map(|seed| random_tokens(&mut Rng::new(seed), shape, 300));
            let (mut state, cut) =
                (Gpu::new(device).state(SlotShape::Paged(shape)), 100 * shape.token_bytes());
            assert_eq!(state.try_clone().unwrap().bytes(), 0);
            state.import_tokens(FIRST_LAYER, 0, &first[..cut]).unwrap();
            let mut clone = state.try_clone().unwrap();
            state.import_tokens(FIRST_LAYER, 100, &first[cut..]).unwrap();
            clone.import_tokens(FIRST_LAYER, 100, &second[cut..]).unwrap();
            assert!(state.bytes() >= first.len());
            for (state, expected) in [(clone, [&first[..cut], &second[cut..]].concat()), (state, first)] {
                let mut bytes = vec![0; expected.len()];
                state.export_tokens(FIRST_LAYER, 0, &mut bytes[..cut]).unwrap();
                state.export_tokens(FIRST_LAYER, 100, &mut bytes[cut..]).unwrap();
                assert!(bytes == expected, "{shape:?}");
            }
        }
    }
}
