//! Device memory that kernels can bind, counted against the budget.

use std::sync::{Arc, Mutex, PoisonError, atomic::Ordering::Relaxed};

use wgpu::BufferUsages;

use crate::{Device, QUAD, Result, fork, kernel::Access, lock};

/// The largest piece of a [`Reservation`].
const RESERVED_PIECE: usize = 64 << 20;

/// A buffer with its one bind group. It can change size, so commands name the storage, and look up
/// its buffer under [`Device::pin`].
pub(crate) struct Storage {
    pub device: Device,
    access: Access,
    /// `None` while its size is zero.
    allocation: Mutex<Option<Allocation>>,
}

struct Allocation {
    bound: Bound,
    _charge: Charge,
}

/// Where a storage is now.
#[derive(Clone, PartialEq)]
pub(crate) struct Bound {
    pub buffer: wgpu::Buffer,
    pub group: wgpu::BindGroup,
}

/// Some bytes of a device's budget.
struct Charge(Device, u64);

impl Charge {
    fn new(device: &Device, bytes: u64) -> Result<Self> {
        let budget = device.0.budget;
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= budget);
        match device.0.allocated.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(device.clone(), bytes)),
            Err(used) => Err(device.out_of_memory(format_args!(
                "{used} bytes are in use, {bytes} more are needed, and REDPOLL_GPU_MEMORY allows {budget}"
            ))),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.0.0.spares).clear();
        self.0.0.allocated.fetch_sub(self.1, Relaxed);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        fork::leak_in_child(self.allocation.get_mut().unwrap_or_else(PoisonError::into_inner));
    }
}

impl Storage {
    pub fn empty(device: &Device, access: Access) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), access, allocation: Mutex::new(None) })
    }

    pub fn new(device: &Device, access: Access, bytes: usize) -> Result<Arc<Self>> {
        let storage = Self::empty(device, access);
        storage.resize(bytes).map(|()| storage)
    }

    pub fn len(&self) -> usize {
        lock(&self.allocation).as_ref().map_or(0, |allocation| allocation.bound.buffer.size() as usize)
    }

    /// # Panics
    /// If it is empty.
    pub fn bound(&self) -> Bound {
        lock(&self.allocation).as_ref().expect("a storage in use has memory").bound.clone()
    }

    /// Makes it at least `needed` bytes long, and `wanted` if it must grow and there is room.
    pub fn grow(&self, needed: usize, wanted: usize) -> Result<()> {
        if needed <= self.len() {
            return Ok(());
        }
        match self.resize(wanted.max(needed)) {
            Err(error) if error.out_of_memory && wanted > needed => self.resize(needed),
            result => result,
        }
    }

    /// Moves to a buffer of `bytes`, with as much of its contents as fits. Only one thread at a time
    /// may resize a storage.
    pub fn resize(&self, bytes: usize) -> Result<()> {
        let (device, bytes) = (&self.device, bytes.max(1).next_multiple_of(QUAD));
        let new = self.allocate(bytes)?;
        let kept = self.len().min(bytes) as u64;
        if kept == 0 {
            *lock(&self.allocation) = Some(new);
            return Ok(());
        }
        {
            let _exclusive = device.unpin_all();
            let (from, to) = (self.bound().buffer, &new.bound.buffer);
            device.submit(device.encode(|encoder| encoder.copy_buffer_to_buffer(&from, 0, to, 0, kept))?)?;
            *lock(&self.allocation) = Some(new);
        }
        // The old buffer is freed when the copy ends, and the next allocation may need its room.
        device.wait()
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let device = &self.device;
        device.check()?;
        if bytes > device.0.largest_buffer {
            return Err(device.too_large(bytes, device.0.largest_buffer));
        }
        let _charge = Charge::new(device, bytes as u64)?;
        let mut usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        usage.set(BufferUsages::UNIFORM, self.access == Access::Params);
        let buffer = device.create_buffer(bytes, usage)?;
        let group = device.guarded(|raw| device.0.kernels.bind(raw, self.access, &buffer))?;
        Ok(Allocation { bound: Bound { buffer, group }, _charge })
    }
}

/// Device memory that is kept from other uses until this is dropped.
pub struct Reservation {
    _pieces: Vec<Arc<Storage>>,
}

impl Device {
    /// Holds `bytes` of the device's memory, to find out what else fits beside them.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let piece = RESERVED_PIECE.min(self.0.largest_buffer);
        let pieces =
            (0..bytes).step_by(piece).map(|at| Storage::new(self, Access::Read, piece.min(bytes - at)));
        Ok(Reservation { _pieces: pieces.collect::<Result<_>>()? })
    }

    pub(crate) fn too_large(&self, bytes: usize, limit: usize) -> redpoll_core::backend::BackendError {
        self.out_of_memory(format_args!("{bytes} bytes must lie in one buffer, which holds at most {limit}"))
    }
}
