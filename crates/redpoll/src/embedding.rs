//! Texts as vectors.

use crate::{Error, Output, Prompt, Result, Runner, Segment, runner::STEP_ROWS};

/// The texts that are read together. Each needs a state meanwhile.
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
        let info = self.model().info();
        let len = match pooling {
            Pooling::State => {
                info.flat_state_len.ok_or_else(|| Error::invalid("only RWKV has a flat state"))?
            }
            _ => info.width,
        };
        let texts = texts.into_iter().map(|text| text.into().tokens(self.model()));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        let mut vectors = vec![vec![0.0; len]; texts.len()];
        for (texts, vectors) in texts.chunks(GROUP).zip(vectors.chunks_mut(GROUP)) {
            self.embed_group(texts, pooling, vectors)?;
        }
        if !vectors.iter().flatten().all(|value| value.is_finite()) {
            return Err(Error::not_finite());
        }
        Ok(vectors)
    }

    fn embed_group(&mut self, texts: &[Vec<u32>], pooling: Pooling, vectors: &mut [Vec<f32>]) -> Result<()> {
        let mut states = texts.iter().map(|_| self.model().new_state()).collect::<Result<Vec<_>>>()?;
        // A piece of each text at a time, so that the hidden states of a long one are never all in memory.
        for start in (0..texts.iter().map(Vec::len).max().unwrap_or(0)).step_by(STEP_ROWS) {
            let (mut segments, mut sums) = (Vec::new(), Vec::new());
            for ((text, state), vector) in texts.iter().zip(&mut states).zip(&mut *vectors) {
                let end = text.len().min(start + STEP_ROWS);
                let output = match pooling {
                    Pooling::Mean => Output::AllHidden,
                    Pooling::Last if end == text.len() => Output::LastHidden,
                    _ => Output::Nothing,
                };
                if start < end {
                    segments.push(Segment::new(state, &text[start..end], output));
                    sums.push(vector);
                }
            }
            let outputs = self.forward(&mut segments)?;
            for (index, sum) in sums.into_iter().enumerate() {
                for row in outputs.get(index).chunks(sum.len()) {
                    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
            }
        }
        for (state, vector) in states.iter().zip(vectors) {
            match pooling {
                Pooling::State => state.export_flat(vector)?,
                _ => normalise(vector),
            }
        }
        Ok(())
    }
}

fn normalise(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    if length > 0.0 {
        vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
}
