//! Drives the built shared library, as its clients do.

mod bad_input;
mod clients;
mod evaluating;
mod library;
mod programs;
mod quantizing;
