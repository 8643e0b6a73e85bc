//! What a `config.json` and GGUF's metadata both come down to, before it is spelled out layer by layer.

use redpoll_core::backend::MAX_ATTENTION_HEAD;

use super::{
    AttentionConfig, DecoderConfig, ExpertsConfig, Family, FeedForward, GateActivation, LayerConfig, Mixer,
};
use crate::{
    Rope,
    error::{Result, ensure},
};

/// Far beyond any model. They bound the memory that a false header can ask for.
const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 1024;

/// What a layer's mixer is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Attention to the whole past.
    Global,
    /// Attention within the window.
    Local,
    /// The family's own recurrence.
    Recurrent(Mixer),
}

/// One layer, as far as a model's layers differ.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub kind: Kind,
    pub rotated: bool,
    pub feed_forward: FeedForward,
}

/// A decoder's settings, each stated once.
pub(crate) struct Outline {
    pub family: Family,
    pub vocab: usize,
    pub width: usize,
    pub context: usize,
    pub norm_eps: f32,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Of the [`Kind::Local`] layers.
    pub window: Option<usize>,
    /// Scores are divided by the root of this, if it is not the head's size.
    pub score_divisor: Option<f64>,
    pub rope: Rope,
    /// Replaces `rope` in the [`Kind::Local`] layers.
    pub local_rope: Option<Rope>,
    pub rows: Vec<Row>,
}

pub(crate) fn checked_layers(layers: usize) -> Result<usize> {
    ensure!((1..=MAX_LAYERS).contains(&layers), Invalid, "a model cannot have {layers} layers");
    Ok(layers)
}

pub(crate) fn checked_head_size(size: usize) -> Result<usize> {
    ensure!(
        size <= MAX_ATTENTION_HEAD,
        Unsupported,
        "head_dim is {size}, and at most {MAX_ATTENTION_HEAD} is supported"
    );
    ensure!(size > 0 && size.is_multiple_of(2), Invalid, "the head size of {size} is odd or zero");
    Ok(size)
}

/// Whether `layer` is the last of a run of `period` layers.
pub(crate) fn ends_period(layer: usize, period: usize) -> bool {
    (layer + 1).is_multiple_of(period)
}

impl Family {
    /// The family's feed-forward part without experts.
    pub(crate) fn dense(self, hidden: usize) -> FeedForward {
        let activation =
            if self.traits().gemma_layers { GateActivation::GeluTanh } else { GateActivation::Silu };
        FeedForward::Dense { hidden, activation }
    }
}

impl Outline {
    /// Checks the settings against each other, and lists each layer's.
    pub fn spell_out(self) -> Result<DecoderConfig> {
        let Self { family, vocab, width, context, norm_eps, heads, kv_heads, head_size, .. } = self;
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            Invalid,
            "{kv_heads} key-value heads do not divide {heads} heads"
        );
        ensure!(norm_eps.is_finite() && norm_eps >= 0.0, Invalid, "the norm's epsilon is {norm_eps}");
        let traits = family.traits();
        let scale = self.score_divisor.map(|divisor| divisor.powf(-0.5) as f32);
        ensure!(scale.is_none_or(f32::is_normal), Invalid, "the scale of attention is not a positive number");
        let global = AttentionConfig {
            scale: scale.filter(|&scale| scale != (head_size as f64).powf(-0.5) as f32),
            head_norms: traits.head_norms,
            gated: traits.gated_attention,
            ..AttentionConfig::plain(heads, kv_heads, head_size)
        };
        let local_rope = self.local_rope.filter(|_| self.rows.iter().any(|row| row.kind == Kind::Local));
        let local = AttentionConfig {
            window: self.window.filter(|&window| window < context),
            rope: Some(usize::from(local_rope.is_some())),
            ..global
        };
        let mut layers = Vec::new();
        for &Row { kind, rotated, feed_forward } in &self.rows {
            let attend = |attention: AttentionConfig| {
                Mixer::Attention(AttentionConfig { rope: attention.rope.filter(|_| rotated), ..attention })
            };
            let mixer = match kind {
                Kind::Global => attend(global),
                Kind::Local => attend(local),
                Kind::Recurrent(mixer) => mixer,
            };
            let layer = LayerConfig { mixer, feed_forward, output_norms: traits.gemma_layers };
            check_layer(&layer)?;
            layers.push(layer);
        }
        let ropes: Vec<_> = [self.rope].into_iter().chain(local_rope).collect();
        ropes.iter().try_for_each(|rope| rope.check(head_size))?;
        let embedding_scale = if traits.gemma_layers { (width as f32).sqrt() } else { 1.0 };
        Ok(DecoderConfig { family, vocab, width, context, norm_eps, embedding_scale, ropes, layers })
    }
}

fn check_layer(layer: &LayerConfig) -> Result<()> {
    if let Mixer::DeltaNet(delta) = layer.mixer {
        let (keys, values) = (delta.key_heads, delta.value_heads);
        ensure!(values.is_multiple_of(keys), Invalid, "{keys} key heads do not divide {values} value heads");
        ensure!(delta.value_size > 0, Invalid, "the value heads are empty");
    }
    if let FeedForward::Experts(ExpertsConfig { count, chosen, .. }) = layer.feed_forward {
        ensure!(
            count <= MAX_EXPERTS,
            Unsupported,
            "{count} experts are more than the limit of {MAX_EXPERTS}"
        );
        ensure!(chosen <= count, Invalid, "a token cannot take {chosen} of {count} experts");
    }
    Ok(())
}
