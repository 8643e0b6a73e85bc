//! Makes the files that other programs write, with none of the code under test.

use std::io::{Cursor, Seek, Write};

use redpoll_core::DType;
use redpoll_formats::Checkpoint;
use redpoll_testkit::{Llama, Rwkv, RwkvSpec, Tensor, Tensors, Version};
use safetensors::{Dtype, tensor::TensorView};
use zip::{ZipWriter, write::SimpleFileOptions};

pub fn f32_tensor(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, DType::F32, values)
}

/// Swaps the last two axes.
pub fn transpose(tensor: &Tensor) -> Tensor {
    let (outer, &[rows, columns]) = tensor.shape.split_last_chunk().unwrap();
    let matrices = tensor.values.chunks(rows * columns);
    let values = matrices.flat_map(|matrix| (0..matrix.len()).map(|i| matrix[i % rows * columns + i / rows]));
    Tensor::new(&[outer, &[columns, rows]].concat(), tensor.dtype, &values.collect::<Vec<_>>())
}

/// A model so small that nearly all of its file is headers.
pub fn tiny_rwkv(version: Version) -> Rwkv {
    RwkvSpec {
        vocab: 5,
        width: 4,
        hidden: 6,
        head_size: 2,
        layers: 2,
        ranks: [2, 3, 2, 3],
        ..RwkvSpec::new(version)
    }
    .build()
}

pub fn open_rwkv(model: &Rwkv) -> Checkpoint {
    Checkpoint::from_bytes(std::fs::read(model.file()).unwrap()).unwrap()
}

/// The checkpoint from which rwkv.cpp's converter would have made `model`.
pub fn blinkdl(model: &Rwkv) -> Tensors {
    let (version, width) = (model.version(), model.width());
    let is_v5 = matches!(version, Version::V5_1 | Version::V5_2);
    let mut raw = Tensors::new();
    for (name, tensor) in &model.tensors {
        let squeezed: Vec<_> = tensor.shape.iter().copied().filter(|&axis| axis > 1).collect();
        let mapped = |undo: fn(f32) -> f32| {
            f32_tensor(&squeezed, &Vec::from_iter(tensor.values.iter().map(|&x| undo(x))))
        };
        let tensor = match name.rsplit('.').next().unwrap() {
            "time_decay" if version == Version::V4 => mapped(|x| (-x).ln()),
            "time_decay" if is_v5 => mapped(|x| (-x.ln()).ln()),
            "time_decay" => f32_tensor(&[1, 1, width], &tensor.values),
            "time_first" if is_v5 => mapped(f32::ln),
            "time_faaaa" => mapped(|x| x),
            "x_rwkvag" => {
                for (mix, values) in "rwkvag".chars().zip(tensor.values.chunks(width)) {
                    raw.insert(name.replace("rwkvag", &mix.to_string()), f32_tensor(&[1, 1, width], values));
                }
                continue;
            }
            last if last.ends_with(['1', '2']) => transpose(tensor),
            last if last.starts_with("time_m") => f32_tensor(&[1, 1, width], &tensor.values),
            _ => tensor.clone(),
        };
        raw.insert(name.clone(), tensor);
    }
    raw
}

/// Applies each replacement to each name, in order.
pub fn renamed(tensors: &Tensors, replacements: &[(&str, &str)]) -> Tensors {
    let rename =
        |name: &String| replacements.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

pub fn safetensors(tensors: &Tensors) -> Vec<u8> {
    let views = tensors.iter().map(|(name, tensor)| {
        let dtype = if tensor.dtype == DType::F32 { Dtype::F32 } else { Dtype::F16 };
        (name, TensorView::new(dtype, tensor.shape.clone(), &tensor.bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// A `torch.save` file of F32 tensors, in the making.
#[derive(Default)]
pub struct Torch {
    /// The pickled keys and values of the table.
    pub items: Vec<u8>,
    pub storages: Vec<Vec<u8>>,
}

pub fn pickled_text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

impl Torch {
    pub fn of(tensors: &Tensors) -> Self {
        let mut torch = Self::default();
        for (name, Tensor { shape, bytes, .. }) in tensors {
            let strides: Vec<usize> =
                (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect();
            torch.view(name, torch.storages.len(), 0, shape, &strides);
            torch.storages.push(bytes.clone());
        }
        torch
    }

    pub fn view(&mut self, name: &str, storage: usize, offset: usize, shape: &[usize], strides: &[usize]) {
        let int = |value: usize| [&[0x8a, 8][..], &(value as u64).to_le_bytes()].concat();
        let tuple = |values: &[usize]| {
            [b"(", &values.iter().flat_map(|&value| int(value)).collect::<Vec<_>>()[..], b"t"].concat()
        };
        let parts: [&[u8]; 11] = [
            &pickled_text(name),
            b"ctorch._utils\n_rebuild_tensor_v2\n((",
            &pickled_text("storage"),
            b"ctorch\nFloatStorage\n",
            &pickled_text(&storage.to_string()),
            &pickled_text("cpu"),
            b"K\0tQ",
            &int(offset),
            &tuple(shape),
            &tuple(strides),
            b"\x89}tR",
        ];
        self.items.extend(parts.concat());
    }

    pub fn pickle(&self) -> Vec<u8> {
        [b"\x80\x02ccollections\nOrderedDict\nq\0)R(", &self.items[..], b"u}b."].concat()
    }

    pub fn write<W: Write + Seek>(&self, pickle: &[u8], out: W, zip64: bool) -> W {
        let (mut zip, options) = (ZipWriter::new(out), SimpleFileOptions::default().large_file(zip64));
        let storages =
            self.storages.iter().enumerate().map(|(key, bytes)| (format!("data/{key}"), &bytes[..]));
        for (name, bytes) in [("data.pkl".to_owned(), pickle)].into_iter().chain(storages) {
            zip.start_file(format!("archive/{name}"), options).unwrap();
            zip.write_all(bytes).unwrap();
        }
        zip.finish().unwrap()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.write(&self.pickle(), Cursor::new(Vec::new()), false).into_inner()
    }
}

/// The values of a query or key tensor with rows `i` and `i + head_size / 2` made neighbours.
pub fn interleaved(name: &str, tensor: &Tensor, head_size: usize) -> Vec<f32> {
    if !name.contains("q_proj") && !name.contains("k_proj") {
        return tensor.values.clone();
    }
    let columns = tensor.values.len() / tensor.shape[0];
    let heads = tensor.values.chunks(head_size * columns).flat_map(|head| {
        let (first, second) = head.split_at(head.len() / 2);
        first.chunks(columns).zip(second.chunks(columns)).flat_map(|(a, b)| [a, b].concat())
    });
    heads.collect()
}

/// A llama2.c file; `group` matters only in version 2.
pub fn llama2c(model: &Llama, version: i32, group: usize) -> Vec<u8> {
    let spec = model.spec;
    let vocab = if version == 0 && !spec.tied { -(spec.vocab as i32) } else { spec.vocab as i32 };
    let [width, hidden, layers, heads, kv_heads, context] =
        [spec.width, spec.hidden, spec.layers, spec.heads, spec.kv_heads, spec.context]
            .map(|size| size as i32);
    let mut file = [width, hidden, layers, heads, kv_heads, vocab, context].map(i32::to_le_bytes).concat();
    let mut order = "embed input_ q_proj k_proj v_proj o_proj post_ gate down up_ model.norm rope lm_head";
    if version > 0 {
        order = "input_ post_ model.norm embed q_proj k_proj v_proj o_proj gate down up_ lm_head";
        let start = [0x616b_3432, version].map(i32::to_le_bytes).concat();
        file = [&start, &file, &[u8::from(spec.tied)][..], &(group as u32).to_le_bytes()].concat();
        file.resize(256, 0);
    }
    for kind in order.split(' ') {
        if kind == "rope" {
            file.resize(file.len() + 4 * spec.context * spec.head_size, 0);
        }
        for (name, tensor) in model.tensors.iter().filter(|(name, _)| name.contains(kind)) {
            let mut floats = interleaved(name, tensor, spec.head_size);
            if version == 2 && tensor.shape.len() == 2 {
                let largest = |values: &[f32]| values.iter().fold(0f32, |most, value| most.max(value.abs()));
                let scales: Vec<f32> = floats.chunks(group).map(|values| largest(values) / 127.0).collect();
                file.extend(
                    floats
                        .iter()
                        .enumerate()
                        .map(|(i, value)| (value / scales[i / group]).round() as i8 as u8),
                );
                floats = scales;
            }
            file.extend(floats.iter().flat_map(|value| value.to_le_bytes()));
        }
    }
    file
}

/// Where the first occurrence of `text` ends.
pub fn end_of(file: &[u8], text: &str) -> usize {
    file.windows(text.len()).position(|window| window == text.as_bytes()).expect(text) + text.len()
}

pub fn patched(file: &[u8], at: usize, word: u32) -> Vec<u8> {
    [&file[..at], &word.to_le_bytes(), &file[at + 4..]].concat()
}
