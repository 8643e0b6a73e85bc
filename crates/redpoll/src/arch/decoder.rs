//! What Llama and its descendants share: the outline of a layer, and how each half starts and ends.

use redpoll_core::backend::{Backend, FixedShape, Input, Linear, Norm, PagedShape, SlotShape};
use redpoll_formats::{FeedForward, LayerConfig, Mixer};

use super::{
    Block,
    attention::Attention,
    delta_net::DeltaNet,
    feed_forward::{Dense, Mixture},
    loader::{Loaded, Loader},
    short_conv::ShortConv,
};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";

/// What both halves of a layer need to know besides their own settings.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub layer: usize,
    pub width: usize,
    pub norm_eps: f32,
    pub output_norms: bool,
}

pub(super) fn slot(mixer: &Mixer, width: usize, exact: bool) -> SlotShape {
    match *mixer {
        Mixer::Attention(config) => SlotShape::Paged(PagedShape {
            heads: config.kv_heads,
            head_size: config.head_size,
            exact,
            window: config.window,
        }),
        Mixer::ShortConv(config) => SlotShape::Fixed(FixedShape::convolution(width, config.taps)),
        Mixer::DeltaNet(config) => SlotShape::Fixed(FixedShape {
            heads: config.value_heads,
            keys: config.key_size,
            values: config.value_size,
            ..FixedShape::convolution(config.channels(), config.taps)
        }),
    }
}

pub(super) fn layer<B: Backend>(
    loader: &mut Loader<'_, B>,
    config: &LayerConfig,
    place: Place,
) -> Loaded<[Box<dyn Block<B>>; 2]> {
    let loader = loader.at(format_args!("model.layers.{}.", place.layer));
    let norm = loader.rms_norm("input_layernorm", place.width, place.norm_eps)?;
    let mixer: Box<dyn Block<B>> = match config.mixer {
        Mixer::Attention(config) => Box::new(Attention::load(loader, config, place, norm)?),
        Mixer::ShortConv(config) => Box::new(ShortConv::load(loader, config, place, norm)?),
        Mixer::DeltaNet(config) => Box::new(DeltaNet::load(loader, config, place, norm)?),
    };
    let norm = loader.rms_norm("post_attention_layernorm", place.width, place.norm_eps)?;
    let feed_forward: Box<dyn Block<B>> = match config.feed_forward {
        FeedForward::Dense { hidden, activation } => {
            Box::new(Dense::load(loader, hidden, activation, place, norm)?)
        }
        FeedForward::Experts(config) => Box::new(Mixture::load(loader, config, place, norm)?),
    };
    Ok([mixer, feed_forward])
}

/// A model with no head of its own uses the embedding, which may be on the back end already.
pub(super) fn head<B: Backend>(
    loader: &mut Loader<'_, B>,
    [vocab, width]: [usize; 2],
    norm_eps: f32,
    embedding: Option<B::Matrix>,
) -> Loaded<(Norm<B>, B::Matrix)> {
    let (name, present) =
        if loader.has("lm_head.weight") { ("lm_head.weight", None) } else { (EMBEDDING, embedding) };
    let matrix = loader.head(name, [vocab, width], present)?;
    Ok((loader.rms_norm("model.norm", width, norm_eps)?, matrix))
}

/// A convolution's weights, from a file's `[channel][tap]` to the operator's `[tap][channel]`.
pub(super) fn taps<B: Backend>(
    loader: &mut Loader<'_, B>,
    name: &str,
    shape: [usize; 2],
) -> Loaded<B::Vector> {
    let by_channel = loader.values(name, &shape)?;
    let [_, taps] = shape;
    let by_tap = (0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps).copied());
    loader.upload(&by_tap.collect::<Vec<_>>())
}

/// A matrix, and its bias if it has one.
pub(super) struct Affine<B: Backend> {
    matrix: B::Matrix,
    bias: Option<B::Vector>,
}

impl<B: Backend> Affine<B> {
    pub fn load(loader: &mut Loader<'_, B>, name: &str, shape: [usize; 2]) -> Loaded<Self> {
        let matrix = loader.matrix(&format!("{name}.weight"), shape)?;
        Ok(Self { matrix, bias: loader.optional_vector(&format!("{name}.bias"), shape[0])? })
    }

    pub fn store<'a>(&'a self, x: &'a B::Buffer, out: &'a mut B::Buffer) -> Linear<'a, B> {
        Linear::store(&self.matrix, Input::Plain(x), out).bias(&self.bias)
    }
}

/// The end of half a layer: its last projection, and the norm that Gemma puts after that.
pub(super) struct Exit<B: Backend> {
    projection: Affine<B>,
    norm: Option<Norm<B>>,
}

impl<B: Backend> Exit<B> {
    pub fn of_mixer(loader: &mut Loader<'_, B>, name: &str, inputs: usize, place: Place) -> Loaded<Self> {
        Self::load(loader, [name, "mixer_output_norm"], inputs, place)
    }

    pub fn of_feed_forward(loader: &mut Loader<'_, B>, inputs: usize, place: Place) -> Loaded<Self> {
        Self::load(loader, ["mlp.down_proj", "mlp_output_norm"], inputs, place)
    }

    fn load(
        loader: &mut Loader<'_, B>,
        [name, norm]: [&str; 2],
        inputs: usize,
        place: Place,
    ) -> Loaded<Self> {
        let projection = Affine::load(loader, name, [place.width, inputs])?;
        let norm = place.output_norms.then(|| loader.rms_norm(norm, place.width, place.norm_eps));
        Ok(Self { projection, norm: norm.transpose()? })
    }

    /// Adds the half's result to `x`, by way of `branch` if there is a norm.
    pub fn add(&self, backend: &mut B, input: Input<'_, B>, branch: &mut B::Buffer, x: &mut B::Buffer) {
        let Affine { matrix, bias } = &self.projection;
        match &self.norm {
            None => backend.linear(&mut [Linear::add(matrix, input, x).bias(bias)]),
            Some(norm) => {
                backend.linear(&mut [Linear::store(matrix, input, branch).bias(bias)]);
                backend.add_norm(branch, norm, x);
            }
        }
    }
}
