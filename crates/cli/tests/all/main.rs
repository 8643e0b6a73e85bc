//! The real binary.

mod bench;
mod convert;
mod lines;
mod run;
mod schema;
mod support;
