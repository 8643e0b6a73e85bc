//! Steady decoding allocates nothing, and memory does not grow with a prompt.
#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use redpoll::{DType, Output, Runner, Segment};
use redpoll_testkit::{LlamaSpec, Rng, RwkvSpec, Version};

use crate::support::open;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that this thread allocates during `work`.
pub fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    work();
    ALLOCATED.get() - before
}

#[test]
fn steady_decoding_allocates_nothing() {
    let rwkv = Version::ALL
        .map(|version| open(RwkvSpec { dtype: DType::Q4_0, ..RwkvSpec::new(version) }.build().file()));
    for model in rwkv.into_iter().chain([open(LlamaSpec::default().build().folder())]) {
        // With one thread, every task runs where it is counted.
        for threads in [1, 2] {
            let mut runner = Runner::new(&model, threads);
            let [mut a, mut b] = [(); 2].map(|()| model.new_state().unwrap());
            let mut decode = |token| {
                let tokens = [token];
                let [a, b] = [&mut a, &mut b].map(|state| Segment::new(state, &tokens, Output::LastLogits));
                runner.forward(&mut [a, b]).unwrap();
            };
            assert!(allocated_by(|| decode(0)) > 0);
            assert_eq!(allocated_by(|| (1..64).for_each(&mut decode)), 0, "{model:?}");
        }
    }
}

#[test]
fn a_longer_prompt_needs_no_more_memory() {
    let model = open(RwkvSpec::new(Version::V7).build().file());
    let (mut runner, mut state, tokens) =
        (Runner::new(&model, 1), model.new_state().unwrap(), Rng::new(1).tokens(5000, 256));
    runner.eval(&mut state, &tokens[..256]).unwrap();
    assert_eq!(allocated_by(|| assert!(runner.eval(&mut state, &tokens).is_ok())), 0);
}
