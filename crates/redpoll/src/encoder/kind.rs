//! What a model is for.

use redpoll_formats::Readout;

use crate::Error;

/// What a [`Model`](crate::Model) is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelKind {
    /// It writes text. It can also make vectors, though poor ones for search.
    Chat,
    /// It only makes vectors, through [`Runner::embed`](crate::Runner::embed).
    Embedding,
    /// It only scores documents against a query, through [`Runner::rerank`](crate::Runner::rerank).
    Reranker,
}

impl ModelKind {
    pub(crate) fn of(readout: Readout) -> Self {
        match readout {
            Readout::Vector { .. } => Self::Embedding,
            Readout::Score { .. } => Self::Reranker,
        }
    }

    /// `chat`, `embedding` or `reranker`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Embedding => "embedding",
            Self::Reranker => "reranker",
        }
    }

    /// The error for asking a model of this kind to do another kind's `work`.
    pub(crate) fn refusal(self, work: &str) -> Error {
        let purpose = match self {
            Self::Chat => "a language model",
            Self::Embedding => "an embedding model, which is for `embed`",
            Self::Reranker => "a reranker, which is for `rerank`",
        };
        Error::invalid(format!("the model cannot {work}: it is {purpose}")).about("model")
    }
}
