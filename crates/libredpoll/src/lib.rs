//! The text-level C interface of Redpoll. `include/redpoll.h` documents it.
//!
//! A pointer that may be NULL is an `Option<&T>` here, or an `Option<Box<T>>` where it changes hands:
//! Rust guarantees that they are passed alike.
#![allow(unsafe_code, reason = "the C boundary")]

mod arguments;
#[path = "../../librwkv/src/boundary.rs"]
#[allow(dead_code, reason = "this library never prints")]
mod boundary;
mod buffer;
mod conversation;
mod error;
mod model;
mod state;
mod stream;
mod tokenizer;
mod vectors;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn redpoll_abi_version() -> u32 {
    2
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
