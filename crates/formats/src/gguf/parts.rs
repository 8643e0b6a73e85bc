//! Models that are split into files such as `NAME-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};

/// The path of one file of a split model.
pub(crate) struct Part<'a> {
    path: &'a Path,
    stem: &'a str,
    /// Counted from 1.
    pub number: usize,
    pub count: usize,
}

impl<'a> Part<'a> {
    /// `None` unless the name has the form of a part's.
    pub fn of(path: &'a Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_suffix(".gguf")?;
        let (start, count) = name.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
        Some(Self { path, stem, number: parse(number)?, count: parse(count)? })
    }

    /// The path of another part of the same model.
    pub fn sibling(&self, number: usize) -> PathBuf {
        self.path.with_file_name(format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}

/// The file that holds the settings of the model that `path` is, or is a part of.
pub fn first_part(path: &Path) -> PathBuf {
    Part::of(path).map_or_else(|| path.to_owned(), |part| part.sibling(1))
}
