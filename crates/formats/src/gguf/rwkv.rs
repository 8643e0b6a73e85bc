//! GGUF's `rwkv6` and `rwkv7`.

use super::write::{Export, size};
use crate::{
    RwkvConfig, RwkvVersion, Tensor, Tensors,
    error::{Result, ensure},
    names::Names,
    rwkv,
    settings::Settings,
    tensor::{ByName, layer_field},
};

const MODEL: &[(&str, &str)] = &[
    ("token_embd", "emb"),
    ("token_embd_norm", "blocks.0.ln0"),
    ("output_norm", "ln_out"),
    ("output", "head"),
];

/// The layer names that both generations have, followed by the given ones.
macro_rules! layer_names {
    ($($pair:expr),+ $(,)?) => {
        &[
            ("attn_norm", "ln1"),
            ("attn_norm_2", "ln2"),
            ("time_mix_key", "att.key"),
            ("time_mix_value", "att.value"),
            ("time_mix_receptance", "att.receptance"),
            ("time_mix_output", "att.output"),
            ("time_mix_ln", "att.ln_x"),
            ("channel_mix_key", "ffn.key"),
            ("channel_mix_value", "ffn.value"),
            $($pair),+
        ]
    };
}

/// Not canonical: v6's five mixes in one tensor, in the order of [`V6_MIXES`].
const V6_FUSED: &str = "att.time_maa_wkvrg";
const V6_MIXES: [&str; 5] = ["w", "k", "v", "r", "g"];

const V6: Names = Names {
    model: MODEL,
    layer_prefix: ("blk.", "blocks."),
    layer: layer_names![
        ("time_mix_gate", "att.gate"),
        ("time_mix_lerp_x.weight", "att.time_maa_x"),
        ("time_mix_lerp_w.weight", "att.time_maa_w"),
        ("time_mix_lerp_k.weight", "att.time_maa_k"),
        ("time_mix_lerp_v.weight", "att.time_maa_v"),
        ("time_mix_lerp_r.weight", "att.time_maa_r"),
        ("time_mix_lerp_g.weight", "att.time_maa_g"),
        ("time_mix_lerp_fused.weight", V6_FUSED),
        ("time_mix_w1.weight", "att.time_maa_w1"),
        ("time_mix_w2.weight", "att.time_maa_w2"),
        ("time_mix_first.weight", "att.time_faaaa"),
        ("time_mix_decay.weight", "att.time_decay"),
        ("time_mix_decay_w1.weight", "att.time_decay_w1"),
        ("time_mix_decay_w2.weight", "att.time_decay_w2"),
        ("channel_mix_lerp_k.weight", "ffn.time_maa_k"),
        ("channel_mix_lerp_r.weight", "ffn.time_maa_r"),
        ("channel_mix_receptance", "ffn.receptance"),
    ],
};

const V7: Names = Names {
    model: MODEL,
    layer_prefix: ("blk.", "blocks."),
    layer: layer_names![
        ("time_mix_lerp_fused.weight", "att.x_rwkvag"),
        ("time_mix_w0.weight", "att.w0"),
        ("time_mix_w1.weight", "att.w1"),
        ("time_mix_w2.weight", "att.w2"),
        ("time_mix_a0.weight", "att.a0"),
        ("time_mix_a1.weight", "att.a1"),
        ("time_mix_a2.weight", "att.a2"),
        ("time_mix_v0.weight", "att.v0"),
        ("time_mix_v1.weight", "att.v1"),
        ("time_mix_v2.weight", "att.v2"),
        ("time_mix_g1.weight", "att.g1"),
        ("time_mix_g2.weight", "att.g2"),
        ("time_mix_k_k.weight", "att.k_k"),
        ("time_mix_k_a.weight", "att.k_a"),
        ("time_mix_r_k.weight", "att.r_k"),
        ("channel_mix_lerp_k.weight", "ffn.x_k"),
    ],
};

fn names(version: RwkvVersion) -> &'static Names<'static> {
    if version == RwkvVersion::V6 { &V6 } else { &V7 }
}

pub(super) fn import(tensors: &mut Tensors, settings: &Settings, version: RwkvVersion) -> Result<RwkvConfig> {
    settings.allow_only("token_shift_count", &[2.into()])?;
    tensors.rename(|name| names(version).canonical(name))?;
    tensors.require(if version == RwkvVersion::V6 {
        "blocks.0.att.time_maa_x"
    } else {
        "blocks.0.att.r_k"
    })?;
    let stated = rwkv::Stated {
        layers: Some(settings.need("block_count", Settings::count)?),
        head_size: Some(settings.need("wkv.head_size", Settings::count)?),
        norm_eps: settings.number("attention.layer_norm_epsilon")?,
    };
    let config = rwkv::normalise(tensors, &stated)?;
    let width = settings.need("embedding_length", Settings::count)?;
    ensure!(
        width == config.width,
        EmbeddingShape,
        "embedding_length is {width}, not the embedding's {}",
        config.width
    );

    if version == RwkvVersion::V6 {
        for layer in 0..config.layers {
            let name = format!("blocks.{layer}.{V6_FUSED}");
            let Some(fused) = tensors.remove(&name) else { continue };
            for (index, mix) in V6_MIXES.iter().enumerate() {
                let row = fused.clone().row(index, V6_MIXES.len()).map_err(|error| error.in_tensor(&name))?;
                tensors.add(format!("blocks.{layer}.att.time_maa_{mix}"), row)?;
            }
        }
        undo_rescaling(tensors, settings.whole("rescale_every_n_layers")?.unwrap_or(0))?;
    }
    Ok(config)
}

/// To keep f16 activations finite, llama.cpp halves the residual after every `period` layers, and
/// stores what is added to it divided to match. In f32 neither step is needed.
fn undo_rescaling(tensors: &mut Tensors, period: usize) -> Result<()> {
    tensors.update(|name, tensor| match layer_field(name, "blocks.") {
        Some((layer, "att.output.weight" | "ffn.value.weight")) if period > 0 => {
            tensor.times_power_of_two(layer / period)
        }
        _ => Ok(tensor),
    })
}

pub(super) fn export(mut tensors: Tensors, config: &RwkvConfig) -> Result<Export> {
    let RwkvConfig { version, vocab, width, layers, heads, group_norm_eps } = *config;
    ensure!(version >= RwkvVersion::V6, Unsupported, "GGUF holds only RWKV 6 and 7: write ggmf instead");
    let has_usual_eps = group_norm_eps == rwkv::GROUP_NORM_EPS;
    ensure!(has_usual_eps, Unsupported, "GGUF cannot hold a group-norm epsilon of {group_norm_eps}");
    let rows =
        |tensors: &Tensors, name: &str| Ok(tensors.require(name)?.shape().first().copied().unwrap_or(1));
    let mut settings = vec![
        ("vocab_size", size(vocab)?),
        ("embedding_length", size(width)?),
        ("block_count", size(layers)?),
        ("feed_forward_length", size(rows(&tensors, "blocks.0.ffn.key.weight")?)?),
        ("wkv.head_size", size(width / heads)?),
        ("attention.layer_norm_epsilon", 1e-5f32.into()),
        // llama.cpp requires these two and uses neither.
        ("context_length", size(1 << 20)?),
        ("attention.head_count", size(0)?),
    ];

    if version == RwkvVersion::V6 {
        settings.push(("time_mix_extra_dim", size(rows(&tensors, "blocks.0.att.time_maa_w1")? / 5)?));
        settings.push(("time_decay_extra_dim", size(rows(&tensors, "blocks.0.att.time_decay_w1")?)?));
        settings.push(("rescale_every_n_layers", size(0)?));
        for layer in 0..layers {
            let take = |mix| tensors.take(&format!("blocks.{layer}.att.time_maa_{mix}"));
            let fused = Tensor::stack(V6_MIXES.into_iter().map(take).collect::<Result<_>>()?)?;
            tensors.add(format!("blocks.{layer}.{V6_FUSED}"), fused)?;
        }
    } else {
        // llama.cpp wants layer 0 to have these too, with the shapes of the `a` tensors.
        for digit in 0..3 {
            let like = tensors.require(&format!("blocks.0.att.a{digit}"))?;
            let (shape, len) = (like.shape().to_vec(), like.byte_len());
            let zeros = Tensor::computed(like.dtype(), &shape, move || Ok(vec![0; len]));
            tensors.add(format!("blocks.0.att.v{digit}"), zeros)?;
        }
        let last = layers - 1;
        for (key, name) in [
            ("attention.decay_lora_rank", "w1"),
            ("attention.iclr_lora_rank", "a1"),
            ("attention.value_residual_mix_lora_rank", "v1"),
            ("attention.gate_lora_rank", "g1"),
        ] {
            settings.push((key, size(rows(&tensors, &format!("blocks.{last}.att.{name}"))?)?));
        }
    }
    tensors.update(|name, tensor| match rwkv::field(name) {
        V6_FUSED | "att.x_rwkvag" => tensor.widened()?.reshaped(&[tensor.count() / width, 1, 1, width]),
        "att.time_faaaa" => tensor.widened()?.reshaped(&[heads, width / heads]),
        _ => Ok(tensor),
    })?;
    let architecture = if version == RwkvVersion::V6 { "rwkv6" } else { "rwkv7" };
    Ok(Export { architecture, settings, tensors: names(version).stored(tensors)? })
}
