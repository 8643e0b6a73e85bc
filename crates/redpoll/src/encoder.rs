//! BERT and its like: models that read a whole text at once, and give a vector or a score for it.
//!
//! They keep no state and run on the CPU, so they stand beside the networks of `arch`. The formula is
//! with [`EncoderConfig`].

mod kind;

use std::ops::Range;

use redpoll_core::backend::{Activation, Backend, Input, Linear, Norm};
use redpoll_cpu::{BothWays, Buffer, Cpu, Matrix};
use redpoll_formats::{EncoderConfig, Readout};

pub use self::kind::ModelKind;
use crate::arch::{Loaded, Loader};

/// An encoder's weights.
pub(crate) struct Encoder {
    pub config: EncoderConfig,
    embedding: Matrix,
    positions: Buffer,
    token_types: Buffer,
    embedding_norm: Norm<Cpu>,
    layers: Vec<Layer>,
    /// A reranker's pooler and scorer.
    scoring: Option<[Affine; 2]>,
}

/// A text or a pair, with the tokens that frame it. It is not empty, and fits the vocabulary and the context.
pub(crate) struct Text {
    pub tokens: Vec<u32>,
    /// For each token, which text of a pair it belongs to.
    pub types: Vec<u32>,
}

struct Layer {
    query: Affine,
    key: Affine,
    value: Affine,
    output: Affine,
    attention_norm: Norm<Cpu>,
    up: Affine,
    down: Affine,
    mlp_norm: Norm<Cpu>,
}

/// A matrix and its bias.
struct Affine {
    matrix: Matrix,
    bias: Buffer,
}

/// The rows of one batch, and their activations.
#[derive(Default)]
pub(crate) struct Scratch {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    token_types: Vec<u32>,
    /// Each text's rows.
    texts: Vec<Range<usize>>,
    /// The residual stream, before and after each norm in turn.
    x: Buffer,
    normed: Buffer,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    attended: Buffer,
    hidden: Buffer,
}

impl Affine {
    fn load(loader: &mut Loader<'_, Cpu>, name: &str, shape: [usize; 2]) -> Loaded<Self> {
        let bias = format!("{}.bias", name.trim_end_matches(".weight"));
        Ok(Self { matrix: loader.matrix(name, shape)?, bias: loader.vector(&bias, shape[0])? })
    }

    fn store<'a>(&'a self, x: &'a Buffer, out: &'a mut Buffer) -> Linear<'a, Cpu> {
        Linear::store(&self.matrix, Input::Plain(x), out).bias(&self.bias)
    }

    fn add<'a>(&'a self, x: &'a Buffer, out: &'a mut Buffer) -> Linear<'a, Cpu> {
        Linear::add(&self.matrix, Input::Plain(x), out).bias(&self.bias)
    }
}

impl Layer {
    fn load(loader: &mut Loader<'_, Cpu>, config: &EncoderConfig) -> Loaded<Self> {
        let EncoderConfig { width, hidden, norm_eps, .. } = *config;
        Ok(Self {
            query: Affine::load(loader, "query.weight", [width, width])?,
            key: Affine::load(loader, "key.weight", [width, width])?,
            value: Affine::load(loader, "value.weight", [width, width])?,
            output: Affine::load(loader, "output.weight", [width, width])?,
            attention_norm: loader.layer_norm("attention_norm", width, norm_eps)?,
            up: Affine::load(loader, "up.weight", [hidden, width])?,
            down: Affine::load(loader, "down.weight", [width, hidden])?,
            mlp_norm: loader.layer_norm("mlp_norm", width, norm_eps)?,
        })
    }

    /// Advances `scratch.x`. With `kept`, only those rows of it are finished, and the rest are dropped.
    fn run(&self, cpu: &mut Cpu, heads: usize, kept: Option<&[u32]>, scratch: &mut Scratch) {
        let Scratch { texts, x, normed, query, key, value, attended, hidden, .. } = scratch;
        cpu.linear(&mut [self.query.store(x, query), self.key.store(x, key), self.value.store(x, value)]);
        cpu.attend_both_ways(texts, &BothWays { query, key, value, heads }, attended);
        if let Some(rows) = kept {
            for buffer in [&mut *x, &mut *attended] {
                cpu.gather(buffer, rows, normed);
                std::mem::swap(buffer, normed);
            }
        }
        cpu.linear(&mut [self.output.add(attended, x)]);
        cpu.norm(x, &self.attention_norm, normed);
        cpu.linear(&mut [self.up.store(normed, hidden).then(Activation::Gelu)]);
        cpu.linear(&mut [self.down.add(hidden, normed)]);
        cpu.norm(normed, &self.mlp_norm, x);
    }
}

impl Encoder {
    /// Loads every tensor but the `embedding`.
    pub fn load(loader: &mut Loader<'_, Cpu>, config: &EncoderConfig, embedding: Matrix) -> Loaded<Self> {
        let EncoderConfig { width, context, token_types, norm_eps, .. } = *config;
        let layers =
            (0..config.layers).map(|index| Layer::load(loader.at(format_args!("layers.{index}.")), config));
        let layers = layers.collect::<Loaded<_>>()?;
        let loader = loader.at("");
        let scoring = match config.readout {
            Readout::Vector { .. } => None,
            Readout::Score { .. } => Some([
                Affine::load(loader, "pooler", [width, width])?,
                Affine::load(loader, "score", [1, width])?,
            ]),
        };
        Ok(Self {
            config: config.clone(),
            embedding,
            positions: Buffer::new(width, &loader.values("position_emb", &[context, width])?),
            token_types: Buffer::new(width, &loader.values("type_emb", &[token_types, width])?),
            embedding_norm: loader.layer_norm("emb_norm", width, norm_eps)?,
            layers,
            scoring,
        })
    }

    /// Values in each text's result.
    pub fn result_len(&self) -> usize {
        if self.scoring.is_some() { 1 } else { self.config.width }
    }

    /// The most memory that a batch of `rows` takes: its buffers, and as much again for the products' inputs.
    pub fn scratch_bytes(&self, rows: usize) -> usize {
        2 * size_of::<f32>() * rows * (6 * self.config.width + self.config.hidden)
    }

    /// One row for each of the `texts`: its pooled hidden state, or its score.
    pub fn run<'a>(&self, cpu: &mut Cpu, texts: &[Text], scratch: &'a mut Scratch) -> &'a [f32] {
        scratch.lay_out(texts, self.config.token_types);
        // As every step does, in case the process has forked.
        cpu.pool().survive_fork();
        cpu.embed(&self.embedding, &scratch.tokens, &mut scratch.normed);
        cpu.add_rows(&self.token_types, &scratch.token_types, &mut scratch.normed);
        cpu.add_rows(&self.positions, &scratch.positions, &mut scratch.normed);
        cpu.norm(&scratch.normed, &self.embedding_norm, &mut scratch.x);

        let takes_mean = matches!(self.config.readout, Readout::Vector { first_token: false, .. });
        let first_rows: Vec<u32> = scratch.texts.iter().map(|rows| rows.start as u32).collect();
        for (index, layer) in self.layers.iter().enumerate() {
            let keeps_first_rows = !takes_mean && index + 1 == self.layers.len();
            layer.run(cpu, self.config.heads, keeps_first_rows.then_some(&first_rows), scratch);
        }
        if takes_mean {
            cpu.mean_rows(&scratch.texts, &scratch.x, &mut scratch.normed);
            return scratch.normed.values();
        }
        if let Some([pooler, scorer]) = &self.scoring {
            let is_squashed = self.config.readout == Readout::Score { sigmoid: true };
            let activation = if is_squashed { Activation::Sigmoid } else { Activation::Identity };
            cpu.linear(&mut [pooler.store(&scratch.x, &mut scratch.normed).then(Activation::Tanh)]);
            cpu.linear(&mut [scorer.store(&scratch.normed, &mut scratch.x).then(activation)]);
        }
        scratch.x.values()
    }
}

impl Scratch {
    /// Puts the texts' tokens one after another.
    fn lay_out(&mut self, texts: &[Text], token_types: usize) {
        self.tokens.clear();
        self.positions.clear();
        self.token_types.clear();
        self.texts.clear();
        for text in texts {
            let start = self.tokens.len();
            self.tokens.extend(&text.tokens);
            self.positions.extend(0..text.tokens.len() as u32);
            self.token_types.extend(text.types.iter().map(|&kind| kind.min(token_types as u32 - 1)));
            self.texts.push(start..self.tokens.len());
        }
    }
}
