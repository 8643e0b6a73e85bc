//! The GPU back end of Redpoll, on Vulkan, Metal and DX12. Internal: depend on `redpoll`.
//!
//! A [`Gpu`] records a step's operators and submits them together. Every kernel sees the same few
//! buffers and is told offsets into them, so a step creates no bind groups:
//!
//! | Memory | Shared by | Kept in |
//! |---|---|---|
//! | Activations | One `Gpu` | One heap |
//! | Vectors | The device | One heap |
//! | States | The device | Heaps for each layer, so that a batch is one dispatch |
//! | Matrices | The device | Slabs, filled in the order of loading |

mod adapter;
mod attention;
mod backend;
mod bandwidth;
mod buffer;
mod device;
mod fork;
mod heap;
mod kernel;
mod layout;
mod linear;
mod matrix;
mod plan;
mod recorder;
mod recurrence;
mod state;
mod storage;
mod transfer;

pub use adapter::{AdapterInfo, adapters};
pub use backend::Gpu;
pub use buffer::{Buffer, Vector};
pub use device::{Counts, Device, DeviceOptions};
pub use matrix::Matrix;
pub use state::State;
pub use storage::Reservation;

type Result<T> = std::result::Result<T, redpoll_core::backend::BackendError>;

/// Bytes in a quad, the vector of four words that kernels load. Everything is aligned to it.
const QUAD: usize = 16;

/// Every critical section leaves its data whole, so a panic elsewhere need not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
