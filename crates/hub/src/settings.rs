use std::{env, ffi::OsString, fmt, fs, path::PathBuf, time::Duration};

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
    /// Follow `HTTPS_PROXY`, `NO_PROXY` and their relatives.
    pub use_proxy_variables: bool,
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
            use_proxy_variables: false,
            timeout: Duration::from_secs(30),
            retry_delay: Duration::from_millis(250),
        }
    }

    /// The settings that `huggingface_hub` would use in this process.
    pub fn from_env() -> Self {
        Self { use_proxy_variables: true, ..Self::from_variables(env::home_dir(), |name| env::var_os(name)) }
    }

    /// As [`from_env`](Self::from_env), with the user's home folder and the variables given.
    pub fn from_variables(home: Option<PathBuf>, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let home = home.unwrap_or_default();
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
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
        hub.token = (text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")))
            .or_else(|| fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(root.join("token"))).ok())
            .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
            .filter(|token| !token.is_empty());
        hub.offline = text("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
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
