//! The C interface of libllama2. `include/llama2.h` documents it.
//!
//! A context pointer that may be NULL is an `Option<&Context>` here, or an `Option<Box<Context>>`
//! where it changes hands: Rust guarantees that they are passed alike.
#![allow(unsafe_code, reason = "the C boundary")]
#![allow(clippy::missing_safety_doc, reason = "the header says what each pointer must point to")]

#[path = "../../librwkv/src/boundary.rs"]
mod boundary;
mod context;

use std::{
    borrow::Cow,
    error::Error,
    ffi::{c_char, c_int},
    ptr,
};

use boundary::{Panicked, guarded, print_error};
pub use context::Context;
use context::Settings;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The ids that `llama2_tokenize`'s callers make room for besides one a character: BOS, the leading
/// space and EOS.
const SPARE_IDS: usize = 3;

/// Runs `call`, and prints its failure: this interface has no other way to give a cause.
fn attempt<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    guarded(call).map_err(print_error).ok()
}

impl From<Panicked> for Box<dyn Error> {
    fn from(panicked: Panicked) -> Self {
        panicked.to_string().into()
    }
}

fn required(ctx: Option<&Context>) -> Result<&Context> {
    Ok(ctx.ok_or("the context is NULL, as after a failed llama2_init")?)
}

/// # Safety
/// As for [`boundary::bytes`].
unsafe fn utf8<'a>(string: *const c_char, name: &str) -> Result<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    Ok(String::from_utf8_lossy(unsafe { boundary::bytes(string, name) }?))
}

/// Writes as many of `ids` as fit, and returns how many that is.
///
/// # Safety
/// `tokens` is NULL or has room for `capacity` ids.
unsafe fn store(ids: &[u32], tokens: *mut c_int, capacity: usize) -> Result<c_int> {
    let ids = &ids[..ids.len().min(capacity)];
    if tokens.is_null() && !ids.is_empty() {
        return Err("the token buffer is NULL".into());
    }
    for (index, &id) in ids.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { tokens.add(index).write_unaligned(id as c_int) };
    }
    Ok(ids.len().try_into()?)
}

/// Loads a model and its tokenizer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama2_init(model: *const c_char, tokenizer: *const c_char) -> Option<Box<Context>> {
    attempt(|| {
        // SAFETY: the header's contract.
        let (model, tokenizer) =
            unsafe { (boundary::path(model, "model path")?, boundary::path(tokenizer, "tokenizer path")?) };
        Ok(Box::new(Context::open(model, tokenizer)?))
    })
}

/// Stops a context's threads and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn llama2_free(ctx: Option<Box<Context>>) {
    attempt(|| {
        drop(ctx);
        Ok(())
    });
}

/// Ends the current text and starts another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama2_generate(
    ctx: Option<&Context>,
    prompt: *const c_char,
    max_tokens: c_int,
    temperature: f32,
    top_p: f32,
    seed: c_int,
) -> c_int {
    let start = || {
        let ctx = required(ctx)?;
        ctx.abandon();
        // SAFETY: the header's contract.
        let prompt = unsafe { utf8(prompt, "prompt") }?;
        Ok(ctx.start(&prompt, Settings { max_tokens, temperature, top_p, seed })?)
    };
    attempt(start).map_or(1, |()| 0)
}

/// Computes the next piece of the text.
#[unsafe(no_mangle)]
pub extern "C" fn llama2_get_last(ctx: Option<&Context>) -> *const c_char {
    attempt(|| Ok(required(ctx)?.next_piece()?)).flatten().unwrap_or(ptr::null())
}

/// Encodes text into a buffer whose size is only implied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama2_tokenize(
    ctx: Option<&Context>,
    text: *const c_char,
    bos: i8,
    eos: i8,
    tokens: *mut c_int,
    count: *mut c_int,
) {
    let written = attempt(|| {
        // SAFETY: the header's contract.
        let text = unsafe { utf8(text, "text") }?;
        let ids = required(ctx)?.encode(&text, bos != 0, eos != 0)?;
        let (needed, capacity) = (ids.len(), text.chars().count() + SPARE_IDS);
        if needed > capacity {
            print_error(format!("only {capacity} of the text's {needed} tokens fit: use llama2_tokenize_n"));
        }
        // SAFETY: the header's contract.
        unsafe { store(&ids, tokens, capacity) }
    });
    if !count.is_null() {
        // SAFETY: the header's contract.
        unsafe { count.write_unaligned(written.unwrap_or(0)) };
    }
}

/// Encodes text into a buffer of a given size, and returns the size that it needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama2_tokenize_n(
    ctx: Option<&Context>,
    text: *const c_char,
    bos: i8,
    eos: i8,
    tokens: *mut c_int,
    capacity: c_int,
) -> c_int {
    let encode = || {
        let capacity = capacity.try_into().map_err(|_| format!("the capacity is {capacity}"))?;
        // SAFETY: the header's contract.
        let ids = required(ctx)?.encode(&unsafe { utf8(text, "text") }?, bos != 0, eos != 0)?;
        // SAFETY: the header's contract.
        unsafe { store(&ids, tokens, capacity) }?;
        Ok(ids.len().try_into()?)
    };
    attempt(encode).unwrap_or(-1)
}
