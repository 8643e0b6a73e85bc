//! A network as data: its two ends, and a list of layers with the slot that each needs.

use std::path::Path;

use redpoll_core::backend::{Backend, SlotShape};
use redpoll_formats::{
    Architecture, Checkpoint, Error, ErrorKind, FeedForward, LayerConfig, Rope, RwkvConfig, RwkvVersion,
    read_tuned_state,
};
use twox_hash::XxHash3_128;

use super::{
    decoder,
    loader::{Loaded, Loader},
    rwkv,
};

/// What a network is, apart from its weights.
#[derive(Debug)]
pub(crate) struct Blueprint {
    /// The name that users see.
    pub name: &'static str,
    pub vocab: usize,
    pub width: usize,
    pub context: Option<usize>,
    pub habits: Habits,
    /// A hash of the settings that change results. It is part of the fingerprint, so it must never change.
    pub settings_hash: u128,
    pub(super) ends: Ends,
    pub(super) ropes: Vec<Rope>,
    pub(super) layers: Vec<LayerPlan>,
}

/// Whose way of sampling a model's authors follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Habits {
    Rwkv,
    Rwkv7,
    Llama,
}

/// What comes before the first layer and after the last.
#[derive(Clone, Copy, Debug)]
pub(super) enum Ends {
    Rwkv,
    /// Only an embedding. The rest keeps no state and gives no logits, so it is an `Encoder`.
    Encoder,
    Decoder {
        embedding_scale: f32,
        norm_eps: f32,
    },
}

/// One layer's mixer and feed-forward part.
#[derive(Clone, Debug)]
pub(super) enum LayerPlan {
    /// RWKV's two halves share a slot, so they come as a pair.
    Rwkv(RwkvConfig),
    Decoder {
        config: LayerConfig,
        norm_eps: f32,
    },
}

impl Blueprint {
    pub fn of(checkpoint: &Checkpoint) -> Loaded<Self> {
        let Checkpoint { architecture, tensors, .. } = checkpoint;
        let blueprint = match architecture {
            Architecture::Rwkv(config) => {
                let has_deep_embed = tensors.contains_key("blocks.0.ffn.s_emb.weight");
                let is_7 = config.version == RwkvVersion::V7;
                Self {
                    name: if is_7 && has_deep_embed { "rwkv7a" } else { architecture.name() },
                    vocab: config.vocab,
                    width: config.width,
                    context: None,
                    habits: if is_7 { Habits::Rwkv7 } else { Habits::Rwkv },
                    settings_hash: hash(&[config.heads as f32, config.group_norm_eps]),
                    ends: Ends::Rwkv,
                    ropes: Vec::new(),
                    // A header that claims more layers than there are tensors fails on a missing one.
                    layers: vec![LayerPlan::Rwkv(config.clone()); config.layers.min(tensors.len())],
                }
            }
            Architecture::Decoder(config) => {
                let norm_eps = config.norm_eps;
                Self {
                    name: architecture.name(),
                    vocab: config.vocab,
                    width: config.width,
                    context: Some(config.context),
                    habits: Habits::Llama,
                    settings_hash: hash(&config.result_settings()),
                    ends: Ends::Decoder { embedding_scale: config.embedding_scale, norm_eps },
                    ropes: config.ropes.clone(),
                    layers: config
                        .layers
                        .iter()
                        .map(|&config| LayerPlan::Decoder { config, norm_eps })
                        .collect(),
                }
            }
            Architecture::Encoder(config) => Self {
                name: architecture.name(),
                vocab: config.vocab,
                width: config.width,
                context: Some(config.context),
                habits: Habits::Llama,
                settings_hash: hash(&[config.heads as f32, config.norm_eps]),
                ends: Ends::Encoder,
                ropes: Vec::new(),
                layers: Vec::new(),
            },
        };
        #[cfg(test)]
        let blueprint = super::tests::with_attention_layers(blueprint, tensors);
        Ok(blueprint)
    }

    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// What each layer remembers. Keys and values are `f32` if `exact`.
    pub fn slots(&self, exact: bool) -> impl Iterator<Item = SlotShape> {
        self.layers.iter().map(move |layer| match layer {
            LayerPlan::Rwkv(config) => SlotShape::Fixed(rwkv::slot(config)),
            LayerPlan::Decoder { config, .. } => decoder::slot(&config.mixer, self.width, exact),
        })
    }

    /// How many of the last layers a GPU can run: those after the last that has experts.
    pub fn gpu_layers(&self) -> usize {
        let has_experts = |layer: &LayerPlan| match layer {
            LayerPlan::Decoder { config, .. } => matches!(config.feed_forward, FeedForward::Experts(_)),
            LayerPlan::Rwkv(_) => false,
        };
        self.layers.iter().rev().take_while(|layer| !has_experts(layer)).count()
    }

    /// The settings of a network whose starting memory can be tuned: RWKV from version 5 on.
    fn tunable(&self) -> Option<&RwkvConfig> {
        let is_rwkv = self.layers.iter().all(|layer| matches!(layer, LayerPlan::Rwkv(_)));
        match self.layers.first() {
            Some(LayerPlan::Rwkv(config)) if is_rwkv && config.version != RwkvVersion::V4 => Some(config),
            _ => None,
        }
    }

    /// The flat state to start from, if the checkpoint's tensors have one.
    pub fn tuned_state<B: Backend>(&self, loader: &mut Loader<'_, B>) -> Loaded<Option<Vec<f32>>> {
        let Some(config) = self.tunable().filter(|_| loader.at("blocks.0.att.").has("time_state")) else {
            return Ok(None);
        };
        let flat = rwkv::tuned_state(config, |layer, shape| {
            loader.at(format_args!("blocks.{layer}.att.")).values("time_state", &shape)
        });
        loader.take_kept();
        flat.map(Some)
    }

    /// The flat state that a `.pth` or `.st` file holds.
    pub fn read_tuned_state(&self, path: &Path) -> Loaded<Vec<f32>> {
        let Some(config) = self.tunable() else {
            let message = format!("{} cannot take a tuned state", self.name);
            return Err(Error::new(ErrorKind::Unsupported, message).into());
        };
        let size = config.width / config.heads;
        let layers = read_tuned_state(path, config.version, config.layers, [config.heads, size, size])?;
        rwkv::tuned_state(config, |layer, _| Ok(layers[layer].to_f32()?))
    }
}

fn hash(numbers: &[f32]) -> u128 {
    XxHash3_128::oneshot(&numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>())
}
