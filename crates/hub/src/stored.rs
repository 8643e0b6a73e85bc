//! The models that the cache holds, whichever program put them there.

use std::{fs, path::PathBuf, time::SystemTime};

use crate::{
    Hub, Source, Verdict,
    cache::{RepoCache, names_in},
    fetch::entry_path,
    names::DEFAULT_REVISION,
    select::{CONFIG, Selection, is_gguf, is_weights, model_files, select_folder, with_companions},
};

/// A model in the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredModel {
    /// The name that loads it.
    pub source: Source,
    /// Its file or folder.
    pub path: PathBuf,
    /// The size of its files, some of which other models may share.
    pub bytes: u64,
    /// When the last of them was written.
    pub modified: SystemTime,
    /// False for what an unfinished download has left.
    pub is_whole: bool,
    /// Its snapshot. Without one, `files` are the repository's partial blobs.
    pub(crate) commit: Option<String>,
    pub(crate) files: Vec<String>,
}

impl StoredModel {
    /// A [preview](Hub::preview) leaves an index of shards, which is not the start of a download.
    fn is_only_previewed(&self) -> bool {
        let has_weights = |file: &String| is_weights(file) && self.path.join(file).exists();
        self.commit.is_some() && self.source.file.is_none() && !self.files.iter().any(has_weights)
    }
}

impl Hub {
    /// Every model in the cache, but for folders that [`check`](Self::check) refuses. It uses no network.
    pub fn stored(&self) -> Vec<StoredModel> {
        let sources = names_in(&self.cache).into_iter().filter_map(|folder| {
            folder.strip_prefix("models--")?.replacen("--", "/", 1).parse::<Source>().ok()
        });
        let models = sources.flat_map(|source| self.stored_in(&RepoCache::new(&self.cache, &source.repo)));
        models.filter(|model| !model.is_only_previewed()).collect()
    }

    pub(crate) fn stored_in(&self, cache: &RepoCache) -> Vec<StoredModel> {
        let whole_repo =
            Source { repo: cache.repo.clone(), revision: DEFAULT_REVISION.into(), file: None, tag: None };
        let mut models = Vec::new();
        for commit in cache.commits() {
            for selection in self.selections(cache, &commit) {
                let path = entry_path(cache, &commit, &selection);
                let mut source = Source { file: selection.entry, ..whole_repo.clone() };
                let is_current = cache.commit(DEFAULT_REVISION).as_ref() == Some(&commit);
                if !is_current && self.cached(&source).as_ref() != Some(&path) {
                    source.revision = commit.clone();
                }
                models.push(measure(cache, source, path, Some(commit.clone()), selection.files));
            }
        }
        let partial = cache.partial_blobs();
        if !partial.is_empty() {
            models.push(measure(cache, whole_repo, cache.folder.clone(), None, partial));
        }
        models
    }

    /// The models in one snapshot.
    fn selections(&self, cache: &RepoCache, commit: &str) -> Vec<Selection> {
        let snapshot = cache.snapshot(commit);
        let listing = cache.list(commit);
        let folder = select_folder(&cache.repo, &listing, |file| Ok(snapshot.join(file))).ok().flatten();
        // Beside a folder's own weights, only GGUF files are models of their own.
        let mut files = model_files(&listing);
        files.retain(|file| folder.is_none() || is_gguf(file));

        let verdict = || Some(self.check?(CONFIG, &fs::read(snapshot.join(CONFIG)).ok()?));
        let folder = folder.filter(|_| !matches!(verdict(), Some(Verdict::Refused(_))));
        folder.into_iter().chain(files.iter().map(|file| with_companions(file, &listing))).collect()
    }
}

fn measure(
    cache: &RepoCache,
    source: Source,
    path: PathBuf,
    commit: Option<String>,
    files: Vec<String>,
) -> StoredModel {
    let folder = commit.as_ref().map_or_else(|| cache.folder.join("blobs"), |commit| cache.snapshot(commit));
    let found: Vec<_> = files.iter().filter_map(|file| folder.join(file).metadata().ok()).collect();
    StoredModel {
        source,
        path,
        bytes: found.iter().map(fs::Metadata::len).sum(),
        modified: found
            .iter()
            .filter_map(|file| file.modified().ok())
            .max()
            .unwrap_or(SystemTime::UNIX_EPOCH),
        is_whole: commit.is_some() && found.len() == files.len(),
        commit,
        files,
    }
}
