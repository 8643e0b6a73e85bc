//! Tokenizers, streams and chat templates, as their callers use them.

mod chat;
mod encoders;
mod files;
mod gguf;
mod library;
mod samples;
mod stream;
mod templates;
mod tokenizers;
mod tools;
