//! LFM2's mixer: `output · (c · convolve(b · u))`, where `b`, `c` and `u` are projections of the input.

use redpoll_core::backend::{Activation, Backend, Convolution, Input, Linear, Norm};
use redpoll_formats::ShortConvConfig;

use super::{
    Block, Scratch, Step,
    decoder::{Exit, Place, taps},
    loader::{Loaded, Loader},
};

pub(super) struct ShortConv<B: Backend> {
    layer: usize,
    norm: Norm<B>,
    /// For b, c and u.
    inputs: [B::Matrix; 3],
    taps: B::Vector,
    output: Exit<B>,
}

impl<B: Backend> ShortConv<B> {
    pub fn load(
        loader: &mut Loader<'_, B>,
        config: ShortConvConfig,
        place: Place,
        norm: Norm<B>,
    ) -> Loaded<Self> {
        let width = place.width;
        Ok(Self {
            layer: place.layer,
            norm,
            inputs: loader.matrices("conv.in_proj.weight", &[3 * width, width])?,
            taps: taps(loader, "conv.taps", [width, config.taps])?,
            output: Exit::of_mixer(loader, "conv.out_proj", width, place)?,
        })
    }
}

impl<B: Backend> Block<B> for ShortConv<B> {
    fn run(&self, backend: &mut B, step: &mut Step<'_, '_, B>, scratch: &mut Scratch<B>) {
        // `b` gates what is written, as a key does, and `c` what is read, as a query does.
        let Scratch { x, normed, k: b, q: c, u, y, branch, .. } = scratch;
        backend.norm(x, &self.norm, normed);
        let input = Input::Plain(&*normed);
        let [to_b, to_c, to_u] = &self.inputs;
        backend.linear(&mut [
            Linear::store(to_b, input, b),
            Linear::store(to_c, input, c),
            Linear::store(to_u, input, u),
        ]);
        let activation = Activation::Identity;
        let op = Convolution { layer: self.layer, x: &*u, times: Some(&*b), taps: &self.taps, activation };
        backend.convolve(step.segments, op, y);
        self.output.add(backend, Input::Product(c, y), branch, x);
    }
}
