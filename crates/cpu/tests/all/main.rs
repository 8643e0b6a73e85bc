//! Every operator on every instruction set, against plain `f64` references.
//!
//! `REDPOLL_TEST_ISA=avx512,avx512-vnni` tests those sets, and fails if the CPU lacks one. This binary
//! also runs on emulators that are a hundred times slower, so its cases are awkward but small.

mod attention;
mod hybrids;
mod linear;
mod pool;
mod recurrences;
mod rig;
mod rotated;
mod rows;
mod sparse;
mod steps;
mod weights;
