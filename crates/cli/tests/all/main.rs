//! The real binary.

mod run;
mod support;
