//! A conversation as an immutable value: a change gives a new one, so a failed change loses nothing.

use std::path::PathBuf;

use pyo3::prelude::*;
use redpoll::{Message, Prompt};
use serde_json::json;

use crate::{arguments::Json, error::OrRaise, model::Model, state::State, stream::Stream};

#[pyclass(frozen, module = "redpoll._native")]
pub struct Conversation(pub redpoll::Conversation);

#[pymethods]
impl Conversation {
    #[new]
    fn new(py: Python<'_>, model: &Model, opening: Json, after: Option<&State>) -> PyResult<Self> {
        py.detach(|| {
            let conversation = redpoll::Conversation::new(&model.model, opening.messages()?);
            match after {
                Some(state) => conversation.after(state.snapshot()),
                None => Ok(conversation),
            }
        })
        .map(Self)
        .or_raise()
    }

    #[staticmethod]
    fn load(py: Python<'_>, model: &Model, path: PathBuf) -> PyResult<Self> {
        py.detach(|| redpoll::Conversation::load(&model.model, path)).map(Self).or_raise()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(path)).or_raise()
    }

    /// As JSON.
    fn messages(&self) -> String {
        json!(Prompt::Messages(self.0.messages().into())).to_string()
    }

    fn dropped_turns(&self) -> usize {
        self.0.dropped_turns()
    }

    /// Queues a reply, after a user's turn if there is one. The stream has the conversation that follows.
    fn say(&self, py: Python<'_>, model: &Model, text: Option<String>, options: Json) -> PyResult<Stream> {
        py.detach(|| {
            let mut next = self.0.clone();
            text.into_iter().for_each(|text| next.push(Message::user(text)));
            let request = next.request(&options.generate_options()?)?;
            Stream::submit(model, request, Some(next))
        })
        .or_raise()
    }

    fn extended(&self, messages: Json) -> PyResult<Self> {
        let mut next = self.0.clone();
        messages.messages().or_raise()?.into_iter().for_each(|message| next.push(message));
        Ok(Self(next))
    }

    /// The conversation without its last turn, and that turn's text.
    fn undone(&self) -> (Self, Option<String>) {
        let mut next = self.0.clone();
        let text = next.undo();
        (Self(next), text)
    }

    fn restarted(&self) -> Self {
        let mut next = self.0.clone();
        next.reset();
        Self(next)
    }
}
