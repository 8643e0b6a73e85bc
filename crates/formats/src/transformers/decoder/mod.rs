//! A decoder's `config.json`.

mod rope;
mod tensors;
mod types;

pub(crate) use self::tensors::adapter_target;
use self::types::{MODEL_TYPES, ModelType, WITH_VISION, Windowed};
use crate::{
    DecoderConfig, DeltaNetConfig, ExpertsConfig, Family, FeedForward, Mixer, ShortConvConfig,
    decoder::{
        Recurrence,
        outline::{Kind, Outline, Row, checked_head_size, checked_layers, ends_period},
    },
    error::{Result, ensure},
    settings::Settings,
};

/// Every `model_type` that [`Decoder::read`] knows.
pub(super) fn model_types() -> impl Iterator<Item = &'static str> {
    MODEL_TYPES.iter().map(|row| row.name).chain(WITH_VISION.map(|(name, _)| name))
}

/// What a `config.json` says about a decoder and its tensors.
pub(super) struct Decoder {
    pub config: DecoderConfig,
    /// Whether the embedding may stand in for the head.
    pub tied: bool,
    attention_bias: bool,
    mlp_bias: bool,
}

impl Decoder {
    /// Reads the whole file's settings, or those of its text part.
    pub fn read(whole: &Settings) -> Result<Self> {
        let stated = whole.need("model_type", Settings::text)?;
        let (settings, usual_type) = match WITH_VISION.iter().find(|(name, _)| *name == stated) {
            Some(&(_, text_type)) => (whole.need("text_config", Settings::section)?, text_type),
            None => (whole.clone(), stated),
        };
        let name = settings.text("model_type")?.unwrap_or(usual_type);
        let model_type = MODEL_TYPES.iter().find(|row| row.name == name);
        let model_type = model_type.ok_or_else(|| super::unknown_type(&settings))?;
        let settings = settings.with_defaults(model_type.defaults);
        let tied = settings.flag("tie_embedding")?.or(settings.flag("tie_word_embeddings")?);
        let [attention_key, mlp_key] = bias_keys(model_type.family);
        Ok(Self {
            config: outline(&settings, model_type)?.spell_out()?,
            tied: tied == Some(true) || whole.flag("tie_word_embeddings")? == Some(true),
            attention_bias: settings.flag(attention_key)? == Some(true),
            mlp_bias: settings.flag(mlp_key)? == Some(true),
        })
    }
}

/// The settings that give biases to attention, and to the feed-forward part.
fn bias_keys(family: Family) -> [&'static str; 2] {
    if family == Family::Ernie45 { ["use_bias"; 2] } else { ["attention_bias", "mlp_bias"] }
}

fn outline(settings: &Settings, model_type: &ModelType) -> Result<Outline> {
    let family = model_type.family;
    let is_gemma = family.traits().gemma_layers;
    if is_gemma {
        settings.allow_only("hidden_activation", &["gelu_pytorch_tanh".into()])?;
    } else {
        settings.allow_only("hidden_act", &["silu".into(), "swish".into()])?;
    }
    for key in ["rope_interleaved", "use_bidirectional_attention", "conv_bias"] {
        settings.allow_only(key, &[false.into()])?;
    }
    for key in ["attn_logit_softcapping", "final_logit_softcapping", "quantization_config"] {
        settings.allow_only(key, &[])?;
    }
    settings.allow_only("is_causal", &[true.into()])?;
    settings.allow_only("attn_output_gate", &[family.traits().gated_attention.into()])?;

    let count = |key| settings.need(key, Settings::count);
    let width = count("hidden_size")?;
    let heads = count("num_attention_heads")?;
    let head_size = checked_head_size(settings.count("head_dim")?.unwrap_or(width / heads))?;
    let context = count("max_position_embeddings")?;
    let window = window(settings, model_type, context)?;
    let (rope, local_rope) = rope::read(settings, family, head_size, context)?;
    let eps_key = if family == Family::Lfm2 { "norm_eps" } else { "rms_norm_eps" };
    Ok(Outline {
        family,
        vocab: count("vocab_size")?,
        width,
        context,
        norm_eps: settings.number(eps_key)?.unwrap_or(1e-6) as f32,
        heads,
        kv_heads: settings.count("num_key_value_heads")?.unwrap_or(heads),
        head_size,
        window,
        score_divisor: settings.number("query_pre_attn_scalar")?.filter(|_| is_gemma),
        rope,
        local_rope,
        rows: rows(settings, model_type)?,
    })
}

fn window(settings: &Settings, model_type: &ModelType, context: usize) -> Result<Option<usize>> {
    // Mistral has no such switch, and ignores one that is left over from another model.
    let has_switch = !matches!(model_type.name, "mistral" | "ministral" | "gemma3_text");
    if has_switch && settings.flag("use_sliding_window")? == Some(false) {
        return Ok(None);
    }
    let window = settings.count("sliding_window")?;
    if model_type.windowed == Windowed::Unclear && window.is_some_and(|window| window < context) {
        return Err(settings.unsupported("sliding_window"));
    }
    Ok(window)
}

fn rows(settings: &Settings, model_type: &ModelType) -> Result<Vec<Row>> {
    let family = model_type.family;
    let layers = checked_layers(settings.need("num_hidden_layers", Settings::count)?)?;
    let listed = settings.texts("layer_types")?;
    let rotated = settings.wholes("no_rope_layers")?.filter(|_| family.traits().unrotated_every.is_some());
    let long_enough =
        listed.iter().map(Vec::len).chain(rotated.iter().map(Vec::len)).all(|len| len >= layers);
    ensure!(
        long_enough,
        Invalid,
        "config.json: layer_types or no_rope_layers does not cover {layers} layers"
    );

    let row = |layer: usize| {
        let rotated = match (&rotated, family.traits().unrotated_every) {
            // Despite the key's name, 1 marks a layer that has RoPE.
            (Some(rotated), _) => rotated[layer] != 0,
            (None, Some(usual)) => {
                !ends_period(layer, settings.count("no_rope_layer_interval")?.unwrap_or(usual))
            }
            (None, None) => true,
        };
        let name = match &listed {
            Some(listed) => listed[layer],
            None => usual_layer_type(settings, model_type, layer, rotated)?,
        };
        let kind = match (name, family.traits().recurrence) {
            ("full_attention", _) => Kind::Global,
            ("sliding_attention", _) => Kind::Local,
            ("conv", Some(Recurrence::ShortConv)) => Kind::Recurrent(Mixer::ShortConv(ShortConvConfig {
                taps: settings.need("conv_L_cache", Settings::count)?,
            })),
            ("linear_attention", Some(Recurrence::DeltaNet)) => Kind::Recurrent(delta_net(settings)?),
            _ => return Err(settings.unsupported("layer_types")),
        };
        Ok(Row { kind, rotated, feed_forward: feed_forward(settings, family, layer)? })
    };
    (0..layers).map(row).collect()
}

/// The entry that `layer_types` would have.
fn usual_layer_type(
    settings: &Settings,
    model_type: &ModelType,
    layer: usize,
    rotated: bool,
) -> Result<&'static str> {
    let ends = |key| settings.need(key, Settings::count).map(|period| ends_period(layer, period));
    let (other_type, is_global) = match (model_type.family.traits().recurrence, model_type.windowed) {
        (Some(Recurrence::DeltaNet), _) => ("linear_attention", ends("full_attention_interval")?),
        (Some(Recurrence::ShortConv), _) => {
            ("conv", settings.wholes("full_attn_idxs")?.is_none_or(|global| global.contains(&layer)))
        }
        (None, Windowed::Unclear | Windowed::All) => ("sliding_attention", false),
        (None, Windowed::Later) => {
            ("sliding_attention", layer < settings.whole("max_window_layers")?.unwrap_or(0))
        }
        (None, Windowed::Unrotated) => ("sliding_attention", rotated),
        (None, Windowed::Most) => ("sliding_attention", ends("sliding_window_pattern")?),
    };
    Ok(if is_global { "full_attention" } else { other_type })
}

fn delta_net(settings: &Settings) -> Result<Mixer> {
    let count = |key| settings.need(key, Settings::count);
    Ok(Mixer::DeltaNet(DeltaNetConfig {
        key_heads: count("linear_num_key_heads")?,
        key_size: count("linear_key_head_dim")?,
        value_heads: count("linear_num_value_heads")?,
        value_size: count("linear_value_head_dim")?,
        taps: count("linear_conv_kernel_dim")?,
    }))
}

fn feed_forward(settings: &Settings, family: Family, layer: usize) -> Result<FeedForward> {
    let count = |key| settings.need(key, Settings::count);
    if family == Family::Lfm2 {
        return Ok(family.dense(lfm2_hidden(settings)?));
    }
    let has_experts = family.traits().experts
        && ends_period(layer, settings.count("decoder_sparse_step")?.unwrap_or(1))
        && !settings.wholes("mlp_only_layers")?.is_some_and(|dense| dense.contains(&layer));
    if !has_experts {
        return Ok(family.dense(count("intermediate_size")?));
    }
    Ok(FeedForward::Experts(ExpertsConfig {
        count: settings.count("num_local_experts")?.map_or_else(|| count("num_experts"), Ok)?,
        chosen: count("num_experts_per_tok")?,
        hidden: count("moe_intermediate_size")?,
        normalised: settings.flag("norm_topk_prob")? == Some(true),
        shared_hidden: family
            .traits()
            .shared_expert
            .then(|| count("shared_expert_intermediate_size"))
            .transpose()?,
    }))
}

/// LFM2 states a nominal width, of which it uses about two thirds.
fn lfm2_hidden(settings: &Settings) -> Result<usize> {
    let nominal = settings
        .count("block_ff_dim")?
        .map_or_else(|| settings.need("intermediate_size", Settings::count), Ok)?;
    if settings.flag("block_auto_adjust_ff_dim")? != Some(true) {
        return Ok(nominal);
    }
    let reduced = 2 * nominal / 3;
    let Some(multiplier) = settings.number("block_ffn_dim_multiplier")? else { return Ok(reduced) };
    let scaled = (multiplier * reduced as f64) as u32;
    Ok((scaled as usize).next_multiple_of(settings.need("block_multiple_of", Settings::count)?))
}
