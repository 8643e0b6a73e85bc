//! Takes models out of the cache, and leaves every file that another model needs.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use crate::{
    Error, Hub, Result, Source, StoredModel,
    cache::{RepoCache, names_in},
    names::DEFAULT_REVISION,
    select::{Selection, is_gguf, is_weights, with_type},
};

/// What removing a name would do. Nothing is removed until [`carry_out`](Self::carry_out).
#[derive(Debug)]
#[non_exhaustive]
pub struct Removal {
    /// The models that go. There are none if the cache does not have the name.
    pub models: Vec<StoredModel>,
    /// The space that this frees.
    pub bytes: u64,
    cache: PathBuf,
    repo: String,
}

/// The paths that go: files of snapshots, and the blobs that nothing else links to.
struct Paths {
    links: BTreeSet<PathBuf>,
    blobs: BTreeSet<PathBuf>,
}

impl Hub {
    /// Plans to remove a file, the GGUF file of a type, or all of a repository's models. Without a revision,
    /// every cached commit's copy goes.
    pub fn plan_removal(&self, source: &Source) -> Removal {
        let cache = RepoCache::new(&self.cache, &source.repo);
        let mut models = self.stored_in(&cache);
        models.retain(|model| is_named(model, source, &cache));
        let blobs = Paths::of(&cache, &models).blobs;
        let bytes = blobs.iter().filter_map(|blob| blob.symlink_metadata().ok()).map(|blob| blob.len()).sum();
        Removal { models, bytes, cache: self.cache.clone(), repo: source.repo.clone() }
    }
}

impl Removal {
    /// Removes the models. Which files others need is decided again, since the plan may have waited.
    pub fn carry_out(self) -> Result<()> {
        let cache = RepoCache::new(&self.cache, &self.repo);
        let partial =
            self.models.iter().filter(|model| model.commit.is_none()).flat_map(|model| &model.files);
        let hashes: BTreeSet<_> = partial.filter_map(|name| name.split('.').next()).collect();
        let lock = |hash| cache.lock(hash, || Err(Error::InUse(self.repo.clone())));
        let _locks = hashes.into_iter().map(lock).collect::<Result<Vec<_>>>()?;

        // Links go first, so that a kill leaves no snapshot that seems whole.
        let Paths { links, blobs } = Paths::of(&cache, &self.models);
        for path in links.iter().chain(&blobs) {
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(Error::at(path)(error)),
                _ => remove_empty_parents(path, &cache.folder),
            }
        }
        // What is left of an emptied repository only points at what is gone.
        let is_emptied =
            ["snapshots", "blobs"].iter().all(|name| names_in(&cache.folder.join(name)).is_empty());
        if is_emptied && !self.models.is_empty() {
            fs::remove_dir_all(&cache.folder).map_err(Error::at(&cache.folder))?;
        }
        Ok(())
    }
}

fn is_named(model: &StoredModel, source: &Source, cache: &RepoCache) -> bool {
    let is_revision = source.revision == DEFAULT_REVISION
        || (model.commit.is_some() && model.commit == cache.commit(&source.revision));
    let is_file = match (&source.file, &source.tag) {
        (Some(file), _) => model.source.file == Selection::file(file).entry,
        (None, Some(tag)) => !with_type(model.source.file.as_slice(), tag).is_empty(),
        (None, None) => true,
    };
    is_revision && is_file
}

impl Paths {
    fn of(cache: &RepoCache, models: &[StoredModel]) -> Self {
        let mut links = BTreeSet::new();
        let mut kept_blobs = BTreeSet::new();
        for commit in cache.commits() {
            let here = models.iter().filter(|model| model.commit.as_ref() == Some(&commit));
            let named: BTreeSet<&String> = here.flat_map(|model| &model.files).collect();
            let listing = cache.list(&commit);
            // Any weights but GGUF's need the tokenizer and settings beside them.
            let settings_stay =
                listing.iter().any(|file| is_weights(file) && !is_gguf(file) && !named.contains(file));
            for file in &listing {
                let path = cache.snapshot(&commit).join(file);
                if named.contains(file) && (is_weights(file) || !settings_stay) {
                    links.insert(path);
                } else {
                    kept_blobs.extend(blobs_behind(cache, &path));
                }
            }
        }
        let linked = links.iter().flat_map(|link| blobs_behind(cache, link));
        let mut blobs: BTreeSet<_> = linked.filter(|blob| !kept_blobs.contains(blob)).collect();
        let partial = models.iter().filter(|model| model.commit.is_none()).flat_map(|model| &model.files);
        blobs.extend(partial.map(|name| cache.blob(name)));
        Self { links, blobs }
    }
}

/// Where the bytes of a snapshot's file are. A link is never followed out of the repository's blobs.
fn blobs_behind(cache: &RepoCache, file: &Path) -> Vec<PathBuf> {
    if let Ok(target) = fs::read_link(file) {
        return target
            .file_name()
            .and_then(|name| name.to_str())
            .map(|name| cache.blob(name))
            .into_iter()
            .collect();
    }
    // Without symbolic links it is a hard link or a copy of a blob, of which only the size is known, or else
    // it holds its bytes alone. Removing such a blob wrongly costs no snapshot its file.
    let size = |path: &Path| path.metadata().map(|file| file.len()).ok();
    let blobs = names_in(&cache.folder.join("blobs")).into_iter().map(|name| cache.blob(&name));
    let alike: Vec<_> = blobs.filter(|blob| blob.extension().is_none() && size(blob) == size(file)).collect();
    if alike.is_empty() { vec![file.into()] } else { alike }
}

fn remove_empty_parents(path: &Path, root: &Path) {
    for folder in path.ancestors().skip(1).take_while(|folder| *folder != root) {
        // It fails for a folder that still holds something.
        if fs::remove_dir(folder).is_err() {
            return;
        }
    }
}
