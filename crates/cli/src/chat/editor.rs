//! Reading messages at a terminal.

use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers, Result};

const FENCE: &str = r#"""""#;

pub struct Editor(DefaultEditor);

impl Editor {
    pub fn new() -> Result<Self> {
        // Prompts and echo go to the terminal even when the answers are piped elsewhere.
        let mut editor =
            DefaultEditor::with_config(Config::builder().behavior(Behavior::PreferTerm).build())?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        Ok(Self(editor))
    }

    /// Reads one message, which may have several lines, and adds it to the history.
    pub fn read_message(&mut self) -> Result<String> {
        let first = self.0.readline("> ")?;
        let text = match first.strip_prefix(FENCE) {
            Some(start) => self.read_to_fence(start.into())?,
            None => self.read_continuations(first)?,
        };
        self.0.add_history_entry(&text)?;
        Ok(text)
    }

    fn read_to_fence(&mut self, mut text: String) -> Result<String> {
        while !text.ends_with(FENCE) {
            text = format!("{text}\n{}", self.0.readline(". ")?);
        }
        Ok(text[..text.len() - FENCE.len()].trim_matches('\n').into())
    }

    fn read_continuations(&mut self, mut text: String) -> Result<String> {
        while let Some(start) = text.strip_suffix('\\') {
            text = format!("{start}\n{}", self.0.readline(". ")?);
        }
        Ok(text)
    }
}
