//! A decoder's settings as GGUF's metadata.

use crate::{
    AttentionConfig, DecoderConfig, Family, FeedForward, Mixer, Value,
    error::{Result, ensure, error},
    gguf::write::size,
    rope::{Scaling, Stretch, yarn_magnitude},
};

type Entries = Vec<(&'static str, Value)>;

pub(super) fn settings(config: &DecoderConfig) -> Result<Entries> {
    let mut entries = vec![
        ("vocab_size", size(config.vocab)?),
        ("context_length", size(config.context)?),
        ("embedding_length", size(config.width)?),
        ("block_count", size(config.layers.len())?),
        ("attention.layer_norm_rms_epsilon", config.norm_eps.into()),
    ];
    attention(config, &mut entries)?;
    recurrence(config, &mut entries)?;
    feed_forward(config, &mut entries)?;
    rope(config, &mut entries)?;
    Ok(entries)
}

/// For each layer, whether it has attention that passes `test`.
fn layers_where(config: &DecoderConfig, test: impl Fn(&AttentionConfig) -> bool) -> Vec<bool> {
    config
        .layers
        .iter()
        .map(|layer| matches!(&layer.mixer, Mixer::Attention(attention) if test(attention)))
        .collect()
}

fn attention(config: &DecoderConfig, entries: &mut Entries) -> Result<()> {
    let first =
        config.attentions().next().ok_or_else(|| error!(Unsupported, "GGUF needs an attention layer"))?;
    let kv_heads = if config.family == Family::Lfm2 {
        let attends = layers_where(config, |_| true).into_iter();
        attends.map(|attends| if attends { first.kv_heads as i32 } else { 0 }).collect::<Vec<_>>().into()
    } else {
        size(first.kv_heads)?
    };
    entries.extend([
        ("attention.head_count", size(first.heads)?),
        ("attention.head_count_kv", kv_heads),
        ("attention.key_length", size(first.head_size)?),
        ("attention.value_length", size(first.head_size)?),
    ]);
    let is_gemma = config.family.traits().gemma_layers;
    if is_gemma {
        let scale = first.scale.unwrap_or((first.head_size as f64).powf(-0.5) as f32);
        entries.push(("attention.scale", scale.into()));
    }
    // Gemma's local layers keep their own RoPE even when the window covers the whole context.
    let is_local = layers_where(config, |attention| attention.window.is_some() || attention.rope == Some(1));
    if is_local.contains(&true) {
        let window = config.attentions().find_map(|attention| attention.window).unwrap_or(config.context);
        entries.push(("attention.sliding_window", size(window)?));
        // A period is understood by more versions of llama.cpp than a list is.
        let period =
            is_local.iter().position(|&local| !local).map_or(is_local.len() + 1, |global| global + 1);
        let is_periodic =
            is_local.iter().enumerate().all(|(layer, &local)| local != (layer + 1).is_multiple_of(period));
        if is_gemma || is_local.contains(&false) {
            let pattern = if is_periodic { size(period)? } else { is_local.into() };
            entries.push(("attention.sliding_window_pattern", pattern));
        }
    }
    if config.family.traits().unrotated_every.is_some() {
        entries.push((
            "attention.rope_pattern",
            layers_where(config, |attention| attention.rope.is_some()).into(),
        ));
    }
    Ok(())
}

fn recurrence(config: &DecoderConfig, entries: &mut Entries) -> Result<()> {
    let attends = layers_where(config, |_| true);
    let mixer =
        config.layers.iter().map(|layer| layer.mixer).find(|mixer| !matches!(mixer, Mixer::Attention(_)));
    match mixer {
        Some(Mixer::ShortConv(conv)) => entries.push(("shortconv.l_cache", size(conv.taps)?)),
        Some(Mixer::DeltaNet(delta)) => entries.extend([
            ("ssm.conv_kernel", size(delta.taps)?),
            ("ssm.state_size", size(delta.key_size)?),
            ("ssm.group_count", size(delta.key_heads)?),
            ("ssm.time_step_rank", size(delta.value_heads)?),
            ("ssm.inner_size", size(delta.value_width())?),
            ("full_attention_interval", size(attends.iter().take_while(|&&attends| !attends).count() + 1)?),
            (
                "attention.recurrent_layers",
                attends.iter().map(|&attends| !attends).collect::<Vec<_>>().into(),
            ),
        ]),
        _ => {
            let is_hybrid = config.family.traits().recurrence.is_some();
            ensure!(!is_hybrid, Unsupported, "GGUF needs a recurrent layer in {}", config.family.name());
        }
    }
    Ok(())
}

fn feed_forward(config: &DecoderConfig, entries: &mut Entries) -> Result<()> {
    let first = config.layers[0].feed_forward;
    let is_uniform = config.layers.iter().all(|layer| layer.feed_forward == first);
    let has_experts = matches!(first, FeedForward::Experts(_));
    ensure!(
        is_uniform && has_experts == config.family.traits().experts,
        Unsupported,
        "GGUF cannot express layers without experts in {}",
        config.family.name()
    );
    match first {
        FeedForward::Dense { hidden, .. } => entries.push(("feed_forward_length", size(hidden)?)),
        FeedForward::Experts(experts) => {
            entries.extend([
                ("feed_forward_length", size(experts.hidden * experts.chosen)?),
                ("expert_count", size(experts.count)?),
                ("expert_used_count", size(experts.chosen)?),
                ("expert_feed_forward_length", size(experts.hidden)?),
                ("expert_weights_norm", experts.normalised.into()),
            ]);
            if let Some(hidden) = experts.shared_hidden {
                entries.push(("expert_shared_feed_forward_length", size(hidden)?));
            }
        }
    }
    Ok(())
}

/// The scaling, if it is written as keys. For Llama a tensor of divisors expresses every kind instead.
pub(super) fn stated_stretch(config: &DecoderConfig) -> Option<Stretch> {
    config.ropes[0].stretch.filter(|_| config.family != Family::Llama)
}

fn rope(config: &DecoderConfig, entries: &mut Entries) -> Result<()> {
    let rope = &config.ropes[0];
    entries.extend([("rope.dimension_count", size(rope.size)?), ("rope.freq_base", rope.base.into())]);
    if let Some(local) = config.ropes.get(1) {
        ensure!(
            local.divisors.is_none(),
            Unsupported,
            "GGUF cannot express a scaled RoPE in windowed layers"
        );
        entries.push(("rope.freq_base_swa", local.base.into()));
    }
    if matches!(config.family, Family::Qwen35 | Family::Qwen35Moe) {
        // The pairs are dealt out to an image's three axes in turn, which makes no difference to text.
        let pairs = rope.size as i32 / 2;
        entries
            .push(("rope.dimension_sections", vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0].into()));
    }
    let mut implied_magnitude = 1.0;
    if let Some(Stretch { factor, scaling }) = stated_stretch(config) {
        entries.push(("rope.scaling.factor", (factor as f32).into()));
        if let Scaling::Yarn { trained, slow, fast, truncate } = scaling {
            entries.extend([
                ("rope.scaling.type", "yarn".into()),
                ("rope.scaling.original_context_length", size(trained as usize)?),
                ("rope.scaling.yarn_beta_slow", (slow as f32).into()),
                ("rope.scaling.yarn_beta_fast", (fast as f32).into()),
                ("rope.scaling.yarn_truncate", truncate.into()),
            ]);
            implied_magnitude = yarn_magnitude(factor, 1.0) as f32;
        } else {
            entries.push(("rope.scaling.type", "linear".into()));
        }
    }
    if rope.magnitude != implied_magnitude {
        entries.push(("rope.scaling.attn_factor", (rope.magnitude / implied_magnitude).into()));
    }
    Ok(())
}
