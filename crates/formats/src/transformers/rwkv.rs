//! The `rwkv` model types, whose sizes are all read from the tensors.

use crate::{
    Format, RwkvConfig, Tensors,
    error::{Result, ensure},
    rwkv::{self, Stated, dialect::Dialect},
    settings::Settings,
    tensor::ByName,
};

pub(super) fn refuse_variants(settings: &Settings) -> Result<()> {
    settings.allow_only("attn", &[])?;
    settings.allow_only("hidden_act", &["sqrelu".into()])?;
    settings.allow_only("head_size_divisor", &[8.into()])?;
    settings.allow_only("norm_first", &[true.into()])?;
    settings.allow_only("norm_bias", &[true.into()])?;
    settings.allow_only("embedding_layer_norm_fused", &[false.into()])
}

/// `rescale_every` is a guard for f16 at run time that leaves the stored weights alone, so it is
/// not read.
pub(super) fn import(tensors: &mut Tensors, format: Format, settings: &Settings) -> Result<RwkvConfig> {
    refuse_variants(settings)?;
    let dialect = Dialect::of_model(tensors, format);
    dialect.adopt(tensors, None)?;
    if settings.flag("tie_word_embeddings")? == Some(true) {
        tensors.insert("head.weight".to_owned(), tensors.require("emb.weight")?.clone());
    }
    let stated = Stated {
        layers: settings.count("num_hidden_layers")?,
        head_size: settings.count("head_size")?.or(settings.count("head_dim")?),
        norm_eps: settings.number("layer_norm_epsilon")?.or(settings.number("norm_eps")?),
    };
    let mut config = rwkv::normalise(tensors, &stated)?;
    if let Some(eps) = settings.number("group_norm_epsilon")? {
        ensure!((0.0..1.0).contains(&eps), Invalid, "config.json: group_norm_epsilon is {eps}");
        config.group_norm_eps = eps as f32;
    } else if dialect == Dialect::Fla {
        config.group_norm_eps = ((config.width / config.heads) as f64 * 1e-5) as f32;
    }
    Ok(config)
}
