//! The library, through its public interface.

mod allocations;
mod conversations;
mod determinism;
mod embeddings;
mod fixtures;
mod generation;
mod loading;
mod reference;
mod streams;
mod support;
mod text_support;
