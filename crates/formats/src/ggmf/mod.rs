//! rwkv.cpp's format: a header, then each tensor's header, name and data, with no padding.

mod write;

use std::path::Path;

use redpoll_core::{DType, stored_type};
pub(crate) use write::type_id;
pub use write::{is_quantizable, write};

use crate::{
    Architecture, Checkpoint, Error, ErrorKind, Format, RwkvVersion, Tensor, Tensors,
    detect::detect,
    error::{Result, ensure, error},
    rwkv,
    source::{Cursor, Source},
    tensor::ByName,
};

pub(crate) const MAGIC: &[u8] = b"fmgg";

/// The names of the type ids. From Q5_0 on, the ids are one higher than GGUF's.
const TYPES: [&str; 17] = [
    "F32", "F16", "Q4_0", "Q4_1", "Q4_1_O", "Q4_2", "Q4_3", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K",
    "Q4_K", "Q5_K", "Q6_K", "Q8_K",
];

/// The start of a ggmf file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// 101, or 100 for old unquantized files.
    pub version: u32,
    /// Rows of the embedding.
    pub vocab: u32,
    /// Columns of the embedding.
    pub width: u32,
    /// Number of blocks.
    pub layers: u32,
    /// The type of most matrices.
    pub dtype: DType,
}

/// A ggmf file as it is stored.
#[derive(Clone, Debug)]
pub struct File {
    /// The header.
    pub header: Header,
    /// The tensors in file order, with their stored axes (outermost first).
    pub tensors: Vec<(String, Tensor)>,
}

impl File {
    /// Reads the headers of the file at `path`, without asking whether they make a model.
    pub fn open(path: &Path) -> Result<Self> {
        let source = Source::open(path)?;
        let file = detect(&source).and_then(|format| {
            ensure!(format == Format::Ggmf, BadMagic, "this is a {format} file, not a ggmf one");
            Self::parse(&source)
        });
        file.map_err(|error| error.in_file(path))
    }

    fn parse(source: &Source) -> Result<Self> {
        let mut cursor = Cursor::new(source);
        let header = read_header(&mut cursor)?;
        let mut tensors = Vec::new();
        while !cursor.rest().is_empty() {
            tensors.push(read_tensor(&mut cursor, source)?);
        }
        Ok(Self { header, tensors })
    }
}

/// The type with the given id among `names`, or an error of `kind`.
pub(crate) fn dtype_of(id: u32, names: &[&str], kind: ErrorKind) -> Result<DType> {
    match names.get(id as usize) {
        Some(name) => {
            stored_type(name).ok_or_else(|| Error::new(kind, format!("type {name} is not supported")))
        }
        None => Err(Error::new(kind, format!("type {id} is unknown"))),
    }
}

fn read_header(cursor: &mut Cursor) -> Result<Header> {
    let mut field =
        || cursor.u32().ok_or_else(|| error!(ShortHeader, "the file is cut short inside its header"));
    let [_magic, version, vocab, width, layers, dtype] =
        [field()?, field()?, field()?, field()?, field()?, field()?];
    ensure!(matches!(version, 100 | 101), BadVersion, "ggmf version {version} is unknown: 100 and 101 exist");
    let dtype = dtype_of(dtype, &TYPES, ErrorKind::BadHeaderType)?;
    ensure!(
        version == 101 || !dtype.is_quantized(),
        BadHeaderType,
        "version 100 has {dtype} blocks in an obsolete layout: quantize the model again"
    );
    Ok(Header { version, vocab, width, layers, dtype })
}

fn read_tensor(cursor: &mut Cursor, source: &Source) -> Result<(String, Tensor)> {
    let start = cursor.position();
    let cut = || error!(TensorHeaderCut, "the file is cut short inside the tensor header at byte {start}");
    let mut field = || cursor.u32().ok_or_else(cut);
    let [rank, name_len, dtype] = [field()?, field()?, field()?];
    ensure!((1..=3).contains(&rank), BadRank, "the tensor at byte {start} has {rank} axes, not 1 to 3");
    let mut shape = (0..rank).map(|_| Ok(field()? as usize)).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let name = String::from_utf8_lossy(cursor.take(name_len as usize).ok_or_else(cut)?).into_owned();
    let tensor = dtype_of(dtype, &TYPES, ErrorKind::BadTensorType)
        .and_then(|dtype| Tensor::stored(dtype, &shape, source, cursor.position()))
        .map_err(|error| match (error.kind(), &*name) {
            (ErrorKind::TensorDataCut, "head.weight") => {
                Error::new(ErrorKind::LastTensorCut, error.to_string())
            }
            _ => error,
        })
        .map_err(|error| error.in_tensor(&name))?;
    cursor.take(tensor.byte_len());
    Ok((name, tensor))
}

pub(crate) fn read(source: &Source) -> Result<Checkpoint> {
    let File { header, tensors: stored } = File::parse(source)?;
    let mut tensors = Tensors::new();
    stored.into_iter().try_for_each(|(name, tensor)| tensors.add(name, tensor))?;

    let expected = [header.vocab as usize, header.width as usize];
    let shape = tensors.require("emb.weight")?.shape();
    if shape != expected {
        let error = error!(EmbeddingShape, "its shape is {shape:?}, but the header gives {expected:?}");
        return Err(error.in_tensor("emb.weight"));
    }
    let stated = rwkv::Stated { layers: Some(header.layers as usize), ..Default::default() };
    let mut config = rwkv::normalise(&mut tensors, &stated)?;
    if matches!(config.version, RwkvVersion::V5_1 | RwkvVersion::V5_2) {
        // rwkv.cpp's value rather than training's, so that replacing that library changes no result.
        config.group_norm_eps = 1e-5;
    }
    let checkpoint = Checkpoint::new(Format::Ggmf, Architecture::Rwkv(config), tensors);
    Ok(Checkpoint { ggmf_type: Some(header.dtype), ..checkpoint })
}
