//! Every operator of the GPU back end against the CPU's, and what a device does under strain.
//!
//! They run on the best adapter, which may be a software one. `REDPOLL_GPU=software` insists on that.

#[macro_use]
mod rig;

mod attention;
mod device;
mod linear;
mod recurrences;
mod rows;
mod weights;
