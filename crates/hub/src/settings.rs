use std::{env, ffi::OsString, fmt, fs, path::PathBuf, time::Duration};

use crate::{Verdict, proxy::Proxies};

/// Where models come from and where they are kept.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The hub's address.
    pub endpoint: String,
    /// The folder that holds the `models--OWNER--REPO` folders.
    pub cache: PathBuf,
    /// Sent to `endpoint`'s scheme, host and port, and nowhere else.
    pub token: Option<String>,
    /// Never use the network.
    pub offline: bool,
    /// Ask the hub for the latest commit even when the model is cached.
    pub refresh: bool,
    /// Judges a model before its weights are fetched, from the name and the first bytes of its
    /// `config.json` or GGUF file.
    pub check: Option<fn(&str, &[u8]) -> Verdict>,
    pub(crate) proxies: Proxies,
    /// The longest wait for a connection, or for the next bytes.
    pub timeout: Duration,
    /// The pause before the first retry. It doubles with each.
    pub retry_delay: Duration,
}

impl Hub {
    /// The public hub, with no token and nothing taken from the environment.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: "https://huggingface.co".into(),
            cache: cache.into(),
            token: None,
            offline: false,
            refresh: false,
            check: None,
            proxies: Proxies::default(),
            timeout: Duration::from_secs(30),
            retry_delay: Duration::from_millis(250),
        }
    }

    /// The settings that `huggingface_hub` would use in this process.
    pub fn from_env() -> Self {
        Self::from_variables(env::home_dir(), |name| env::var_os(name))
    }

    /// As [`from_env`](Self::from_env), with the user's home folder and the variables given.
    pub fn from_variables(home: Option<PathBuf>, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let home = home.unwrap_or_default();
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let is_on = |name| {
            text(name)
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
        };
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(path.strip_prefix("~").map(|rest| home.join(rest)).unwrap_or(path))
        };

        let root = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache")).join("huggingface")
        });
        let mut hub =
            Self::new(path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(root.join("hub")));
        hub.endpoint = text("HF_ENDPOINT").unwrap_or(hub.endpoint);
        let stored_token = || {
            let bytes = fs::read(path("HF_TOKEN_PATH").unwrap_or(root.join("token"))).ok()?;
            Some(encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned())
        };
        hub.token = (text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")))
            .or_else(|| if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { stored_token() })
            .filter(|token| !token.is_empty());
        hub.offline = is_on("HF_HUB_OFFLINE");
        hub.proxies = Proxies::from_variables(text);
        if let Some(seconds @ 1..) =
            text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok())
        {
            hub.timeout = Duration::from_secs(seconds.into());
        }
        hub
    }
}

/// Leaves the token out.
impl fmt::Debug for Hub {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Hub");
        fields.field("endpoint", &self.endpoint).field("cache", &self.cache).field("offline", &self.offline);
        fields.finish_non_exhaustive()
    }
}
