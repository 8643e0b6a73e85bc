//! The GPU as a [`Backend`]. Operators only record; [`Backend::read`] and [`Gpu::finish`] run them.

use std::mem;

use redpoll_core::backend::{
    Attention, Backend, Convolution, Experts, GatedDelta, Linear, Norm, Segment, Shifted, Sublayer, Weights,
    Wkv4, Wkv6, Wkv7,
};

use crate::{
    Buffer, Device, Matrix, Result, State, Vector, attention,
    buffer::NONE,
    kernel::Kernel,
    linear,
    matrix::Slabs,
    recorder::Recorder,
    recurrence,
    state::{Cut, batches},
};

/// Threads in a workgroup of the kernels in which a thread takes one value or quad.
pub(crate) const SIMPLE_THREADS: usize = 64;

/// One runner's use of a device. Many can run at once, and share matrices and vectors.
pub struct Gpu {
    pub(crate) recorder: Recorder,
    /// What one operator passes between its own kernels.
    pub(crate) scratch: Buffer,
    slabs: Slabs,
    /// Whether a step has begun and has not been run.
    is_recording: bool,
}

impl Gpu {
    /// It allocates nothing until it is used.
    pub fn new(device: &Device) -> Self {
        Self {
            recorder: Recorder::new(device),
            scratch: Buffer::default(),
            slabs: Slabs::default(),
            is_recording: false,
        }
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.recorder.device
    }

    /// Runs what has been recorded, waits for it, and reports its errors.
    pub fn finish(&mut self) -> Result<()> {
        self.is_recording = false;
        self.recorder.run(None)
    }

    /// Shapes `out`, and returns the parameters that the kernels of `norm.wgsl` start with.
    fn norm_params(&mut self, x: &Buffer, norm: &Norm<Self>, out: &mut Buffer) -> [u32; 6] {
        assert_eq!(norm.weight.len, x.width);
        self.recorder.shape(out, x.shape());
        let bias = norm.bias.as_ref().map_or(NONE, Vector::quad);
        [x.quad(), out.quad(), x.width as u32, norm.weight.quad(), bias, norm.eps.to_bits()]
    }
}

impl Backend for Gpu {
    type Matrix = Matrix;
    type Vector = Vector;
    type Buffer = Buffer;
    type State = State;

    fn matrix(&mut self, weights: Weights<'_>) -> Result<Matrix> {
        self.slabs.upload(&self.recorder.device, weights)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        let block = self.recorder.vectors.allocate(size_of_val(values))?;
        self.recorder.device.upload(&[(block.place(0), bytemuck::cast_slice(values))])?;
        Ok(Vector { block, len: values.len() })
    }

    fn begin(&mut self, segments: &mut [Segment<'_, Self>]) -> Result<()> {
        // The states of a step that was abandoned may be gone, and their memory another's.
        if mem::replace(&mut self.is_recording, true) {
            self.recorder.discard();
        }
        let device = &self.recorder.device;
        device.check()?;
        for Segment { state, position, rows } in segments {
            assert!(state.device.same(device), "a state is on another device");
            state.claim(*position..*position + rows.len())?;
        }
        Ok(())
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Buffer) {
        self.recorder.write(values, width, out);
    }

    fn read(&mut self, buffer: &Buffer, values: &mut [f32]) -> Result<()> {
        assert_eq!(values.len(), buffer.rows * buffer.width);
        self.is_recording = false;
        self.recorder.run(Some((buffer, values)))
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        assert!(tokens.iter().all(|&token| (token as usize) < table.rows));
        self.recorder.shape(out, (tokens.len(), table.columns));
        let (list, stride) = (self.recorder.table(tokens), out.row_quads());
        let groups = [(stride as usize).div_ceil(SIMPLE_THREADS), tokens.len(), 1];
        for piece in &table.pieces {
            let [first, count] = [piece.bands.start as u32, piece.bands.len() as u32];
            let params =
                [list, piece.quad(), table.band_quads(), first, count, table.steps(), out.quad(), stride];
            self.recorder.dispatch(Kernel::Embed(table.dtype), &params, Some(&piece.slab), groups);
        }
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        assert!(rows.iter().all(|&row| (row as usize) < x.rows));
        self.recorder.shape(out, (rows.len(), x.width));
        let params = [self.recorder.table(rows), x.quad(), out.quad(), x.row_quads()];
        let groups = [(x.row_quads() as usize).div_ceil(SIMPLE_THREADS), rows.len(), 1];
        self.recorder.dispatch(Kernel::Gather, &params, None, groups);
    }

    fn norm(&mut self, x: &Buffer, norm: &Norm<Self>, out: &mut Buffer) {
        let params = self.norm_params(x, norm, out);
        self.recorder.dispatch(Kernel::Norm, &params, None, [1, x.rows, 1]);
    }

    fn add_norm(&mut self, x: &Buffer, norm: &Norm<Self>, out: &mut Buffer) {
        assert_eq!(x.shape(), out.shape());
        let params = self.norm_params(x, norm, out);
        self.recorder.dispatch(Kernel::AddNorm, &params, None, [1, x.rows, 1]);
    }

    fn norm_heads(&mut self, x: &mut Buffer, norm: &Norm<Self>) {
        let size = norm.weight.len;
        assert!(x.width.is_multiple_of(size) && norm.bias.is_none());
        let params = [x.word(), x.row_words(), size as u32, norm.weight.word(), norm.eps.to_bits()];
        self.recorder.dispatch(Kernel::NormHeads, &params, None, [x.width / size, x.rows, 1]);
    }

    fn norm_shift(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        (layer, sublayer): (usize, Sublayer),
        x: &Buffer,
        norm: &Norm<Self>,
        out: &mut Shifted<Self>,
    ) {
        assert!(segments.iter().all(|segment| segment.state.fixed_shape(layer).width == x.width));
        let shared = self.norm_params(x, norm, &mut out.current);
        self.recorder.shape(&mut out.previous, x.shape());
        for batch in batches(&mut self.recorder, segments, layer, Cut::ROWS) {
            let own = [out.previous.quad(), sublayer as u32 * x.row_quads(), batch.spans];
            let params = [&shared[..], &own].concat();
            self.recorder.dispatch(Kernel::NormShift, &params, Some(batch.storage), [1, batch.count, 1]);
        }
    }

    fn linear(&mut self, group: &mut [Linear<'_, Self>]) {
        linear::linear(self, group);
    }

    fn row_products(&mut self, x: &Buffer, matrices: &Buffer, out: &mut Buffer) {
        assert_eq!(x.rows, matrices.rows);
        self.recorder.shape(out, (x.rows, matrices.width / x.width));
        let params = [
            &[x.word(), x.row_words(), x.width as u32][..],
            &[matrices.word(), matrices.row_words()],
            &[out.word(), out.row_words(), out.width as u32],
        ];
        let groups = [out.width.div_ceil(SIMPLE_THREADS), x.rows, 1];
        self.recorder.dispatch(Kernel::RowProducts, &params.concat(), None, groups);
    }

    /// Fails the step. Choosing experts would make the device wait for the host in every layer.
    fn add_experts(&mut self, _: Experts<'_, Self>, _: &mut Buffer) {
        self.recorder.fail(self.device().error("experts run only on the CPU"));
    }

    fn wkv4(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv4<'_, Self>, out: &mut Buffer) {
        recurrence::wkv4(&mut self.recorder, segments, op, out);
    }

    fn wkv6(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv6<'_, Self>, out: &mut Buffer) {
        recurrence::wkv6(&mut self.recorder, segments, op, out);
    }

    fn wkv7(&mut self, segments: &mut [Segment<'_, Self>], op: Wkv7<'_, Self>, out: &mut Buffer) {
        recurrence::wkv7(&mut self.recorder, segments, op, out);
    }

    fn convolve(&mut self, segments: &mut [Segment<'_, Self>], op: Convolution<'_, Self>, out: &mut Buffer) {
        recurrence::convolve(&mut self.recorder, segments, op, out);
    }

    fn gated_delta(
        &mut self,
        segments: &mut [Segment<'_, Self>],
        op: GatedDelta<'_, Self>,
        out: &mut Buffer,
    ) {
        recurrence::gated_delta(&mut self.recorder, segments, op, out);
    }

    fn attention(&mut self, segments: &mut [Segment<'_, Self>], op: Attention<'_, Self>, out: &mut Buffer) {
        attention::attention(self, segments, op, out);
    }
}
