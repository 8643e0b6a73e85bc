//! Steady decoding allocates nothing, memory does not grow with a prompt, and a lack of it is an error.
#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr,
};

use redpoll::{DType, Model, Output, Runner, Segment};
use redpoll_testkit::{LlamaSpec, Recorded, Rng, RwkvSpec, Version};

use crate::support::{bits, open};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

thread_local! {
    /// How many more large allocations succeed before one is refused.
    static GRANTS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// More than any list of a step's tokens or a state's pages takes here.
const LARGE: usize = 4096;

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged, and an allocation may always fail.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(grants) = GRANTS.get().filter(|_| layout.size() >= LARGE) {
            GRANTS.set(grants.checked_sub(1));
            if grants == 0 {
                return ptr::null_mut();
            }
        }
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

/// Between them, they have every kind of layer but RWKV's.
fn descendants() -> [Model; 3] {
    ["gemma3", "lfm2", "qwen3.5-moe"].map(|name| open(Recorded::named(name).folder()))
}

#[test]
fn steady_decoding_allocates_nothing() {
    let rwkv = Version::ALL
        .map(|version| open(RwkvSpec { dtype: DType::Q4_0, ..RwkvSpec::new(version) }.build().file()));
    for model in rwkv.into_iter().chain([open(LlamaSpec::default().build().folder())]).chain(descendants()) {
        // With one thread, every task runs where it is counted.
        for threads in [1, 2] {
            let mut runner = Runner::new(&model, threads);
            let [mut a, mut b] = [(); 2].map(|()| model.new_state().unwrap());
            let mut decode = |token: u32| {
                let tokens = [token % 48];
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

/// An allocation that cannot fail would abort the tests.
#[test]
fn every_large_allocation_of_a_step_may_fail_and_lose_nothing() {
    let rwkv =
        [Version::V4, Version::V6, Version::V7].map(|version| open(RwkvSpec::new(version).build().file()));
    let tokens = Rng::new(2).tokens(100, 48);
    for model in rwkv.into_iter().chain(descendants()) {
        let mut start = model.new_state().unwrap();
        Runner::new(&model, 1).eval(&mut start, &[1, 2]).unwrap();
        let expected = bits(Runner::new(&model, 1).eval(&mut start.clone(), &tokens).unwrap());
        for grants in 0.. {
            // A thread's own memory is small, and is taken in its first step.
            let mut runner = Runner::new(&model, 1);
            runner.eval(&mut start.clone(), &[3]).unwrap();
            GRANTS.set(Some(grants));
            let mut fork = start.clone();
            let result = runner.eval(&mut fork, &tokens).map(drop);
            let was_refused = GRANTS.replace(None).is_none();
            assert_eq!(result.is_err(), was_refused, "{model:?}");
            let Err(error) = result else {
                assert!(grants > 5, "{model:?}");
                break;
            };
            assert!(error.to_string().contains("out of memory"), "{error}");
            assert!(bits(runner.eval(&mut fork, &tokens).unwrap()) == expected, "{model:?} after {grants}");
        }
    }
}

#[test]
fn a_window_bounds_a_state() {
    let mut recorded = Recorded::named("mistral");
    recorded.config()["max_position_embeddings"] = 100_000.into();
    let model = open(recorded.folder());
    let most = model.state_bytes(100_000);
    assert_eq!(most, model.state_bytes(500));
    let (mut runner, mut state) = (Runner::new(&model, 1), model.new_state().unwrap());
    for len in [1000, 1, 255, 256, 700] {
        runner.eval(&mut state, &vec![5; len]).unwrap();
        assert!(state.bytes() <= most);
    }
}
