//! The `bert`, `roberta` and `xlm-roberta` model types, with the files that `sentence-transformers` adds.

use std::path::Path;

use crate::{
    EncoderConfig, Readout, Tensors,
    encoder::{EMBEDDING, LAYER, POSITIONS, TOKEN_TYPES},
    error::{Quoted, Result, ensure, error},
    names::Names,
    settings::{Settings, is_inside},
    tensor::ByName,
};

pub(super) const MODEL_TYPES: [&str; 3] = ["bert", "roberta", "xlm-roberta"];

const NAMES: Names = Names {
    model: &[
        ("embeddings.word_embeddings.weight", EMBEDDING),
        ("embeddings.position_embeddings.weight", POSITIONS),
        ("embeddings.token_type_embeddings.weight", TOKEN_TYPES),
        ("embeddings.LayerNorm", "emb_norm"),
        ("pooler.dense.weight", "pooler"),
        ("pooler.dense.bias", "pooler.bias"),
        ("classifier.weight", "score"),
        ("classifier.bias", "score.bias"),
        ("classifier.dense.weight", "pooler"),
        ("classifier.dense.bias", "pooler.bias"),
        ("classifier.out_proj.weight", "score"),
        ("classifier.out_proj.bias", "score.bias"),
    ],
    layer_prefix: ("encoder.layer.", LAYER),
    layer: &[
        ("attention.self.query", "query"),
        ("attention.self.key", "key"),
        ("attention.self.value", "value"),
        ("attention.output.dense", "output"),
        ("attention.output.LayerNorm", "attention_norm"),
        ("intermediate.dense", "up"),
        ("output.dense", "down"),
        ("output.LayerNorm", "mlp_norm"),
    ],
};

/// RoBERTa counts positions from just after its padding token's id.
fn first_position(settings: &Settings) -> Result<usize> {
    let is_bert = settings.text("model_type")? == Some("bert");
    Ok(if is_bert { 0 } else { settings.whole("pad_token_id")?.unwrap_or(1) + 1 })
}

/// What `config.json` alone says. The other files may shorten the context and change the pooling.
pub(super) fn config(settings: &Settings) -> Result<EncoderConfig> {
    settings.allow_only("hidden_act", &["gelu".into()])?;
    settings.allow_only("position_embedding_type", &["absolute".into()])?;
    settings.allow_only("is_decoder", &[false.into()])?;
    let count = |key| settings.need(key, Settings::count);
    let context = count("max_position_embeddings")?.saturating_sub(first_position(settings)?);
    ensure!(context > 0, Invalid, "config.json: max_position_embeddings leaves no position for text");
    let config = EncoderConfig {
        vocab: count("vocab_size")?,
        width: count("hidden_size")?,
        hidden: count("intermediate_size")?,
        layers: count("num_hidden_layers")?,
        heads: count("num_attention_heads")?,
        context,
        token_types: settings.count("type_vocab_size")?.unwrap_or(2),
        norm_eps: settings.number("layer_norm_eps")?.unwrap_or(1e-12) as f32,
        readout: readout(settings)?,
    };
    config.checked()
}

fn readout(settings: &Settings) -> Result<Readout> {
    let class =
        settings.texts("architectures")?.and_then(|classes| classes.first().copied()).unwrap_or("Model");
    if ["Model", "ForMaskedLM", "ForPreTraining"].iter().any(|end| class.ends_with(end)) {
        return Ok(Readout::Vector { first_token: false, normalised: true });
    }
    let labels =
        settings.section("id2label")?.map(|labels| labels.keys().count()).or(settings.count("num_labels")?);
    ensure!(
        class.ends_with("ForSequenceClassification") && labels == Some(1),
        Unsupported,
        "config.json: this {} is neither an embedding model nor a reranker, which has one label",
        Quoted(class)
    );
    let newer = settings.section("sentence_transformers")?.unwrap_or_default();
    let function = newer.text("activation_fn")?.or(settings.text("sbert_ce_default_activation_function")?);
    match function.map_or("Sigmoid", class_name) {
        "Sigmoid" => Ok(Readout::Score { sigmoid: true }),
        "Identity" => Ok(Readout::Score { sigmoid: false }),
        other => Err(error!(Unsupported, "config.json: the activation {} is not supported", Quoted(other))),
    }
}

/// The last part of a Python class's dotted path.
fn class_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// The pooling that the steps in `modules.json` make up.
fn pooling(folder: &Path, modules: &[Settings]) -> Result<Readout> {
    let mut first_token = false;
    let mut normalised = false;
    for module in modules {
        match class_name(module.need("type", Settings::text)?) {
            "Transformer" => {}
            "Normalize" => normalised = true,
            "Pooling" => {
                let path = module.need("path", Settings::text)?;
                ensure!(
                    is_inside(path),
                    Invalid,
                    "modules.json names a path outside the folder: {}",
                    Quoted(path)
                );
                first_token = pools_first_token(&Settings::open(&folder.join(path).join("config.json"))?)?;
            }
            _ => return Err(module.unsupported("type")),
        }
    }
    Ok(Readout::Vector { first_token, normalised })
}

fn pools_first_token(settings: &Settings) -> Result<bool> {
    settings.allow_only("pooling_mode", &["cls".into(), "mean".into()])?;
    if let Some(mode) = settings.text("pooling_mode")? {
        return Ok(mode == "cls");
    }
    // Several modes at once would put their vectors end to end.
    let first_token = settings.flag("pooling_mode_cls_token")? == Some(true);
    let chosen = if first_token { "pooling_mode_cls_token" } else { "pooling_mode_mean_tokens" };
    for key in settings.keys().filter(|key| key.starts_with("pooling_mode_")) {
        settings.allow_only(key, &[(key == chosen).into()])?;
    }
    Ok(first_token)
}

pub(super) fn import(tensors: &mut Tensors, settings: &Settings, folder: &Path) -> Result<EncoderConfig> {
    let mut config = config(settings)?;
    let positions = first_position(settings)?..first_position(settings)? + config.context;
    if let Some(limits) = Settings::open_if_present(&folder.join("sentence_bert_config.json"))? {
        limits.allow_only("do_lower_case", &[false.into()])?;
        config.context = config.context.min(limits.count("max_seq_length")?.unwrap_or(usize::MAX));
    }
    let makes_vectors = matches!(config.readout, Readout::Vector { .. });
    let modules = folder.join("modules.json");
    if makes_vectors && modules.exists() {
        config.readout = pooling(folder, &Settings::open_list(&modules)?)?;
    }

    // These heads guess masked words. RoBERTa's classifier has a pooler of its own.
    tensors.retain(|name, _| {
        !["cls.", "lm_head.", "roberta.pooler."].iter().any(|unused| name.starts_with(unused))
    });
    tensors.rename(|name| {
        let name = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
        NAMES.canonical(&name.replace(".gamma", ".weight").replace(".beta", ".bias"))
    })?;
    tensors.retain(|name, _| !(makes_vectors && name.starts_with("pooler")));
    tensors.check_shapes([(POSITIONS.to_owned(), vec![positions.end, config.width])])?;
    let used = tensors.take(POSITIONS)?.slice_rows(positions.start..positions.start + config.context);
    tensors.add(POSITIONS.to_owned(), used)?;
    tensors.check_shapes(config.tensor_shapes())?;
    Ok(config)
}
