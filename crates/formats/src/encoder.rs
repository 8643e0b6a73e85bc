//! The canonical form of BERT and its like.

use redpoll_core::backend::MAX_ATTENTION_HEAD;

use crate::{
    decoder::outline::checked_layers,
    error::{Result, ensure},
};

pub(crate) const EMBEDDING: &str = "token_emb.weight";
pub(crate) const POSITIONS: &str = "position_emb";
pub(crate) const TOKEN_TYPES: &str = "type_emb";
pub(crate) const LAYER: &str = "layers.";

/// A model in which every token sees the whole text. Its norms are layer norms.
///
/// ```text
/// x = emb_norm(token_emb[token] + position_emb[position] + type_emb[type])
/// for each layer:
///     x = attention_norm(x + output(attend(query(x), key(x), value(x))))
///     x = mlp_norm(x + down(gelu(up(x))))
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct EncoderConfig {
    /// Rows of the embedding.
    pub vocab: usize,
    /// Columns of the embedding.
    pub width: usize,
    /// Rows of `up`.
    pub hidden: usize,
    /// Number of layers.
    pub layers: usize,
    /// Divides `width`.
    pub heads: usize,
    /// The longest text in tokens, and the rows of `position_emb`.
    pub context: usize,
    /// Rows of `type_emb`. A model with only one marks both texts of a pair with it.
    pub token_types: usize,
    /// The ε of the norms.
    pub norm_eps: f32,
    /// What becomes of the last layer's output.
    pub readout: Readout,
}

/// What an encoder makes of a text's final hidden states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readout {
    /// A vector.
    Vector {
        /// Whether it is the first token's state, rather than the mean of all.
        first_token: bool,
        /// Whether it is scaled to length 1.
        normalised: bool,
    },
    /// How well the second text of a pair suits the first: `score(tanh(pooler(x₀)))`.
    Score {
        /// Whether the score then passes through `σ`.
        sigmoid: bool,
    },
}

impl EncoderConfig {
    /// The name and shape of each of the model's tensors. Small matrices, and tables that are only looked
    /// up by position, have names without `.weight`, which keeps them from being quantized.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let Self { width, hidden, .. } = *self;
        let mut shapes = vec![
            (EMBEDDING.to_owned(), vec![self.vocab, width]),
            (POSITIONS.to_owned(), vec![self.context, width]),
            (TOKEN_TYPES.to_owned(), vec![self.token_types, width]),
        ];
        let mut add = |name: &str, suffix: &str, shape: &[usize]| {
            shapes.push((format!("{name}{suffix}"), shape.to_vec()));
            shapes.push((format!("{name}.bias"), vec![shape[0]]));
        };
        add("emb_norm", ".weight", &[width]);
        for layer in 0..self.layers {
            let mut add =
                |field: &str, shape: &[usize]| add(&format!("{LAYER}{layer}.{field}"), ".weight", shape);
            for projection in ["query", "key", "value", "output"] {
                add(projection, &[width, width]);
            }
            add("attention_norm", &[width]);
            add("up", &[hidden, width]);
            add("down", &[width, hidden]);
            add("mlp_norm", &[width]);
        }
        if matches!(self.readout, Readout::Score { .. }) {
            add("pooler", "", &[width, width]);
            add("score", "", &[1, width]);
        }
        shapes
    }

    pub(crate) fn checked(self) -> Result<Self> {
        let Self { width, heads, norm_eps, .. } = self;
        checked_layers(self.layers)?;
        ensure!(width.is_multiple_of(heads), Invalid, "{heads} heads do not divide the width of {width}");
        let size = width / heads;
        ensure!(
            size <= MAX_ATTENTION_HEAD,
            Unsupported,
            "a head has {size} channels, and at most {MAX_ATTENTION_HEAD} are supported"
        );
        ensure!(norm_eps.is_finite() && norm_eps >= 0.0, Invalid, "the norm's epsilon is {norm_eps}");
        Ok(self)
    }
}
