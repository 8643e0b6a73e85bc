//! One growing text that RWKV remembers by its state alone, as rwkv.cpp's clients keep it.

use std::sync::Arc;

use crate::{
    Completion, Error, GenerateOptions, Model, Output, Request, Result, Runner, Segment, State,
    generate::Snapshot,
};

/// Everything that was given or generated so far. Unlike a raw [`Conversation`](crate::Conversation),
/// it keeps the tokens that ended each reply, and never tokenizes anything twice.
#[derive(Clone, Debug)]
pub struct Transcript {
    state: Arc<State>,
    /// What the state has still to read. The last token stays here, since a state holds no logits.
    unread: Vec<u32>,
    is_blank: bool,
}

impl Transcript {
    /// Starts from a state in librwkv's layout, or else from the model's initial one.
    pub fn new(model: &Model, flat: Option<&[f32]>) -> Result<Self> {
        if model.info().flat_state_len.is_none() {
            return Err(Error::invalid("only RWKV has a flat state: use a conversation"));
        }
        let mut state = model.new_state()?;
        if let Some(flat) = flat {
            state.import_flat(flat)?;
        }
        Ok(Self { state: Arc::new(state), unread: Vec::new(), is_blank: flat.is_none() })
    }

    /// The request that adds `text` and continues it, and the transcript to [`record`](Self::record) in.
    pub fn request(&self, text: &str, options: &GenerateOptions) -> Result<(Request, Self)> {
        let model = &self.state.model;
        let unread = [&self.unread[..], &model.language()?.encode_raw(text, self.is_blank)?].concat();
        let mut request = Request::new(model, unread.clone(), options)?;
        let (origin, state) = (Some(self.state.clone()), State::clone(&self.state));
        request.go_on_from(Some(Arc::new(Snapshot { origin, tokens: Vec::new(), state })))?;
        Ok((request, Self { state: self.state.clone(), unread, is_blank: false }))
    }

    /// Adds the generated tokens, and takes over the latest state that has not read them all.
    pub fn record(&mut self, completion: &mut Completion) {
        self.unread.extend(&completion.tokens);
        let usable = completion.snapshots.drain(..).filter(|known| known.tokens.len() < self.unread.len());
        if let Some(latest) = usable.max_by_key(|known| known.tokens.len()) {
            self.unread.drain(..latest.tokens.len());
            self.state = Arc::new(latest.state.clone());
        }
    }

    /// The state after every token, in librwkv's layout.
    pub fn flat_state(&self, runner: &mut Runner) -> Result<Vec<f32>> {
        let mut state = State::clone(&self.state);
        if !self.unread.is_empty() {
            runner.forward(&mut [Segment::new(&mut state, &self.unread, Output::Nothing)])?;
        }
        let mut flat = vec![0.0; state.model.info().flat_state_len.unwrap_or(0)];
        state.export_flat(&mut flat)?;
        Ok(flat)
    }

    /// The final hidden state of the last token. Fails if there has been none.
    pub fn hidden(&self, runner: &mut Runner) -> Result<Vec<f32>> {
        let mut state = State::clone(&self.state);
        Ok(runner.forward(&mut [Segment::new(&mut state, &self.unread, Output::LastHidden)])?.get(0).into())
    }
}
