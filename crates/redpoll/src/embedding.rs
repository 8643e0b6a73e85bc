//! Texts as vectors.

use std::{mem, str::FromStr};

use crate::{Error, Model, Output, Prompt, Result, Runner, Segment, State, runner::STEP_ROWS};

/// The most texts that are read together. Each needs a state meanwhile.
const GROUP: usize = 16;

/// What [`Runner::embed`] makes of a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean of every token's final hidden state, scaled to length 1.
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
    /// A vector for each text. Texts are read in batches, each from a new state, and none changes
    /// another's vector. Fails before any work if one is empty or longer than the context.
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
    pooling: Pooling,
    vector_len: usize,
    texts: Vec<Vec<u32>>,
    /// One for each text that has been begun.
    vectors: Vec<Vec<f32>>,
    /// The state of the last of those, if it has more to read.
    unfinished: Option<State>,
}

impl Embedder {
    /// Tokenizes and checks the texts.
    pub fn new(
        model: &Model,
        texts: impl IntoIterator<Item = impl Into<Prompt>>,
        pooling: Pooling,
    ) -> Result<Self> {
        let no_state = || Error::invalid("only RWKV has a flat state").about("pooling");
        let vector_len = match pooling {
            Pooling::State => model.info().flat_state_len.ok_or_else(no_state)?,
            _ => model.info().width,
        };
        let texts = texts.into_iter().map(|text| text.into().tokens(model)).collect::<Result<_>>()?;
        Ok(Self { model: model.clone(), pooling, vector_len, texts, vectors: Vec::new(), unfinished: None })
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    /// The memory of its vectors.
    pub(crate) fn memory(&self) -> u64 {
        (self.texts.len() * self.vector_len * size_of::<f32>()) as u64
    }

    /// Values in each vector.
    pub fn vector_len(&self) -> usize {
        self.vector_len
    }

    /// The tokens of all its texts.
    pub fn tokens(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }

    /// Reads up to `rows` more tokens, and returns the vectors once none are left. They are the same bits
    /// however the work is sliced. After that, or after an error, it is spent.
    pub fn step(&mut self, runner: &mut Runner, rows: usize) -> Result<Option<Vec<Vec<f32>>>> {
        let first = self.vectors.len() - usize::from(self.unfinished.is_some());
        let (mut rows, mut pieces) = (rows.max(1), Vec::new());
        for text in self.texts[first..].iter().take(GROUP) {
            let state = self.unfinished.take().map_or_else(|| self.model.new_state(), Ok)?;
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
