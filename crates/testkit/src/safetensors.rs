//! Safetensors files, trusted: a length, a JSON table, then the data.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Map, Value, from_value, json};

use crate::Tensor;

pub struct Entry {
    dtype: String,
    shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Entry {
    pub fn tensor(&self) -> Tensor {
        Tensor::stored(&self.shape, self.dtype.parse().unwrap(), self.bytes.clone())
    }
}

pub fn read(path: &Path) -> BTreeMap<String, Entry> {
    let file = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let (len, rest) = file.split_first_chunk().unwrap();
    let (table, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let mut table: Map<String, Value> = serde_json::from_slice(table).unwrap();
    table.remove("__metadata__");
    let entry = |(name, mut fields): (String, Value)| {
        let [start, end]: [usize; 2] = from_value(fields["data_offsets"].take()).unwrap();
        let dtype = from_value(fields["dtype"].take()).unwrap();
        let shape = from_value(fields["shape"].take()).unwrap();
        (name, Entry { dtype, shape, bytes: data[start..end].to_vec() })
    };
    table.into_iter().map(entry).collect()
}

/// Writes named tensors as a safetensors file.
pub fn write(path: &Path, tensors: &[(&String, &Tensor)]) {
    let (mut table, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, Tensor { shape, dtype, bytes, .. }) in tensors {
        assert!(!dtype.is_quantized(), "safetensors cannot hold {name} as {dtype}");
        let offsets = [data.len(), data.len() + bytes.len()];
        table[name] = json!({"dtype": dtype.to_string(), "shape": shape, "data_offsets": offsets});
        data.extend_from_slice(bytes);
    }
    let mut table = table.to_string().into_bytes();
    table.resize(table.len().next_multiple_of(8), b' ');
    fs::write(path, [&(table.len() as u64).to_le_bytes()[..], &table, &data].concat()).unwrap();
}
