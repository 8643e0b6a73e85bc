//! Texts as vectors, and as scores against a query.

mod batches;
mod rerank;

use std::{mem, str::FromStr};

use redpoll_formats::Readout;

use self::batches::Batches;
pub use self::rerank::Reranker;
use crate::{
    Error, Model, ModelKind, Output, Prompt, Result, Runner, Segment, State, encoder::Text, runner::STEP_ROWS,
};

/// The most texts that are read together. Each needs a state meanwhile.
const GROUP: usize = 16;

/// What [`Runner::embed`] makes of a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean of every token's final hidden state, scaled to length 1. An embedding model takes only this,
    /// and then pools and scales in its own way.
    #[default]
    Mean,
    /// The last token's final hidden state, scaled to length 1.
    Last,
    /// RWKV's whole state after the text, in librwkv's flat layout and not scaled.
    State,
}

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "mean" => Ok(Self::Mean),
            "last" => Ok(Self::Last),
            "state" => Ok(Self::State),
            _ => {
                Err(Error::invalid(format!("pooling must be mean, last or state, not {name:?}"))
                    .about("pooling"))
            }
        }
    }
}

impl Runner {
    /// A vector for each text. Texts are read in batches, and none changes another's
    /// vector. Fails before any work if one has no tokens or is longer than the context.
    ///
    /// ```
    /// use redpoll::{Pooling, Runner};
    /// # let file = redpoll_testkit::RwkvSpec::new(redpoll_testkit::Version::V7).build().file();
    /// # let model = redpoll::Model::open(&file, &Default::default())?;
    ///
    /// let vectors = Runner::new(&model, 0).embed(["a finch", "a sparrow"], Pooling::Mean)?;
    /// let cosine: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
    /// assert!(cosine.abs() < 1.0);
    /// # Ok::<(), redpoll::Error>(())
    /// ```
    pub fn embed(
        &mut self,
        texts: impl IntoIterator<Item = impl Into<Prompt>>,
        pooling: Pooling,
    ) -> Result<Vec<Vec<f32>>> {
        let mut embedder = Embedder::new(self.model(), texts, pooling)?;
        loop {
            if let Some(vectors) = embedder.step(self, STEP_ROWS)? {
                return Ok(vectors);
            }
        }
    }
}

/// The work of [`Runner::embed`], in slices that fit between a scheduler's steps.
#[derive(Debug)]
pub struct Embedder {
    model: Model,
    vector_len: usize,
    work: Work,
}

#[derive(Debug)]
enum Work {
    Encoder { batches: Box<Batches>, normalised: bool },
    Causal(Box<Causal>),
}

impl Embedder {
    /// Tokenizes and checks the texts. An embedding model reads token ids as they are, and puts its own
    /// opening and closing tokens around text.
    pub fn new(
        model: &Model,
        texts: impl IntoIterator<Item = impl Into<Prompt>>,
        pooling: Pooling,
    ) -> Result<Self> {
        Self::build(model, texts.into_iter().map(Into::into).collect(), pooling, false)
    }

    /// As [`Embedder::new`], but a text that is longer than the context loses its end.
    pub fn truncating(
        model: &Model,
        texts: impl IntoIterator<Item = impl Into<Prompt>>,
        pooling: Pooling,
    ) -> Result<Self> {
        Self::build(model, texts.into_iter().map(Into::into).collect(), pooling, true)
    }

    fn build(model: &Model, texts: Vec<Prompt>, pooling: Pooling, truncates: bool) -> Result<Self> {
        let Some(encoder) = model.encoder() else {
            let causal = Causal::new(model, texts, pooling, truncates)?;
            return Ok(Self {
                model: model.clone(),
                vector_len: causal.vector_len,
                work: Work::Causal(causal.into()),
            });
        };
        let Readout::Vector { normalised, .. } = encoder.config.readout else {
            return Err(ModelKind::Reranker.refusal("make vectors"));
        };
        if pooling != Pooling::Mean {
            return Err(Error::invalid("an embedding model pools in its own way").about("pooling"));
        }
        let is_alone = texts.len() == 1;
        let read = |(index, prompt): (usize, Prompt)| {
            let what = if is_alone { "the text".into() } else { format!("text {index}") };
            match prompt {
                Prompt::Text(text) => Text::encode(model, &what, &text, None, truncates),
                Prompt::Tokens(tokens) => Text::from_tokens(model, &what, tokens, truncates),
                _ => Err(Error::invalid("an embedding model reads text, not messages")),
            }
        };
        let texts = texts
            .into_iter()
            .enumerate()
            .map(read)
            .collect::<Result<_>>()
            .map_err(|error| error.about("prompt"))?;
        let work = Work::Encoder { batches: Batches::new(encoder, texts).into(), normalised };
        Ok(Self { model: model.clone(), vector_len: encoder.config.width, work })
    }

    /// The model that reads the texts.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Values in each vector.
    pub fn vector_len(&self) -> usize {
        self.vector_len
    }

    /// The tokens of all its texts.
    pub fn tokens(&self) -> usize {
        match &self.work {
            Work::Encoder { batches, .. } => batches.tokens(),
            Work::Causal(causal) => causal.texts.iter().map(Vec::len).sum(),
        }
    }

    /// The most memory that it holds at any time, its vectors included.
    pub fn bytes(&self) -> u64 {
        match &self.work {
            Work::Encoder { batches, .. } => batches.bytes(),
            Work::Causal(causal) => causal.bytes(&self.model),
        }
    }

    /// Reads about `rows` more tokens, and returns the vectors once none are left. They are the same bits
    /// however the work is sliced. After that, or after an error, it is spent.
    ///
    /// An embedding model reads whole texts, so its step may be as long as its context.
    pub fn step(&mut self, runner: &mut Runner, rows: usize) -> Result<Option<Vec<Vec<f32>>>> {
        match &mut self.work {
            Work::Causal(causal) => causal.step(&self.model, runner, rows),
            Work::Encoder { batches, normalised } => {
                let mut vectors = batches.step(&mut runner.cpu, rows)?;
                if *normalised {
                    vectors.iter_mut().flatten().for_each(|vector| normalise(vector));
                }
                Ok(vectors)
            }
        }
    }
}

/// The vectors of a model that reads from left to right.
#[derive(Debug)]
struct Causal {
    pooling: Pooling,
    vector_len: usize,
    texts: Vec<Vec<u32>>,
    /// One for each text that has been begun.
    vectors: Vec<Vec<f32>>,
    /// The state of the last of those, if it has more to read.
    unfinished: Option<State>,
}

impl Causal {
    fn new(model: &Model, texts: Vec<Prompt>, pooling: Pooling, truncates: bool) -> Result<Self> {
        let no_state = || Error::invalid("only RWKV has a flat state").about("pooling");
        let vector_len = match pooling {
            Pooling::State => model.info().flat_state_len.ok_or_else(no_state)?,
            _ => model.info().width,
        };
        let limit = model.info().context.filter(|_| truncates);
        let read = |prompt: Prompt| {
            let Some(limit) = limit else { return prompt.tokens(model) };
            let mut tokens = match prompt {
                Prompt::Text(text) => model.language()?.encode_raw(&text, true)?,
                Prompt::Tokens(tokens) => tokens,
                messages => return messages.tokens(model),
            };
            tokens.truncate(limit);
            Prompt::Tokens(tokens).tokens(model)
        };
        let texts = texts.into_iter().map(read).collect::<Result<_>>()?;
        Ok(Self { pooling, vector_len, texts, vectors: Vec::new(), unfinished: None })
    }

    /// A step has the state of one text that it goes on with, and of others that it starts.
    fn bytes(&self, model: &Model) -> u64 {
        let longest = self.texts.iter().map(Vec::len).max().unwrap_or(0);
        let others = self.texts.len().min(GROUP).saturating_sub(1);
        let states = model.state_bytes(longest) + others * model.state_bytes(longest.min(STEP_ROWS));
        let values: usize = self.texts.iter().map(|tokens| tokens.len() + self.vector_len).sum();
        (states + size_of::<f32>() * values) as u64
    }

    fn step(&mut self, model: &Model, runner: &mut Runner, rows: usize) -> Result<Option<Vec<Vec<f32>>>> {
        let first = self.vectors.len() - usize::from(self.unfinished.is_some());
        let (mut rows, mut pieces) = (rows.max(1), Vec::new());
        for text in self.texts[first..].iter().take(GROUP) {
            let state = self.unfinished.take().map_or_else(|| model.new_state(), Ok)?;
            let unread = &text[state.position()..];
            let tokens = &unread[..unread.len().min(rows)];
            pieces.push((state, tokens, tokens.len() == unread.len()));
            rows -= tokens.len();
            if rows == 0 {
                break;
            }
        }
        let segments = pieces.iter_mut().map(|(state, tokens, ends)| {
            let output = match self.pooling {
                Pooling::Mean => Output::AllHidden,
                Pooling::Last if *ends => Output::LastHidden,
                _ => Output::Nothing,
            };
            Segment::new(state, tokens, output)
        });
        let outputs = runner.forward(&mut segments.collect::<Vec<_>>())?;

        self.vectors.resize(first + pieces.len(), vec![0.0; self.vector_len]);
        for (index, ((state, _, ends), sum)) in pieces.into_iter().zip(&mut self.vectors[first..]).enumerate()
        {
            for row in outputs.get(index).chunks(sum.len()) {
                sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
            match self.pooling {
                _ if !ends => self.unfinished = Some(state),
                Pooling::State => state.export_flat(sum)?,
                _ => normalise(sum),
            }
            if !sum.iter().all(|value| value.is_finite()) {
                return Err(Error::not_finite());
            }
        }
        let is_done = self.unfinished.is_none() && self.vectors.len() == self.texts.len();
        Ok(is_done.then(|| mem::take(&mut self.vectors)))
    }
}

fn normalise(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    if length > 0.0 {
        vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
}
