//! The canonical form of RWKV tensors, and the sizes that they imply.

pub(crate) mod dialect;

use crate::{
    RwkvConfig, RwkvVersion, Tensor, Tensors,
    error::{Result, ensure, error},
    tensor::{ByName, layer_field},
};

/// The ε of the head norms in training, and so in every container but ggmf.
pub(crate) const GROUP_NORM_EPS: f32 = 64e-5;

/// The part of a name after `blocks.<layer>.`, or nothing.
pub(crate) fn field(name: &str) -> &str {
    layer_field(name, "blocks.").map_or("", |(_, field)| field)
}

/// Whether `field` is one of the two thin matrices of a low-rank product in the time mixing.
pub(crate) fn is_low_rank(field: &str) -> bool {
    let stem = field.strip_prefix("att.").and_then(|name| name.strip_suffix(['1', '2']));
    matches!(stem, Some("w" | "a" | "v" | "g" | "time_maa_w" | "time_decay_w"))
}

/// Each generation has the marker tensors of the earlier ones, or drops them.
pub(crate) fn version(tensors: &Tensors) -> RwkvVersion {
    let markers = [
        ("r_k", RwkvVersion::V7),
        ("time_maa_x", RwkvVersion::V6),
        ("gate.weight", RwkvVersion::V5_2),
        ("ln_x.weight", RwkvVersion::V5_1),
    ];
    let found = markers.iter().find(|(marker, _)| tensors.contains_key(&format!("blocks.0.att.{marker}")));
    found.map_or(RwkvVersion::V4, |&(_, version)| version)
}

/// What a container says about a model, apart from its tensors.
#[derive(Default)]
pub(crate) struct Stated {
    pub layers: Option<usize>,
    pub head_size: Option<usize>,
    /// The ε of the layer norms.
    pub norm_eps: Option<f64>,
}

/// Brings tensors with ggmf's names and stored forms to their canonical shapes, and measures them.
pub(crate) fn normalise(tensors: &mut Tensors, stated: &Stated) -> Result<RwkvConfig> {
    if let Some(eps) = stated.norm_eps {
        ensure!(eps as f32 == 1e-5, Unsupported, "a layer-norm epsilon of {eps} is not supported, only 1e-5");
    }
    let &[vocab, width] = tensors.require("emb.weight")?.shape() else {
        return Err(error!(EmbeddingShape, "it is not a matrix").in_tensor("emb.weight"));
    };
    let has_layer = |layer: &usize| tensors.contains_key(&format!("blocks.{layer}.ln1.weight"));
    let present = (0..).take_while(has_layer).count();
    let layers = stated.layers.unwrap_or(present.max(1));
    ensure!(layers > 0, Invalid, "the number of layers is 0");
    if present < layers {
        tensors.require(&format!("blocks.{present}.ln1.weight"))?;
    }
    tensors.require("head.weight")?;

    let version = version(tensors);
    let heads = if version == RwkvVersion::V4 {
        1
    } else {
        let names = ["r_k", "time_first", "time_faaaa"].map(|name| format!("blocks.0.att.{name}"));
        let name = names.iter().find(|&name| tensors.contains_key(name)).unwrap_or(&names[2]);
        count_heads(tensors.require(name)?, width, stated.head_size).map_err(|error| error.in_tensor(name))?
    };
    let config = RwkvConfig { version, vocab, width, layers, heads, group_norm_eps: GROUP_NORM_EPS };
    reshape(tensors, &config)?;
    Ok(config)
}

/// The part of [`normalise`] that also suits a few of a known model's tensors.
pub(crate) fn reshape(tensors: &mut Tensors, config: &RwkvConfig) -> Result<()> {
    let RwkvConfig { version, width, heads, .. } = *config;
    // The bonus of the current token has two names, and neither tells the generation.
    let bonus = if version <= RwkvVersion::V5_1 { "time_first" } else { "time_faaaa" };
    tensors.rename(|name| match layer_field(name, "blocks.") {
        Some((layer, "att.time_first" | "att.time_faaaa")) => format!("blocks.{layer}.att.{bonus}"),
        _ => name.to_owned(),
    })?;
    if version == RwkvVersion::V7 {
        // Layer 0 produces the first values, so it has nothing to mix them with.
        for dummy in ["v0", "v1", "v2"] {
            tensors.remove(&format!("blocks.0.att.{dummy}"));
        }
    }
    // Some trainers give every block the norm that only the first one uses.
    tensors.retain(|name, _| !matches!(layer_field(name, "blocks."), Some((1.., "ln0.weight" | "ln0.bias"))));
    tensors.update(|name, tensor| match (field(name), tensor.shape()) {
        ("att.time_decay" | "att.time_faaaa", _)
            if version == RwkvVersion::V5_2 && tensor.count() == heads =>
        {
            Ok(tensor.repeat_each(width / heads))
        }
        ("att.x_rwkvag", _) => tensor.reshaped(&[6, width]),
        ("att.time_decay" | "att.time_first" | "att.time_faaaa" | "att.r_k", _) => tensor.flattened(),
        ("att.time_state", _) => Ok(tensor),
        (_, [1, 1, _]) => tensor.flattened(),
        _ => Ok(tensor),
    })
}

/// `tensor` has one value a head or one a channel, with axes of length 1 added or removed at will.
fn count_heads(tensor: &Tensor, width: usize, head_size: Option<usize>) -> Result<usize> {
    let shape = tensor.shape();
    let long_axes: Vec<usize> = shape.iter().copied().filter(|&axis| axis > 1).collect();
    let heads = match (&long_axes[..], head_size) {
        (&[heads, _], _) => heads,
        _ if tensor.count() != width => tensor.count(),
        (_, Some(head_size)) => width.checked_div(head_size).unwrap_or(0),
        _ if shape.len() > 1 => 1,
        _ => return Err(error!(BadShape, "shape {shape:?} does not give the number of heads")),
    };
    ensure!(
        heads > 0 && width.is_multiple_of(heads),
        BadShape,
        "{heads} heads do not divide the width of {width}"
    );
    if let Some(head_size) = head_size {
        ensure!(
            width / heads == head_size,
            BadShape,
            "shape {shape:?} contradicts a head size of {head_size}"
        );
    }
    Ok(heads)
}
