//! Documents scored against a query.

use super::batches::Batches;
use crate::{Model, ModelKind, Result, Runner, encoder::Text, runner::STEP_ROWS};

impl Runner {
    /// A score for each document, in their order: the higher, the better it answers `query`. None changes
    /// another's score. Fails before any work if the model is no reranker, or if a document and the query
    /// together are longer than the context.
    ///
    /// ```
    /// # let folder = redpoll_testkit::Recorded::named("bert-rerank").folder();
    /// # let model = redpoll::Model::open(&folder, &Default::default())?;
    /// let documents = ["Redpolls nest in birches.", "Cod swim."];
    /// let scores = redpoll::Runner::new(&model, 0).rerank("Where do redpolls nest?", documents)?;
    /// assert_eq!(scores.len(), 2);
    /// # Ok::<(), redpoll::Error>(())
    /// ```
    pub fn rerank(
        &mut self,
        query: &str,
        documents: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<f32>> {
        let mut reranker = Reranker::new(self.model(), query, documents, false)?;
        loop {
            if let Some(scores) = reranker.step(self, STEP_ROWS)? {
                return Ok(scores);
            }
        }
    }
}

/// The work of [`Runner::rerank`], in slices that fit between a scheduler's steps.
#[derive(Debug)]
pub struct Reranker {
    model: Model,
    batches: Batches,
}

impl Reranker {
    /// Tokenizes and checks each pair of the query and a document. If it `truncates`, the longer of the two
    /// loses its end where the pair does not fit in the context.
    pub fn new(
        model: &Model,
        query: &str,
        documents: impl IntoIterator<Item = impl AsRef<str>>,
        truncates: bool,
    ) -> Result<Self> {
        let encoder = model.encoder().filter(|_| model.kind() == ModelKind::Reranker);
        let encoder = encoder.ok_or_else(|| model.kind().refusal("rerank"))?;
        let documents: Vec<_> = documents.into_iter().collect();
        let pairs = documents.iter().enumerate().map(|(index, document)| {
            let what = match documents.len() {
                1 => "the document with the query".into(),
                _ => format!("document {index} with the query"),
            };
            Text::encode(model, &what, query, Some(document.as_ref()), truncates)
                .map_err(|error| error.about("documents"))
        });
        Ok(Self { model: model.clone(), batches: Batches::new(encoder, pairs.collect::<Result<_>>()?) })
    }

    /// The model that scores the documents.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The number of documents.
    pub fn len(&self) -> usize {
        self.batches.len()
    }

    /// Whether there are no documents.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The tokens of all its pairs.
    pub fn tokens(&self) -> usize {
        self.batches.tokens()
    }

    /// The most memory that it holds at any time.
    pub fn bytes(&self) -> u64 {
        self.batches.bytes()
    }

    /// Reads the next pairs that fit in `rows` tokens, and at least one. Returns the scores once none are
    /// left. They are the same bits however the work is sliced. After that, or after an error, it is spent.
    pub fn step(&mut self, runner: &mut Runner, rows: usize) -> Result<Option<Vec<f32>>> {
        Ok(self.batches.step(&mut runner.cpu, rows)?.map(|scores| scores.concat()))
    }
}
