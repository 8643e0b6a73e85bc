//! Sums `xᵀx` over a matrix's inputs.
//!
//! That sum is a matrix product too, with channels for rows and tokens for columns. It takes as many
//! multiplications as running the model, so it runs on the R8 kernels. Rotating the tokens changes no sum,
//! and both sides are rounded to the same bytes, so the result is the exact moments of slightly noisy inputs.

use redpoll_core::{
    DType,
    backend::{Backend, BackendError, Input, Linear, MAX_GROUP, Weights},
    quantize::{Rounding, quantize},
    rotated::{CHUNK, GROUP},
};
use redpoll_cpu::{Buffer, Cpu};

use crate::{
    Unusable,
    algebra::{each, transpose},
};

/// Channels in a strip. Only the tiles on and below the diagonal are summed.
const STRIP: usize = 512;

/// The inputs of some matrices so far.
pub struct Moments {
    columns: usize,
    tokens: usize,
    /// The rows that are not summed yet.
    pending: Vec<f32>,
    /// `tiles[i][j]` has the products of strip `i` with strip `j`, for `j ≤ i`.
    tiles: Vec<Vec<Buffer>>,
}

/// The mean of `xᵀx`, with a positive diagonal somewhere and only finite values.
pub struct Summed {
    pub(crate) columns: usize,
    pub(crate) tokens: usize,
    /// Row after row.
    pub(crate) values: Vec<f32>,
}

/// Some channels of the pending rows, a channel in each row.
struct Strip {
    first: usize,
    values: Buffer,
    /// The same as R8.
    bytes: Vec<u8>,
}

impl Moments {
    /// Fewer say too little about the inputs.
    pub const FEWEST_TOKENS: usize = 64;
    /// The moments of this many inputs take 4 GiB, and factoring them twice as much again.
    pub const MOST_COLUMNS: usize = 32_768;

    /// Of no tokens yet.
    pub fn new(columns: usize) -> Self {
        Self { columns, tokens: 0, pending: Vec::new(), tiles: Vec::new() }
    }

    /// Adds whole `rows` of inputs.
    pub fn add(&mut self, cpu: &mut Cpu, rows: &[f32]) -> Result<(), BackendError> {
        if self.columns > Self::MOST_COLUMNS {
            return Ok(());
        }
        for row in rows.chunks_exact(self.columns) {
            self.pending.extend_from_slice(row);
            self.tokens += 1;
            if self.tokens.is_multiple_of(CHUNK) {
                self.sum_pending(cpu)?;
            }
        }
        Ok(())
    }

    fn sum_pending(&mut self, cpu: &mut Cpu) -> Result<(), BackendError> {
        let columns = self.columns;
        let tokens = (self.pending.len() / columns).next_multiple_of(GROUP);
        self.pending.resize(tokens * columns, 0.0);
        let new_strip = |first| Strip { first, values: Buffer::default(), bytes: Vec::new() };
        let mut strips: Vec<_> = (0..columns).step_by(STRIP).map(new_strip).collect();
        each(cpu.pool(), &mut strips, |strip| strip.fill(&self.pending, columns));
        self.pending.clear();

        let mut matrices = Vec::new();
        for (index, strip) in strips.iter().enumerate() {
            let channels = STRIP.min(columns - strip.first);
            matrices.push(cpu.matrix(Weights::new(DType::R8, [channels, tokens], &strip.bytes))?);
            let is_new = index == self.tiles.len();
            if is_new {
                self.tiles.push(matrices.iter().map(|_| Buffer::default()).collect());
            }
            let product = if is_new { Linear::store } else { Linear::add };
            let pairs = matrices.iter().zip(&mut self.tiles[index]);
            let mut products: Vec<_> =
                pairs.map(|(matrix, tile)| product(matrix, Input::Plain(&strip.values), tile)).collect();
            products.chunks_mut(MAX_GROUP).for_each(|group| cpu.linear(group));
        }
        Ok(())
    }

    /// Ends the sum. The outer error is the machine's, and the inner one the inputs'.
    pub fn finish(mut self, cpu: &mut Cpu) -> Result<Result<Summed, Unusable>, BackendError> {
        let Self { columns, tokens, .. } = self;
        if columns > Self::MOST_COLUMNS {
            return Ok(Err(Unusable::TooWide));
        }
        if tokens < Self::FEWEST_TOKENS {
            return Ok(Err(Unusable::TooFewTokens));
        }
        if !self.pending.is_empty() {
            self.sum_pending(cpu)?;
        }
        let mut values = vec![0.0; columns * columns];
        let mut strips: Vec<_> = values.chunks_mut(STRIP * columns).enumerate().collect();
        each(cpu.pool(), &mut strips, |(i, rows)| {
            for j in 0..self.tiles.len() {
                let tile = &self.tiles[j.max(*i)][j.min(*i)];
                if j <= *i {
                    for (row, sums) in rows.chunks_mut(columns).zip(tile.values().chunks(tile.width())) {
                        row[j * STRIP..][..sums.len()].copy_from_slice(sums);
                    }
                } else {
                    let shape = [tile.values().len() / STRIP, STRIP];
                    transpose(tile.values(), STRIP, shape, &mut rows[j * STRIP..], columns);
                }
            }
            rows.iter_mut().for_each(|sum| *sum /= tokens as f32);
        });
        // No product is larger than the squares on its row's and its column's diagonal.
        let mut powers = values.iter().step_by(columns + 1);
        Ok(if !powers.clone().all(|power| power.is_finite()) {
            Err(Unusable::NotFinite)
        } else if powers.all(|&power| power == 0.0) {
            Err(Unusable::AlwaysZero)
        } else {
            Ok(Summed { columns, tokens, values })
        })
    }
}

impl Strip {
    fn fill(&mut self, rows: &[f32], columns: usize) {
        let tokens = rows.len() / columns;
        let channels = STRIP.min(columns - self.first);
        let values = self.values.reshape(channels, tokens);
        transpose(&rows[self.first..], columns, [tokens, channels], values, tokens);
        let row_bytes = DType::R8.bytes_for(tokens).expect("the tokens were padded");
        self.bytes.resize(channels * row_bytes, 0);
        for (channel, bytes) in values.chunks(tokens).zip(self.bytes.chunks_mut(row_bytes)) {
            quantize(DType::R8, Rounding::default(), channel, bytes);
        }
    }
}
