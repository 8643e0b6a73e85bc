//! Finds a tokenizer's file, and tells its format from its content.

use std::path::{Path, PathBuf};

use super::{Tokenizer, json, llama2c, sentencepiece, world};
use crate::{
    TextSettings,
    error::{Error, Parsed, Result, read_file},
};

/// The names a folder is searched for, best first.
const FILE_NAMES: [&str; 5] =
    ["tokenizer.json", "tokenizer.model", "tokenizer.bin", "rwkv_vocab_v20230424.txt", "20B_tokenizer.json"];

impl Tokenizer {
    /// Opens a tokenizer file, recognised by its content, or a folder that holds one. A folder's
    /// [`TextSettings`] are applied.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            return Self::open_with(path, &TextSettings::default());
        }
        let file = Self::find_in(path)
            .ok_or_else(|| Error::file(path, format!("holds no tokenizer ({})", FILE_NAMES.join(", "))))?;
        Self::open_with(&file, &TextSettings::read(path)?)
    }

    /// Opens a tokenizer file, with the tokens that `settings` add to it and name.
    pub fn open_with(file: &Path, settings: &TextSettings) -> Result<Self> {
        let tokenizer = parse(&read_file(file)?, settings).map_err(|reason| Error::file(file, reason))?;
        Ok(tokenizer.with_settings(settings))
    }

    /// The file that [`open`](Self::open) would read in `folder`.
    pub fn find_in(folder: &Path) -> Option<PathBuf> {
        Self::files_in(folder).next()
    }

    /// The tokenizer files in `folder`, best first.
    pub fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
        FILE_NAMES.iter().map(|name| folder.join(name)).filter(|file| file.is_file())
    }
}

fn parse(file: &[u8], settings: &TextSettings) -> Parsed<Tokenizer> {
    if llama2c::is_tokenizer(file) {
        return llama2c::parse(file);
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(file);
    let text = text.trim_ascii_start();
    match text.as_bytes() {
        lines if !malformed && world::is_vocabulary(lines) => Tokenizer::greedy(world::parse(lines)?),
        [b'{', ..] if !malformed => json::parse(text, settings),
        _ if sentencepiece::is_model(file) => sentencepiece::parse(file, settings),
        [] => Err("the file is empty".into()),
        [b'<', ..] => Err("this is a web page, not a tokenizer; download the raw file".into()),
        _ if text.starts_with("version https://git-lfs") => {
            Err("this is a Git LFS pointer, not a tokenizer; run `git lfs pull`".into())
        }
        _ => Err("not a tokenizer.json, tokenizer.model, tokenizer.bin or World vocabulary".into()),
    }
}
