//! The library, through its public interface.

mod allocations;
mod calibration;
mod conversations;
mod determinism;
mod embeddings;
mod fixtures;
mod generation;
mod language;
mod loading;
#[cfg(feature = "gpu")]
mod offloading;
mod reference;
mod schemas;
mod serving;
mod streams;
mod support;
mod text_support;
mod tools;
mod transcripts;
mod validator;
