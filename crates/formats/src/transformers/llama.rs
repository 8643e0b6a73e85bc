//! The `llama` and `mistral` model types. Defaults are those of the `transformers` package.

use crate::{
    LlamaConfig, Rope, Tensors,
    error::{Quoted, Result, ensure},
    llama::{self, EMBEDDING, HEAD, LAYER},
    rope::{Scaling, yarn_magnitude},
    settings::Settings,
    tensor::ByName,
};

pub(super) fn import(tensors: &mut Tensors, settings: &Settings) -> Result<LlamaConfig> {
    let is_mistral = settings.text("model_type")? == Some("mistral");
    settings.allow_only("hidden_act", &["silu".into(), "swish".into()])?;
    settings.allow_only("partial_rotary_factor", &[1.into()])?;
    settings.allow_only("rope_interleaved", &[false.into()])?;
    settings.allow_only("is_causal", &[true.into()])?;

    let context =
        settings.count("max_position_embeddings")?.unwrap_or(if is_mistral { 131_072 } else { 2048 });
    let default_window = (is_mistral && !settings.mentions("sliding_window")).then_some(4096);
    let window = settings.count("sliding_window")?.or(default_window);
    if window.is_some_and(|window| window < context)
        && (is_mistral || settings.flag("use_sliding_window")? != Some(false))
    {
        return Err(settings.unsupported("sliding_window"));
    }

    // Version 5 of `transformers` moved the base and the scaling into `rope_parameters`.
    let (scaling, parameters) = (settings.section("rope_scaling")?, settings.section("rope_parameters")?);
    let mut base = 10_000.0;
    for section in [Some(settings), parameters.as_ref(), scaling.as_ref()].into_iter().flatten() {
        base = section.number("rope_theta")?.unwrap_or(base);
    }

    let count = |key| settings.need(key, Settings::count);
    let (width, heads) = (count("hidden_size")?, count("num_attention_heads")?);
    let mut config = LlamaConfig {
        vocab: count("vocab_size")?,
        width,
        hidden: count("intermediate_size")?,
        layers: count("num_hidden_layers")?,
        heads,
        kv_heads: settings.count("num_key_value_heads")?.unwrap_or(heads),
        head_size: settings.count("head_dim")?.unwrap_or(width / heads),
        context,
        norm_eps: settings.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        rope: Rope::plain(base as f32),
    };

    tensors.retain(|name, _| !name.ends_with(".rotary_emb.inv_freq"));
    if settings.flag("tie_word_embeddings")? != Some(true) {
        tensors.require(HEAD)?;
    } else if let Some(head) = tensors.remove(HEAD) {
        // Of two names for one tensor, safetensors keeps either.
        tensors.entry(EMBEDDING.to_owned()).or_insert(head);
    }
    llama::check(&config, tensors)?;
    check_biases(tensors, settings, config.layers)?;
    if let Some(section) = scaling.or(parameters) {
        scale_rope(&mut config, &section)?;
    }
    Ok(config)
}

/// The engine uses whichever biases it finds, so they must be the ones that the settings ask for.
fn check_biases(tensors: &Tensors, settings: &Settings, layers: usize) -> Result<()> {
    let groups = [
        ("attention_bias", "self_attn", &["q", "k", "v", "o"][..]),
        ("mlp_bias", "mlp", &["gate", "up", "down"][..]),
    ];
    for (key, module, projections) in groups {
        let wanted = settings.flag(key)? == Some(true);
        for layer in 0..layers {
            for projection in projections {
                let name = format!("{LAYER}{layer}.{module}.{projection}_proj.bias");
                if wanted {
                    tensors.require(&name)?;
                }
                let stray = !wanted && tensors.contains_key(&name);
                ensure!(
                    !stray,
                    Invalid,
                    "tensor {} is present, but config.json does not set {key}",
                    Quoted(&name)
                );
            }
        }
    }
    Ok(())
}

fn scale_rope(config: &mut LlamaConfig, section: &Settings) -> Result<()> {
    section.allow_only("partial_rotary_factor", &[1.into()])?;
    let type_key = if section.text("rope_type")?.is_some() { "rope_type" } else { "type" };
    let number = |key| section.need(key, Settings::number);
    let trained = section.number("original_max_position_embeddings")?.unwrap_or(config.context as f64);
    let (factor, scaling) = match section.text(type_key)? {
        Some("default") => return Ok(()),
        // With no type, anything but the base would be an option that nothing reads.
        None => {
            return section
                .keys()
                .filter(|&key| key != "rope_theta")
                .try_for_each(|key| section.allow_only(key, &[]));
        }
        Some("linear") => (number("factor")?, Scaling::Linear),
        Some("llama3") => {
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            (number("factor")?, Scaling::Llama3 { trained, low, high })
        }
        Some("yarn") => {
            let factor = section.number("factor")?.unwrap_or(config.context as f64 / trained);
            let magnitude = match (section.number("mscale")?, section.number("mscale_all_dim")?) {
                (Some(own), Some(all)) if own != 0.0 && all != 0.0 => {
                    yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                }
                _ => yarn_magnitude(factor, 1.0),
            };
            config.rope.magnitude = section.number("attention_factor")?.unwrap_or(magnitude) as f32;
            let scaling = Scaling::Yarn {
                trained,
                slow: section.number("beta_slow")?.unwrap_or(1.0),
                fast: section.number("beta_fast")?.unwrap_or(32.0),
                truncate: section.flag("truncate")?.unwrap_or(true),
            };
            (factor, scaling)
        }
        Some(_) => return Err(section.unsupported(type_key)),
    };
    config.rope.stretch(config.head_size, factor, &scaling);
    config.rope.check()
}
