//! From a name to a path: the cache first, then the hub.

use std::path::PathBuf;

use crate::{
    Error, Hub, Progress, Result, Source,
    cache::RepoCache,
    download::download,
    http::{Client, RemoteFile},
    select::{Selection, select},
};

impl Hub {
    /// Returns the path of a model file or folder, after downloading whatever the cache lacks.
    pub fn fetch(&self, source: &Source, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        let cache = RepoCache::new(&self.cache, &source.repo);
        if let Some(path) = self.cached(source).filter(|_| self.offline || !self.refresh) {
            return Ok(path);
        }
        let result = if self.offline {
            Err(Error::Offline(source.to_string()))
        } else {
            self.download(source, &cache, &mut progress)
        };
        match result {
            // With no hub to say what else there is, a lone model that another program cached will do.
            Err(error @ (Error::Offline(_) | Error::Network { .. })) if !self.refresh => {
                from_snapshot(source, &cache, |_| true).ok_or(error)
            }
            result => result,
        }
    }

    /// The path that [`fetch`](Self::fetch) would return at once, if the cache has the whole model.
    pub fn cached(&self, source: &Source) -> Option<PathBuf> {
        let cache = RepoCache::new(&self.cache, &source.repo);
        from_snapshot(source, &cache, Selection::is_whole_folder).or_else(|| {
            let (commit, selection) = cache.receipt(source)?;
            locate(&cache, &commit, &selection)
        })
    }

    fn download(
        &self,
        source: &Source,
        cache: &RepoCache,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf> {
        let client = Client::new(self);
        let mut store = |file: &str, remote: &RemoteFile| {
            let mut report = |stage, done| progress(Progress { file, stage, done, total: remote.size });
            download(&client, cache, remote, &mut report)?;
            cache.link(&remote.commit, file, &remote.hash)
        };
        let (commit, selection) = if let Some(file) = &source.file {
            let remote = client.describe(&source.repo, &source.revision, file)?;
            store(file, &remote)?;
            (remote.commit, Selection::one(file))
        } else {
            let (commit, listing) = client.list(source)?;
            let mut obtain = |file: &str| {
                let path = cache.snapshot(&commit).join(file);
                if !path.is_file() {
                    store(file, &client.describe(&source.repo, &commit, file)?)?;
                }
                Ok(path)
            };
            let selection = select(&source.repo, &listing, &mut obtain)?;
            selection.files.iter().try_for_each(|file| obtain(file).map(drop))?;
            (commit, selection)
        };
        cache.record(source, &commit, &selection)?;
        Ok(entry_path(cache, &commit, &selection))
    }
}

/// Looks in the revision's snapshot, whoever wrote it. A choice among its files must be `convincing`.
fn from_snapshot(source: &Source, cache: &RepoCache, convincing: fn(&Selection) -> bool) -> Option<PathBuf> {
    let commit = cache.commit(&source.revision)?;
    let in_snapshot = |file: &str| Ok(cache.snapshot(&commit).join(file));
    let selection = match &source.file {
        Some(file) => Selection::one(file),
        None => select(&source.repo, &cache.list(&commit), in_snapshot).ok().filter(convincing)?,
    };
    locate(cache, &commit, &selection)
}

fn locate(cache: &RepoCache, commit: &str, selection: &Selection) -> Option<PathBuf> {
    let is_whole = selection.files.iter().all(|file| cache.snapshot(commit).join(file).is_file());
    is_whole.then(|| entry_path(cache, commit, selection))
}

fn entry_path(cache: &RepoCache, commit: &str, selection: &Selection) -> PathBuf {
    let mut path = cache.snapshot(commit);
    path.extend(&selection.entry);
    path
}
