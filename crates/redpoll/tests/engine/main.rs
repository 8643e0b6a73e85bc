//! The engine: its threads, its memory, its guesses and its JSON.
#![allow(dead_code, reason = "the shorthands are shared with the other suites")]

mod growth;
mod json;
mod memory;
mod options_page;
mod speculation;
#[path = "../all/support.rs"]
mod support;
#[path = "../all/text_support.rs"]
mod text_support;
mod threads;
