//! Damaged files are read or refused: never a panic, and never more memory than their size explains.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
    path::Path,
};

use redpoll_formats::{Checkpoint, Metadata};
use redpoll_testkit::{Llama, LlamaSpec, Rng, RopeScaling, Version};

use crate::{files::*, gguf::written, rwkv::web_rwkv};

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

struct Watched;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller's guarantees are the ones that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn tiny_llama() -> Llama {
    let spec =
        LlamaSpec { vocab: 3, width: 4, hidden: 2, layers: 1, heads: 2, kv_heads: 1, ..LlamaSpec::default() };
    LlamaSpec {
        head_size: 2,
        context: 4,
        rope_scaling: Some(RopeScaling::Linear(2.0)),
        tokenizer: false,
        ..spec
    }
    .build()
}

/// Sound files, each under the name of the fuzz target that it seeds.
fn specimens() -> Vec<(&'static str, Vec<u8>)> {
    let (v5, v6, v7, llama) =
        (tiny_rwkv(Version::V5_2), tiny_rwkv(Version::V6), tiny_rwkv(Version::V7), tiny_llama());
    let tokens = Metadata::from([("tokenizer.ggml.tokens".to_owned(), vec!["a".to_owned(); 3].into())]);
    vec![
        ("ggmf", fs::read(v5.file()).unwrap()),
        ("ggmf", fs::read(v7.file()).unwrap()),
        ("gguf", written(&open_rwkv(&v6), &tokens)),
        ("gguf", written(&open_rwkv(&v7), &tokens)),
        ("gguf", written(&Checkpoint::open(llama.folder().path()).unwrap(), &tokens)),
        ("llama2c", llama2c(&llama, 0, 0)),
        ("llama2c", llama2c(&llama, 1, 0)),
        ("llama2c", llama2c(&llama, 2, 4)),
        ("pytorch", Torch::of(&blinkdl(&v7)).bytes()),
        ("safetensors", safetensors(&web_rwkv(&blinkdl(&v6)))),
    ]
}

/// Whether `bytes` open. If they do, every tensor is read too.
fn survives(bytes: Vec<u8>) -> bool {
    let limit = 16 * bytes.len() + (64 << 10);
    LARGEST_ALLOCATION.set(0);
    let result = Checkpoint::from_bytes(bytes);
    match &result {
        Ok(checkpoint) => checkpoint.tensors.values().for_each(|tensor| drop(tensor.bytes())),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error}"),
    }
    assert!(LARGEST_ALLOCATION.get() <= limit, "{} bytes at once", LARGEST_ALLOCATION.get());
    result.is_ok()
}

#[test]
fn a_cut_file_never_passes_for_whole() {
    let mut rng = Rng::new(1);
    for (format, file) in specimens() {
        let whole = Checkpoint::from_bytes(file.clone()).unwrap().tensors.len();
        // GGUF ends in up to 31 bytes of padding.
        let end = file.len() - if format == "gguf" { 31 } else { 0 };
        for len in (0..64).chain(end - 16..end).chain((0..200).map(|_| rng.below(end))) {
            // ggmf has no count of its tensors; the engine finds which are missing.
            if survives(file[..len].to_vec()) {
                let left = Checkpoint::from_bytes(file[..len].to_vec()).unwrap().tensors.len();
                assert!(format == "ggmf" && left < whole, "{format} cut at {len}");
            }
        }
    }
}

#[test]
fn extreme_fields_are_survived() {
    let mut rng = Rng::new(2);
    for (_, file) in specimens() {
        let header = (0..64).step_by(4).chain([37]);
        for at in header.chain((0..60).map(|_| rng.below(file.len() - 4))) {
            for word in [0, u32::MAX, i32::MAX as u32, 1 << 31] {
                survives(patched(&file, at, word));
            }
        }
    }
}

#[test]
fn flipped_bits_are_survived() {
    let mut rng = Rng::new(3);
    for (format, file) in specimens() {
        let mut flipped = || {
            let mut file = file.clone();
            for _ in 0..=rng.below(3) {
                let at = rng.below(file.len());
                file[at] ^= 1 << rng.below(8);
            }
            file
        };
        let opened = (0..300).filter(|_| survives(flipped())).count();
        assert!((1..300).contains(&opened), "{format}: {opened} of 300 opened");
    }
}

#[test]
#[ignore = "writes the fuzzers' first inputs into .fuzz/corpus"]
fn seed_the_fuzzers() {
    let config = fs::read(tiny_llama().folder().path().join("config.json")).unwrap();
    let pickle = Torch::of(&blinkdl(&tiny_rwkv(Version::V7))).pickle();
    for (index, (target, bytes)) in
        specimens().into_iter().chain([("config", config), ("pickle", pickle)]).enumerate()
    {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.fuzz/corpus").join(target);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("specimen-{index}")), bytes).unwrap();
    }
}
