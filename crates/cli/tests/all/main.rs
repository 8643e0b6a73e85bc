//! The real binary.

mod bench;
mod convert;
#[cfg(feature = "gpu")]
mod gpu;
mod lines;
mod run;
mod schema;
mod support;
