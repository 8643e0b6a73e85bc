//! The token shift, the three recurrences, and the state that they keep.

use redpoll_core::backend::{
    Decay, FixedShape, Memory, Segment, Shifted, SlotShape, Sublayer, Wkv4, Wkv6, Wkv7,
};
use redpoll_gpu::{DeviceOptions, Gpu, State};
use redpoll_testkit::Rng;

use crate::rig::{
    FIRST_LAYER, LAYERS, Subject, begin, devices, is_exhaustive, one_device, private, with_features,
};

/// For each step, the tokens of each sequence.
type Steps<'a> = &'a [&'a [usize]];

const MIXED: Steps<'_> = &[&[3, 1, 5], &[1, 0, 1], &[2, 2, 0]];

pub fn shape(memory: Memory, heads: usize, size: usize) -> FixedShape {
    FixedShape::rwkv(heads * size, heads, memory)
}

pub fn random_flat(rng: &mut Rng, shape: FixedShape) -> Vec<f32> {
    // Positive, as RWKV-4's denominators must be.
    rng.uniforms((LAYERS - FIRST_LAYER) * shape.flat_len(), 0.1, 1.0)
}

/// Runs the recurrence of `shape` on random operands. `variant` chooses between its forms.
fn recur<B: Subject>(
    backend: &mut B,
    rng: &mut Rng,
    segments: &mut [Segment<'_, B>],
    (shape, layer, variant): (FixedShape, usize, bool),
) -> Vec<f32> {
    let (rows, width, mut out) = (segments.last().unwrap().rows.end, shape.width, backend.used_buffer());
    let [receptance, key, value, first] = &[(); 4].map(|()| backend.normals(rng, rows, width));
    let [decay, rate, share] =
        &[(); 3].map(|()| backend.buffer(width, &rng.uniforms(rows * width, 0.5, 1.0)));
    let [bonus, removal, replacement] = &[(); 3].map(|()| backend.uniforms(rng, width, 0.2..1.0));
    let (log_decay, norm) =
        (&backend.uniforms(rng, width, -3.0..0.0), &backend.random_norm(rng, width, true));
    match shape.memory {
        Memory::Sums => {
            // Keys of this size overflow a plain exponential.
            let key = if variant { &backend.buffer(width, &rng.normals(rows * width, 60.0)) } else { key };
            backend.wkv4(segments, Wkv4 { layer, key, value, decay: log_decay, bonus }, &mut out);
        }
        Memory::KeyByValue => {
            let decay = if variant { Decay::Fixed(removal) } else { Decay::PerToken(decay) };
            backend.wkv6(segments, Wkv6 { layer, receptance, key, value, decay, bonus, norm }, &mut out);
        }
        Memory::ValueByKey => {
            let first_value = variant.then_some([first, share]);
            let op = Wkv7 {
                layer,
                receptance,
                decay,
                key,
                value,
                rate,
                first_value,
                removal,
                replacement,
                bonus,
                norm,
            };
            backend.wkv7(segments, op, &mut out);
        }
    }
    backend.values(&out, rows * width)
}

/// Every output of some steps, and then the states.
pub fn history<B: Subject>(backend: &mut B, shape: FixedShape, steps: Steps<'_>) -> Vec<f32> {
    let (rng, mut seen) = (&mut Rng::new(1), Vec::new());
    let mut flat = random_flat(rng, shape);
    let mut states: Vec<_> = steps[0].iter().map(|_| backend.state(SlotShape::Fixed(shape))).collect();
    for state in &mut states {
        flat.rotate_left(7);
        B::import_flat(state, &flat);
    }
    for (step, lengths) in steps.iter().enumerate() {
        let positions: Vec<_> = lengths.iter().map(|&len| 0..len).collect();
        let (mut segments, rows) = begin(backend, &mut states, &positions);
        for layer in FIRST_LAYER..LAYERS {
            let sublayer = [Sublayer::TimeMix, Sublayer::ChannelMix][step % 2];
            let (x, norm) =
                (backend.normals(rng, rows, shape.width), backend.random_norm(rng, shape.width, true));
            let mut shifted = Shifted { current: backend.used_buffer(), previous: backend.used_buffer() };
            backend.norm_shift(&mut segments, (layer, sublayer), &x, &norm, &mut shifted);
            seen.extend(recur(backend, rng, &mut segments, (shape, layer, layer == FIRST_LAYER)));
            seen.extend(
                [shifted.current, shifted.previous]
                    .iter()
                    .flat_map(|x| backend.values(x, rows * shape.width)),
            );
        }
    }
    for state in &states {
        B::export_flat(state, &mut flat);
        seen.extend(&flat);
    }
    seen
}

#[test]
fn rwkv4_over_several_sequences() {
    for width in [5, 263] {
        agree!(devices(), width, 1e-4, |backend| history(backend, shape(Memory::Sums, 1, width), MIXED));
    }
}

fn check_heads(memory: Memory) {
    let (device, plain) = (with_features(true), with_features(false));
    for (heads, size) in [(3, 7), (2, 64)] {
        let case = shape(memory, heads, size);
        agree!(device, size, 1e-4, |backend| history(backend, case, MIXED));
        if size == 7 || is_exhaustive() {
            agree!(plain, format!("{size}, plain"), 1e-4, |backend| history(backend, case, MIXED));
        }
    }
    // More tokens than one dispatch takes.
    agree!(device, "a prompt", 1e-4, |backend| history(backend, shape(memory, 2, 7), &[&[160, 2]]));
    // Too large for registers, and with more channels than threads.
    agree!(device, 261, 1e-4, |backend| history(backend, shape(memory, 2, 261), &[&[3]]));
}

#[test]
fn rwkv6_over_several_sequences() {
    check_heads(Memory::KeyByValue);
}

#[test]
fn rwkv7_over_several_sequences() {
    check_heads(Memory::ValueByKey);
}

#[test]
fn a_large_head_outlasts_mesas_limit_on_loops() {
    // Mesa ends loops after 65,535 iterations. These are 32 tokens of the one, and 249 of the other.
    let (size, tokens) = if is_exhaustive() { (1024, 33) } else { (261, 250) };
    let (device, case) = (with_features(true), shape(Memory::ValueByKey, 1, size));
    agree!(device, size, 1e-4, |backend| history(backend, case, &[&[tokens]]));
    for device in one_device() {
        let error =
            State::new(device, &[SlotShape::Fixed(shape(Memory::ValueByKey, 1, 1025))], 0).err().unwrap();
        assert!(error.message.contains("at most 1024") && !error.out_of_memory, "{error}");
    }
}

#[test]
fn rwkv4_starts_from_its_empty_state() {
    let shape = shape(Memory::Sums, 1, 8);
    agree!(one_device(), "empty", 1e-5, |backend| {
        let mut states = [backend.state(SlotShape::Fixed(shape))];
        start_empty(backend, &mut states[0]);
        let (mut segments, _) = begin(backend, &mut states, &[0..3, 0..0]);
        recur(backend, &mut Rng::new(2), &mut segments, (shape, FIRST_LAYER, false))
    });

    fn start_empty<B: Subject>(_: &B, state: &mut B::State) {
        B::import_flat(state, &[&[0.0; 32][..], &[-1e30; 8]].concat().repeat(LAYERS - FIRST_LAYER));
    }
}

#[test]
fn a_batch_whose_states_fill_several_buffers() {
    let shape = shape(Memory::Sums, 1, 40);
    let device =
        private(DeviceOptions { binding: Some(2 * 4 * shape.flat_len() as u64), ..Default::default() });
    agree!(device, "five", 1e-4, |backend| history(backend, shape, &[&[1, 2, 1, 3, 1], &[1, 0, 2, 1, 1]]));
}

#[test]
fn states_come_back_exactly_and_clones_are_their_own() {
    for device in one_device() {
        for memory in [Memory::Sums, Memory::KeyByValue, Memory::ValueByKey] {
            for shape in [shape(memory, 3, 5), shape(memory, 2, 8)] {
                let [first, second] = [3, 4].map(|seed| random_flat(&mut Rng::new(seed), shape));
                let mut state = Gpu::new(device).state(SlotShape::Fixed(shape));
                state.import_flat(&first).unwrap();
                let clone = state.try_clone().unwrap();
                state.import_flat(&second).unwrap();
                assert!(state.bytes() >= 4 * first.len() && state.bytes() == clone.bytes());
                for (state, expected) in [(clone, first), (state, second)] {
                    let mut flat = vec![0.0; expected.len()];
                    state.export_flat(&mut flat).unwrap();
                    assert_eq!(flat, expected, "{shape:?}");
                }
            }
        }
    }
}
