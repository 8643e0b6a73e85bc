//! Opening, sharing, filling and losing a device.

use std::{iter, thread};

use redpoll_core::{
    DType,
    backend::{Backend, Input, Linear, Memory, Segment, Shifted, SlotShape, Sublayer},
};
use redpoll_gpu::{Device, DeviceOptions, Gpu, State};
use redpoll_testkit::Rng;

use crate::{
    attention,
    linear::product,
    recurrences::{history, random_flat, shape},
    rig::{FIRST_LAYER, Subject, adapter, assert_close, begin, cpu, one_device, private},
    weights::Stored,
};

#[test]
fn an_adapter_is_opened_once() {
    let Some(name) = adapter() else { return };
    let [first, second] =
        [name.to_uppercase(), name.clone()].map(|name| Device::open(Some(&name), true).unwrap().unwrap());
    assert!(first.same(&second) && first.info().name == name && !first.same(&one_device()[0]));
    assert!(Device::open(None, false).unwrap().is_none_or(|device| !device.info().is_software));
    assert!(Device::open(Some("no such card"), true).err().unwrap().message.contains(&name));

    first.lose();
    let reopened = Device::open(Some(&name), true).unwrap().unwrap();
    assert!(!reopened.same(&first));
    let bandwidth = reopened.measure_bandwidth().unwrap();
    assert!(bandwidth.is_finite() && bandwidth > 0.0 && reopened.allocated_bytes() == 0);
}

#[test]
fn a_steady_step_is_one_submission_and_creates_nothing() {
    let Some(device) = private(DeviceOptions::default()) else { return };
    let (mut gpu, rng, shape) = (Gpu::new(&device), &mut Rng::new(1), shape(Memory::Sums, 1, 32));
    // This starts a slab with room for the next two.
    let _first = Stored::random(rng, DType::F16, 256, 32).upload(&mut gpu);
    let [a, b] = [(); 2].map(|()| Stored::random(rng, DType::F16, 8, 32).upload(&mut gpu));
    let (norm, share) = (gpu.random_norm(rng, 32, true), gpu.uniforms(rng, 32, 0.0..1.0));
    let mut states: Vec<_> = (0..4).map(|_| gpu.state(SlotShape::Fixed(shape))).collect();
    states.iter_mut().for_each(|state| state.import_flat(&random_flat(rng, shape)).unwrap());
    let ([mut x, mut y, mut z], mut shifted) = (<[_; 3]>::default(), Shifted::default());
    let mut step = |seed| {
        let (mut segments, rows) = begin(&mut gpu, &mut states, &[0..1, 0..1, 0..1, 0..1]);
        gpu.write(&Rng::new(seed).normals(rows * 32, 1.0), 32, &mut x);
        gpu.norm_shift(&mut segments, (FIRST_LAYER, Sublayer::TimeMix), &x, &norm, &mut shifted);
        gpu.linear(&mut [
            Linear::store(&a, shifted.mix(&share), &mut y),
            Linear::store(&b, Input::Plain(&x), &mut z),
        ]);
        gpu.values(&z, rows * 8)
    };
    let (first, before) = (step(1), device.counts());
    assert_ne!(step(2), first);
    assert_eq!(step(1), first);
    let after = device.counts();
    assert_eq!((after.buffers, after.pipelines), (before.buffers, before.pipelines));
    assert_eq!(after.submissions - before.submissions, 2);
    assert_eq!(after.steps_encoded_ahead - before.steps_encoded_ahead, 2);
    // The shift of all four sequences, the inputs, and both products.
    assert_eq!(after.dispatches - before.dispatches, 2 * 3);
}

#[test]
fn running_out_of_memory_is_an_error_that_leaves_the_device_usable() {
    const BUDGET: u64 = 1 << 20;
    let Some(device) = private(DeviceOptions { memory: Some(BUDGET), ..Default::default() }) else { return };
    let (mut gpu, stored) = (Gpu::new(&device), Stored::random(&mut Rng::new(2), DType::F32, 100, 256));
    let matrices: Vec<_> = iter::from_fn(|| stored.try_upload(&mut gpu).ok()).collect();
    assert_eq!(matrices.len(), 10);
    let big = SlotShape::Fixed(shape(Memory::KeyByValue, 4, 64));
    let mut cache = gpu.state(SlotShape::Paged(attention::shape(4, 64, false)));
    let (mut out, zeros) = (Default::default(), vec![0.0; 1 << 16]);
    gpu.write(&zeros, 256, &mut out);
    let errors = [
        gpu.read(&out, &mut zeros.clone()).err(),
        stored.try_upload(&mut gpu).err(),
        gpu.vector(&zeros).err(),
        State::new(&device, &[big; 3], 0).err(),
        device.reserve(1 << 16).err(),
        gpu.begin(&mut [Segment { state: &mut cache, position: 0, rows: 0..1 }]).err(),
    ];
    for (index, error) in errors.into_iter().enumerate() {
        assert!(error.is_some_and(|error| error.out_of_memory), "call {index}");
    }
    assert!(device.allocated_bytes() <= BUDGET);

    drop(matrices);
    gpu.begin(&mut [Segment { state: &mut cache, position: 0, rows: 0..1 }]).unwrap();
    let (matrix, on_cpu) = (stored.upload(&mut gpu), stored.upload(&mut cpu()));
    assert_close(
        "after",
        3e-5,
        &product(&mut cpu(), &stored, &on_cpu, 1),
        &product(&mut gpu, &stored, &matrix, 1),
    );
    drop((gpu, matrix, cache, out));
    assert_eq!(device.allocated_bytes(), 0);
}

#[test]
fn dropped_states_give_their_memory_back() {
    let Some(device) = private(DeviceOptions::default()) else { return };
    let shape = shape(Memory::KeyByValue, 2, 16);
    let (mut state, flat) =
        (Gpu::new(&device).state(SlotShape::Fixed(shape)), random_flat(&mut Rng::new(3), shape));
    state.import_flat(&flat).unwrap();
    let clones: Vec<_> = (0..20).map(|_| state.try_clone().unwrap()).collect();
    assert!((21 * state.bytes()..27 * state.bytes()).contains(&(device.allocated_bytes() as usize)));
    drop(clones);
    assert!(device.allocated_bytes() as usize <= 2 * state.bytes());
    let mut kept = vec![0.0; flat.len()];
    state.export_flat(&mut kept).unwrap();
    assert_eq!(kept, flat);
}

#[test]
fn a_lost_device_fails_every_call() {
    let Some(device) = private(DeviceOptions::default()) else { return };
    let (mut gpu, shape) = (Gpu::new(&device), shape(Memory::Sums, 1, 8));
    let (mut state, mut flat) = (gpu.state(SlotShape::Fixed(shape)), random_flat(&mut Rng::new(4), shape));
    let (x, mut y) = (gpu.buffer(2, &[1.0, 2.0]), Default::default());
    assert_eq!(gpu.values(&x, 2), [1.0, 2.0]);
    device.lose();
    gpu.gather(&x, &[0], &mut y);
    let errors = [
        gpu.read(&y, &mut [0.0; 2]).err(),
        gpu.read(&x, &mut [0.0; 2]).err(),
        gpu.finish().err(),
        gpu.begin(&mut []).err(),
        gpu.vector(&[1.0]).err(),
        Stored::random(&mut Rng::new(4), DType::F32, 1, 1).try_upload(&mut gpu).err(),
        state.import_flat(&flat).err(),
        state.export_flat(&mut flat).err(),
        state.try_clone().err(),
        device.measure_bandwidth().err(),
    ];
    for (index, error) in errors.into_iter().enumerate() {
        let error = error.unwrap_or_else(|| panic!("call {index} succeeded"));
        assert!(error.message.contains("lost") && !error.out_of_memory, "call {index}: {error}");
    }
}

#[test]
fn losing_a_device_ends_the_threads_that_use_it() {
    let Some(device) = private(DeviceOptions::default()) else { return };
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let (mut gpu, mut x) = (Gpu::new(&device), Default::default());
                let error = (0..).find_map(|round| {
                    let (values, mut back) = ([round as f32; 64], [0.0; 64]);
                    gpu.write(&values, 8, &mut x);
                    gpu.read(&x, &mut back).map(|()| assert_eq!(back, values)).err()
                });
                assert!(error.as_ref().unwrap().message.contains("lost"), "{error:?}");
            });
        }
        while device.counts().submissions < 30 {
            thread::yield_now();
        }
        device.lose();
    });
}

#[test]
fn threads_share_matrices_while_states_come_and_go() {
    for device in one_device() {
        let (stored, shape) =
            (Stored::random(&mut Rng::new(5), DType::Q4_0, 33, 64), shape(Memory::ValueByKey, 3, 7));
        let (matrix, on_cpu) = (stored.upload(&mut Gpu::new(device)), stored.upload(&mut cpu()));
        let work = |tokens| {
            let (mut gpu, steps) = (Gpu::new(device), [&[tokens, 1][..], &[1, 1]]);
            let expected =
                (product(&mut cpu(), &stored, &on_cpu, tokens), history(&mut cpu(), shape, &steps));
            for _ in 0..4 {
                assert_close("product", 3e-5, &expected.0, &product(&mut gpu, &stored, &matrix, tokens));
                assert_close("history", 1e-4, &expected.1, &history(&mut gpu, shape, &steps));
            }
        };
        thread::scope(|scope| (1..=4).for_each(|tokens| drop(scope.spawn(move || work(tokens)))));
    }
}

#[test]
fn an_abandoned_step_never_runs() {
    for device in one_device() {
        let mut gpu = Gpu::new(device);
        let mut x = gpu.buffer(1, &[1.0]);
        gpu.finish().unwrap();
        gpu.begin(&mut []).unwrap();
        gpu.write(&[2.0], 1, &mut x);
        gpu.begin(&mut []).unwrap();
        assert_eq!(gpu.values(&x, 1), [1.0]);
    }
}
