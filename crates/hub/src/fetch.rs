//! From a name to a path: the cache first, then the hub.

use std::{fs, io::Read, path::PathBuf};

use crate::{
    Error, Hub, Progress, Result, Source,
    cache::RepoCache,
    download::download,
    http::{Client, RemoteFile},
    select::{CONFIG, MODULES, Selection, parse_json, select},
};

/// The hub serves a larger file only by its own protocol, Xet.
const MAX_FILE_BYTES: u64 = 50_000_000_000;
/// A GGUF file's header is read in steps that double between these sizes. Most have 1 to 12 MB.
const HEADER_BYTES: [u64; 2] = [256 << 10, 128 << 20];

/// What [`Hub::check`] makes of the start of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing in it stands in the way.
    Runs,
    /// The file's header goes on past these bytes.
    NeedsMore,
    /// The model cannot run, for this reason.
    Refused(String),
}

/// What the hub tells of a model without sending its weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// The name and size of each file that the model needs.
    pub files: Vec<(String, u64)>,
    /// The name and the first bytes of the file that [`Hub::check`] accepted.
    pub description: Option<(String, Vec<u8>)>,
}

impl Hub {
    /// Returns the path of a model file or folder, after downloading whatever the cache lacks.
    pub fn fetch(&self, source: &Source, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        if let Some(path) = self.cached(source).filter(|_| self.offline || !self.refresh) {
            return Ok(path);
        }
        match Visit::start(self, source, &mut progress).and_then(|visit| visit.download()) {
            // With no hub to say what else there is, a lone model that another program cached will do.
            Err(error @ (Error::Offline(_) | Error::Network { .. })) if !self.refresh => {
                from_snapshot(source, &RepoCache::new(&self.cache, &source.repo), |_, _| true).ok_or(error)
            }
            result => result,
        }
    }

    /// The path that [`fetch`](Self::fetch) would return at once, if the cache has the whole model.
    pub fn cached(&self, source: &Source) -> Option<PathBuf> {
        let cache = RepoCache::new(&self.cache, &source.repo);
        let convincing = |commit: &str, selection: &Selection| {
            source.tag.is_some() || (selection.is_whole_folder() && !may_lack_modules(&cache, commit))
        };
        from_snapshot(source, &cache, convincing).or_else(|| {
            let (commit, mut selection) = cache.receipt(source)?;
            // An old receipt lists one part of a split file.
            selection.files.extend(selection.entry.iter().flat_map(|entry| Selection::file(entry).files));
            locate(&cache, &commit, &selection)
        })
    }

    /// Asks the hub about a model. Of its files only `config.json` and a shard index are downloaded.
    pub fn preview(&self, source: &Source) -> Result<Preview> {
        let mut quiet = |_: Progress<'_>| {};
        let visit = Visit::start(self, source, &mut quiet)?;
        let plan = visit.plan()?;
        let snapshot = visit.cache.snapshot(&plan.commit);
        let size = |file: &str| match plan.missing.iter().find(|remote| remote.name == file) {
            Some(remote) => remote.size,
            None => snapshot.join(file).metadata().map_or(0, |file| file.len()),
        };
        let files = plan.selection.files.iter().map(|file| (file.clone(), size(file))).collect();
        Ok(Preview { files, description: visit.check(&plan)? })
    }
}

/// The requests for one source.
struct Visit<'a> {
    hub: &'a Hub,
    source: &'a Source,
    client: Client<'a>,
    cache: RepoCache,
}

/// What a source stands for now, and which of those files its snapshot may lack.
struct Plan {
    commit: String,
    selection: Selection,
    missing: Vec<RemoteFile>,
}

impl<'a> Visit<'a> {
    fn start(hub: &'a Hub, source: &'a Source, progress: &'a mut dyn FnMut(Progress<'_>)) -> Result<Self> {
        if hub.offline {
            return Err(Error::Offline(source.to_string()));
        }
        Ok(Self {
            hub,
            source,
            client: Client::new(hub, progress),
            cache: RepoCache::new(&hub.cache, &source.repo),
        })
    }

    fn download(&self) -> Result<PathBuf> {
        let plan = self.plan()?;
        let needed: Vec<_> = plan.missing.iter().filter(|remote| !self.cache.has_blob(remote)).collect();
        if let Some(remote) = needed.iter().find(|remote| remote.size > MAX_FILE_BYTES) {
            return Err(Error::TooLarge { what: remote.what.clone(), bytes: remote.size });
        }
        if !needed.is_empty() {
            self.check(&plan)?;
        }
        plan.missing.iter().try_for_each(|remote| self.store(remote))?;
        self.cache.record(self.source, &plan.commit, &plan.selection)?;
        Ok(entry_path(&self.cache, &plan.commit, &plan.selection))
    }

    fn plan(&self) -> Result<Plan> {
        let Source { repo, revision, file, .. } = self.source;
        let mut plan = if let Some(file) = file {
            let selection = Selection::file(file);
            let first = self.client.describe(repo, revision, &selection.files[0])?;
            Plan { commit: first.commit.clone(), selection, missing: vec![first] }
        } else {
            let (commit, listing) = self.client.list(self.source)?;
            let selection = select(self.source, &listing, |file| self.obtain(&commit, file))?;
            Plan { commit, selection, missing: Vec::new() }
        };
        for file in &plan.selection.files[plan.missing.len()..] {
            if !self.cache.snapshot(&plan.commit).join(file).is_file() {
                plan.missing.push(self.client.describe(repo, &plan.commit, file)?);
            }
        }
        Ok(plan)
    }

    /// Has the hub's `check` judge the model, and returns the name and bytes that it accepted.
    fn check(&self, plan: &Plan) -> Result<Option<(String, Vec<u8>)>> {
        let Some((check, file)) = self.hub.check.zip(plan.selection.description()) else { return Ok(None) };
        let what = self.source.to_string();
        let (verdict, start) = match plan.missing.iter().find(|remote| remote.name == file) {
            Some(remote) if file != CONFIG => self.client.retrying(|_| {
                let (_, body) = self.client.open(remote, 0)?;
                let judged = judge(body, remote.size, |start| check(file, start));
                judged.map_err(|error| Error::network(&what, error))
            })?,
            _ => {
                let path = self.obtain(&plan.commit, file)?;
                let read =
                    |opened: fs::File| judge(&opened, opened.metadata()?.len(), |start| check(file, start));
                fs::File::open(&path).and_then(read).map_err(Error::at(&path))?
            }
        };
        match verdict {
            Verdict::Runs => Ok(Some((file.into(), start))),
            // Loading will say what is wrong with it.
            Verdict::NeedsMore => Ok(None),
            Verdict::Refused(reason) => Err(Error::Unsupported { what, reason }),
        }
    }

    fn obtain(&self, commit: &str, file: &str) -> Result<PathBuf> {
        let path = self.cache.snapshot(commit).join(file);
        if !path.is_file() {
            self.store(&self.client.describe(&self.source.repo, commit, file)?)?;
        }
        Ok(path)
    }

    fn store(&self, remote: &RemoteFile) -> Result<()> {
        download(&self.client, &self.cache, remote)?;
        self.cache.link(&remote.commit, &remote.name, &remote.hash)
    }
}

/// Reads as much of a file of `size` bytes as `check` needs.
fn judge(
    mut file: impl Read,
    size: u64,
    check: impl Fn(&[u8]) -> Verdict,
) -> std::io::Result<(Verdict, Vec<u8>)> {
    let [mut wanted, most] = HEADER_BYTES.map(|bytes| bytes.min(size) as usize);
    let mut start = Vec::new();
    loop {
        let read = start.len();
        start.resize(wanted, 0);
        file.read_exact(&mut start[read..])?;
        match check(&start) {
            Verdict::NeedsMore if wanted < most => wanted = most.min(2 * wanted),
            verdict => return Ok((verdict, start)),
        }
    }
}

/// `transformers` downloads an encoder without the files that say how it pools, and it would run wrongly.
fn may_lack_modules(cache: &RepoCache, commit: &str) -> bool {
    let snapshot = cache.snapshot(commit);
    let config = parse_json(&fs::read(snapshot.join(CONFIG)).unwrap_or_default());
    config["model_type"].as_str().is_some_and(|name| name.contains("bert"))
        && !snapshot.join(MODULES).is_file()
}

/// Looks in the revision's snapshot, whoever wrote it. A choice among its files must be `convincing`.
fn from_snapshot(
    source: &Source,
    cache: &RepoCache,
    convincing: impl Fn(&str, &Selection) -> bool,
) -> Option<PathBuf> {
    let commit = cache.commit(&source.revision)?;
    let in_snapshot = |file: &str| Ok(cache.snapshot(&commit).join(file));
    let selection = match &source.file {
        Some(file) => Selection::file(file),
        None => select(source, &cache.list(&commit), in_snapshot)
            .ok()
            .filter(|found| convincing(&commit, found))?,
    };
    locate(cache, &commit, &selection)
}

fn locate(cache: &RepoCache, commit: &str, selection: &Selection) -> Option<PathBuf> {
    let is_whole = selection.files.iter().all(|file| cache.snapshot(commit).join(file).is_file());
    is_whole.then(|| entry_path(cache, commit, selection))
}

pub fn entry_path(cache: &RepoCache, commit: &str, selection: &Selection) -> PathBuf {
    let mut path = cache.snapshot(commit);
    path.extend(&selection.entry);
    path
}
