//! rwkv.cpp's C interface, in all its dialects. `include/rwkv.h` documents it.
//!
//! A `struct rwkv_context *` that may be NULL is an `Option<&Context>` here, or an
//! `Option<Box<Context>>` where it changes hands: Rust guarantees that they are passed alike.
#![allow(unsafe_code, reason = "the C boundary")]
#![allow(clippy::missing_safety_doc, reason = "the header says what each pointer must point to")]

mod boundary;
mod context;
mod error;
mod files;
mod system;

use std::{
    ffi::{c_char, c_int},
    ptr,
};

use context::Buffers;
pub use context::Context;
use error::{Errors, Failure, Result, flags};

/// `struct rwkv_init_from_file_option`.
#[repr(C)]
pub struct InitOption {
    key: c_int,
    value: *const c_char,
}

const OPTION_TARGET_FORMAT_NAME: c_int = 0;

fn errors(ctx: Option<&Context>) -> Errors<'_> {
    ctx.map_or(Errors::Global, |ctx| Errors::Context(&ctx.errors))
}

fn required(ctx: Option<&Context>) -> Result<&Context> {
    ctx.ok_or_else(|| Failure::argument("the context is NULL"))
}

/// Loads a model. Newer callers pass a third argument, the layers for a GPU; older ones leave
/// garbage in its place, so it cannot be read, and `REDPOLL_GPU_LAYERS` stands in for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_init_from_file(path: *const c_char, threads: u32) -> Option<Box<Context>> {
    // SAFETY: the header's contract.
    unsafe { rwkv_init_from_file_ex(path, threads, ptr::null(), 0) }
}

/// Loads a model, perhaps quantizing it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_init_from_file_ex(
    path: *const c_char,
    threads: u32,
    options: *const InitOption,
    option_count: usize,
) -> Option<Box<Context>> {
    Errors::Global.attempt(|| {
        // SAFETY: the header's contract.
        let path = unsafe { boundary::path(path, "model path") }.map_err(Failure::argument)?;
        let bad_option = |message| Failure::new(flags::ARGS | flags::DATA_TYPE, message);
        let mut target = None;
        for index in 0..if options.is_null() { 0 } else { option_count } {
            // SAFETY: the header's contract.
            let InitOption { key, value } = unsafe { options.add(index).read_unaligned() };
            if key != OPTION_TARGET_FORMAT_NAME {
                return Err(bad_option(format!("option {index} has the unknown key {key}")));
            }
            // SAFETY: the header's contract.
            let name = unsafe { boundary::bytes(value, "format name") }.map_err(bad_option)?;
            target = Some(files::quantized_type(name)?);
        }
        Context::new(files::load(path, threads as usize, target)?, threads as usize, Errors::Global)
    })
}

/// Makes another context on the same weights.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_clone_context(ctx: Option<&Context>, threads: u32) -> Option<Box<Context>> {
    Errors::Global.attempt(|| Context::new(required(ctx)?.model(), threads as usize, errors(ctx)))
}

/// Stops a context's threads and frees it. The weights go with their last context.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_free(ctx: Option<Box<Context>>) {
    let _: Result<()> = boundary::guarded(|| {
        drop(ctx);
        Ok(())
    });
}

/// Moves a context's last layers to a GPU. It succeeds without one: clients take `false` for a fatal error.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_gpu_offload_layers(ctx: Option<&Context>, layers: u32) -> bool {
    errors(ctx).attempt(|| required(ctx)?.offload(layers as usize)).is_some()
}

/// Reads one token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_eval(
    ctx: Option<&Context>,
    token: u32,
    state_in: *const f32,
    state_out: *mut f32,
    logits_out: *mut f32,
) -> bool {
    // SAFETY: the header's contract.
    unsafe { rwkv_eval_sequence(ctx, &token, 1, state_in, state_out, logits_out) }
}

/// Reads any number of tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_eval_sequence(
    ctx: Option<&Context>,
    tokens: *const u32,
    len: usize,
    state_in: *const f32,
    state_out: *mut f32,
    logits_out: *mut f32,
) -> bool {
    // SAFETY: the header's contract.
    unsafe { rwkv_eval_sequence_in_chunks(ctx, tokens, len, usize::MAX, state_in, state_out, logits_out) }
}

/// Reads any number of tokens. The engine cuts them up itself, and no result depends on where.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_eval_sequence_in_chunks(
    ctx: Option<&Context>,
    tokens: *const u32,
    len: usize,
    chunk_size: usize,
    state_in: *const f32,
    state_out: *mut f32,
    logits_out: *mut f32,
) -> bool {
    let eval = || match required(ctx)? {
        _ if len == 0 => Err(Failure::argument("the sequence length is 0")),
        _ if chunk_size == 0 => Err(Failure::argument("the chunk size is 0")),
        // rwkv.cpp's way to build a graph ahead of time. There is none here.
        _ if tokens.is_null() => Ok(()),
        _ if len > isize::MAX as usize / size_of::<u32>() => {
            Err(Failure::argument(format!("no array has {len} tokens")))
        }
        // SAFETY: the header's contract.
        ctx => unsafe { ctx.eval(tokens, len, Buffers { state_in, state_out, logits_out }) },
    };
    errors(ctx).attempt(eval).is_some()
}

/// Writes the state that a NULL `state_in` stands for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_init_state(ctx: Option<&Context>, state: *mut f32) {
    // Not an `attempt`, which would clear an error that the client has yet to read.
    // SAFETY: the header's contract.
    let _ = boundary::guarded(|| unsafe { required(ctx)?.init_state(state) });
}

/// Defines functions that give a number about a context, and 0 for NULL.
macro_rules! getters {
    ($($(#[$doc:meta])* $name:ident -> $result:ty = $get:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(ctx: Option<&Context>) -> $result {
            ctx.map_or(0, $get)
        }
    )*};
}

getters! {
    /// Tokens in the vocabulary.
    rwkv_get_n_vocab -> usize = |ctx| ctx.info.vocab_size;
    /// Channels of the hidden state.
    rwkv_get_n_embed -> usize = |ctx| ctx.info.width;
    /// Number of layers.
    rwkv_get_n_layer -> usize = |ctx| ctx.info.layers;
    /// Floats in a state.
    rwkv_get_state_len -> usize = Context::state_len;
    /// Floats in the logits.
    rwkv_get_logits_len -> usize = |ctx| ctx.info.vocab_size;
    /// The older name of [`rwkv_get_state_len`].
    rwkv_get_state_buffer_element_count -> u32 = |ctx| ctx.state_len() as u32;
    /// The older name of [`rwkv_get_logits_len`].
    rwkv_get_logits_buffer_element_count -> u32 = |ctx| ctx.info.vocab_size as u32;
    /// RWKV's generation.
    rwkv_get_arch_version_major -> u32 = |ctx| ctx.version()[0];
    /// 1 or 2 for RWKV-5, and otherwise 0.
    rwkv_get_arch_version_minor -> u32 = |ctx| ctx.version()[1];
}

/// Sets whether errors go to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_set_print_errors(ctx: Option<&Context>, print_errors: bool) {
    errors(ctx).set_prints(print_errors);
}

/// Whether errors go to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_get_print_errors(ctx: Option<&Context>) -> bool {
    errors(ctx).prints()
}

/// Reads and clears the last error.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_get_last_error(ctx: Option<&Context>) -> u32 {
    errors(ctx).take()
}

/// Writes a quantized ggmf file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rwkv_quantize_model_file(
    input: *const c_char,
    output: *const c_char,
    format_name: *const c_char,
) -> bool {
    let quantize = || {
        // SAFETY: the header's contract.
        let (input, output, name) = unsafe {
            (
                boundary::path(input, "input path").map_err(Failure::argument)?,
                boundary::path(output, "output path").map_err(Failure::argument)?,
                boundary::bytes(format_name, "format name").map_err(Failure::argument)?,
            )
        };
        files::quantize(input, output, files::quantized_type(name)?)
    };
    Errors::Global.attempt(quantize).is_some()
}

/// The CPU's features and this library's version.
#[unsafe(no_mangle)]
pub extern "C" fn rwkv_get_system_info_string() -> *const c_char {
    system::info().as_ptr()
}
