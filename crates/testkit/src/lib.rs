//! What the test suites share.

mod prerequisites;

pub use prerequisites::{fixtures, skip};
