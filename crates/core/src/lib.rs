//! What every other crate agrees on: the weight types and the operators of a back end.
#![forbid(unsafe_code)]

pub mod backend;
pub mod blocks;
mod dtype;
pub mod quantize;

pub use dtype::{DType, UnknownDType};
