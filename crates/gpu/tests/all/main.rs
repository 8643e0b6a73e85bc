//! Every operator of the GPU back end against the CPU's, and what a device does under strain.
//!
//! They run on the best adapter, which may be a software one. `REDPOLL_GPU=software` insists on that.
//! Compiling for one is slow, so there they take each weight type, each kernel and each fallback, but
//! not every combination of those, unless `REDPOLL_TEST_GPU=all`.

#[macro_use]
mod rig;

mod attention;
mod device;
#[cfg(unix)]
mod fork;
mod hybrids;
mod linear;
mod recurrences;
mod rows;
mod weights;
