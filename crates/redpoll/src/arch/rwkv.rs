//! What every version of RWKV shares: the outline, and the projections of the recurrent half.

use redpoll_core::backend::{Backend, FixedShape, Memory, Norm, Segment, Sublayer};
use redpoll_formats::{RwkvConfig, RwkvVersion};

use super::{
    Block, Scratch,
    channel_mix::ChannelMix,
    loader::{Loaded, Loader},
    rwkv4, rwkv6, rwkv7,
};

const NORM_EPS: f32 = 1e-5;

pub(super) fn slot(config: &RwkvConfig) -> FixedShape {
    let memory = match config.version {
        RwkvVersion::V4 => Memory::Sums,
        RwkvVersion::V7 => Memory::ValueByKey,
        _ => Memory::KeyByValue,
    };
    FixedShape::rwkv(config.width, config.heads, memory)
}

pub(super) fn layer<B: Backend>(
    loader: &mut Loader<'_, B>,
    config: &RwkvConfig,
    layer: usize,
) -> Loaded<[Box<dyn Block<B>>; 2]> {
    let intake = Intake::load(loader, layer, Sublayer::TimeMix, config.width)?;
    let projections = Projections::load(loader.at(format_args!("blocks.{layer}.att.")), config.width)?;
    let time_mix: Box<dyn Block<B>> = match config.version {
        RwkvVersion::V4 => Box::new(rwkv4::TimeMix::load(loader, config, intake, projections)?),
        RwkvVersion::V7 => Box::new(rwkv7::TimeMix::load(loader, config, intake, projections)?),
        _ => Box::new(rwkv6::TimeMix::load(loader, config, intake, projections)?),
    };
    Ok([time_mix, Box::new(ChannelMix::load(loader, config, layer)?)])
}

pub(super) fn head<B: Backend>(
    loader: &mut Loader<'_, B>,
    [vocab, width]: [usize; 2],
) -> Loaded<(Norm<B>, B::Matrix)> {
    let matrix = loader.head("head.weight", [vocab, width], None)?;
    Ok((loader.layer_norm("ln_out", width, NORM_EPS)?, matrix))
}

pub(super) fn embedding_norm<B: Backend>(loader: &mut Loader<'_, B>, width: usize) -> Loaded<Norm<B>> {
    loader.at("blocks.0.").layer_norm("ln0", width, NORM_EPS)
}

/// The flat state in which each layer's memory is `memory(layer, its shape)`. The token shifts are not tuned.
pub(super) fn tuned_state(
    config: &RwkvConfig,
    mut memory: impl FnMut(usize, [usize; 3]) -> Loaded<Vec<f32>>,
) -> Loaded<Vec<f32>> {
    let shape = slot(config);
    let mut flat = Vec::new();
    for layer in 0..config.layers {
        flat.resize(flat.len() + shape.inputs * shape.width, 0.0);
        flat.extend(memory(layer, [shape.heads, shape.keys, shape.values])?);
    }
    Ok(flat)
}

/// The start of each half of a layer: a norm, and the token shift.
pub(super) struct Intake<B: Backend> {
    pub layer: usize,
    sublayer: Sublayer,
    norm: Norm<B>,
}

impl<B: Backend> Intake<B> {
    pub fn load(loader: &mut Loader<'_, B>, layer: usize, sublayer: Sublayer, width: usize) -> Loaded<Self> {
        let name = if sublayer == Sublayer::TimeMix { "ln1" } else { "ln2" };
        let norm = loader.at(format_args!("blocks.{layer}.")).layer_norm(name, width, NORM_EPS)?;
        Ok(Self { layer, sublayer, norm })
    }

    /// Fills `scratch.shifted`.
    pub fn run(&self, backend: &mut B, segments: &mut [Segment<'_, B>], scratch: &mut Scratch<B>) {
        backend.norm_shift(
            segments,
            (self.layer, self.sublayer),
            &scratch.x,
            &self.norm,
            &mut scratch.shifted,
        );
    }
}

/// The four square matrices of the recurrent half.
pub(super) struct Projections<B: Backend> {
    pub receptance: B::Matrix,
    pub key: B::Matrix,
    pub value: B::Matrix,
    pub output: B::Matrix,
}

impl<B: Backend> Projections<B> {
    fn load(loader: &mut Loader<'_, B>, width: usize) -> Loaded<Self> {
        let mut square = |name| loader.matrix(name, [width, width]);
        Ok(Self {
            receptance: square("receptance.weight")?,
            key: square("key.weight")?,
            value: square("value.weight")?,
            output: square("output.weight")?,
        })
    }
}

/// Two thin matrices whose product is a matrix of low rank.
pub(super) struct LowRank<B: Backend> {
    pub down: B::Matrix,
    pub up: B::Matrix,
}

impl<B: Backend> LowRank<B> {
    /// From the tensors `{name}1` and `{name}2`.
    pub fn load(loader: &mut Loader<'_, B>, name: &str, inputs: usize, outputs: usize) -> Loaded<Self> {
        let (down, up) = (format!("{name}1"), format!("{name}2"));
        let rank = loader.rows(&down)?;
        Ok(Self { down: loader.matrix(&down, [rank, inputs])?, up: loader.matrix(&up, [outputs, rank])? })
    }
}

/// The previous token's share of the token shift, for each of `inputs`.
pub(super) fn shares<B: Backend, const N: usize>(
    loader: &mut Loader<'_, B>,
    config: &RwkvConfig,
    inputs: [char; N],
) -> Loaded<[B::Vector; N]> {
    loader.vectors(|loader, index| {
        let (input, shape) = (inputs[index], [config.width]);
        match config.version {
            RwkvVersion::V7 => loader.values(&format!("x_{input}"), &shape),
            RwkvVersion::V6 => loader.values(&format!("time_maa_{input}"), &shape),
            // Before version 6 the files hold the current token's share.
            _ => {
                Ok(loader.values(&format!("time_mix_{input}"), &shape)?.iter().map(|own| 1.0 - own).collect())
            }
        }
    })
}
