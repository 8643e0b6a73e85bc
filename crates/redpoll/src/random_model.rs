//! Models of released shapes with random weights, to time without a download. A dense
//! product takes the same time whatever its values.

use redpoll_core::quantize::{Rounding, quantize};
use redpoll_formats::{
    Architecture, Checkpoint, Format, RwkvConfig, RwkvVersion, Tensor, Tensors, balance, check_config,
};

use crate::{
    DType, Error, Result,
    quantizing::{needs_calibration, quantize_tensors},
    sampler::Random,
};

const VOCAB: usize = 65_536;
const HEAD_SIZE: usize = 64;
/// A matrix repeats this many values: a prime number of the largest blocks, so that its rows differ.
const PERIOD: usize = 61 * 256;

/// Name, layers, width, and the ranks of w, a, v and g.
const RWKV_SIZES: [(&str, usize, usize, [usize; 4]); 5] = [
    ("rwkv7-0.1b", 12, 768, [64, 64, 32, 128]),
    ("rwkv7-0.4b", 24, 1024, [64, 64, 32, 128]),
    ("rwkv7-1.5b", 24, 2048, [96, 96, 64, 256]),
    ("rwkv7-2.9b", 32, 2560, [96, 96, 64, 320]),
    ("rwkv7-7.2b", 32, 4096, [128, 128, 96, 480]),
];

/// Names, and the part of each model's `config.json` that decides its speed.
const DECODERS: [(&str, &str); 5] = [
    (
        "smollm2-1.7b",
        r#"{"model_type": "llama", "vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192,
            "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 32,
            "max_position_embeddings": 8192, "rope_theta": 130000, "tie_word_embeddings": true}"#,
    ),
    (
        "qwen3-0.6b",
        r#"{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072,
            "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 40960, "rope_theta": 1e6}"#,
    ),
    (
        "qwen3.5-0.8b",
        r#"{"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584,
            "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
            "linear_num_key_heads": 16, "linear_num_value_heads": 16, "max_position_embeddings": 262144,
            "rope_theta": 1e7}"#,
    ),
    (
        "lfm2-1.2b",
        r#"{"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 2048, "block_ff_dim": 12288,
            "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14]}"#,
    ),
    (
        "gemma-3-1b",
        r#"{"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912,
            "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256,
            "sliding_window": 512, "max_position_embeddings": 32768}"#,
    ),
];

/// The model called `name` in any letter case, in the types that `quant` would give its F16 file. An RWKV's
/// name may end in `-sparse`.
pub(crate) fn checkpoint(name: &str, quant: Option<DType>) -> Result<Checkpoint> {
    let lower_case = name.to_ascii_lowercase();
    let dense_name = lower_case.strip_suffix("-sparse").unwrap_or(&lower_case);
    let mut checkpoint = if let Some(&(_, layers, width, ranks)) =
        RWKV_SIZES.iter().find(|size| size.0 == dense_name)
    {
        rwkv(layers, width, ranks)
    } else if let Some((_, config)) = DECODERS.iter().find(|decoder| decoder.0 == lower_case) {
        decoder(config)?
    } else {
        let names =
            [&RWKV_SIZES.map(|size| size.0)[..], &DECODERS.map(|decoder| decoder.0)].concat().join(", ");
        return Err(Error::invalid(format!("there is no random model called {name:?}: use one of {names}")));
    };
    if let Some(dtype) = quant {
        // This only chooses the types. Rounding one period of each matrix is much quicker than all of it.
        quantize_tensors(&mut checkpoint.tensors, dtype, false)?;
        let mut balances = Tensors::new();
        for (name, tensor) in
            checkpoint.tensors.iter_mut().filter(|(_, tensor)| tensor.dtype().is_quantized())
        {
            *tensor = matrix(tensor.dtype(), tensor.shape()[0], tensor.columns());
            if needs_calibration(dtype) && tensor.dtype().is_rotated() {
                balances.insert(balance::name(name), uniform(&[tensor.columns()], 1.0, 1.0));
            }
        }
        checkpoint.tensors.extend(balances);
    }
    if dense_name != lower_case {
        make_sparse(&mut checkpoint.tensors)?;
    }
    Ok(checkpoint)
}

/// Makes about 87% of RWKV's feed-forward activations zero, as is reported of the released models.
///
/// Their input gets a mean, and every weight of the key is lowered, which shifts all its outputs down.
fn make_sparse(tensors: &mut Tensors) -> Result<()> {
    const INPUT_MEAN: f32 = 0.1;
    const SHIFT: f32 = 1.12;
    let key = &tensors["blocks.0.ffn.key.weight"];
    let width = key.columns();
    let largest = (3.0 / width as f32).sqrt();
    let mean = -SHIFT / (INPUT_MEAN * width as f32);
    // No row repeats, or the CPU could learn where the zeros are.
    let lowered =
        uniform(key.shape(), mean - largest, mean + largest).converted(key.dtype(), Rounding::default())?;
    let lowered = Tensor::from_bytes(key.dtype(), key.shape(), lowered.bytes()?.to_vec())?;
    for (name, tensor) in tensors {
        if name.ends_with("ffn.key.weight") {
            *tensor = lowered.clone();
        } else if name.ends_with("ln2.bias") {
            *tensor = uniform(&[width], INPUT_MEAN, INPUT_MEAN);
        } else if name.ends_with("ln2.weight") {
            *tensor = uniform(&[width], 1.0, 1.0);
        }
    }
    Ok(())
}

/// Its embedding is also its head, as in all of [`DECODERS`].
fn decoder(config: &str) -> Result<Checkpoint> {
    let Some(Architecture::Decoder(config)) = check_config(config.as_bytes())?.architecture else {
        unreachable!("the settings are a decoder's");
    };
    let tensors = config.tensor_shapes().map(|(name, shape)| {
        let tensor = match shape[..] {
            [rows, columns] if name.ends_with(".weight") => matrix(DType::F16, rows, columns),
            _ if name.ends_with("norm.weight") => uniform(&shape, 0.8, 1.2),
            _ if name.ends_with(".decay") => uniform(&shape, -0.5, -0.01),
            _ => uniform(&shape, -0.5, 0.5),
        };
        (name, tensor)
    });
    let tensors = tensors.collect();
    Ok(Checkpoint::new(Format::Gguf, Architecture::Decoder(config), tensors))
}

fn rwkv(layers: usize, width: usize, ranks: [usize; 4]) -> Checkpoint {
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
    let heads = width / HEAD_SIZE;
    let config =
        RwkvConfig { version: RwkvVersion::V7, vocab: VOCAB, width, layers, heads, group_norm_eps: 64e-5 };
    Checkpoint::new(Format::Ggmf, Architecture::Rwkv(config), tensors)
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
        let largest = (3.0 / columns as f32).sqrt();
        // A rotated type is rounded a row at a time.
        let (piece, pieces) = if dtype.is_rotated() { (columns, PERIOD / 256) } else { (PERIOD, 1) };
        let mut period = vec![0; pieces * bytes_for(piece)];
        for (values, bytes) in
            values(pieces * piece, -largest, largest).chunks(piece).zip(period.chunks_mut(bytes_for(piece)))
        {
            quantize(dtype, Rounding::Extremes, values, bytes);
        }
        let mut bytes = period.repeat((rows * columns).div_ceil(pieces * piece));
        bytes.truncate(rows * bytes_for(columns));
        Ok(bytes)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoders_have_the_released_numbers_of_weights() {
        for (name, millions) in
            [("Qwen3-0.6B", 596), ("qwen3.5-0.8b", 752), ("lfm2-1.2b", 1170), ("gemma-3-1b", 999)]
        {
            let tensors = checkpoint(name, Some(DType::Q4_K)).unwrap().tensors;
            assert_eq!(tensors.values().map(Tensor::count).sum::<usize>() / 1_000_000, millions, "{name}");
        }
    }
}
