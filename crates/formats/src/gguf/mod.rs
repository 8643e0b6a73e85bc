//! llama.cpp's format: typed metadata, a table of tensors, then their aligned data.

mod decoder;
mod encoder;
pub(crate) mod metadata;
pub(crate) mod parts;
mod rwkv;
mod write;

use std::path::Path;

use metadata::Scalar;
use parts::Part;
pub use parts::first_part;
use redpoll_core::DType;
pub use write::write;

use crate::{
    Architecture, Checkpoint, ErrorKind, Family, Format, Metadata, RwkvVersion, Summary, Tensor, Tensors,
    Value, balance,
    error::{Quoted, Result, ensure, error},
    ggmf,
    settings::Settings,
    source::{Cursor, Source},
    tensor::ByName,
};

pub(crate) const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;

/// The names of the type ids.
const TYPES: [&str; 40] = [
    "F32",
    "F16",
    "Q4_0",
    "Q4_1",
    "Q4_2",
    "Q4_3",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q8_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "Q8_K",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ3_XXS",
    "IQ1_S",
    "IQ4_NL",
    "IQ3_S",
    "IQ2_S",
    "IQ4_XS",
    "I8",
    "I16",
    "I32",
    "I64",
    "F64",
    "IQ1_M",
    "BF16",
    "Q4_0_4_4",
    "Q4_0_4_8",
    "Q4_0_8_8",
    "TQ1_0",
    "TQ2_0",
    "IQ4_NL_4_4",
    "IQ4_NL_4_8",
    "IQ4_NL_8_8",
    "MXFP4",
];

/// The ids of Redpoll's own types: `RP`, the version of their format, and their bits. They are far from
/// llama.cpp's, so other programs refuse them.
const OWN_TYPES: [(DType, u32); 3] =
    [(DType::R4, 0x5250_0104), (DType::R5, 0x5250_0105), (DType::R8, 0x5250_0108)];

fn type_id(dtype: DType) -> Option<u32> {
    let own = OWN_TYPES.iter().find(|(own, _)| *own == dtype).map(|&(_, id)| id);
    own.or_else(|| ggmf::type_id(dtype, &TYPES))
}

fn dtype_of(id: u32) -> Result<DType> {
    if let Some(&(dtype, _)) = OWN_TYPES.iter().find(|(_, own)| *own == id) {
        return Ok(dtype);
    }
    ensure!(!id.to_be_bytes().starts_with(b"RP"), BadTensorType, "type {id:#x} needs a newer Redpoll");
    ggmf::dtype_of(id, &TYPES, ErrorKind::BadTensorType)
}

/// The values of `general.architecture` that can run.
#[derive(Clone, Copy)]
enum Network {
    Rwkv(RwkvVersion),
    Decoder(Family),
    Encoder,
}

impl Network {
    fn name(self) -> &'static str {
        match self {
            Self::Rwkv(version) => version.name(),
            Self::Decoder(family) => family.name(),
            Self::Encoder => "bert",
        }
    }

    /// The network that `metadata` names, and the settings under its name.
    fn of(metadata: &Metadata) -> Result<(Self, Settings)> {
        let top = Settings::from_metadata(metadata, "general.");
        top.allow_only("type", &["model".into()])?;
        let name = top.need("architecture", Settings::text)?;
        let rwkv = [RwkvVersion::V6, RwkvVersion::V7].map(Self::Rwkv);
        let known = rwkv.into_iter().chain(Family::ALL.map(Self::Decoder)).chain([Self::Encoder]);
        match known.clone().find(|network| network.name() == name) {
            Some(network) => Ok((network, Settings::from_metadata(metadata, &format!("{name}.")))),
            None => Err(top.not_among("architecture", known.map(Self::name))),
        }
    }
}

/// One row of a file's table of tensors.
struct Entry {
    offset: usize,
    name: String,
    shape: Vec<usize>,
    dtype: DType,
}

/// One file's metadata and tensors.
fn read_file(source: &Source) -> Result<(Metadata, Tensors)> {
    let mut cursor = Cursor::new(source);
    let mut metadata = Metadata::new();
    let tensor_count = read_keys(&mut cursor, &mut metadata)?;
    // An unknown network is a better reason to give than one of its tensors' types.
    if metadata.contains_key("general.architecture") {
        Network::of(&metadata)?;
    }
    let table = read_table(&mut cursor, tensor_count)?;
    let alignment =
        Settings::from_metadata(&metadata, "general.").count("alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    let data = cursor.position().next_multiple_of(alignment);
    let mut tensors = Tensors::new();
    let mut used = 0;
    for Entry { offset, name, shape, dtype } in table {
        // Shared data would let a small file describe a model of any size.
        ensure!(offset >= used, Invalid, "tensor {} overlaps the one before it", Quoted(&name));
        ensure!(offset.is_multiple_of(alignment), Invalid, "tensor {} is not aligned", Quoted(&name));
        let tensor = Tensor::stored(dtype, &shape, source, data.saturating_add(offset))
            .map_err(|error| error.in_tensor(&name))?;
        used = offset + tensor.byte_len();
        tensors.add(name, tensor)?;
    }
    Ok((metadata, tensors))
}

fn part_count(metadata: &Metadata) -> Result<usize> {
    Ok(Settings::from_metadata(metadata, "split.").whole("count")?.unwrap_or(1))
}

/// The first part's metadata and the tensors of all `count` parts, of which `path` is any one.
fn read_parts(path: Option<&Path>, count: usize) -> Result<(Metadata, Tensors)> {
    let named =
        path.and_then(Part::of).filter(|part| part.count == count && (1..=count).contains(&part.number));
    let named = named.ok_or_else(|| {
        error!(Open, "this is one of {count} parts, which must be named like NAME-00001-of-{count:05}.gguf")
    })?;
    let mut first_metadata = Metadata::new();
    let mut tensors = Tensors::new();
    for index in 0..count {
        let path = named.sibling(index + 1);
        let mut add_part = || {
            let source = Source::open(&path)?;
            ensure!(source.starts_with(MAGIC), BadMagic, "this part is not a GGUF file");
            let (metadata, part) = read_file(&source)?;
            let is_in_place = part_count(&metadata)? == count
                && Settings::from_metadata(&metadata, "split.").whole("no")? == Some(index);
            ensure!(is_in_place, Invalid, "this is not part {} of {count}", index + 1);
            source.release(0..source.len());
            if index == 0 {
                first_metadata = metadata;
            }
            part.into_iter().try_for_each(|(name, tensor)| tensors.add(name, tensor))
        };
        add_part().map_err(|error| error.in_file(&path))?;
    }
    let stated =
        Settings::from_metadata(&first_metadata, "split.").whole("tensors.count")?.unwrap_or(tensors.len());
    ensure!(stated == tensors.len(), Invalid, "the parts hold {} tensors, not {stated}", tensors.len());
    Ok((first_metadata, tensors))
}

/// `path` is where `source` came from, and where its other parts are looked for.
pub(crate) fn read(source: &Source, path: Option<&Path>) -> Result<Checkpoint> {
    let own = read_file(source)?;
    let (metadata, mut tensors) = match part_count(&own.0)? {
        0 | 1 => own,
        count => read_parts(path, count)?,
    };
    let (network, settings) = Network::of(&metadata)?;
    // Balances are stored under their canonical names.
    let balances = balance::take_all(&mut tensors);
    let architecture = match network {
        Network::Rwkv(version) => Architecture::Rwkv(rwkv::import(&mut tensors, &settings, version)?),
        Network::Decoder(family) => Architecture::Decoder(decoder::import(&mut tensors, &settings, family)?),
        Network::Encoder => Architecture::Encoder(encoder::import(&mut tensors, &settings)?),
    };
    tensors.extend(balances);
    Ok(Checkpoint { metadata, ..Checkpoint::new(Format::Gguf, architecture, tensors) })
}

/// The keys and values of the GGUF file at `path`, whatever its architecture and tensors.
pub fn read_metadata(path: &Path) -> Result<Metadata> {
    let read = |source: Source| {
        ensure!(source.starts_with(MAGIC), BadMagic, "this is not a GGUF file");
        let mut metadata = Metadata::new();
        read_keys(&mut Cursor::new(&source), &mut metadata)?;
        Ok(metadata)
    };
    Source::open(path).and_then(read).map_err(|error| error.in_file(path))
}

/// Judges a model from the `start` of its file, or of its first part. `None` asks for more bytes. An error
/// says why it cannot run, and comes as early as the bytes allow: for an unknown architecture, before the
/// vocabulary.
pub fn check_header(start: &[u8]) -> Result<Option<Summary>> {
    if start.len() < MAGIC.len() {
        return Ok(None);
    }
    ensure!(start.starts_with(MAGIC), BadMagic, "this is not a GGUF file");
    let mut cursor = Cursor::new(start);
    let mut metadata = Metadata::new();
    let table = read_keys(&mut cursor, &mut metadata).and_then(|count| read_table(&mut cursor, count));
    if metadata.contains_key("general.architecture") {
        Network::of(&metadata)?;
    }
    let table = match table {
        Err(error) if matches!(error.kind(), ErrorKind::ShortHeader | ErrorKind::TensorHeaderCut) => {
            return Ok(None);
        }
        table => table?,
    };
    let (network, settings) = Network::of(&metadata)?;
    let shape_of =
        |name: &str| table.iter().find(|entry| entry.name == name).map(|entry| entry.shape.clone());
    let tokens = metadata.get("tokenizer.ggml.tokens").and_then(Value::as_strings).map_or(0, <[_]>::len);
    let vocab = shape_of("token_embd.weight").map_or(tokens, |shape| shape[0]);
    let summary = match network {
        Network::Rwkv(version) => Summary::rwkv(version.name()),
        Network::Decoder(family) => {
            Summary::of(Architecture::Decoder(decoder::config(&settings, family, vocab, None)?))
        }
        Network::Encoder => Summary::of(Architecture::Encoder(encoder::config(&settings, shape_of)?)),
    };
    if part_count(&metadata)? > 1 {
        return Ok(Some(summary));
    }
    let weights = table.iter().filter(|entry| !balance::is_balance(&entry.name));
    Ok(Some(summary.with_weights(weights.map(|entry| (entry.dtype, &entry.shape[..])))))
}

/// Reads from the file's start to its table, and returns the number of tensors in that. After an error,
/// `metadata` has the keys that came before it.
fn read_keys(cursor: &mut Cursor, metadata: &mut Metadata) -> Result<usize> {
    let short = || error!(ShortHeader, "the file is cut short inside its header");
    let version = cursor.take(MAGIC.len()).and_then(|_| cursor.u32()).ok_or_else(short)?;
    ensure!(version.swap_bytes() != 3, BadVersion, "big-endian GGUF is not supported");
    ensure!(matches!(version, 2 | 3), BadVersion, "GGUF version {version} is not supported, only 2 and 3");
    let (tensor_count, key_count) = cursor.size().zip(cursor.size()).ok_or_else(short)?;
    for index in 0..key_count {
        let key =
            String::read(cursor).ok_or_else(|| error!(ShortHeader, "key {index} is cut short or damaged"))?;
        let value = Value::read(cursor)
            .ok_or_else(|| error!(ShortHeader, "the value of {} is cut short or damaged", Quoted(&key)))?;
        ensure!(!metadata.contains_key(&key), Invalid, "key {} appears twice", Quoted(&key));
        metadata.insert(key, value);
    }
    Ok(tensor_count)
}

/// The entries in the order of their data.
fn read_table(cursor: &mut Cursor, count: usize) -> Result<Vec<Entry>> {
    let mut table = Vec::new();
    for index in 0..count {
        let cut = || error!(TensorHeaderCut, "the header of tensor {index} is cut short or damaged");
        let (name, rank) = String::read(cursor).zip(cursor.u32()).ok_or_else(cut)?;
        ensure!((1..=4).contains(&rank), BadRank, "tensor {} has {rank} axes, not 1 to 4", Quoted(&name));
        let mut shape = (0..rank).map(|_| cursor.size()).collect::<Option<Vec<_>>>().ok_or_else(cut)?;
        shape.reverse();
        let (id, offset) = cursor.u32().zip(cursor.size()).ok_or_else(cut)?;
        let dtype = dtype_of(id).map_err(|error| error.in_tensor(&name))?;
        table.push(Entry { offset, name, shape, dtype });
    }
    table.sort_by_key(|entry| entry.offset);
    Ok(table)
}
