//! What `torch.save` writes: an uncompressed ZIP of a pickled table, `data.pkl`, and one entry
//! under `data/` for each storage that its tensors are views of.

mod pickle;

use std::{collections::HashMap, io, ops::Range};

use pickle::{Id, Object, Pickle};
use redpoll_core::DType;
use zip::{CompressionMethod, ZipArchive};

use crate::{
    Tensor, Tensors,
    error::{Quoted, Result, ensure, error},
    source::Source,
    tensor::{ByName, byte_size},
};

const MAX_RANK: usize = 8;

/// Where each entry's data lies, by its name without the archive's one top folder.
type Entries = HashMap<String, Range<usize>>;

pub(crate) fn read(source: &Source) -> Result<Tensors> {
    let entries = list_entries(source)?;
    let entry = |name| entries.get(name).map(|range| &source[range.clone()]);
    ensure!(entry("byteorder") != Some(b"big"), Unsupported, "big-endian PyTorch files are not supported");
    let table =
        entry("data.pkl").ok_or_else(|| error!(BadMagic, "this ZIP file has no data.pkl: not a model"))?;
    let (pickle, root) = Pickle::parse(table)?;

    let mut items = dict_items(&pickle, root)?;
    if let Some(&(_, inner)) = items.iter().find(|(key, _)| *key == "state_dict") {
        items = dict_items(&pickle, inner)?;
    }
    ensure!(
        items.iter().all(|(key, _)| *key != "_strategy"),
        Unsupported,
        "it has a `_strategy`, so the rwkv package has converted it: use the original checkpoint"
    );
    items.retain(|(name, _)| !crate::transformers::is_position_list(name));
    let mut tensors = Tensors::new();
    // Tied weights may use a storage twice. Beyond that, views could describe a model of any size.
    let mut allowance = source.len().saturating_mul(2);
    for (name, value) in items {
        let tensor = View::parse(&pickle, value).and_then(|view| view.open(source, &entries));
        let tensor = tensor.map_err(|error| error.in_tensor(name))?;
        allowance = allowance.checked_sub(tensor.byte_len()).ok_or_else(|| {
            error!(Invalid, "with it, the tensors are more than twice the file's size").in_tensor(name)
        })?;
        tensors.add(name.to_owned(), tensor)?;
    }
    Ok(tensors)
}

fn list_entries(source: &Source) -> Result<Entries> {
    // The library would search all of a cut file for its end record, which is 22 bytes and a comment.
    let tail = &source[source.len().saturating_sub(22 + usize::from(u16::MAX))..];
    let has_end = tail.windows(4).any(|signature| signature == b"PK\x05\x06");
    ensure!(has_end, TensorDataCut, "the file is cut short: its ZIP directory is missing");

    let damaged = |cause| error!(Invalid, "the ZIP directory is damaged: {cause}");
    let mut archive = ZipArchive::new(io::Cursor::new(&source[..])).map_err(damaged)?;
    let mut entries = Entries::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(damaged)?;
        let path = String::from_utf8_lossy(entry.name_raw());
        let is_stored = entry.compression() == CompressionMethod::Stored;
        ensure!(is_stored, Unsupported, "entry {} is compressed, which torch.save never does", Quoted(&path));
        let start = entry.data_start().unwrap_or(u64::MAX);
        let end = start.saturating_add(entry.compressed_size());
        ensure!(end <= source.len() as u64, TensorDataCut, "entry {} lies outside the file", Quoted(&path));
        let name = path.split_once('/').map_or(&*path, |(_, name)| name);
        entries.insert(name.to_owned(), start as usize..end as usize);
    }
    Ok(entries)
}

fn dict_items<'a>(pickle: &Pickle<'a>, id: Id) -> Result<Vec<(&'a str, Id)>> {
    let items = match pickle.get(id) {
        Object::Dict(items) => {
            items.chunks_exact(2).map(|pair| Some((pickle.text(pair[0])?, pair[1]))).collect()
        }
        _ => None,
    };
    items.ok_or_else(|| error!(Unsupported, "the file holds something other than a table of named tensors"))
}

/// A tensor's place in its storage, counted in values.
struct View<'a> {
    class: &'a str,
    key: &'a str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn parse(pickle: &Pickle<'a>, id: Id) -> Result<Self> {
        let id = match pickle.call(id) {
            Some(("torch._utils", "_rebuild_parameter", &[tensor, ..])) => tensor,
            _ => id,
        };
        match pickle.call(id) {
            Some(("torch._utils", "_rebuild_tensor_v2", arguments)) => {
                Self::from_arguments(pickle, arguments)
                    .ok_or_else(|| error!(Invalid, "its storage, offset, shape or strides are damaged"))
            }
            Some((module, name, _)) => Err(error!(
                Unsupported,
                "it is a call of {}, not a tensor",
                Quoted(&format!("{module}.{name}"))
            )),
            None => Err(error!(Unsupported, "it is not a tensor")),
        }
    }

    fn from_arguments(pickle: &Pickle<'a>, arguments: &[Id]) -> Option<Self> {
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        let Object::Persistent(storage) = *pickle.get(storage) else { return None };
        // ("storage", class, key, device, count)
        let &[_, class, key, ..] = pickle.sequence(storage)? else { return None };
        let Object::Global("torch", class) = *pickle.get(class) else { return None };
        let sizes = |id| -> Option<Vec<usize>> {
            let items = pickle.sequence(id).filter(|items| items.len() <= MAX_RANK)?;
            items.iter().map(|&item| pickle.size(item)).collect()
        };
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        let view = Self { class, key: pickle.text(key)?, offset: pickle.size(offset)?, shape, strides };
        (view.shape.len() == view.strides.len()).then_some(view)
    }

    fn open(&self, source: &Source, entries: &Entries) -> Result<Tensor> {
        let dtype = match self.class {
            "FloatStorage" => DType::F32,
            "HalfStorage" => DType::F16,
            "BFloat16Storage" => DType::BF16,
            other => return Err(error!(BadTensorType, "type {} is not supported", Quoted(other))),
        };
        let storage = entries.get(&format!("data/{}", self.key));
        let storage =
            storage.ok_or_else(|| error!(Invalid, "its storage {} is missing", Quoted(self.key)))?;
        byte_size(dtype, &self.shape)?;
        let steps =
            self.shape.iter().zip(&self.strides).map(|(axis, stride)| (axis - 1).saturating_mul(*stride));
        let span = steps.fold(1, usize::saturating_add);
        let size = dtype.block_bytes();
        let fits = self.offset.saturating_add(span) <= storage.len() / size;
        ensure!(fits, TensorDataCut, "it reaches past the end of its storage");
        Tensor::stored(dtype, &[span], source, storage.start + self.offset * size)?
            .strided(&self.shape, &self.strides)
    }
}
