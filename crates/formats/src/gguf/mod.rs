//! llama.cpp's format: typed metadata, a table of tensors, then their aligned data.

mod llama;
pub(crate) mod metadata;
mod rwkv;
mod write;

use metadata::Scalar;
pub use write::write;

use crate::{
    Architecture, Checkpoint, ErrorKind, Format, Metadata, RwkvVersion, Tensor, Tensors, Value,
    error::{Quoted, Result, ensure, error},
    ggmf::dtype_of,
    settings::Settings,
    source::{Cursor, Source},
    tensor::{ByName, layer_field},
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

pub(crate) fn read(source: &Source) -> Result<Checkpoint> {
    let mut cursor = Cursor::new(source);
    let short = || error!(ShortHeader, "the file is cut short inside its header");
    let version = cursor.take(MAGIC.len()).and_then(|_| cursor.u32()).ok_or_else(short)?;
    ensure!(version.swap_bytes() != 3, BadVersion, "big-endian GGUF is not supported");
    ensure!(matches!(version, 2 | 3), BadVersion, "GGUF version {version} is not supported, only 2 and 3");
    let (tensor_count, key_count) = cursor.size().zip(cursor.size()).ok_or_else(short)?;
    let metadata = read_metadata(&mut cursor, key_count)?;

    let top = Settings::from_metadata(&metadata, "");
    top.allow_only("general.type", &["model".into()])?;
    top.allow_only("split.count", &[0.into(), 1.into()])?;
    let name = top.need("general.architecture", Settings::text)?;
    let version = match name {
        "llama" => None,
        "rwkv6" => Some(RwkvVersion::V6),
        "rwkv7" => Some(RwkvVersion::V7),
        _ => return Err(top.unsupported("general.architecture")),
    };
    let alignment = top.count("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    let mut tensors = read_tensors(&mut cursor, tensor_count, alignment, source)?;
    let settings = Settings::from_metadata(&metadata, &format!("{name}."));
    let architecture = match version {
        Some(version) => Architecture::Rwkv(rwkv::import(&mut tensors, &settings, version)?),
        None => Architecture::Llama(llama::import(&mut tensors, &settings)?),
    };
    Ok(Checkpoint { metadata, ..Checkpoint::new(Format::Gguf, architecture, tensors) })
}

fn read_metadata(cursor: &mut Cursor, count: usize) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for index in 0..count {
        let key =
            String::read(cursor).ok_or_else(|| error!(ShortHeader, "key {index} is cut short or damaged"))?;
        let value = Value::read(cursor)
            .ok_or_else(|| error!(ShortHeader, "the value of {} is cut short or damaged", Quoted(&key)))?;
        ensure!(!metadata.contains_key(&key), Invalid, "key {} appears twice", Quoted(&key));
        metadata.insert(key, value);
    }
    Ok(metadata)
}

fn read_tensors(cursor: &mut Cursor, count: usize, alignment: usize, source: &Source) -> Result<Tensors> {
    let mut table = Vec::new();
    for index in 0..count {
        let cut = || error!(TensorHeaderCut, "the header of tensor {index} is cut short or damaged");
        let (name, rank) = String::read(cursor).zip(cursor.u32()).ok_or_else(cut)?;
        ensure!((1..=4).contains(&rank), BadRank, "tensor {} has {rank} axes, not 1 to 4", Quoted(&name));
        let mut shape = (0..rank).map(|_| cursor.size()).collect::<Option<Vec<_>>>().ok_or_else(cut)?;
        shape.reverse();
        let (dtype, offset) = cursor.u32().zip(cursor.size()).ok_or_else(cut)?;
        table.push((offset, name, shape, dtype));
    }
    table.sort();

    let data = cursor.position().next_multiple_of(alignment);
    let mut tensors = Tensors::new();
    let mut used = 0;
    for (offset, name, shape, dtype) in table {
        // Shared data would let a small file describe a model of any size.
        ensure!(offset >= used, Invalid, "tensor {} overlaps the one before it", Quoted(&name));
        ensure!(offset.is_multiple_of(alignment), Invalid, "tensor {} is not aligned", Quoted(&name));
        let tensor = dtype_of(dtype, &TYPES, ErrorKind::BadTensorType)
            .and_then(|dtype| Tensor::stored(dtype, &shape, source, data.saturating_add(offset)))
            .map_err(|error| error.in_tensor(&name))?;
        used = offset + tensor.byte_len();
        tensors.add(name, tensor)?;
    }
    Ok(tensors)
}

/// Pairs of a GGUF name and a canonical one. A pair also stands for its `.weight` and `.bias`.
struct Names {
    model: &'static [(&'static str, &'static str)],
    /// What stands before the layer's number in a canonical name; GGUF has `blk.`.
    layer_prefix: &'static str,
    layer: &'static [(&'static str, &'static str)],
}

impl Names {
    /// A name that is not in the table stays as it is.
    fn canonical(&self, name: &str) -> String {
        let translated = match layer_field(name, "blk.") {
            Some((layer, field)) => translate(field, self.layer.iter().copied())
                .map(|field| format!("{}{layer}.{field}", self.layer_prefix)),
            None => translate(name, self.model.iter().copied()),
        };
        translated.unwrap_or_else(|| name.to_owned())
    }

    /// Canonical `tensors` under GGUF's names.
    fn stored(&self, tensors: Tensors) -> Result<Tensors> {
        let reversed =
            |pairs: &'static [(&str, &str)]| pairs.iter().map(|&(stored, canonical)| (canonical, stored));
        let renamed = tensors.into_iter().map(|(name, tensor)| {
            let stored = translate(&name, reversed(self.model)).or_else(|| {
                let (layer, field) = layer_field(&name, self.layer_prefix)?;
                Some(format!("blk.{layer}.{}", translate(field, reversed(self.layer))?))
            });
            Ok((
                stored.ok_or_else(|| error!(Unsupported, "GGUF has no place for it").in_tensor(&name))?,
                tensor,
            ))
        });
        renamed.collect()
    }
}

fn translate<'a>(name: &str, mut pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Option<String> {
    pairs.find_map(|(from, to)| {
        let suffix = name.strip_prefix(from).filter(|suffix| matches!(*suffix, "" | ".weight" | ".bias"))?;
        Some(format!("{to}{suffix}"))
    })
}
