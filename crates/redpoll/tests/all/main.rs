//! The library, through its public interface.

mod allocations;
mod determinism;
mod fixtures;
mod loading;
mod reference;
mod support;
