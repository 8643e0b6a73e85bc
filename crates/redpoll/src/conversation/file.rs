//! A conversation's file: a state file whose extra bytes are a JSON object.

use std::{path::Path, sync::Arc};

use serde_json::{Value, json};

use super::Conversation;
use crate::{Error, ErrorKind, Model, Prompt, Result, State, generate::Snapshot, json};

const VERSION: u64 = 1;

impl Conversation {
    /// Writes the turns and the model's state. The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        // A template may refuse the messages as they stand, which is no reason to lose them.
        let history = self.tokens_of(&self.messages).unwrap_or_default();
        // A file holds one state, and an origin is the one that cannot be computed again.
        let (start, blank);
        let (state, tokens) = if let Some(origin) = &self.origin {
            (&**origin, &[][..])
        } else if let Some(best) = self.best_start(&history) {
            start = best;
            (&start.state, &start.tokens[..])
        } else {
            blank = self.model.new_state()?;
            (&blank, &[][..])
        };
        let record = json!({
            "conversation": VERSION,
            "raw": self.is_raw,
            "opening": self.opening,
            "dropped_turns": self.dropped_turns,
            "messages": self.messages.iter().map(json::message).collect::<Value>(),
            "state_is_origin": self.origin.is_some(),
            "tokens": tokens,
        });
        state.save_with(path, record.to_string().as_bytes())
    }

    /// Reads a saved conversation. A damaged file is refused, and so is one saved with other weights,
    /// quantization, LoRAs or tuned state.
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (state, extra) = State::load_with(model, path)?;
        let record: Value = serde_json::from_slice(&extra).unwrap_or_default();
        let refuse = |kind, reason: &str| Error::new(kind, format!("{}: {reason}", path.display()));
        match record["conversation"].as_u64() {
            None => Err(refuse(ErrorKind::BadFile, "it holds a state, but no conversation")),
            Some(VERSION) => Self::from_record(model, state, &record)
                .ok_or_else(|| refuse(ErrorKind::BadFile, "its conversation is malformed")),
            Some(_) => Err(refuse(ErrorKind::Unsupported, "its conversation needs a later Redpoll")),
        }
    }

    fn from_record(model: &Model, state: State, record: &Value) -> Option<Self> {
        let count = |key: &str| usize::try_from(record[key].as_u64()?).ok();
        let messages = Prompt::messages_from_json(&record["messages"]).ok()?;
        let tokens: Vec<u32> = serde_json::from_value(record["tokens"].clone()).ok()?;
        let mut conversation = Self {
            is_raw: record["raw"].as_bool()?,
            opening: count("opening").filter(|&opening| opening <= messages.len())?,
            dropped_turns: count("dropped_turns")?,
            messages,
            ..Self::new(model, [])
        };
        if record["state_is_origin"].as_bool()? {
            conversation.origin = Some(Arc::new(state));
        } else if tokens.len() == state.position() {
            conversation.recent.push(Arc::new(Snapshot { origin: None, tokens, state }));
        } else {
            return None;
        }
        Some(conversation)
    }
}
