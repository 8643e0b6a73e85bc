//! A child process, which has a device's handles but not its driver's threads.
#![allow(unsafe_code, reason = "the C library's calls for processes")]

use std::panic::{AssertUnwindSafe, catch_unwind};

use redpoll_core::{
    DType,
    backend::{Backend, Memory, SlotShape},
};
use redpoll_gpu::{Device, DeviceOptions, Gpu, State, adapters};
use redpoll_testkit::Rng;

use crate::{
    recurrences::{random_flat, shape},
    rig::{Subject, private},
    weights::Stored,
};

#[test]
fn a_child_gets_errors_and_can_drop_everything() {
    let Some(device) = private(DeviceOptions::default()) else { return };
    let (mut gpu, rng, shape) = (Gpu::new(&device), &mut Rng::new(1), shape(Memory::Sums, 1, 8));
    let (mut state, mut flat) = (gpu.state(SlotShape::Fixed(shape)), random_flat(rng, shape));
    let stored = Stored::random(rng, DType::F32, 2, 2);
    let (matrix, vector, x) = (stored.upload(&mut gpu), gpu.vector(&[1.0]).unwrap(), gpu.buffer(1, &[3.0]));
    assert_eq!(gpu.values(&x, 1), [3.0]);

    // SAFETY: the child takes no lock that another thread could hold, and leaves through `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer, which turns a hang into a failure.
        unsafe { libc::alarm(30) };
        let outcome = catch_unwind(AssertUnwindSafe(move || {
            let errors = [
                gpu.begin(&mut []).err(),
                gpu.read(&x, &mut [0.0]).err(),
                gpu.finish().err(),
                gpu.vector(&[1.0]).err(),
                stored.try_upload(&mut gpu).err(),
                state.import_flat(&flat).err(),
                state.export_flat(&mut flat).err(),
                state.try_clone().err(),
                State::new(&device, &[SlotShape::Fixed(shape)], 0).err(),
                device.measure_bandwidth().err(),
                Device::open(None, true).err(),
            ];
            drop((gpu, state, matrix, vector, x, device));
            adapters().is_empty()
                && errors.into_iter().all(|error| error.is_some_and(|error| error.message.contains("fork")))
        }));
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!outcome.unwrap_or(false))) };
    }
    let mut status = -1;
    // SAFETY: `status` is a live integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
    assert_eq!(gpu.values(&x, 1), [3.0]);
}
