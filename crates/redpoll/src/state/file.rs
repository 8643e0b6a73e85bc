//! The state file. `docs/state.md` defines it, and every later release must read version 1.
//!
//! A checksum of everything so far follows the head and each block. So damage is told from a state
//! of another model, and a Llama's first tokens can be trusted without reading the rest.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    path::Path,
};

use redpoll_core::backend::{CacheShape, StateShape};
use redpoll_cpu::State as Memory;
use twox_hash::XxHash3_128;

use super::State;
use crate::{Error, ErrorKind, Model, Result};

const MAGIC: [u8; 8] = *b"RPLSTATE";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 48;
const CHECKSUM_BYTES: u64 = 16;
/// A Llama's tokens in one block. RWKV's state is a single block.
const BLOCK_TOKENS: usize = 64;

impl State {
    /// Writes the state to a file, which appears whole or not at all.
    ///
    /// The file opens on other machines and in later releases, but only with the same weights,
    /// quantization, LoRAs and tuned state.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &[])
    }

    /// Reads what [`State::save`] wrote. A damaged file is refused, and so is another model's.
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::load_with(model, path)?.0)
    }

    /// [`State::save`], with `extra` bytes of the caller's under the same checksums.
    pub(crate) fn save_with(&self, path: impl AsRef<Path>, extra: &[u8]) -> Result<()> {
        let (path, state) = (path.as_ref(), self.on_cpu()?);
        replace(path, |file| write(&state, extra, file))
            .map_err(|cause| about(path, ErrorKind::Io, format_args!("cannot be written: {cause}")))
    }

    /// [`State::load`], and the extra bytes that were saved with it.
    pub(crate) fn load_with(model: &Model, path: impl AsRef<Path>) -> Result<(Self, Vec<u8>)> {
        let (file, extra) = StateFile::open(model, path.as_ref())?;
        let position = file.position;
        Ok((file.read(position)?, extra))
    }
}

fn about(path: &Path, kind: ErrorKind, what: impl Display) -> Error {
    Error::new(kind, format!("{}: {what}", path.display()))
}

/// Has `fill` write a file beside `path`, and renames it.
fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    // Renaming would replace a link, a device or a pipe, not write to it.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let (Some(folder), true) = (path.parent(), fs::metadata(&path).map_or(true, |found| found.is_file()))
    else {
        return Err(io::Error::other("it is not a regular file"));
    };
    let partial = tempfile::Builder::new().prefix(".redpoll-").suffix(".partial").tempfile_in(folder);
    // The library's message would name the temporary file.
    let partial = partial.map_err(|error| error.kind())?;
    fill(partial.as_file())?;
    // Without the sync, a crash could leave the new name on missing data, and the old file gone.
    partial.as_file().sync_all()?;
    partial.persist(path)?;
    Ok(())
}

/// The header's number for what the blocks hold.
fn kind_of(model: &Model) -> u32 {
    match model.0.network.state_shape {
        StateShape::Recurrent(_) => 0,
        StateShape::Cache(CacheShape { exact: false, .. }) => 1,
        StateShape::Cache(CacheShape { exact: true, .. }) => 2,
    }
}

/// The length of the file of a state at `position` with `extra` bytes.
pub(super) fn file_bytes(model: &Model, position: usize, extra: usize) -> u128 {
    let (memory, blocks) = match model.0.network.state_shape {
        StateShape::Recurrent(shape) => (shape.flat_len() as u128 * 4, 1),
        StateShape::Cache(shape) => {
            (position as u128 * shape.token_bytes() as u128, position.div_ceil(BLOCK_TOKENS) as u128)
        }
    };
    u128::from(HEADER_BYTES) + extra as u128 + memory + (1 + blocks) * u128::from(CHECKSUM_BYTES)
}

/// A stream, and the hash of all that has passed through it.
struct Hashed<T> {
    stream: T,
    hash: XxHash3_128,
}

impl<W: Write> Hashed<W> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.write(bytes);
        self.stream.write_all(bytes)
    }

    fn put_block(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.put(bytes)?;
        self.put(&self.hash.finish_128().to_le_bytes())
    }
}

/// Writes the whole file of a state that has nothing on a GPU.
pub(super) fn write(state: &State, extra: &[u8], out: impl Write) -> io::Result<()> {
    let mut out = Hashed { stream: BufWriter::new(out), hash: XxHash3_128::new() };
    out.put(&MAGIC)?;
    out.put(&VERSION.to_le_bytes())?;
    out.put(&kind_of(&state.model).to_le_bytes())?;
    out.put(&state.model.0.network.fingerprint.to_le_bytes())?;
    out.put(&(state.position as u64).to_le_bytes())?;
    out.put(&(extra.len() as u64).to_le_bytes())?;
    out.put_block(extra)?;
    match &state.memory {
        Memory::Recurrent(recurrent) => {
            let mut flat = vec![0.0; recurrent.shape().flat_len()];
            recurrent.export(0, &mut flat, None);
            out.put_block(flat.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened())?;
        }
        Memory::Cache(cache) => {
            let mut block = Vec::new();
            for first in (0..state.position).step_by(BLOCK_TOKENS) {
                block.resize(BLOCK_TOKENS.min(state.position - first) * cache.token_bytes(), 0);
                cache.export(0, first, &mut block);
                out.put_block(&block)?;
            }
        }
    }
    out.stream.flush()
}

/// A file whose head is sound and fits the model, and whose length is right.
pub(super) struct StateFile<'a> {
    model: &'a Model,
    path: &'a Path,
    input: Hashed<BufReader<File>>,
    position: usize,
}

impl<'a> StateFile<'a> {
    /// Reads the head, and returns its extra bytes too.
    pub fn open(model: &'a Model, path: &'a Path) -> Result<(Self, Vec<u8>)> {
        let unreadable =
            |cause: io::Error| about(path, ErrorKind::Io, format_args!("cannot be opened: {cause}"));
        // Opening a pipe could wait for ever.
        if !fs::metadata(path).map_err(unreadable)?.is_file() {
            return Err(about(path, ErrorKind::Io, "is not a regular file"));
        }
        let file = File::open(path).map_err(unreadable)?;
        let len = file.metadata().map_err(unreadable)?.len();
        let input = Hashed { stream: BufReader::new(file), hash: XxHash3_128::new() };
        let mut file = Self { model, path, input, position: 0 };
        let extra = file.read_head(len)?;
        Ok((file, extra))
    }

    fn read_head(&mut self, len: u64) -> Result<Vec<u8>> {
        if len < MAGIC.len() as u64 || self.field()? != MAGIC {
            return Err(about(self.path, ErrorKind::BadFile, "is not a saved Redpoll state"));
        }
        let version = u32::from_le_bytes(self.field()?);
        if version != VERSION {
            let what =
                format!("is a saved state of version {version}, and this release reads version {VERSION}");
            return Err(about(self.path, ErrorKind::Unsupported, what));
        }
        let (kind, fingerprint) = (u32::from_le_bytes(self.field()?), u128::from_le_bytes(self.field()?));
        let (position, extra_len) = (u64::from_le_bytes(self.field()?), u64::from_le_bytes(self.field()?));
        let extra_len = usize::try_from(extra_len).ok().filter(|_| extra_len <= len);
        let mut extra = Vec::new();
        self.block(&mut extra, extra_len.ok_or_else(|| self.damaged("it is cut short"))?)?;

        self.check_fit(kind, fingerprint, position)?;
        // Half of the range stays free, so that reading on cannot overflow the position.
        self.position =
            isize::try_from(position).map_err(|_| self.damaged("its position is impossible"))? as usize;
        let expected = file_bytes(self.model, self.position, extra.len());
        if u128::from(len) != expected {
            return Err(self.damaged(format_args!("it has {len} bytes, not {expected}")));
        }
        Ok(extra)
    }

    fn check_fit(&self, kind: u32, fingerprint: u128, position: u64) -> Result<()> {
        let misfit = |what| Err(about(self.path, ErrorKind::InvalidArgument, what));
        if fingerprint != self.model.0.network.fingerprint {
            return misfit(
                "was saved with another model: the weights, quantization, LoRAs and tuned state must be the same",
            );
        }
        match (kind, kind_of(self.model)) {
            (1, 2) => return misfit("holds keys and values in f16, but the model has the exact (f32) cache"),
            (2, 1) => return misfit("holds keys and values in f32: load the model with the exact cache"),
            (saved, ours) if saved != ours => return Err(self.damaged("it holds another kind of state")),
            _ => {}
        }
        match self.model.info().context {
            Some(context) if position > context as u64 => {
                let what = format!("its {position} tokens do not fit in the model's context of {context}");
                Err(about(self.path, ErrorKind::ContextFull, what))
            }
            _ => Ok(()),
        }
    }

    /// The tokens that the saved state has read.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The state after its first `len` tokens, which for RWKV must be all of them.
    pub fn read(mut self, len: usize) -> Result<State> {
        let (mut memory, mut block) = (Memory::new(self.model.0.network.state_shape)?, Vec::new());
        match &mut memory {
            Memory::Recurrent(recurrent) => {
                self.block(&mut block, recurrent.shape().flat_len() * 4)?;
                let flat: Vec<f32> = block.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
                recurrent.import(0, &flat, None);
            }
            Memory::Cache(cache) => {
                for first in (0..len).step_by(BLOCK_TOKENS) {
                    self.block(&mut block, BLOCK_TOKENS.min(self.position - first) * cache.token_bytes())?;
                    cache.import(0, first, &block)?;
                }
            }
        }
        let mut state = State::with(self.model, memory, self.position);
        state.truncate(len);
        Ok(state)
    }

    fn damaged(&self, how: impl Display) -> Error {
        about(self.path, ErrorKind::BadFile, format_args!("the saved state is damaged: {how}"))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.input.stream.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged("it is cut short"),
            _ => about(self.path, ErrorKind::Io, format_args!("cannot be read: {cause}")),
        })?;
        self.input.hash.write(bytes);
        Ok(())
    }

    fn field<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads `len` bytes into `block`, and checks the checksum after them.
    fn block(&mut self, block: &mut Vec<u8>, len: usize) -> Result<()> {
        block.try_reserve_exact(len.saturating_sub(block.len())).map_err(|_| {
            about(self.path, ErrorKind::Device, format_args!("out of memory for {len} of its bytes"))
        })?;
        block.resize(len, 0);
        self.fill(block)?;
        if self.input.hash.finish_128() != u128::from_le_bytes(self.field()?) {
            return Err(self.damaged("a checksum is wrong"));
        }
        Ok(())
    }
}
