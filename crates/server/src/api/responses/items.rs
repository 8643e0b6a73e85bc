//! The items of a response's output.

use serde::Serialize;

use crate::generation::Piece;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Item {
    Reasoning { id: String, status: Status, summary: [(); 0], content: Vec<Part> },
    Message { id: String, status: Status, role: &'static str, content: Vec<Part> },
    FunctionCall { id: String, status: Status, call_id: String, name: String, arguments: String },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [(); 0], logprobs: [(); 0] },
}

impl Item {
    /// An empty item for the piece that starts it. Its id tells where to [find](locate) it again.
    pub fn new(piece: Piece<'_>, response_id: &str, index: usize) -> Self {
        let id = |prefix: &str| format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"));
        let status = Status::InProgress;
        match piece {
            Piece::Reasoning(_) => Self::Reasoning { id: id("rs"), status, summary: [], content: Vec::new() },
            Piece::Call { id: call_id, name } => Self::FunctionCall {
                id: id("fc"),
                status,
                call_id: call_id.into(),
                name: name.into(),
                arguments: String::new(),
            },
            _ => Self::Message { id: id("msg"), status, role: "assistant", content: Vec::new() },
        }
    }

    pub fn id(&self) -> &str {
        let (Self::Reasoning { id, .. } | Self::Message { id, .. } | Self::FunctionCall { id, .. }) = self;
        id
    }

    pub fn set_status(&mut self, new: Status) {
        let (Self::Reasoning { status, .. }
        | Self::Message { status, .. }
        | Self::FunctionCall { status, .. }) = self;
        *status = new;
    }

    /// Gives it the one part that its text goes in. A call has none.
    pub fn add_part(&mut self) {
        let text = String::new();
        match self {
            Self::Reasoning { content, .. } => content.push(Part::ReasoningText { text }),
            Self::Message { content, .. } => {
                content.push(Part::OutputText { text, annotations: [], logprobs: [] })
            }
            Self::FunctionCall { .. } => {}
        }
    }

    pub fn part(&self) -> Option<&Part> {
        match self {
            Self::Reasoning { content, .. } | Self::Message { content, .. } => content.first(),
            Self::FunctionCall { .. } => None,
        }
    }

    /// That of its part.
    pub fn text(&self) -> &str {
        self.part().map_or("", |(Part::ReasoningText { text } | Part::OutputText { text, .. })| text)
    }

    /// Adds to its part, or to a call's arguments.
    pub fn push_text(&mut self, more: &str) {
        match self {
            Self::Reasoning { content, .. } | Self::Message { content, .. } => {
                if let Some(Part::ReasoningText { text } | Part::OutputText { text, .. }) =
                    content.first_mut()
                {
                    text.push_str(more);
                }
            }
            Self::FunctionCall { arguments, .. } => arguments.push_str(more),
        }
    }

    /// The events that add to its text, and that end it.
    pub fn event_names(&self) -> (&'static str, &'static str) {
        match self {
            Self::Reasoning { .. } => ("response.reasoning_text.delta", "response.reasoning_text.done"),
            Self::Message { .. } => ("response.output_text.delta", "response.output_text.done"),
            Self::FunctionCall { .. } => {
                ("response.function_call_arguments.delta", "response.function_call_arguments.done")
            }
        }
    }
}

/// The id of the response that has an item, and the item's index in its output.
pub fn locate(item_id: &str) -> Option<(String, usize)> {
    let (_, rest) = item_id.split_once('_')?;
    let (response, index) = rest.split_once('_')?;
    Some((format!("resp_{response}"), index.parse().ok()?))
}
