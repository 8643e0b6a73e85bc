//! `redpoll._native`, under the Python package in `bindings/python`. `_native.pyi` there has its types.
//!
//! The one library is also the `redpoll` command and librwkv, so the wheel holds the engine once.
//!
//! Every lock here is taken with the interpreter lock released. A thread that holds one may therefore
//! take the interpreter lock, to run signal handlers.

mod arguments;
mod compat;
mod conversation;
mod error;
mod model;
mod server;
mod state;
mod stream;
mod tokenizer;
mod waiting;

use pyo3::prelude::*;
// Linking it exports its C functions.
use rwkv as _;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        compat::{Sampler, layer_count},
        conversation::Conversation,
        model::Model,
        server::Server,
        state::State,
        stream::Stream,
        tokenizer::Tokenizer,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `redpoll` command, and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| redpoll_cli::main(args))
    }
}
