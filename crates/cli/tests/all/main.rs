//! The real binary.

mod lines;
mod run;
mod support;
