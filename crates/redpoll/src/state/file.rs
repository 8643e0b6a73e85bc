//! The state file. `docs/state.md` defines it, and every later release must read versions 1 and 2.
//!
//! A checksum of everything so far follows the head and each block. So damage is told from a state
//! of another model, and the first tokens' keys and values can be trusted without reading the rest.

use std::{
    collections::TryReserveError,
    fmt::Display,
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    path::Path,
};

use redpoll_core::backend::{BackendError, FixedShape, PAGE_TOKENS, PagedShape, SlotShape};
use twox_hash::XxHash3_128;

use super::State;
use crate::{Error, ErrorKind, Model, Result};

const MAGIC: [u8; 8] = *b"RPLSTATE";
const LAST_VERSION: u32 = 2;
const HEADER_BYTES: u64 = 48;
const CHECKSUM_BYTES: u64 = 16;
/// The format has a block for every 64 tokens.
const _: () = assert!(PAGE_TOKENS == 64);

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

/// What a file holds of a state with these slots that has read `position` tokens.
#[derive(Clone, Copy)]
struct Contents<'a> {
    slots: &'a [SlotShape],
    position: usize,
}

impl<'a> Contents<'a> {
    fn of(model: &'a Model, position: usize) -> Self {
        Self { slots: &model.0.network.state_shape, position }
    }

    fn fixed(self) -> impl Iterator<Item = (usize, FixedShape)> {
        self.slots.iter().enumerate().filter_map(|(layer, slot)| Some((layer, slot.fixed()?)))
    }

    fn paged(self) -> impl Iterator<Item = (usize, PagedShape)> {
        self.slots.iter().enumerate().filter_map(|(layer, slot)| Some((layer, slot.paged()?)))
    }

    fn has_fixed(self) -> bool {
        self.fixed().next().is_some()
    }

    /// The earliest version that can express them.
    fn version(self) -> u32 {
        let needs_2 = self.paged().any(|(_, shape)| self.has_fixed() || shape.window.is_some());
        if needs_2 { 2 } else { 1 }
    }

    /// The header's number for the precision of keys and values.
    fn kind(self) -> u32 {
        self.paged().next().map_or(0, |(_, shape)| if shape.exact { 2 } else { 1 })
    }

    /// The first token that any paged slot keeps.
    fn first_token(self) -> usize {
        self.paged().map(|(_, shape)| shape.first_needed(self.position)).min().unwrap_or(self.position)
    }

    /// The layers that keep the block of tokens from `first` on, and its bytes.
    fn block(self, first: usize) -> (Vec<usize>, usize) {
        let kept = || self.paged().filter(|(_, shape)| shape.first_needed(self.position) <= first);
        let token_bytes: usize = kept().map(|(_, shape)| shape.token_bytes()).sum();
        (kept().map(|(layer, _)| layer).collect(), PAGE_TOKENS.min(self.position - first) * token_bytes)
    }
}

/// The length of the file of a state at `position` with `extra` bytes.
pub(crate) fn file_bytes(model: &Model, position: usize, extra: usize) -> u128 {
    let contents = Contents::of(model, position);
    let fixed: u128 = contents.fixed().map(|(_, shape)| 4 * shape.flat_len() as u128).sum();
    let kept =
        |shape: PagedShape| (position - shape.first_needed(position)) as u128 * shape.token_bytes() as u128;
    let paged: u128 = contents.paged().map(|(_, shape)| kept(shape)).sum();
    let blocks =
        1 + usize::from(contents.has_fixed()) + (position - contents.first_token()).div_ceil(PAGE_TOKENS);
    u128::from(HEADER_BYTES) + extra as u128 + fixed + paged + blocks as u128 * u128::from(CHECKSUM_BYTES)
}

/// Gives `values` a length, or fails where `resize` would abort.
fn try_resize<T: Copy + Default>(values: &mut Vec<T>, len: usize) -> Result<(), TryReserveError> {
    values.try_reserve_exact(len.saturating_sub(values.len()))?;
    values.resize(len, T::default());
    Ok(())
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
pub(crate) fn write(state: &State, extra: &[u8], out: impl Write) -> io::Result<()> {
    let contents = Contents::of(&state.model, state.position);
    let mut out = Hashed { stream: BufWriter::new(out), hash: XxHash3_128::new() };
    out.put(&MAGIC)?;
    out.put(&contents.version().to_le_bytes())?;
    out.put(&contents.kind().to_le_bytes())?;
    out.put(&state.model.0.network.fingerprint.to_le_bytes())?;
    out.put(&(state.position as u64).to_le_bytes())?;
    out.put(&(extra.len() as u64).to_le_bytes())?;
    out.put_block(extra)?;
    let mut flat = Vec::new();
    let mut block = Vec::new();
    for (layer, shape) in contents.fixed() {
        try_resize(&mut flat, shape.flat_len())?;
        try_resize(&mut block, 4 * flat.len())?;
        state.memory.export_flat(layer..layer + 1, &mut flat, None);
        block.as_chunks_mut().0.iter_mut().zip(&flat).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
        out.put(&block)?;
    }
    if contents.has_fixed() {
        out.put_block(&[])?;
    }
    for first in (contents.first_token()..state.position).step_by(PAGE_TOKENS) {
        let (layers, len) = contents.block(first);
        try_resize(&mut block, len)?;
        state.memory.export_tokens(&layers, first, &mut block);
        out.put_block(&block)?;
    }
    out.stream.flush()
}

/// A file whose head is sound and fits the model, and whose length is right.
pub(crate) struct StateFile<'a> {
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
        if !(1..=LAST_VERSION).contains(&version) {
            let what = format!(
                "is a saved state of version {version}, and this release reads up to version {LAST_VERSION}"
            );
            return Err(about(self.path, ErrorKind::Unsupported, what));
        }
        let (kind, fingerprint) = (u32::from_le_bytes(self.field()?), u128::from_le_bytes(self.field()?));
        let (position, extra_len) = (u64::from_le_bytes(self.field()?), u64::from_le_bytes(self.field()?));
        let extra_len = usize::try_from(extra_len).ok().filter(|_| extra_len <= len);
        let mut extra = Vec::new();
        self.block(&mut extra, extra_len.ok_or_else(|| self.damaged("it is cut short"))?)?;

        self.check_fit(kind, fingerprint, position)?;
        if version != Contents::of(self.model, 0).version() {
            return Err(self.damaged("it holds another kind of state"));
        }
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
        match (kind, Contents::of(self.model, 0).kind()) {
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

    /// The state after its first `len` tokens, which must be all of them unless the model [rewinds](Model::rewinds).
    pub fn read(mut self, len: usize) -> Result<State> {
        let contents = Contents::of(self.model, self.position);
        let mut memory = self.model.0.network.blank.clone();
        let mut flat = Vec::new();
        let mut block = Vec::new();
        for (layer, shape) in contents.fixed() {
            try_resize(&mut flat, shape.flat_len()).map_err(|_| self.no_memory(4 * shape.flat_len()))?;
            self.next_bytes(&mut block, 4 * flat.len())?;
            flat.iter_mut()
                .zip(block.as_chunks().0)
                .for_each(|(value, &bytes)| *value = f32::from_le_bytes(bytes));
            memory.import_flat(layer..layer + 1, &flat, None)?;
        }
        if contents.has_fixed() {
            self.block(&mut block, 0)?;
        }
        memory.skip_to(self.position);
        for first in (contents.first_token()..len).step_by(PAGE_TOKENS) {
            let (layers, bytes) = contents.block(first);
            self.block(&mut block, bytes)?;
            memory.import_tokens(&layers, first, &block)?;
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

    fn no_memory(&self, len: usize) -> Error {
        BackendError::out_of_memory(format!("{}: out of memory for {len} of its bytes", self.path.display()))
            .into()
    }

    fn next_bytes(&mut self, bytes: &mut Vec<u8>, len: usize) -> Result<()> {
        try_resize(bytes, len).map_err(|_| self.no_memory(len))?;
        self.fill(bytes)
    }

    /// Reads `len` bytes into `block`, and checks the checksum after them.
    fn block(&mut self, block: &mut Vec<u8>, len: usize) -> Result<()> {
        self.next_bytes(block, len)?;
        if self.input.hash.finish_128() != u128::from_le_bytes(self.field()?) {
            return Err(self.damaged("a checksum is wrong"));
        }
        Ok(())
    }
}
