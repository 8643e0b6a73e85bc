//! llama2.c's checkpoints: seven sizes, then unnamed tensors, each kind for all layers in turn.

use redpoll_core::DType;

use crate::{
    Architecture, Checkpoint, DecoderConfig, Family, Format, LayerConfig, Rope, Tensor, Tensors,
    decoder::{EMBEDDING, HEAD, LAYER, arrange},
    error::{Result, ensure, error},
    source::{Cursor, Source},
    tensor::{byte_size, f32_bytes},
};

pub(crate) const MAGIC: &[u8] = b"24ka";
const VERSIONED_HEADER_SIZE: usize = 256;

/// The header's fields, and the largest value of each that is taken for a size. The legacy format
/// has no magic number, so these limits are also what tells it from other files.
const FIELDS: [(&str, i32); 7] = [
    ("dim", 1 << 16),
    ("hidden_dim", 1 << 20),
    ("n_layers", 1 << 10),
    ("n_heads", 1 << 16),
    ("n_kv_heads", 1 << 16),
    ("vocab_size", 1 << 24),
    ("seq_len", 1 << 24),
];

struct Header {
    /// 0 is the legacy format.
    version: u32,
    /// The values of the [`FIELDS`].
    sizes: [usize; 7],
    tied: bool,
    /// Values to a scale in version 2.
    group: usize,
}

pub(crate) fn is_legacy(bytes: &[u8]) -> bool {
    read_header(&mut Cursor::new(bytes)).is_ok()
}

fn read_header(cursor: &mut Cursor) -> Result<Header> {
    let short = || error!(ShortHeader, "the file is cut short inside its header");
    let mut version = 0;
    if cursor.rest().starts_with(MAGIC) {
        version = cursor.take(MAGIC.len()).and_then(|_| cursor.u32()).ok_or_else(short)?;
        ensure!(matches!(version, 1 | 2), BadVersion, "llama2.c version {version} is unknown: 1 and 2 exist");
    }
    let (mut sizes, mut tied, mut group) = ([0; 7], true, 0);
    for (size, (name, limit)) in sizes.iter_mut().zip(FIELDS) {
        let mut value = cursor.array().map(i32::from_le_bytes).ok_or_else(short)?;
        if version == 0 && name == "vocab_size" && value < 0 {
            (value, tied) = (value.saturating_neg(), false);
        }
        ensure!((1..=limit).contains(&value), Invalid, "{name} is {value}, not 1 to {limit}");
        *size = value as usize;
    }
    if version > 0 {
        let (flag, size) = cursor.array::<1>().zip(cursor.u32()).ok_or_else(short)?;
        (tied, group) = (flag != [0], size as usize);
        cursor.take(VERSIONED_HEADER_SIZE - cursor.position()).ok_or_else(short)?;
    }
    let [width, _, _, heads, kv_heads, ..] = sizes;
    ensure!(width.is_multiple_of(heads), Invalid, "n_heads = {heads} does not divide dim = {width}");
    ensure!(
        heads.is_multiple_of(kv_heads),
        Invalid,
        "n_kv_heads = {kv_heads} does not divide n_heads = {heads}"
    );
    Ok(Header { version, sizes, tied, group })
}

fn config(header: &Header) -> Result<DecoderConfig> {
    let [width, hidden, layers, heads, kv_heads, vocab, context] = header.sizes;
    let head_size = width / heads;
    ensure!(head_size.is_multiple_of(2), Invalid, "the head size of {head_size} is odd");
    Ok(DecoderConfig {
        family: Family::Llama,
        vocab,
        width,
        context,
        norm_eps: 1e-5,
        embedding_scale: 1.0,
        ropes: vec![Rope::plain(head_size, 10_000.0)],
        layers: vec![LayerConfig::plain(heads, kv_heads, head_size, hidden); layers],
    })
}

/// The legacy format's unused table of sines and cosines.
const ROPE_TABLE: &str = "freq_cis";

/// Names and shapes in file order. They are made one at a time, so that a false number of layers
/// costs nothing.
fn layout(header: &Header) -> impl Iterator<Item = (String, Vec<usize>)> {
    let [width, hidden, layers, heads, kv_heads, vocab, context] = header.sizes;
    let head_size = width / heads;
    let one = |name: &str, shape: &[usize]| vec![(name.to_owned(), shape.to_vec(), 1)];
    let each =
        |name: &str, shape: &[usize]| vec![(format!("{LAYER}#.{name}.weight"), shape.to_vec(), layers)];
    let embedding = one(EMBEDDING, &[vocab, width]);
    let attention_norm = each("input_layernorm", &[width]);
    let attention = [("q", width), ("k", kv_heads * head_size), ("v", kv_heads * head_size), ("o", width)]
        .map(|(name, rows)| each(&format!("self_attn.{name}_proj"), &[rows, width]))
        .concat();
    let mlp_norm = each("post_attention_layernorm", &[width]);
    let mlp = [("gate", [hidden, width]), ("down", [width, hidden]), ("up", [hidden, width])]
        .map(|(name, shape)| each(&format!("mlp.{name}_proj"), &shape))
        .concat();
    let norm = one("model.norm.weight", &[width]);
    let head = if header.tied { Vec::new() } else { one(HEAD, &[vocab, width]) };
    let kinds = if header.version == 0 {
        let rope = one(ROPE_TABLE, &[context, head_size]);
        [embedding, attention_norm, attention, mlp_norm, mlp, norm, rope, head].concat()
    } else {
        [attention_norm, mlp_norm, norm, embedding, attention, mlp, head].concat()
    };
    kinds.into_iter().flat_map(|(name, shape, count)| {
        (0..count).map(move |layer| (name.replace('#', &layer.to_string()), shape.clone()))
    })
}

pub(crate) fn read(source: &Source) -> Result<Checkpoint> {
    let mut cursor = Cursor::new(source);
    let header = read_header(&mut cursor)?;
    let (mut tensors, mut offset) = (Tensors::new(), cursor.position());
    for (name, shape) in layout(&header) {
        let tensor = if header.version == 2 && shape.len() == 2 {
            int8_matrix(&shape, header.group, source, &mut offset)
        } else {
            Tensor::stored(DType::F32, &shape, source, offset).inspect(|tensor| offset += tensor.byte_len())
        };
        let tensor = tensor.map_err(|error| error.in_tensor(&name))?;
        tensors.insert(name, tensor);
    }
    tensors.remove(ROPE_TABLE);
    // With no names in the file, a wrong size in the header shows only here.
    let len = source.len();
    ensure!(offset == len, Invalid, "the header's sizes make a llama2.c file of {offset} bytes, not {len}");
    let config = config(&header)?;
    arrange::split_rope_pairs(&mut tensors, &config)?;
    Ok(Checkpoint::new(Format::Llama2c, Architecture::Decoder(config), tensors))
}

/// All of a matrix's signed bytes, then an `f32` scale for each `group` of them, across rows.
fn int8_matrix(shape: &[usize], group: usize, source: &Source, offset: &mut usize) -> Result<Tensor> {
    let count = byte_size(DType::F32, shape)? / 4;
    ensure!(
        count.is_multiple_of(group),
        Invalid,
        "the group size of {group} does not divide shape {shape:?}"
    );
    let scales = Tensor::stored(DType::F32, &[count / group], source, offset.saturating_add(count))?;
    let (source, range) = (source.clone(), *offset..*offset + count);
    *offset = range.end + scales.byte_len();

    let run = DType::Q8_F32.block_len();
    let dtype =
        if group.is_multiple_of(run) && shape[1].is_multiple_of(run) { DType::Q8_F32 } else { DType::F32 };
    Ok(scales.derive(dtype, shape, move |scales| {
        let groups = source[range.clone()].chunks_exact(group).zip(scales.to_f32()?);
        let bytes = if dtype == DType::F32 {
            let values = groups
                .flat_map(|(codes, scale)| codes.iter().map(move |&code| f32::from(code as i8) * scale));
            f32_bytes(&values.collect::<Vec<_>>())
        } else {
            let mut bytes = Vec::with_capacity(count / run * dtype.block_bytes());
            for (codes, scale) in groups {
                for codes in codes.chunks_exact(run) {
                    bytes.extend_from_slice(&scale.to_le_bytes());
                    bytes.extend_from_slice(codes);
                }
            }
            bytes
        };
        source.release(range.clone());
        Ok(bytes)
    }))
}
