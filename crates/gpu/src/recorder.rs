//! Collects a step's work, and runs it as one submission.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytemuck::{cast_slice, cast_slice_mut};
use redpoll_core::backend::BackendError;

use crate::{
    Buffer, Device, QUAD, Result,
    heap::Heap,
    kernel::{Access, Kernel, MOST_GROUPS, PARAMS_LEN},
    plan::{Command, Plan},
    storage::Storage,
    transfer::{Staging, read_staged},
};

/// Every adapter takes parameters at multiples of this many words.
const PARAMS_ALIGNMENT: usize = 64;

pub(crate) struct Recorder {
    pub device: Device,
    number: u64,
    activations: Arc<Heap>,
    pub vectors: Arc<Heap>,
    params: Arc<Storage>,
    upload: Staging,
    download: Staging,
    /// The step's parameters, tables and written values.
    words: Vec<u32>,
    commands: Vec<Command>,
    resources: Vec<Arc<Storage>>,
    /// The step's first error. Operators cannot return it, so it waits for [`Recorder::run`].
    error: Option<BackendError>,
}

impl Recorder {
    pub fn new(device: &Device) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            device: device.clone(),
            number: NEXT.fetch_add(1, Relaxed),
            activations: Heap::new(device, Access::Write),
            vectors: device.vector_heap(),
            params: Storage::empty(device, Access::Params),
            upload: Staging::default(),
            download: Staging::default(),
            words: Vec::new(),
            commands: Vec::new(),
            resources: Vec::new(),
            error: None,
        }
    }

    pub fn fail(&mut self, error: BackendError) {
        self.error.get_or_insert(error);
    }

    /// Forgets what has not been run.
    pub fn discard(&mut self) {
        self.words.clear();
        self.commands.clear();
        self.resources.clear();
        self.error = None;
    }

    /// Gives `buffer` a shape. If it had that shape, it keeps its values.
    pub fn shape(&mut self, buffer: &mut Buffer, (rows, width): (usize, usize)) {
        (buffer.rows, buffer.width) = (rows, width);
        let bytes = rows * width.div_ceil(4) * QUAD;
        if buffer
            .block
            .as_ref()
            .is_some_and(|block| Arc::ptr_eq(&block.heap, &self.activations) && block.len() >= bytes)
        {
            return;
        }
        buffer.block = None;
        if self.error.is_none() {
            buffer.block = self.activations.allocate(bytes).map_err(|error| self.fail(error)).ok();
        }
    }

    /// Adds to the step's tables, and returns where.
    pub fn table(&mut self, words: &[u32]) -> u32 {
        self.words.extend_from_slice(words);
        (self.words.len() - words.len()) as u32
    }

    /// `params` are the fields of the shader's `Params`, in order.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        params: &[u32],
        resource: Option<&Arc<Storage>>,
        groups: [usize; 3],
    ) {
        if self.error.is_some() || groups.contains(&0) {
            return;
        }
        if groups.iter().any(|&count| count > MOST_GROUPS) {
            return self.fail(
                self.device
                    .error(format_args!("a step is too large: {kernel:?} needs {groups:?} workgroups")),
            );
        }
        let pipeline = match self.device.pipeline(kernel) {
            Ok(pipeline) => pipeline,
            Err(error) => return self.fail(error),
        };
        if let Some(storage) = resource
            && !self.resources.last().is_some_and(|last| Arc::ptr_eq(last, storage))
        {
            self.resources.push(storage.clone());
        }
        self.words.resize(self.words.len().next_multiple_of(PARAMS_ALIGNMENT), 0);
        let (params, resource) = (4 * self.table(params), resource.map(|_| self.resources.len() - 1));
        self.commands.push(Command::Dispatch {
            pipeline,
            params,
            resource,
            groups: groups.map(|count| count as u32),
        });
    }

    pub fn write(&mut self, values: &[f32], width: usize, out: &mut Buffer) {
        self.shape(out, (values.len().checked_div(width).unwrap_or(0), width));
        assert_eq!(values.len(), out.rows * width);
        if values.is_empty() {
            return;
        }
        let start = self.words.len();
        for row in values.chunks(width) {
            self.words.extend_from_slice(cast_slice(row));
            self.words.extend_from_slice(&[0; 3][..width.next_multiple_of(4) - width]);
        }
        let [from, to, len] =
            [start, out.word() as usize, self.words.len() - start].map(|words| 4 * words as u64);
        self.commands.push(Command::Write { from, to, len });
    }

    /// Runs what has been recorded and waits for it. Then copies a buffer to the host, if one is given.
    pub fn run(&mut self, read: Option<(&Buffer, &mut [f32])>) -> Result<()> {
        let result = match self.error.take() {
            Some(error) => Err(error),
            None => self.try_run(read.filter(|(_, values)| !values.is_empty())),
        };
        self.discard();
        result
    }

    fn try_run(&mut self, read: Option<(&Buffer, &mut [f32])>) -> Result<()> {
        let device = &self.device;
        device.check()?;
        if self.commands.is_empty() && read.is_none() {
            return device.wait();
        }
        // The last parameters are bound at full length, like all.
        self.words.resize(self.words.len() + PARAMS_LEN / 4, 0);
        let bytes: &[u8] = cast_slice(&self.words);
        self.params.grow(bytes.len(), bytes.len() / 4 * 5)?;
        self.activations.make_bindable()?;
        self.vectors.make_bindable()?;
        let upload = (self.upload.write(device, [bytes].into_iter())?, bytes.len() as u64);
        let download = match &read {
            Some((buffer, _)) if buffer.block.is_none() => {
                return Err(device.error("the step has already failed"));
            }
            Some((buffer, _)) => {
                let len = buffer.rows * buffer.row_quads() as usize * QUAD;
                let staging = self.download.fit(device, wgpu::MapMode::Read, len)?;
                Some((staging, 4 * u64::from(buffer.word()), len as u64))
            }
            None => None,
        };
        {
            let (_pinned, room) = (device.pin(), self.commands.len());
            let plan = Plan {
                commands: mem::replace(&mut self.commands, Vec::with_capacity(room)),
                resources: self.resources.iter().map(|storage| storage.bound().group).collect(),
                upload,
                params: self.params.bound(),
                activations: self.activations.storage.bound(),
                vectors: self.vectors.storage.bound(),
                download: download.clone(),
            };
            plan.submit(device, self.number)?;
        }
        let (Some((buffer, values)), Some((staging, ..))) = (read, download) else { return device.wait() };
        read_staged(device, &staging, |view| {
            let rows = view.chunks(buffer.row_quads() as usize * QUAD);
            for (row, padded) in values.chunks_mut(buffer.width).zip(rows) {
                cast_slice_mut(row).copy_from_slice(&padded[..4 * buffer.width]);
            }
        })
    }
}
