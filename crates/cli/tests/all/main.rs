//! The real binary.

mod bench;
mod convert;
mod encoders;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(unix)]
mod limits;
mod lines;
#[cfg(feature = "manuals")]
mod manuals;
mod resume;
mod run;
mod schema;
mod store;
mod support;
