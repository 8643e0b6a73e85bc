//! Suites that need something from outside the repository.

use std::{env, fs, io::Write, path::PathBuf, process::Command, sync::Mutex};

/// Reports that the running test was skipped for `reason`.
///
/// # Panics
/// Under `CI=true`, where every prerequisite must be present.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(env::var("CI").as_deref() != Ok("true"), "{test} cannot be skipped in CI: {reason}");
    // `eprintln!` would be captured, and a passing test's output is never shown.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// The folder of models and results made by other implementations, or `None` after a [`skip`].
pub fn fixtures() -> Option<PathBuf> {
    let folder = env::var_os("REDPOLL_FIXTURES").map(PathBuf::from).filter(|folder| folder.is_dir());
    if folder.is_none() {
        skip("REDPOLL_FIXTURES does not name a folder");
    }
    folder
}

/// Whether `REDPOLL_TEST_DOWNLOADS=1` lets tests download models; `false` after a [`skip`].
pub fn downloads_allowed() -> bool {
    let allowed = env::var("REDPOLL_TEST_DOWNLOADS").as_deref() == Ok("1");
    if !allowed {
        skip("it downloads a model, which REDPOLL_TEST_DOWNLOADS=1 allows");
    }
    allowed
}

/// A folder that holds HuggingFaceTB/SmolLM2-135M-Instruct, or `None` after a [`skip`].
///
/// `curl` fetches it once into `~/.cache/redpoll-tests`, apart from the engine's own downloader.
pub fn smollm2() -> Option<PathBuf> {
    const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    const FILES: [&str; 5] = [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ];
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    if !downloads_allowed() {
        return None;
    }
    let _guard = ONE_AT_A_TIME.lock();
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let folder = env::home_dir().unwrap_or_else(env::temp_dir).join(".cache/redpoll-tests").join(REPOSITORY);
    fs::create_dir_all(&folder).unwrap();
    for file in FILES.into_iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{}/{REPOSITORY}/resolve/main/{file}", hub.trim_end_matches('/'));
        let partial = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
        let mut curl = Command::new("curl");
        curl.args(["-fsSL", "--retry", "3", "--max-time", "900", &url, "-o"]).arg(&partial);
        assert!(curl.status().expect("curl should be installed").success(), "cannot download {url}");
        partial.persist(folder.join(file)).unwrap();
    }
    Some(folder)
}
