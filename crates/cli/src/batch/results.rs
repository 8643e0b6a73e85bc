//! The file that `--output` names. Rows are appended in the input's order, so after a kill the file is a prefix of
//! the finished one, and is all that `--resume` needs.

use std::{
    fs::{File, TryLockError},
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::output::json_line;

/// What ties a row to its line of the input.
#[derive(Deserialize, PartialEq)]
pub struct Key {
    pub line: usize,
    pub id: Option<Value>,
}

#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    key: Key,
    error: Option<String>,
}

/// Rows that have been written.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub rows: usize,
    pub failed: usize,
}

pub struct ResultsFile {
    file: File,
    path: PathBuf,
    /// The bytes of its whole rows.
    len: u64,
    pub kept: Tally,
}

impl ResultsFile {
    /// Opens or creates the file. With `resume`, its rows must be the first of `keys`; without, it must be empty.
    pub fn open(path: &Path, resume: bool, keys: impl Iterator<Item = Key>) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        ensure!(file.metadata()?.is_file(), "{} is not a regular file", path.display());
        // A file system that has no locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another batch is writing {}", path.display());
        }
        let mut results = Self { file, path: path.into(), len: 0, kept: Tally::default() };
        if resume {
            results.keep_whole_rows(keys).with_context(|| format!("cannot resume {}", path.display()))?;
        } else if results.file.metadata()?.len() > 0 {
            bail!("{} is not empty: remove it, or go on from it with --resume", path.display());
        }
        Ok(results)
    }

    fn keep_whole_rows(&mut self, keys: impl Iterator<Item = Key>) -> Result<()> {
        let mut reader = BufReader::new(&self.file);
        let mut text = Vec::new();
        for key in keys {
            text.clear();
            reader.read_until(b'\n', &mut text)?;
            if !text.ends_with(b"\n") {
                ensure!(is_start_of_row(&text, key.line), "it ends in text that is not a result");
                return self.cut_to_whole_rows();
            }
            let number = self.kept.rows + 1;
            let Some(row) = serde_json::from_slice::<Row>(&text).ok().filter(|row| row.key == key) else {
                bail!("its row {number} is not the result of the batch's line {}", key.line);
            };
            self.len += text.len() as u64;
            self.kept = Tally { rows: number, failed: self.kept.failed + usize::from(row.error.is_some()) };
        }
        ensure!(reader.fill_buf()?.is_empty(), "it has more rows than the batch has lines");
        Ok(())
    }

    /// Through another handle, since Windows does not let one that appends change a file's length.
    fn cut_to_whole_rows(&self) -> Result<()> {
        Ok(File::options().write(true).open(&self.path)?.set_len(self.len)?)
    }

    /// Adds a row. If the disk is full, the file keeps no part of it.
    pub fn append(&mut self, row: &Value) -> Result<()> {
        let text = json_line(row);
        if let Err(error) = self.file.write_all(text.as_bytes()) {
            let _ = self.cut_to_whole_rows();
            bail!("cannot write {}: {error}; --resume goes on from its last row", self.path.display());
        }
        self.len += text.len() as u64;
        Ok(())
    }
}

/// Whether `text` is what a kill, or a power cut with its run of zeros, could have left of the row for `line`.
fn is_start_of_row(text: &[u8], line: usize) -> bool {
    let start = format!("{{\"line\":{line},");
    let written = text.iter().take_while(|&&byte| byte != 0);
    written.zip(start.as_bytes()).all(|(found, expected)| found == expected)
}
