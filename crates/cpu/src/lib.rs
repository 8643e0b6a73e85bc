//! The CPU back end: vector kernels chosen at run time, and the threads that run them.
#![allow(unsafe_code, reason = "intrinsics, and tasks that write disjoint parts of one buffer")]
#![allow(clippy::needless_range_loop, reason = "register tiles are arrays indexed by constant loops")]

#[macro_use]
mod isa;
#[macro_use]
mod heads;

mod attention;
mod backend;
mod buffer;
mod convolution;
mod delta;
mod encoder;
mod experts;
mod limits;
mod math;
mod matmul;
mod memory;
mod norm;
mod observer;
mod os;
mod pool;
mod sizer;
mod state;
mod wkv;

pub use attention::rotations;
pub use backend::Cpu;
pub use buffer::Buffer;
pub use encoder::BothWays;
pub use isa::Isa;
pub use limits::{Limits, Tally};
pub use matmul::Matrix;
pub use observer::Observed;
pub use os::default_threads;
pub use pool::Pool;
pub use sizer::{Extent, Sizer};
pub use state::State;
