//! Copies between the host and the device, and within the device.
//!
//! The staging buffers are our own, because wgpu loses the device when it cannot allocate one of
//! its own for `Queue::write_buffer`.

use std::{
    ops::Range,
    sync::{Arc, mpsc},
};

use wgpu::{BufferUsages, MapMode};

use crate::{Device, Result, fork, kernel::Access, lock, storage::Storage};

/// The most bytes that one download or one copy within the device moves.
const CHUNK: usize = 16 << 20;
/// The most bytes that one upload moves. On a card, wgpu puts every buffer that the host writes in the
/// window of the card's memory that the host can reach. Without a resizable BAR that window is 256 MiB
/// for all programs, and wgpu refuses a buffer when it is nearly full. Two of these fit in the allocator's
/// smallest block.
const UPLOAD_CHUNK: usize = 1 << 20;

/// A byte of a storage. Offsets and lengths of copies are multiples of 4.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub storage: &'a Arc<Storage>,
    pub offset: usize,
}

/// Memory that the host can map, for one direction.
#[derive(Default)]
pub(crate) struct Staging(Option<wgpu::Buffer>);

impl Drop for Staging {
    fn drop(&mut self) {
        fork::leak_in_child(&mut self.0);
    }
}

impl Staging {
    /// Its buffer, with room for `bytes`.
    pub fn fit(&mut self, device: &Device, mode: MapMode, bytes: usize) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.0.as_ref().filter(|buffer| buffer.size() >= bytes as u64) {
            return Ok(buffer.clone());
        }
        let usage = match mode {
            MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        };
        self.0 = None;
        let size = bytes.max(4096).next_power_of_two().min(device.0.largest_buffer).max(bytes);
        Ok(self.0.insert(device.create_buffer(size, usage)?).clone())
    }

    /// Fills it with `parts`, one after another, once the device has read what it held.
    pub fn write<'a>(
        &mut self,
        device: &Device,
        parts: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<wgpu::Buffer> {
        let len = parts.clone().map(<[u8]>::len).sum();
        let buffer = self.fit(device, MapMode::Write, len)?;
        mapped(device, &buffer, MapMode::Write, || {
            let (mut view, mut at) = (buffer.get_mapped_range_mut(..len as u64)?, 0);
            for part in parts {
                view.slice(at..at + part.len()).copy_from_slice(part);
                at += part.len();
            }
            Ok(())
        })?;
        Ok(buffer)
    }
}

/// Waits for the copies into a staging buffer, and shows `take` what they brought.
pub(crate) fn read_staged(device: &Device, buffer: &wgpu::Buffer, take: impl FnOnce(&[u8])) -> Result<()> {
    mapped(device, buffer, MapMode::Read, || buffer.get_mapped_range(..).map(|view| take(&view)))
}

fn mapped(
    device: &Device,
    buffer: &wgpu::Buffer,
    mode: MapMode,
    access: impl FnOnce() -> std::result::Result<(), wgpu::MapRangeError>,
) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    device.guarded(|_| buffer.map_async(mode, .., move |outcome| drop(sender.send(outcome))))?;
    device.poll(wgpu::wgt::PollType::Poll)?;
    // Another thread's poll may be the one that calls back, and may do so a little late.
    let outcome = loop {
        match receiver.try_recv() {
            Ok(outcome) => break outcome,
            Err(mpsc::TryRecvError::Disconnected) => break Err(wgpu::BufferAsyncError),
            Err(mpsc::TryRecvError::Empty) => device.wait()?,
        }
    };
    device.check()?;
    outcome.map_err(|error| device.error(error))?;
    let accessed = access();
    device.guarded(|_| buffer.unmap())?;
    accessed.map_err(|error| device.error(error))
}

/// A device's staging for weights and states. The host fills one upload while the device reads the other.
#[derive(Default)]
pub(crate) struct Transfers {
    uploads: [Staging; 2],
    download: Staging,
}

/// Some bytes of one part of a transfer, and where they lie in staging.
struct Piece {
    part: usize,
    bytes: Range<usize>,
    staged: usize,
}

/// Cuts parts of these lengths into batches of at most `most` bytes.
fn batches(lengths: impl Iterator<Item = usize>, most: usize) -> Vec<Vec<Piece>> {
    let mut batches = Vec::<Vec<Piece>>::new();
    let mut staged = most;
    for (part, len) in lengths.enumerate() {
        for bytes in (0..len).step_by(most).map(|start| start..len.min(start + most)) {
            if staged + bytes.len() > most {
                batches.push(Vec::new());
                staged = 0;
            }
            let (last, size) = (batches.len() - 1, bytes.len());
            batches[last].push(Piece { part, bytes, staged });
            staged += size;
        }
    }
    batches
}

fn copy(
    encoder: &mut wgpu::CommandEncoder,
    from: (&wgpu::Buffer, usize),
    to: (&wgpu::Buffer, usize),
    len: usize,
) {
    encoder.copy_buffer_to_buffer(from.0, from.1 as u64, to.0, to.1 as u64, len as u64);
}

impl Device {
    fn run_copies(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let _pinned = self.pin();
        self.submit(self.encode(record)?)
    }

    /// Whatever is submitted later sees the bytes.
    pub(crate) fn upload(&self, parts: &[(Place<'_>, &[u8])]) -> Result<()> {
        self.check()?;
        for batch in batches(parts.iter().map(|(_, bytes)| bytes.len()), UPLOAD_CHUNK) {
            let uploads = &mut lock(&self.0.transfers).uploads;
            uploads.swap(0, 1);
            let sources = batch.iter().map(|piece| &parts[piece.part].1[piece.bytes.clone()]);
            let staging = uploads[0].write(self, sources)?;
            self.run_copies(|encoder| {
                for Piece { part, bytes, staged } in &batch {
                    let Place { storage, offset } = parts[*part].0;
                    copy(
                        encoder,
                        (&staging, *staged),
                        (&storage.bound().buffer, offset + bytes.start),
                        bytes.len(),
                    );
                }
            })?;
        }
        Ok(())
    }

    pub(crate) fn download(&self, parts: &mut [(Place<'_>, &mut [u8])]) -> Result<()> {
        self.check()?;
        for batch in batches(parts.iter().map(|(_, bytes)| bytes.len()), CHUNK) {
            let download = &mut lock(&self.0.transfers).download;
            let staging =
                download.fit(self, MapMode::Read, batch.iter().map(|piece| piece.bytes.len()).sum())?;
            self.run_copies(|encoder| {
                for Piece { part, bytes, staged } in &batch {
                    let Place { storage, offset } = parts[*part].0;
                    copy(
                        encoder,
                        (&storage.bound().buffer, offset + bytes.start),
                        (&staging, *staged),
                        bytes.len(),
                    );
                }
            })?;
            read_staged(self, &staging, |view| {
                for Piece { part, bytes, staged } in batch {
                    parts[part].1[bytes.clone()].copy_from_slice(&view[staged..][..bytes.len()]);
                }
            })?;
        }
        Ok(())
    }

    /// Makes copies `(from, to, bytes)`. wgpu cannot copy within a buffer, so they go through another.
    pub(crate) fn copy(&self, copies: &[(Place<'_>, Place<'_>, usize)]) -> Result<()> {
        let Some(longest) = copies.iter().map(|copy| copy.2).max().filter(|&len| len > 0) else {
            return self.check();
        };
        let storage = Storage::new(self, Access::Read, longest.min(CHUNK))?;
        let between = storage.bound().buffer;
        self.run_copies(|encoder| {
            for &(from, to, len) in copies {
                for at in (0..len).step_by(CHUNK) {
                    let size = CHUNK.min(len - at);
                    copy(encoder, (&from.storage.bound().buffer, from.offset + at), (&between, 0), size);
                    copy(encoder, (&between, 0), (&to.storage.bound().buffer, to.offset + at), size);
                }
            }
        })
    }
}
