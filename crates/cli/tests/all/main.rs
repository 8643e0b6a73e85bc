//! The real binary.

mod convert;
mod lines;
mod run;
mod support;
