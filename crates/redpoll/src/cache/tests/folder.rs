//! The cache folder.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
    time::SystemTime,
};

use tempfile::tempdir;

use super::*;
use crate::ErrorKind;

/// With nothing in memory, so that every hit is the folder's.
fn open(model: &Model, folder: &Path, bytes: u64) -> PrefixCache {
    new_cache(model, &CacheOptions::default().memory_bytes(0).folder(folder).folder_bytes(bytes)).unwrap()
}

fn files(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

/// Stores an entry as a process that then ends, and returns its file.
fn leave(model: &Model, folder: &Path, tokens: &[u32]) -> PathBuf {
    let before = files(folder);
    store(&mut open(model, folder, u64::MAX), model, tokens);
    files(folder).difference(&before).next().unwrap().clone()
}

#[test]
fn entries_outlive_the_cache_and_models_share_a_folder() {
    let (parent, tokens) = (tempdir().unwrap(), text(1, 140));
    let folder = parent.path().join("模型 é/Загрузки");
    let other_weights =
        rwkv_from(RwkvSpec { seed: 1, ..RwkvSpec::new(Version::V7) }, &LoadOptions::default());
    let models = [rwkv(), other_weights, llama(), llama_from(LlamaSpec::default(), true)];
    for model in &models {
        let mut cache = open(model, &folder, u64::MAX);
        assert_eq!(hit(&mut cache, &tokens), 0);
        for len in [10, 130] {
            store(&mut cache, model, &tokens[..len]);
            assert_eq!(hit(&mut cache, &tokens), len, "written yet or not");
        }
    }
    assert_eq!(files(&folder).len(), 2 + 2 + 1 + 1, "a Llama's longer entry replaces the shorter");
    for (model, partial) in models.iter().zip([10, 10, 70, 70]) {
        assert_eq!(hit(&mut open(model, &folder, u64::MAX), &branch(&tokens, 70, 3)), partial);
        let mut cache = new_cache(model, &CacheOptions::default().folder(&folder)).unwrap();
        store(&mut cache, model, &tokens[..5]);
        assert_eq!(hit(&mut cache, &tokens), 130, "the folder has more than the memory");
    }
}

#[test]
fn the_folder_evicts_by_last_use_even_when_memory_served_it() {
    let (model, folder) = (rwkv(), tempdir().unwrap());
    let budget = 2 * fs::metadata(leave(&model, folder.path(), &[1])).unwrap().len();
    let options = CacheOptions::default().folder(folder.path()).folder_bytes(budget);
    let mut cache = new_cache(&model, &options).unwrap();
    assert!(holds(&mut cache, &[1]));
    store(&mut cache, &model, &[2]);
    assert!(holds(&mut cache, &[1]));
    store(&mut cache, &model, &[3]);
    drop(cache);
    let mut cache = open(&model, folder.path(), budget);
    assert_eq!([1, 2, 3].map(|token| holds(&mut cache, &[token])), [true, false, true]);
    drop(cache);

    store(&mut open(&model, folder.path(), budget / 2), &model, &[4, 4]);
    assert_eq!(files(folder.path()).len(), 1, "a smaller budget applies at once");
    assert!(holds(&mut open(&model, folder.path(), budget), &[3]), "an entry over the budget evicts nothing");
}

#[test]
fn damage_costs_one_entry() {
    let damages: [fn(&mut Vec<u8>); 5] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes[20] ^= 1,
        |bytes| bytes[70] ^= 1,
        |bytes| bytes[1000] ^= 1,
    ];
    for model in [rwkv(), llama()] {
        let (folder, tokens) = (tempdir().unwrap(), text(1, 30));
        // RWKV falls back on a shorter entry, and Llama on a sibling.
        let spare =
            if model.info().context.is_none() { tokens[..10].to_vec() } else { branch(&tokens, 10, 1) };
        leave(&model, folder.path(), &spare);
        for damage in damages {
            let path = leave(&model, folder.path(), &tokens[..20]);
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(&path, bytes).unwrap();
            assert_eq!(hit(&mut open(&model, folder.path(), u64::MAX), &tokens), 10);
            assert!(!path.exists());
        }
    }
}

#[test]
fn a_file_name_is_not_trusted() {
    let (model, folder) = (rwkv(), tempdir().unwrap());
    let [first, second] = [1, 2].map(|token| leave(&model, folder.path(), &[token]));
    let mut cache = open(&model, folder.path(), u64::MAX);
    fs::rename(second, first).unwrap();
    assert!(!holds(&mut cache, &[1]));
}

#[test]
fn only_its_own_files_are_deleted() {
    let (model, folder) = (rwkv(), tempdir().unwrap());
    let (entry, path) = (leave(&model, folder.path(), &[1]), |name: &str| folder.path().join(name));
    for name in
        ["notes.txt", "my.redpoll-cache", "a-b.redpoll-cache", "film.partial", ".redpoll-abcdef.partial"]
    {
        fs::copy(&entry, path(name)).unwrap();
    }
    fs::create_dir(path(&format!("{0:032}-{0:032}.redpoll-cache", 0))).unwrap();
    let partial = |name: &str, bytes: &[u8]| {
        let path = path(&format!(".redpoll-cache-{name}.partial"));
        fs::write(&path, bytes).unwrap();
        File::options().write(true).open(path).unwrap()
    };
    let live = partial("writer", b"half");
    live.lock().unwrap();
    partial("starts", b"");
    let mut kept = files(folder.path());
    kept.remove(&entry);

    partial("killed", b"half");
    partial("unborn", b"").set_modified(SystemTime::UNIX_EPOCH).unwrap();
    open(&model, folder.path(), 0);
    assert_eq!(files(folder.path()), kept);
}

#[test]
fn a_folder_that_fails_costs_only_its_entries() {
    let (model, parent) = (rwkv(), tempdir().unwrap());
    let folder = parent.path().join("cache");
    let options = CacheOptions::default().folder(&folder);
    let mut cache = new_cache(&model, &options).unwrap();
    fs::remove_dir(&folder).unwrap();
    fs::write(&folder, "in the way").unwrap();
    store(&mut cache, &model, &[1]);
    assert!(holds(&mut cache, &[1]));
    let error = new_cache(&model, &options).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("cache folder"), "{error}");

    fs::remove_file(&folder).unwrap();
    store(&mut cache, &model, &[2]);
    drop(cache);
    assert!(holds(&mut open(&model, &folder, u64::MAX), &[2]));
}

#[test]
fn caches_that_share_a_folder_see_each_other_and_stay_exact() {
    let (model, folder) = (llama(), tempdir().unwrap());
    let mut early = open(&model, folder.path(), u64::MAX);
    let budget = 30 * fs::metadata(leave(&model, folder.path(), &[9])).unwrap().len();
    assert!(holds(&mut early, &[9]));
    drop(early);
    thread::scope(|scope| {
        for seed in 0..3 {
            let (mut cache, mut rng, model) = (open(&model, folder.path(), budget), Rng::new(seed), &model);
            scope.spawn(move || {
                for _ in 0..30 {
                    let tokens = text(rng.below(4) as u64, 1 + rng.below(20));
                    hit(&mut cache, &tokens);
                    store(&mut cache, model, &tokens);
                }
            });
        }
    });
    let total: u64 = files(folder.path()).iter().map(|file| fs::metadata(file).unwrap().len()).sum();
    assert!(0 < total && total <= budget, "{total} of {budget}");
}
