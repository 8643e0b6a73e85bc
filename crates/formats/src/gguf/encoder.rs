//! GGUF's `bert`.

use redpoll_core::DType;

use super::write::{Export, size};
use crate::{
    EncoderConfig, Readout, Tensors, Value,
    encoder::{EMBEDDING, LAYER, POSITIONS, TOKEN_TYPES},
    error::{Result, ensure},
    names::Names,
    settings::Settings,
    tensor::ByName,
};

const NAMES: Names = Names {
    model: &[
        ("token_embd.weight", EMBEDDING),
        ("position_embd.weight", POSITIONS),
        ("token_types.weight", TOKEN_TYPES),
        ("token_embd_norm", "emb_norm"),
        ("cls.bias", "pooler.bias"),
        ("cls.weight", "pooler"),
        ("cls.output.bias", "score.bias"),
        ("cls.output.weight", "score"),
    ],
    layer_prefix: ("blk.", LAYER),
    layer: &[
        ("attn_q", "query"),
        ("attn_k", "key"),
        ("attn_v", "value"),
        ("attn_output", "output"),
        ("attn_output_norm", "attention_norm"),
        ("ffn_up", "up"),
        ("ffn_down", "down"),
        ("layer_output_norm", "mlp_norm"),
    ],
};

/// llama.cpp's numbers for the kinds of pooling.
const NO_POOLING: usize = 0;
const MEAN: usize = 1;
const FIRST_TOKEN: usize = 2;
const RANK: usize = 4;

/// Keys of our own, written only where the model differs from what llama.cpp does.
const NORMALISED: &str = "redpoll.normalised";
const SIGMOID: &str = "redpoll.sigmoid";

/// `shape_of` looks a tensor up by GGUF's name.
pub(super) fn config(
    settings: &Settings,
    shape_of: impl Fn(&str) -> Option<Vec<usize>>,
) -> Result<EncoderConfig> {
    settings.allow_only("attention.causal", &[false.into()])?;
    settings.allow_only("classifier.activation", &["tanh".into()])?;
    settings.allow_only("classifier.pooling_type", &[FIRST_TOKEN.into()])?;
    let scores = shape_of("cls.output.weight").is_some();
    ensure!(
        !scores || shape_of("cls.weight").is_some(),
        MissingTensor,
        "this reranker lost its pooler when it was converted, so its scores would be wrong: use its Hugging Face folder"
    );
    let normalised = settings.flag(NORMALISED)?.unwrap_or(true);
    let readout = match settings.whole("pooling_type")?.unwrap_or(NO_POOLING) {
        _ if scores => Readout::Score { sigmoid: settings.flag(SIGMOID)? == Some(true) },
        NO_POOLING | MEAN => Readout::Vector { first_token: false, normalised },
        FIRST_TOKEN => Readout::Vector { first_token: true, normalised },
        _ => return Err(settings.unsupported("pooling_type")),
    };
    let count = |key| settings.need(key, Settings::count);
    // A table of one row may be stored as a vector.
    let rows = |name| shape_of(name).filter(|shape| shape.len() == 2).map_or(1, |shape| shape[0]);
    let config = EncoderConfig {
        vocab: rows("token_embd.weight"),
        width: count("embedding_length")?,
        hidden: count("feed_forward_length")?,
        layers: count("block_count")?,
        heads: count("attention.head_count")?,
        context: count("context_length")?,
        token_types: rows("token_types.weight"),
        norm_eps: settings.need("attention.layer_norm_epsilon", Settings::number)? as f32,
        readout,
    };
    config.checked()
}

pub(super) fn import(tensors: &mut Tensors, settings: &Settings) -> Result<EncoderConfig> {
    let config = config(settings, |name| Some(tensors.get(name)?.shape().to_vec()))?;
    tensors.rename(|name| NAMES.canonical(name))?;
    tensors.update(|name, tensor| match (name, tensor.shape()) {
        (TOKEN_TYPES | "score", &[width]) => tensor.reshaped(&[1, width]),
        _ => Ok(tensor),
    })?;
    tensors.check_shapes(config.tensor_shapes())?;
    Ok(config)
}

pub(super) fn export(mut tensors: Tensors, config: &EncoderConfig) -> Result<Export> {
    tensors.check_shapes(config.tensor_shapes())?;
    tensors.update(|name, tensor| {
        let is_added_in_floats = matches!(name, POSITIONS | TOKEN_TYPES) && tensor.dtype() != DType::F32;
        if is_added_in_floats { tensor.widened() } else { Ok(tensor) }
    })?;
    let mut settings: Vec<(&str, Value)> = vec![
        ("context_length", size(config.context)?),
        ("embedding_length", size(config.width)?),
        ("feed_forward_length", size(config.hidden)?),
        ("block_count", size(config.layers)?),
        ("attention.head_count", size(config.heads)?),
        ("attention.layer_norm_epsilon", config.norm_eps.into()),
        ("attention.causal", false.into()),
    ];
    match config.readout {
        Readout::Vector { first_token, normalised } => {
            settings.push(("pooling_type", size(if first_token { FIRST_TOKEN } else { MEAN })?));
            settings.extend((!normalised).then_some((NORMALISED, false.into())));
        }
        Readout::Score { sigmoid } => {
            settings.push(("pooling_type", size(RANK)?));
            settings.extend(sigmoid.then_some((SIGMOID, true.into())));
        }
    }
    Ok(Export { architecture: "bert", settings, tensors: NAMES.stored(tensors)? })
}
