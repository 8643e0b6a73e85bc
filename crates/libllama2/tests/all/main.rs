//! Drives the built shared library, as its clients do.

mod checkpoint;
#[path = "../../../librwkv/tests/all/clients.rs"]
mod clients;
mod programs;
mod wrapper;
