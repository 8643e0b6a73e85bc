//! A decoder's settings from GGUF's metadata. The defaults are llama.cpp's.

use super::ROPE_FREQS;
use crate::{
    DecoderConfig, DeltaNetConfig, ExpertsConfig, Family, FeedForward, Mixer, Rope, ShortConvConfig, Tensor,
    decoder::{
        Recurrence,
        outline::{Kind, Outline, Row, checked_head_size, checked_layers, ends_period},
    },
    error::{Result, ensure},
    rope::{Scaling, Stretch, yarn_magnitude},
    settings::Settings,
};

/// Gemma 3 27B scales its scores by `width / heads`. Files do not say so, and it is known by its depth.
const GEMMA_27B_LAYERS: usize = 62;

/// `divisors` is the tensor [`ROPE_FREQS`].
pub(in crate::gguf) fn config(
    settings: &Settings,
    family: Family,
    vocab: usize,
    divisors: Option<Tensor>,
) -> Result<DecoderConfig> {
    refuse_variants(settings, family)?;
    let count = |key| settings.need(key, Settings::count);
    let guessing_layers = settings.whole("nextn_predict_layers")?.unwrap_or(0);
    let layers = checked_layers(count("block_count")?.saturating_sub(guessing_layers))?;
    let width = count("embedding_length")?;
    let heads = count("attention.head_count")?;
    let head_size = checked_head_size(settings.count("attention.key_length")?.unwrap_or(width / heads))?;
    settings.allow_only("attention.value_length", &[head_size.into()])?;
    let context = count("context_length")?;

    // LFM2 marks a convolution by giving its layer no key heads.
    let each_kv_heads =
        settings.each_layer("attention.head_count_kv", layers)?.unwrap_or(vec![heads; layers]);
    let kv_heads = each_kv_heads.iter().copied().max().unwrap_or(heads);
    let has_convolutions = family.traits().recurrence == Some(Recurrence::ShortConv);
    if !each_kv_heads.iter().all(|&count| count == kv_heads || (has_convolutions && count == 0)) {
        return Err(settings.unsupported("attention.head_count_kv"));
    }
    let window = settings.whole("attention.sliding_window")?.filter(|&window| window > 0);
    let is_gemma = family.traits().gemma_layers;
    let stated_divisor =
        settings.number("attention.scale")?.filter(|&scale| scale != 0.0).map(|scale| scale.powi(-2));
    let local_base = settings.number("rope.freq_base_swa")?.unwrap_or(10_000.0);
    let outline = Outline {
        family,
        vocab,
        width,
        context,
        norm_eps: settings.need("attention.layer_norm_rms_epsilon", Settings::number)? as f32,
        heads,
        kv_heads,
        head_size,
        window,
        score_divisor: stated_divisor
            .or((is_gemma && layers == GEMMA_27B_LAYERS).then_some((width / heads) as f64)),
        rope: rope(settings, family, head_size, context, divisors)?,
        local_rope: is_gemma.then(|| Rope::plain(head_size, local_base as f32)),
        rows: rows(settings, family, &each_kv_heads, window.is_some())?,
    };
    outline.spell_out()
}

fn refuse_variants(settings: &Settings, family: Family) -> Result<()> {
    for key in [
        "attention.clamp_kqv",
        "attention.max_alibi_bias",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    ] {
        settings.allow_only(key, &[0.into()])?;
    }
    if !family.traits().experts {
        settings.allow_only("expert_count", &[0.into()])?;
    }
    if !family.traits().gemma_layers {
        settings.allow_only("attention.scale", &[0.into()])?;
    }
    settings.allow_only("expert_weights_scale", &[0.into(), 1.into()])?;
    settings.allow_only("attention.causal", &[true.into()])
}

fn rows(settings: &Settings, family: Family, kv_heads: &[usize], has_window: bool) -> Result<Vec<Row>> {
    let traits = family.traits();
    let layers = kv_heads.len();
    // All but the last layer of each period.
    let most = |period: Option<usize>| {
        (0..layers).map(|layer| period.is_none_or(|period| !ends_period(layer, period))).collect::<Vec<_>>()
    };
    let flags = |key| {
        Ok::<_, crate::Error>(
            settings
                .each_layer(key, layers)?
                .map(|list| list.iter().map(|&flag| flag != 0).collect::<Vec<_>>()),
        )
    };

    let pattern = "attention.sliding_window_pattern";
    let is_local = match settings.count(pattern) {
        Ok(period) => most(period.or(traits.gemma_layers.then_some(6))),
        Err(error) if !settings.is_list(pattern) => return Err(error),
        Err(_) => flags(pattern)?.unwrap_or_default(),
    };
    let is_rotated = flags("attention.rope_pattern")?.unwrap_or(most(traits.unrotated_every));
    let count = |key| settings.need(key, Settings::count);
    let (recurrence, is_recurrent) = match traits.recurrence {
        None => (None, vec![false; layers]),
        Some(Recurrence::ShortConv) => {
            let mixer = Mixer::ShortConv(ShortConvConfig { taps: count("shortconv.l_cache")? });
            (Some(mixer), kv_heads.iter().map(|&heads| heads == 0).collect())
        }
        Some(Recurrence::DeltaNet) => {
            let value_heads = count("ssm.time_step_rank")?;
            let mixer = Mixer::DeltaNet(DeltaNetConfig {
                key_heads: count("ssm.group_count")?,
                key_size: count("ssm.state_size")?,
                value_heads,
                value_size: count("ssm.inner_size")? / value_heads,
                taps: count("ssm.conv_kernel")?,
            });
            let period = settings.count("full_attention_interval")?.unwrap_or(4);
            (Some(mixer), flags("attention.recurrent_layers")?.unwrap_or(most(Some(period))))
        }
    };
    let feed_forward = feed_forward(settings, family)?;
    let row = |layer: usize| {
        let kind = match recurrence {
            Some(mixer) if is_recurrent[layer] => Kind::Recurrent(mixer),
            _ if has_window && is_local[layer] => Kind::Local,
            _ => Kind::Global,
        };
        Row { kind, rotated: is_rotated[layer], feed_forward }
    };
    Ok((0..layers).map(row).collect())
}

fn feed_forward(settings: &Settings, family: Family) -> Result<FeedForward> {
    let count = |key| settings.need(key, Settings::count);
    if !family.traits().experts {
        return Ok(family.dense(count("feed_forward_length")?));
    }
    Ok(FeedForward::Experts(ExpertsConfig {
        count: count("expert_count")?,
        chosen: count("expert_used_count")?,
        hidden: count("expert_feed_forward_length")?,
        normalised: settings.flag("expert_weights_norm")?.unwrap_or(true),
        shared_hidden: family
            .traits()
            .shared_expert
            .then(|| count("expert_shared_feed_forward_length"))
            .transpose()?,
    }))
}

fn rope(
    settings: &Settings,
    family: Family,
    head_size: usize,
    context: usize,
    divisors: Option<Tensor>,
) -> Result<Rope> {
    if family.traits().interleaved_pairs {
        settings.allow_only("rope.dimension_count", &[head_size.into()])?;
    }
    let size = settings.count("rope.dimension_count")?.unwrap_or(head_size);
    let mut rope = Rope::plain(size, settings.number("rope.freq_base")?.unwrap_or(10_000.0) as f32);
    rope.check(head_size)?;
    if let Some(divisors) = divisors {
        let (shape, expected) = (divisors.shape(), [size / 2]);
        ensure!(shape == expected, BadShape, "tensor \"{ROPE_FREQS}\" has shape {shape:?}, not {expected:?}");
        rope.divisors = Some(divisors.to_f32()?);
    }

    let number = |key: &str| settings.number(&format!("rope.scaling.{key}"));
    settings.allow_only("rope.scaling.yarn_log_multiplier", &[0.into()])?;
    settings.allow_only("rope.scaling.yarn_ext_factor", &[1.into(), (-1).into()])?;
    let factor = number("factor")?.or(settings.number("rope.scale_linear")?).filter(|&factor| factor != 0.0);
    let mut magnitude = 1.0;
    match (settings.text("rope.scaling.type")?.unwrap_or("linear"), factor) {
        ("none", _) | ("linear" | "yarn", None) => {}
        ("linear", Some(factor)) => rope.apply(Stretch { factor, scaling: Scaling::Linear }),
        ("yarn", Some(factor)) => {
            let scaling = Scaling::Yarn {
                trained: number("original_context_length")?.unwrap_or(context as f64),
                slow: number("yarn_beta_slow")?.unwrap_or(1.0),
                fast: number("yarn_beta_fast")?.unwrap_or(32.0),
                truncate: settings.flag("rope.scaling.yarn_truncate")?.unwrap_or(true),
            };
            rope.apply(Stretch { factor, scaling });
            magnitude = number("yarn_attn_factor")?.unwrap_or(yarn_magnitude(factor, 1.0));
        }
        _ => return Err(settings.unsupported("rope.scaling.type")),
    }
    rope.magnitude = (magnitude * number("attn_factor")?.unwrap_or(1.0)) as f32;
    Ok(rope)
}
