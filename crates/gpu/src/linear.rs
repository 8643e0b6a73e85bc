//! A group of projections: one dispatch prepares their inputs, and one for each weight type
//! multiplies them.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice};
use redpoll_core::{
    DType,
    backend::{Activation, Input, Linear, MAX_GROUP},
};

use crate::{
    Buffer, Gpu, Matrix, Vector,
    backend::SIMPLE_THREADS,
    buffer::NONE,
    kernel::{FOLD, Kernel},
    layout::FLOAT_STEP,
    recorder::Recorder,
    storage::Storage,
};

/// Up to this many tokens, streaming the weights a few times beats a tile that is mostly empty.
const MOST_STREAMED_TOKENS: usize = 24;
/// The tokens that one workgroup of `matvec.wgsl` takes, when there are several.
const STREAMED_TOGETHER: usize = 4;
/// The bands and tokens of a workgroup of `matmul.wgsl`.
const TILE: [usize; 2] = [16, 64];

/// As in `prepare.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct Job {
    form: u32,
    is_rounded: u32,
    width: u32,
    first: u32,
    second: u32,
    share: u32,
    offset: u32,
    output: u32,
}

/// As in `projection.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Projection {
    first_group: u32,
    end_group: u32,
    weights: u32,
    band_len: u32,
    bands: u32,
    steps: u32,
    input: u32,
    input_stride: u32,
    output: u32,
    output_stride: u32,
    bias: u32,
    gate: u32,
    activation: u32,
    accumulates: u32,
    padding: [u32; 2],
}

/// Projections that one dispatch can take.
struct Launch<'a> {
    dtype: DType,
    slab: &'a Arc<Storage>,
    projections: Vec<Projection>,
}

pub(crate) fn linear(gpu: &mut Gpu, group: &mut [Linear<'_, Gpu>]) {
    assert!(group.len() <= MAX_GROUP);
    // A dispatch has one number of tokens. In a model, so has a group.
    for group in group.chunk_by_mut(|a, b| first_buffer(a.input).rows == first_buffer(b.input).rows) {
        let tokens = first_buffer(group[0].input).rows;
        for Linear { matrix, output, accumulate, gate, bias, .. } in &mut *group {
            let shape = (tokens, matrix.rows);
            assert!(!*accumulate || output.shape() == shape);
            assert!(
                gate.is_none_or(|gate| gate.shape() == shape) && bias.is_none_or(|bias| bias.len == shape.1)
            );
            gpu.recorder.shape(output, shape);
        }
        let inputs = prepare(gpu, group, tokens);
        for launch in launches(group, inputs) {
            multiply(&mut gpu.recorder, launch, tokens);
        }
    }
}

fn first_buffer(input: Input<'_, Gpu>) -> &Buffer {
    match input {
        Input::Plain(x) | Input::Product(x, _) => x,
        Input::Mix { x, .. } => &x.current,
    }
}

/// The quads of one token's input, as `matrix` takes it.
fn input_stride(matrix: &Matrix) -> u32 {
    matrix.steps() * if matrix.dtype.is_quantized() { 3 } else { 2 }
}

/// What computes the input of `linear`, or `None` if its buffer will do as it is.
fn job(linear: &Linear<'_, Gpu>, tokens: usize) -> Option<Job> {
    let (width, is_rounded) = (linear.matrix.columns, linear.matrix.dtype.is_quantized());
    let quad = |buffer: &Buffer| {
        assert_eq!(buffer.shape(), (tokens, width));
        buffer.quad()
    };
    let first = quad(first_buffer(linear.input));
    let plain = Job { is_rounded: is_rounded.into(), width: width as u32, first, ..Job::zeroed() };
    match linear.input {
        Input::Plain(_) => (is_rounded || !width.is_multiple_of(FLOAT_STEP)).then_some(plain),
        Input::Product(_, y) => Some(Job { form: 1, second: quad(y), ..plain }),
        Input::Mix { x, share, offset } => {
            assert_eq!(share.len, width);
            let offset = offset.map_or(NONE, quad);
            Some(Job { form: 2, second: quad(&x.previous), share: share.quad(), offset, ..plain })
        }
    }
}

/// Computes each distinct input once, and returns the first quad of each projection's.
fn prepare(
    Gpu { recorder, scratch, .. }: &mut Gpu,
    group: &[Linear<'_, Gpu>],
    tokens: usize,
) -> [u32; MAX_GROUP] {
    let (mut jobs, mut job_of, mut quads) = (Vec::<Job>::new(), [None; MAX_GROUP], 0);
    for (linear, index) in group.iter().zip(&mut job_of) {
        let Some(job) = job(linear, tokens) else { continue };
        *index = jobs.iter().position(|other| Job { output: 0, ..*other } == job);
        if index.is_none() {
            *index = Some(jobs.len());
            jobs.push(Job { output: quads as u32, ..job });
            quads += tokens * input_stride(linear.matrix) as usize;
        }
    }
    if let Some(widest) = jobs.iter().map(|job| job.width as usize).max() {
        recorder.shape(scratch, (quads, 4));
        jobs.iter_mut().for_each(|job| job.output = job.output.wrapping_add(scratch.quad()));
        let groups = [widest.div_ceil(4 * SIMPLE_THREADS), tokens, jobs.len()];
        recorder.dispatch(Kernel::Prepare, cast_slice(&jobs), None, groups);
    }
    std::array::from_fn(|i| match job_of[i] {
        Some(index) => jobs[index].output,
        None => group.get(i).map_or(NONE, |linear| first_buffer(linear.input).quad()),
    })
}

fn launches<'a>(group: &[Linear<'a, Gpu>], inputs: [u32; MAX_GROUP]) -> Vec<Launch<'a>> {
    let mut launches = Vec::<Launch<'a>>::new();
    for (linear, input) in group.iter().zip(inputs) {
        let Matrix { dtype, ref pieces, .. } = *linear.matrix;
        for piece in pieces {
            let from_piece = |quad: u32| quad + piece.bands.start as u32;
            let projection = Projection {
                weights: piece.quad(),
                band_len: linear.matrix.band_quads(),
                bands: piece.bands.len() as u32,
                steps: linear.matrix.steps(),
                input,
                input_stride: input_stride(linear.matrix),
                output: from_piece(linear.output.quad()),
                output_stride: linear.output.row_quads(),
                bias: linear.bias.map(Vector::quad).map_or(NONE, from_piece),
                gate: linear.gate.map(Buffer::quad).map_or(NONE, from_piece),
                activation: activation_number(linear.activation),
                accumulates: linear.accumulate.into(),
                ..Projection::zeroed()
            };
            // A matrix has at most one piece in a slab, so a launch has at most MAX_GROUP.
            match launches
                .iter_mut()
                .find(|launch| launch.dtype == dtype && Arc::ptr_eq(launch.slab, &piece.slab))
            {
                Some(launch) => launch.projections.push(projection),
                None => launches.push(Launch { dtype, slab: &piece.slab, projections: vec![projection] }),
            }
        }
    }
    launches
}

pub(crate) fn activation_number(activation: Activation) -> u32 {
    match activation {
        Activation::Identity => 0,
        Activation::Tanh => 1,
        Activation::Sigmoid => 2,
        Activation::Silu => 3,
        Activation::ReluSquared => 4,
        Activation::Decay6 => 5,
        Activation::Decay7 => 6,
        Activation::Gelu => 7,
        Activation::GeluTanh => 8,
    }
}

fn multiply(recorder: &mut Recorder, Launch { dtype, slab, mut projections }: Launch<'_>, tokens: usize) {
    let (kernel, [group_bands, group_tokens]) = if tokens <= MOST_STREAMED_TOKENS {
        let together = if tokens == 1 { 1 } else { STREAMED_TOGETHER };
        (Kernel::Matvec { dtype, tokens: together }, [1, together])
    } else {
        (Kernel::Matmul(dtype), TILE)
    };
    let mut groups = 0;
    for projection in &mut projections {
        projection.first_group = groups;
        groups += projection.bands.div_ceil(group_bands as u32);
        projection.end_group = groups;
    }
    let params = [&[tokens as u32, groups, 0, 0], cast_slice(&projections)].concat();
    let grid = [tokens.div_ceil(group_tokens), FOLD.min(groups as usize), (groups as usize).div_ceil(FOLD)];
    recorder.dispatch(kernel, &params, Some(slab), grid);
}
