//! Keeps what quantizing on load made, so that the next start only reads it.
//!
//! ```text
//! quantized-v1/KEY/about.json    the model's path, the type, the whole size, and the stamp of the model's files
//!                  HASH          one matrix's bytes, then their 16-byte checksum
//! ```
//!
//! A matrix is written as it is quantized, and checked whenever it is read. So nothing needs a lock or a
//! sync: a matrix that is missing, damaged or out of date is quantized again, and loading never fails here.

use std::{
    collections::HashSet,
    env,
    fs::{self, File},
    io::{self, Write},
    path::{self, Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use redpoll_formats::{Tensor, Tensors, balance};
use serde_json::{Value, json};
use twox_hash::XxHash3_128;

use crate::{
    DType, DownloadStage, Error, LoadOptions, Result, lock, options::chosen_isa,
    quantizing::needs_calibration,
};

const ABOUT: &str = "about.json";
const DEFAULT_GIGABYTES: f64 = 20.0;
/// Less than this is quantized in about a second.
const LEAST_BYTES: u64 = 16 << 20;
const CHECKSUM_BYTES: usize = 16;
/// A file that has been a draft for this long was left by a killed process.
const DRAFT_LIFE: Duration = Duration::from_secs(60);

/// The matrices that quantizing makes, by name.
type Matrices<'a> = [(&'a String, &'a mut Tensor)];

pub struct QuantCache {
    folder: PathBuf,
    /// The limit for all entries together.
    most_bytes: u64,
}

/// The copy of one model in one type.
#[derive(Debug)]
pub struct Entry {
    pub folder: PathBuf,
    /// See [`origin`].
    pub origin: String,
    pub quant: DType,
    pub bytes: u64,
    pub whole_bytes: u64,
    pub used: SystemTime,
}

/// Adds progress reports to the `tensors` that quantizing has made of the `original` ones. If those are
/// the model at `path`, unchanged, they go through the cache.
pub fn watch(
    options: &LoadOptions,
    path: Option<&Path>,
    original: &Tensors,
    tensors: &mut Tensors,
) -> Result<()> {
    let Some(quant) = options.quant else { return Ok(()) };
    let is_made = |name: &str, tensor: &Tensor| {
        tensor.dtype().is_quantized() && original.get(name).is_some_and(|old| old.dtype() != tensor.dtype())
    };
    let matrices = tensors.iter().filter(|(name, tensor)| is_made(name, tensor));
    let names: HashSet<_> = matrices.flat_map(|(name, _)| [name.clone(), balance::name(name)]).collect();
    let mut made: Vec<_> = tensors.iter_mut().filter(|(name, _)| names.contains(*name)).collect();
    let bytes = made.iter().map(|(_, tensor)| tensor.byte_len() as u64).sum();
    if bytes < LEAST_BYTES {
        return Ok(());
    }
    let meter = Arc::new(Meter { quant, total: bytes, done: Mutex::default(), options: options.clone() });
    if options.on_download.is_some() {
        made.iter_mut().for_each(|(_, tensor)| **tensor = metered(tensor.clone(), meter.clone()));
    }
    // These change what is made.
    if let Some(path) = path.filter(|_| options.loras.is_empty() && options.calibration.is_none()) {
        QuantCache::from_env()?.attach(path, &mut made, &meter);
    }
    Ok(())
}

/// Reports how far quantizing has come. It is silent for as long as the cache has every matrix.
struct Meter {
    quant: DType,
    total: u64,
    /// The bytes that are ready, and whether any of them had to be quantized.
    done: Mutex<(u64, bool)>,
    options: LoadOptions,
}

impl Meter {
    fn count(&self, bytes: usize, was_quantized: bool) {
        let mut done = lock(&self.done);
        *done = (self.total.min(done.0 + bytes as u64), done.1 || was_quantized);
        if let (done, true) = *done {
            self.options.report(DownloadStage::Quantizing, done, self.total);
        }
    }
}

fn metered(quantizing: Tensor, meter: Arc<Meter>) -> Tensor {
    let shape = quantizing.shape().to_vec();
    Tensor::computed(quantizing.dtype(), &shape, move || {
        let bytes = quantizing.bytes()?.to_vec();
        meter.count(bytes.len(), true);
        Ok(bytes)
    })
}

/// How the cache names the model at `path`. Links are not followed, since the hub's lead to nameless blobs.
pub fn origin(path: &Path) -> String {
    let absolute = path::absolute(path).unwrap_or_else(|_| path.into());
    absolute.components().collect::<PathBuf>().to_string_lossy().into_owned()
}

impl QuantCache {
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let gigabytes = match variable("REDPOLL_QUANT_CACHE_GB") {
            None => DEFAULT_GIGABYTES,
            Some(value) => {
                (value.to_string_lossy().trim().parse().ok().filter(|&number: &f64| number >= 0.0))
                    .ok_or_else(|| {
                        Error::invalid(format!(
                            "REDPOLL_QUANT_CACHE_GB is {value:?}, not a number of gigabytes"
                        ))
                    })?
            }
        };
        let caches =
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("REDPOLL_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("redpoll")));
        Ok(Self {
            most_bytes: if home.is_some() { (gigabytes * 1e9) as u64 } else { 0 },
            folder: home.unwrap_or_default().join("quantized-v1"),
        })
    }

    pub fn entries(&self) -> Vec<Entry> {
        paths_in(&self.folder).into_iter().filter_map(Entry::read).collect()
    }

    /// Sends the matrices that are `made` of the model at `path` through the cache.
    fn attach(&self, path: &Path, made: &mut Matrices<'_>, meter: &Arc<Meter>) {
        let quant = meter.quant;
        let bytes = made.iter().map(|(_, tensor)| (tensor.byte_len() + CHECKSUM_BYTES) as u64).sum();
        if bytes > self.most_bytes {
            return;
        }
        let Ok(mut stamp) = stamp(path) else { return };
        if needs_calibration(quant) {
            // A matrix and its balance must come from one text, which the tokenizer and the kernels decide.
            let is_portable = chosen_isa().is_ok_and(|isa| isa.name() == "portable");
            stamp = hash(&format!("{stamp} {:?} {is_portable}", meter.options.tokenizer));
        }
        let origin = origin(path);
        let folder = self.folder.join(hash(&format!("{quant} {origin}")));
        let about = json!({"origin": origin, "quant": quant.to_string(), "bytes": bytes, "stamp": stamp});
        self.make_room(&folder, bytes);
        if prepare(&folder, &about.to_string()).is_err() {
            return;
        }
        let folder: Arc<Path> = folder.into();
        for (name, tensor) in made {
            let file = hash(&format!("{stamp} {name} {tensor:?}"));
            **tensor = cached(tensor.clone(), folder.clone(), file, meter.clone());
        }
    }

    /// Removes the entries that were used longest ago, until the one in `folder` can have `bytes`.
    fn make_room(&self, folder: &Path, bytes: u64) {
        let mut others = self.entries();
        others.retain(|entry| entry.folder != folder);
        others.sort_by_key(|entry| entry.used);
        // An unfinished entry may be growing in another process.
        let size = |entry: &Entry| entry.bytes.max(entry.whole_bytes);
        let mut total = others.iter().map(size).fold(bytes, u64::saturating_add);
        for entry in others {
            if total > self.most_bytes && entry.remove().is_ok() {
                total -= size(&entry).min(total);
            }
        }
    }
}

impl Entry {
    fn read(folder: PathBuf) -> Option<Self> {
        let about: Value = serde_json::from_slice(&fs::read(folder.join(ABOUT)).ok()?).ok()?;
        let matrices = paths_in(&folder).into_iter().filter(|file| !file.ends_with(ABOUT));
        Some(Self {
            origin: about["origin"].as_str()?.into(),
            quant: about["quant"].as_str()?.parse().ok()?,
            bytes: matrices.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum(),
            whole_bytes: about["bytes"].as_u64()?,
            used: folder.join(ABOUT).metadata().and_then(|file| file.modified()).ok()?,
            folder,
        })
    }

    pub fn remove(&self) -> io::Result<()> {
        remove(&self.folder)
    }
}

/// Removes the description last, so that what a kill leaves is still listed and counted.
fn remove(folder: &Path) -> io::Result<()> {
    paths_in(folder).iter().filter(|file| !file.ends_with(ABOUT)).try_for_each(fs::remove_file)?;
    fs::remove_dir_all(folder)
}

/// Makes `folder` the entry that `about` describes, and marks it as used now.
fn prepare(folder: &Path, about: &str) -> io::Result<()> {
    let is_current = fs::read(folder.join(ABOUT)).is_ok_and(|old| old == about.as_bytes());
    if !is_current {
        if folder.join(ABOUT).exists() {
            remove(folder)?;
        }
        fs::create_dir_all(folder)?;
        return write(folder, ABOUT, &[about.as_bytes()]);
    }
    // The rest is housekeeping, which a read-only cache does without.
    let is_old =
        |file: &Path| file.metadata().ok()?.modified().ok()?.elapsed().ok().map(|age| age > DRAFT_LIFE);
    for file in paths_in(folder) {
        if file.extension().is_some_and(|end| end == "draft") && is_old(&file) == Some(true) {
            let _ = fs::remove_file(file);
        }
    }
    let _ = File::options()
        .write(true)
        .open(folder.join(ABOUT))
        .and_then(|file| file.set_modified(SystemTime::now()));
    Ok(())
}

/// A tensor with the bytes of `quantizing`, which it runs only if `file` does not hold them.
fn cached(quantizing: Tensor, folder: Arc<Path>, file: String, meter: Arc<Meter>) -> Tensor {
    let shape = quantizing.shape().to_vec();
    Tensor::computed(quantizing.dtype(), &shape, move || {
        if let Some(bytes) = read(&folder.join(&file), quantizing.byte_len()) {
            meter.count(bytes.len(), false);
            return Ok(bytes);
        }
        let bytes = quantizing.bytes()?.to_vec();
        let written = write(&folder, &file, &[&bytes, &checksum(&bytes)]);
        // A full disk gets its space back. With the folder gone, the later writes fail at once.
        if written.is_err_and(|error| is_out_of_space(&error)) {
            let _ = remove(&folder);
        }
        Ok(bytes)
    })
}

fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

fn read(file: &Path, len: usize) -> Option<Vec<u8>> {
    file.metadata().ok().filter(|file| file.len() == (len + CHECKSUM_BYTES) as u64)?;
    let mut bytes = fs::read(file).ok()?;
    let (data, sum) = bytes.split_at_checked(len)?;
    let is_sound = sum == checksum(data);
    bytes.truncate(len);
    is_sound.then_some(bytes)
}

fn write(folder: &Path, name: &str, parts: &[&[u8]]) -> io::Result<()> {
    let mut draft = tempfile::Builder::new().suffix(".draft").tempfile_in(folder)?;
    parts.iter().try_for_each(|part| draft.write_all(part))?;
    draft.persist(folder.join(name))?;
    Ok(())
}

/// A hash of the names, sizes and times of the files that the model at `path` may be read from.
fn stamp(path: &Path) -> io::Result<String> {
    let path = path::absolute(path)?;
    let name = |file: &Path| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut files = paths_in(&path);
    if !path.is_dir() {
        // A split file's parts differ only in the number before `-of-`.
        let stem = |file: &Path| Some(name(file).rsplit_once("-of-")?.0.rsplit_once('-')?.0.to_owned());
        let is_part = |file: &Path| stem(file).is_some() && stem(file) == stem(&path);
        files = paths_in(path.parent().unwrap_or(&path));
        files.retain(|file| is_part(file) || name(file) == "config.json");
        files.push(path.clone());
    }
    let mut facts = String::from(env!("CARGO_PKG_VERSION"));
    for file in files.iter().filter(|file| file.is_file()) {
        let metadata = file.metadata()?;
        facts += &format!("\n{} {} {:?}", name(file), metadata.len(), metadata.modified()?);
    }
    Ok(hash(&facts))
}

fn paths_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn hash(text: &str) -> String {
    format!("{:032x}", XxHash3_128::oneshot(text.as_bytes()))
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    XxHash3_128::oneshot(bytes).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use redpoll_formats::Tensors;

    use super::*;

    /// Two matrices, of one Q8_0 block each.
    const ENTRY_BYTES: u64 = 2 * (34 + 16);

    /// Loads a model whose "quantized" bytes are all `fill`, and returns how many matrices were quantized.
    fn load(cache: &QuantCache, model: &Path, fill: u8) -> usize {
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = runs.clone();
        let quantizing = Tensor::computed(DType::Q8_0, &[1, 32], move || {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(vec![fill; 34])
        });
        let mut tensors = Tensors::from([("a".into(), quantizing.clone()), ("b".into(), quantizing)]);
        let meter = Meter {
            quant: DType::Q8_0,
            total: 2 * 34,
            done: Mutex::default(),
            options: LoadOptions::default(),
        };
        cache.attach(model, &mut tensors.iter_mut().collect::<Vec<_>>(), &meter.into());
        assert!(tensors.values().all(|tensor| *tensor.bytes().unwrap() == [fill; 34]));
        runs.load(Ordering::Relaxed)
    }

    fn cache_in(folder: &Path, entries: u64) -> QuantCache {
        QuantCache { folder: folder.join("cache"), most_bytes: entries * ENTRY_BYTES }
    }

    #[test]
    fn only_what_is_missing_damaged_or_outdated_is_quantized_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_in(folder.path(), 1);
        let [model, second_part] =
            [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
        fs::write(&model, "one").unwrap();
        assert_eq!([load(&cache, &model, 1), load(&cache, &model, 1)], [2, 0]);

        let matrix =
            paths_in(&cache.entries()[0].folder).into_iter().find(|file| !file.ends_with(ABOUT)).unwrap();
        fs::write(&matrix, [0; 50]).unwrap();
        assert_eq!(load(&cache, &model, 1), 1);
        fs::remove_file(&matrix).unwrap();
        assert_eq!(load(&cache, &model, 1), 1);

        fs::write(folder.path().join("another.gguf"), "").unwrap();
        assert_eq!(load(&cache, &model, 1), 0);
        fs::write(&second_part, "two").unwrap();
        assert_eq!(load(&cache, &model, 2), 2);
        assert_eq!(cache.entries().iter().map(|entry| entry.bytes).collect::<Vec<_>>(), [ENTRY_BYTES]);
    }

    #[test]
    fn the_entry_that_was_used_longest_ago_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache_in(folder.path(), 2);
        let [a, b, c] = ["a", "b", "c"].map(|name| folder.path().join(name));
        assert_eq!([&a, &b].map(|model| load(&cache, model, 1)), [2, 2]);
        for entry in cache.entries() {
            let about = File::options().write(true).open(entry.folder.join(ABOUT)).unwrap();
            about.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert_eq!([&a, &c, &a, &b].map(|model| load(&cache, model, 1)), [0, 2, 0, 2]);
        assert_eq!(cache.entries().len(), 2);
    }

    #[test]
    fn a_cache_that_is_too_small_or_cannot_be_written_only_costs_time() {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path().join("model");
        assert_eq!([0; 2].map(|_| load(&cache_in(folder.path(), 0), &model, 1)), [2, 2]);
        fs::write(folder.path().join("cache"), "a file in the way").unwrap();
        assert_eq!([0; 2].map(|_| load(&cache_in(folder.path(), 1), &model, 1)), [2, 2]);
    }
}
