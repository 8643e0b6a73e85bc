//! RWKV-7 models of the released sizes with random weights, to time without a download. A dense
//! product takes the same time whatever its values.

use redpoll_core::quantize::{Rounding, quantize};
use redpoll_formats::{Architecture, Checkpoint, Format, RwkvConfig, RwkvVersion, Tensor, Tensors};

use crate::{DType, Error, Result, quantizing::quantize_tensors, sampler::Random};

const VOCAB: usize = 65_536;
const HEAD_SIZE: usize = 64;
/// A matrix repeats this many values: a prime number of the largest blocks, so that its rows differ.
const PERIOD: usize = 61 * 256;

/// Name, layers, width, and the ranks of w, a, v and g.
const SIZES: [(&str, usize, usize, [usize; 4]); 5] = [
    ("rwkv7-0.1b", 12, 768, [64, 64, 32, 128]),
    ("rwkv7-0.4b", 24, 1024, [64, 64, 32, 128]),
    ("rwkv7-1.5b", 24, 2048, [96, 96, 64, 256]),
    ("rwkv7-2.9b", 32, 2560, [96, 96, 64, 320]),
    ("rwkv7-7.2b", 32, 4096, [128, 128, 96, 480]),
];

/// The model called `name`, in the types that `quant` would give its F16 file.
pub(crate) fn checkpoint(name: &str, quant: Option<DType>) -> Result<Checkpoint> {
    let Some(&(_, layers, width, ranks)) = SIZES.iter().find(|size| size.0 == name) else {
        let names = SIZES.map(|size| size.0).join(", ");
        return Err(Error::invalid(format!("there is no random model called {name:?}: use one of {names}")));
    };
    let mut tensors = Tensors::new();
    let mut add_norm = |name: &str| {
        tensors.insert(format!("{name}.weight"), uniform(&[width], 0.8, 1.2));
        tensors.insert(format!("{name}.bias"), uniform(&[width], -0.1, 0.1));
    };
    ["blocks.0.ln0", "ln_out"].into_iter().for_each(&mut add_norm);
    for layer in 0..layers {
        ["ln1", "ln2", "att.ln_x"].into_iter().for_each(|name| add_norm(&format!("blocks.{layer}.{name}")));
    }
    tensors.extend(["emb.weight", "head.weight"].map(|name| (name.into(), matrix(DType::F16, VOCAB, width))));
    for layer in 0..layers {
        let mut add = |name: &str, tensor| tensors.insert(format!("blocks.{layer}.{name}"), tensor);
        for name in ["receptance", "key", "value", "output"] {
            add(&format!("att.{name}.weight"), matrix(DType::F16, width, width));
        }
        add("ffn.key.weight", matrix(DType::F16, 4 * width, width));
        add("ffn.value.weight", matrix(DType::F16, width, 4 * width));
        add("att.x_rwkvag", uniform(&[6, width], 0.0, 1.0));
        for name in ["ffn.x_k", "att.k_k", "att.k_a", "att.r_k"] {
            add(name, uniform(&[width], 0.0, 1.0));
        }
        for (letter, rank) in "wavg".chars().zip(ranks).filter(|&(letter, _)| letter != 'v' || layer > 0) {
            add(&format!("att.{letter}1"), matrix(DType::F16, rank, width));
            add(&format!("att.{letter}2"), matrix(DType::F16, width, rank));
            if letter != 'g' {
                add(&format!("att.{letter}0"), uniform(&[width], -1.0, 1.0));
            }
        }
    }
    if let Some(dtype) = quant {
        // This only chooses the types. Rounding one period of each matrix is much quicker than all of it.
        quantize_tensors(&mut tensors, dtype)?;
        for tensor in tensors.values_mut().filter(|tensor| tensor.dtype().is_quantized()) {
            *tensor = matrix(tensor.dtype(), tensor.shape()[0], tensor.shape()[1]);
        }
    }
    let heads = width / HEAD_SIZE;
    let config =
        RwkvConfig { version: RwkvVersion::V7, vocab: VOCAB, width, layers, heads, group_norm_eps: 64e-5 };
    Ok(Checkpoint::new(Format::Ggmf, Architecture::Rwkv(config), tensors))
}

fn values(len: usize, low: f32, high: f32) -> Vec<f32> {
    let mut random = Random::SplitMix(len as u64);
    (0..len).map(|_| low + (high - low) * random.next() as f32).collect()
}

fn uniform(shape: &[usize], low: f32, high: f32) -> Tensor {
    Tensor::from_f32(shape, &values(shape.iter().product(), low, high))
}

/// Its outputs are of about the size of its inputs.
fn matrix(dtype: DType, rows: usize, columns: usize) -> Tensor {
    Tensor::computed(dtype, &[rows, columns], move || {
        let bytes_for = |count| dtype.bytes_for(count).expect("both are whole blocks");
        let (largest, mut period) = ((3.0 / columns as f32).sqrt(), vec![0; bytes_for(PERIOD)]);
        quantize(dtype, Rounding::Extremes, &values(PERIOD, -largest, largest), &mut period);
        let mut bytes = period.repeat((rows * columns).div_ceil(PERIOD));
        bytes.truncate(bytes_for(rows * columns));
        Ok(bytes)
    })
}
