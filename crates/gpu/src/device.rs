//! An open adapter, and the only place where wgpu's errors arrive.

use std::{
    collections::HashMap,
    env, ptr,
    sync::{
        Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use redpoll_core::backend::BackendError;

use crate::{
    AdapterInfo, QUAD, Result,
    adapter::{self, Adapter},
    fork,
    heap::Heaps,
    kernel::{Features, Kernels},
    lock,
    plan::Spare,
    transfer::Transfers,
};

/// Drivers reset a stuck card within seconds. This is for those that do not, and is long enough for
/// a step on a software adapter.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Some drivers treat a buffer's size as a signed 32-bit number.
const LARGEST_BUFFER: u64 = (1 << 31) - 256;

/// Ways to make a device smaller or plainer than its adapter.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceOptions {
    /// The most bytes that it allocates.
    pub memory: Option<u64>,
    /// The most bytes in one buffer of matrices or states.
    pub binding: Option<u64>,
    /// `Some(false)` goes without subgroup operations.
    pub subgroups: Option<bool>,
    /// Whether to use packed dot products. By default, everywhere but on Metal.
    pub packed_dots: Option<bool>,
}

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Command buffers submitted.
    pub submissions: u64,
    /// Kernels launched.
    pub dispatches: u64,
    /// Buffers created. Bind groups are created only with buffers.
    pub buffers: u64,
    /// Kernels compiled.
    pub pipelines: u64,
    /// Steps whose commands were encoded while the step before ran.
    pub steps_encoded_ahead: u64,
}

/// An open adapter. Clones are the same device.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub raw: wgpu::Device,
    queue: wgpu::Queue,
    adapter: &'static Adapter,
    /// Why the device can no longer be used.
    failure: Arc<OnceLock<String>>,
    /// The most bytes in one buffer.
    pub largest_buffer: usize,
    /// The most bytes in one buffer of matrices or states.
    pub largest_slab: usize,
    pub budget: u64,
    pub allocated: AtomicU64,
    counts: Mutex<Counts>,
    /// Shared from looking up a storage's buffer until the commands that use it are submitted;
    /// exclusive while a storage moves to another buffer.
    moves: RwLock<()>,
    pub kernels: Kernels,
    pub heaps: Heaps,
    pub transfers: Mutex<Transfers>,
    /// Each recorder's next step, by its number. They are here so that freeing a buffer can drop
    /// those that would keep it alive.
    pub spares: Mutex<HashMap<u64, Spare>>,
}

impl Drop for Device {
    fn drop(&mut self) {
        // One more reference keeps the last one from closing the device.
        fork::leak_in_child(&mut Some(self.0.clone()));
    }
}

impl Device {
    /// Opens the best adapter whose name contains `name` in any letter case, or else the best of all.
    /// `None` means that no name was given and nothing is usable.
    ///
    /// An adapter is opened once in a process, and again only if its device was lost.
    /// `REDPOLL_GPU_MEMORY` caps its memory, in MiB.
    pub fn open(name: Option<&str>, allow_software: bool) -> Result<Option<Self>> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let Some(adapter) = adapter::choose(name, allow_software)? else { return Ok(None) };
        let mut open = lock(&OPEN);
        open.retain(|device| device.check().is_ok());
        if let Some(device) = open.iter().find(|device| ptr::eq(device.0.adapter, adapter)) {
            return Ok(Some(device.clone()));
        }
        let cap = env::var_os("REDPOLL_GPU_MEMORY").unwrap_or_default();
        let options = DeviceOptions { memory: parse_cap(&cap.to_string_lossy())?, ..Default::default() };
        open.push(Self::request(adapter, options)?);
        Ok(open.last().cloned())
    }

    /// Like [`Device::open`], but the device is a new one that nothing else shares.
    pub fn open_private(
        name: Option<&str>,
        allow_software: bool,
        options: DeviceOptions,
    ) -> Result<Option<Self>> {
        adapter::choose(name, allow_software)?.map(|adapter| Self::request(adapter, options)).transpose()
    }

    fn request(adapter: &'static Adapter, options: DeviceOptions) -> Result<Self> {
        let features = Features {
            subgroups: options.subgroups != Some(false)
                && adapter.raw.features().contains(wgpu::Features::SUBGROUP),
            // wgpu emulates them where they are missing, and does not say where that is. Apple has none.
            packed_dots: options
                .packed_dots
                .unwrap_or(adapter.raw.get_info().backend != wgpu::Backend::Metal),
        };
        let limits = adapter.raw.limits();
        let largest = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LARGEST_BUFFER);
        let (raw, queue) = pollster::block_on(adapter.raw.request_device(&wgpu::DeviceDescriptor {
            required_features: if features.subgroups {
                wgpu::Features::SUBGROUP
            } else {
                wgpu::Features::empty()
            },
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))
        .map_err(|error| BackendError::new(format!("cannot open {}: {error}", adapter.info.name)))?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        raw.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(one_line(&error)))));
        raw.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));
        let device = Self(Arc::new(Shared {
            kernels: Kernels::new(&raw, features),
            raw,
            queue,
            adapter,
            failure,
            largest_buffer: largest as usize / QUAD * QUAD,
            largest_slab: largest.min(options.binding.unwrap_or(u64::MAX)) as usize / QUAD * QUAD,
            budget: options.memory.unwrap_or(u64::MAX),
            allocated: AtomicU64::new(0),
            counts: Mutex::default(),
            moves: RwLock::default(),
            heaps: Heaps::default(),
            transfers: Mutex::default(),
            spares: Mutex::default(),
        }));
        device.check().map(|()| device)
    }

    /// Its adapter.
    pub fn info(&self) -> &AdapterInfo {
        &self.0.adapter.info
    }

    /// Whether the two can use each other's weights and states.
    pub fn same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The memory of its weights, states and activations, with the room that they have to grow.
    pub fn allocated_bytes(&self) -> u64 {
        self.0.allocated.load(Relaxed)
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        *lock(&self.0.counts)
    }

    /// Loses the device, as a driver's reset would. For tests.
    pub fn lose(&self) {
        self.0.raw.destroy();
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut lock(&self.0.counts));
    }

    /// Fails if the device is lost, or is a parent process's.
    pub fn check(&self) -> Result<()> {
        fork::check()?;
        match self.0.failure.get() {
            None if self.0.raw.as_core().is_some_and(|core| core.is_valid()) => Ok(()),
            Some(cause) if !cause.is_empty() => {
                Err(self.error(format_args!("the device was lost ({cause})")))
            }
            _ => Err(self.error("the device was lost")),
        }
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> BackendError {
        BackendError::new(format!("{}: {cause}", self.info().name))
    }

    pub(crate) fn out_of_memory(&self, cause: impl std::fmt::Display) -> BackendError {
        BackendError::out_of_memory(format!("{} is out of memory: {cause}", self.info().name))
    }

    /// Runs calls to wgpu, and returns the errors that they cause. Scopes belong to a thread, so one
    /// runner's error reaches no other.
    pub(crate) fn guarded<T>(&self, calls: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        self.check()?;
        let outer = self.0.raw.push_error_scope(Validation);
        let middle = self.0.raw.push_error_scope(Internal);
        let inner = self.0.raw.push_error_scope(OutOfMemory);
        let value = calls(&self.0.raw);
        let errors = [inner.pop(), middle.pop(), outer.pop()].map(pollster::block_on);
        self.check()?;
        match errors.into_iter().flatten().next() {
            None => Ok(value),
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(self.out_of_memory("the driver has no more to give"))
            }
            Some(error) => Err(self.error(one_line(&error))),
        }
    }

    pub(crate) fn create_buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        self.count(|counts| counts.buffers += 1);
        let descriptor =
            wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        self.guarded(|raw| raw.create_buffer(&descriptor))
    }

    /// Keeps every storage in its buffer.
    pub(crate) fn pin(&self) -> RwLockReadGuard<'_, ()> {
        self.0.moves.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until nothing is pinned, and keeps it so.
    pub(crate) fn unpin_all(&self) -> RwLockWriteGuard<'_, ()> {
        self.0.moves.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn encode(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::CommandBuffer> {
        self.guarded(|raw| {
            let mut encoder = raw.create_command_encoder(&Default::default());
            record(&mut encoder);
            encoder.finish()
        })
    }

    pub(crate) fn submit(&self, commands: wgpu::CommandBuffer) -> Result<()> {
        self.count(|counts| counts.submissions += 1);
        self.guarded(|_| self.0.queue.submit([commands]))?
            .map(drop)
            .ok_or_else(|| self.error("a submission failed"))
    }

    /// Waits for all that has been submitted.
    pub(crate) fn wait(&self) -> Result<()> {
        self.poll(wgpu::wgt::PollType::Wait { submission_index: None, timeout: Some(LONGEST_WAIT) })
    }

    /// `wgpu::Device::poll` panics on a lost device; the layer below it returns an error.
    pub(crate) fn poll(&self, how: wgpu::wgt::PollType<u64>) -> Result<()> {
        self.check()?;
        if let Some(Err(error)) = self.0.raw.as_core().map(|core| core.poll(how)) {
            self.0.failure.get_or_init(|| error.to_string());
        }
        self.check()
    }
}

fn one_line(error: &wgpu::Error) -> String {
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn parse_cap(mebibytes: &str) -> Result<Option<u64>> {
    if mebibytes.trim().is_empty() {
        return Ok(None);
    }
    let invalid =
        |_| BackendError::new(format!("REDPOLL_GPU_MEMORY is {mebibytes:?}, not a whole number of MiB"));
    Ok(Some(mebibytes.trim().parse::<u64>().map_err(invalid)?.saturating_mul(1 << 20)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_is_in_mebibytes() {
        assert_eq!(parse_cap("").unwrap(), None);
        assert_eq!(parse_cap(" 3 ").unwrap(), Some(3 << 20));
        assert!(parse_cap("4G").unwrap_err().message.contains("REDPOLL_GPU_MEMORY"));
    }
}
