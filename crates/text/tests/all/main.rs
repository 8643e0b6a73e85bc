//! Tokenizers, streams and chat templates, as their callers use them.

mod chat;
mod files;
mod gguf;
mod samples;
mod stream;
mod tokenizers;
mod tools;
