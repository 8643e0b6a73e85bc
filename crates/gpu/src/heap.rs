//! Shares a growing buffer among many owners, so that one binding reaches them all.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, Weak},
};

use crate::{Device, QUAD, Result, fork, kernel::Access, lock, storage::Storage, transfer::Place};

/// A buffer, and which parts of it are taken.
pub(crate) struct Heap {
    pub storage: Arc<Storage>,
    /// The most bytes that it may grow to.
    limit: usize,
    /// Whether it gives memory back. A heap of activations cannot: recorded commands may still use a
    /// block that has been dropped.
    shrinks: bool,
    /// The start and end of each block.
    taken: Mutex<BTreeMap<usize, usize>>,
}

/// A part of a heap, which is free again when this is dropped. It starts with any contents.
pub(crate) struct Block {
    pub heap: Arc<Heap>,
    start: usize,
    len: usize,
}

impl Heap {
    pub fn new(device: &Device, access: Access) -> Arc<Self> {
        Self::with(device, access, device.0.largest_buffer, false)
    }

    fn with(device: &Device, access: Access, limit: usize, shrinks: bool) -> Arc<Self> {
        Arc::new(Self { storage: Storage::empty(device, access), limit, shrinks, taken: Mutex::default() })
    }

    /// Takes the first gap that is large enough, or else grows.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        self.storage.device.check()?;
        let (len, mut taken) = (bytes.max(1).next_multiple_of(QUAD), lock(&self.taken));
        let mut start = 0;
        for (&next_start, &next_end) in &*taken {
            if next_start - start >= len {
                break;
            }
            start = next_end;
        }
        self.cover(start + len)?;
        taken.insert(start, start + len);
        Ok(Block { heap: self.clone(), start, len })
    }

    /// Makes sure that it has a buffer to bind.
    pub fn make_bindable(&self) -> Result<()> {
        let _taken = lock(&self.taken);
        self.cover(QUAD)
    }

    /// Needs the lock on `taken`.
    fn cover(&self, end: usize) -> Result<()> {
        if end > self.limit {
            return Err(self.storage.device.too_large(end, self.limit));
        }
        self.storage.grow(end, (self.storage.len() / 4 * 5).min(self.limit))
    }
}

impl Block {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Its offset in the heap, in quads.
    pub fn quad(&self) -> u32 {
        (self.start / QUAD) as u32
    }

    /// The byte at `offset`.
    pub fn place(&self, offset: usize) -> Place<'_> {
        Place { storage: &self.heap.storage, offset: self.start + offset }
    }

    /// Grows to `bytes` without moving, if what follows it is free and there is memory.
    pub fn extend(&mut self, bytes: usize) -> bool {
        let (end, mut taken) = (self.start + bytes.next_multiple_of(QUAD), lock(&self.heap.taken));
        let has_room = taken.range(self.start + 1..end).next().is_none() && self.heap.cover(end).is_ok();
        if has_room {
            taken.insert(self.start, end);
            self.len = end - self.start;
        }
        has_room
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if fork::is_child() {
            return;
        }
        let mut taken = lock(&self.heap.taken);
        taken.remove(&self.start);
        if let Some((_, &end)) = taken.last_key_value()
            && self.heap.shrinks
            && end <= self.heap.storage.len() / 4
        {
            // If this fails, the heap stays as it is.
            let _ = self.heap.storage.resize(2 * end);
        }
    }
}

/// The heaps that all of a device's users share. Each lasts as long as something is in it.
#[derive(Default)]
pub(crate) struct Heaps {
    vectors: Mutex<Weak<Heap>>,
    states: Mutex<HashMap<usize, Vec<Weak<Heap>>>>,
}

impl Device {
    pub(crate) fn vector_heap(&self) -> Arc<Heap> {
        let mut shared = lock(&self.0.heaps.vectors);
        let heap = shared.upgrade().unwrap_or_else(|| Heap::new(self, Access::Read));
        *shared = Arc::downgrade(&heap);
        heap
    }

    /// Room for one layer of a state, beside that layer of other states if possible.
    pub(crate) fn state_block(&self, layer: usize, bytes: usize) -> Result<Block> {
        let mut states = lock(&self.0.heaps.states);
        let heaps = states.entry(layer).or_default();
        heaps.retain(|heap| heap.strong_count() > 0);
        if let Some(block) = heaps.iter().find_map(|heap| heap.upgrade()?.allocate(bytes).ok()) {
            return Ok(block);
        }
        let heap = Heap::with(self, Access::Write, self.0.largest_slab, true);
        heaps.push(Arc::downgrade(&heap));
        heap.allocate(bytes)
    }
}
