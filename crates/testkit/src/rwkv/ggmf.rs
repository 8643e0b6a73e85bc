//! rwkv.cpp's files, trusted: a header of six words, then tensors until the end.

use std::{fs, path::Path};

use redpoll_core::DType;
use tempfile::TempPath;

use super::Rwkv;
use crate::{Tensor, Tensors};

const MAGIC: usize = 0x6767_6d66;

const TYPE_IDS: [(DType, usize); 10] = [
    (DType::F32, 0),
    (DType::F16, 1),
    (DType::Q4_0, 2),
    (DType::Q4_1, 3),
    (DType::Q5_0, 7),
    (DType::Q5_1, 8),
    (DType::Q8_0, 9),
    (DType::Q4_K, 13),
    (DType::Q5_K, 14),
    (DType::Q6_K, 15),
];

impl Rwkv {
    /// Reads a ggmf file.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let file = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        assert_eq!(word(&mut &file[..]), MAGIC);
        let (mut rest, mut tensors) = (&file[24..], Tensors::new());
        while !rest.is_empty() {
            let [rank, name_len, id] = [(); 3].map(|()| word(&mut rest));
            let (dtype, _) = *TYPE_IDS.iter().find(|known| known.1 == id).expect("an unknown type");
            let mut shape: Vec<usize> = (0..rank).map(|_| word(&mut rest)).collect();
            shape.reverse();
            let name = String::from_utf8(take(&mut rest, name_len)).unwrap();
            let bytes = take(&mut rest, dtype.bytes_for(shape.iter().product()).unwrap());
            tensors.insert(name, Tensor::stored(&shape, dtype, bytes));
        }
        Self { tensors, round_activations: false }
    }

    /// Writes a ggmf file of version 101.
    pub fn write(&self, path: impl AsRef<Path>) {
        let main_type = self.tensors.get("blocks.0.att.key.weight").map_or(0, type_id);
        let mut file = words(&[MAGIC, 101, self.vocab(), self.width(), self.layers(), main_type]);
        for (name, tensor) in &self.tensors {
            file.extend(words(&[tensor.shape.len(), name.len(), type_id(tensor)]));
            file.extend(tensor.shape.iter().rev().flat_map(|&len| words(&[len])));
            file.extend(name.as_bytes());
            file.extend(&tensor.bytes);
        }
        fs::write(path, file).unwrap();
    }

    /// Writes a ggmf file that is deleted when the result is dropped.
    pub fn file(&self) -> TempPath {
        let path = tempfile::NamedTempFile::with_suffix(".bin").unwrap().into_temp_path();
        self.write(&path);
        path
    }
}

fn type_id(tensor: &Tensor) -> usize {
    let found = TYPE_IDS.iter().find(|known| known.0 == tensor.dtype);
    found.unwrap_or_else(|| panic!("ggmf cannot hold {}", tensor.dtype)).1
}

fn take(rest: &mut &[u8], len: usize) -> Vec<u8> {
    rest.split_off(..len).expect("the file is cut short").to_vec()
}

fn word(rest: &mut &[u8]) -> usize {
    u32::from_le_bytes(take(rest, 4).try_into().unwrap()) as usize
}

fn words(values: &[usize]) -> Vec<u8> {
    values.iter().flat_map(|&value| (value as u32).to_le_bytes()).collect()
}
