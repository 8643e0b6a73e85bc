//! Text from files and pipes, however it was saved.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use encoding_rs::{Encoding, UTF_8};

/// A decoded file. Invalid bytes cost only the lines that hold them.
pub struct Input {
    text: String,
    pub encoding: &'static Encoding,
    /// Whether U+FFFD stands for invalid bytes.
    is_malformed: bool,
}

impl Input {
    /// Reads a file, or stdin for `-`.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        if path == "-" {
            io::stdin().read_to_end(&mut bytes).context("cannot read stdin")?;
        } else {
            bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(Self::decode(&bytes))
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let (text, encoding, is_malformed) = UTF_8.decode(bytes);
        Self { text: text.into_owned(), encoding, is_malformed }
    }

    /// The whole text, exactly.
    pub fn text(&self) -> Result<&str> {
        for (number, line) in self.lines() {
            line.with_context(|| format!("line {number}"))?;
        }
        Ok(&self.text)
    }

    /// The whole text, with LF for each line end, so that it is the same whichever system saved it.
    pub fn text_with_lf(&self) -> Result<String> {
        Ok(self.text()?.replace("\r\n", "\n").replace(self.line_end(), "\n"))
    }

    /// The lines, numbered from 1, without their ends.
    pub fn lines(&self) -> impl Iterator<Item = (usize, Result<&str>)> {
        let lines = self.text.split_terminator(self.line_end()).map(|line| {
            if self.is_malformed && line.contains(char::REPLACEMENT_CHARACTER) {
                return Err(anyhow!("the text is not {}", self.encoding.name()));
            }
            // Files that were joined each bring their own mark.
            Ok(line.trim_start_matches('\u{feff}').trim_end_matches('\r'))
        });
        (1..).zip(lines)
    }

    /// A lone CR ends a line only in a file that has no LF.
    fn line_end(&self) -> char {
        if self.text.contains('\n') { '\n' } else { '\r' }
    }
}

/// The whole text of a file, or of stdin for `-`.
pub fn text(path: &Path) -> Result<String> {
    let input = Input::read(path)?;
    Ok(input.text().with_context(|| name(path))?.into())
}

/// What a message calls the file.
pub fn name(path: &Path) -> String {
    if path == "-" { "stdin".into() } else { path.display().to_string() }
}
