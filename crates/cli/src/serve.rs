//! `redpoll serve`.

use std::{
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::{Arg, builder::BoolishValueParser, value_parser};
use redpoll::{Engine, State, store};
use redpoll_server::{Log, LogFormat, Models, Offer, Options, Server, Signals, info, warn};

use crate::{cache::CacheArgs, model::LoadArgs, sampling::SamplingArgs, text::LanguageArgs};

/// Serve models to clients of OpenAI, Anthropic and Ollama, and a chat page
#[derive(clap::Args)]
#[command(mut_args(with_variable))]
pub struct Serve {
    /// Files, folders, or models on the Hugging Face hub [default: all that `redpoll list` shows]
    #[arg(value_name = "MODEL")]
    model: Vec<PathBuf>,
    /// What clients call the model; give one for each [default: the last part of MODEL]
    #[arg(long, value_name = "NAME")]
    name: Vec<String>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    language: LanguageArgs,
    /// Offer the tuned RWKV state in this file to requests that name it; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_state)]
    named_state: Vec<(String, PathBuf)>,
    /// The system message of conversations that come without one
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// Lets `REDPOLL_MAX_QUEUE` stand for `--max-queue`, and so on.
fn with_variable(arg: Arg) -> Arg {
    let name = arg.get_long().unwrap_or(arg.get_id().as_str()).to_uppercase().replace('-', "_");
    // The library reads REDPOLL_GPU itself, and unlike the flag, it moves no layers.
    if name == "GPU" { arg } else { arg.env(format!("REDPOLL_{name}")).hide_env_values(true) }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
struct ServerArgs {
    /// The IP address to listen on; 0.0.0.0 is every interface
    #[arg(long, value_name = "ADDRESS", default_value_t = Options::default().address.ip(), value_parser = parse_host)]
    host: IpAddr,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = Options::default().address.port())]
    port: u16,
    /// Require this key; unlike the flag, the variable is hidden from other users
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Let pages of this origin, or with `*` of any, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Also answer to this host name, on loopback with no key; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Choices that are generated at once
    #[arg(long, value_name = "N", default_value_t = Options::default().max_batch)]
    parallel: usize,
    /// Choices that may wait besides those; more get status 429
    #[arg(long, value_name = "N", default_value_t = Options::default().max_queue)]
    max_queue: usize,
    /// The size of a request's body, in MiB
    #[arg(long, value_name = "MIB", default_value_t = (Options::default().max_body_bytes >> 20) as u16, value_parser = value_parser!(u16).range(1..=1024))]
    max_body: u16,
    /// How long a client may take over its headers or its body, or leave a reply unread
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().client_timeout.as_secs())]
    client_timeout: u64,
    /// Log only warnings and errors
    #[arg(long, value_parser = BoolishValueParser::new())]
    quiet: bool,
    /// How the lines of the log are written
    #[arg(long, value_name = "text|json", default_value = "text", value_parser = parse_log_format)]
    log_format: LogFormat,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let names = self.names()?;
        let mut options = self.server.options();
        options.system.clone_from(&self.system);
        options.defaults = self.sampling.options()?;
        let is_open = options.is_exposed() && options.api_key.is_none();
        let engine = self.load.engine_options(&self.language)?.cache(self.cache.options());

        let log = Log::start(self.server.log_format, self.server.quiet)?;
        let server = Server::start(engine, options)?;
        info!(address = %server.address(), "loading");
        server.open(self.load_models(names, server.engine())?)?;
        // Until now a signal ends the process at once, since loading can take minutes.
        let mut signals = Signals::catch()?;
        if is_open {
            warn!("anyone who can reach this machine can use the model; set --api-key or REDPOLL_API_KEY");
        }
        info!(address = %server.address(), "ready");
        log.flush();
        // A service manager may have closed stdout.
        let _ = writeln!(io::stdout(), "Listening on http://{}", server.address());

        signals.wait();
        // A second signal does not wait for the requests.
        thread::spawn(move || {
            signals.wait();
            process::exit(1);
        });
        server.stop();
        Ok(())
    }

    /// What clients call each model.
    fn names(&self) -> Result<Vec<String>> {
        if !self.named_state.is_empty() && self.model.len() != 1 {
            bail!("--named-state needs exactly one model");
        }
        let names = match self.name.len() {
            0 => self.model.iter().map(|model| last_part(model)).collect(),
            count if count == self.model.len() => self.name.clone(),
            _ => bail!("give one --name for each model, or none"),
        };
        for (index, name) in names.iter().enumerate() {
            if names[..index].contains(name) {
                bail!("two models are called {name:?}; give each a --name");
            }
        }
        Ok(names)
    }

    fn load_models(&self, mut names: Vec<String>, engine: &Engine) -> Result<Models> {
        match self.model.as_slice() {
            [] => Ok(Models::Several(Box::new(models_on_disk))),
            [source] => {
                let model = engine.load(source)?;
                let mut states = Vec::new();
                for (name, path) in &self.named_state {
                    let state =
                        State::load_tuned(&model, path).with_context(|| format!("the state {name}"))?;
                    states.push((name.clone(), state));
                }
                Ok(Models::One { name: names.remove(0), model, states })
            }
            sources => {
                let offer =
                    |(name, source): (String, &PathBuf)| Offer { name, source: source.clone(), bytes: 0 };
                let offers: Vec<_> = names.into_iter().zip(sources).map(offer).collect();
                // Downloads and failures happen now, and not in a request. The first model is loaded last,
                // so that it stays if they do not all fit.
                for Offer { name, source, .. } in offers.iter().rev() {
                    engine.offer(name, source);
                    if let Some(model) = engine.model(name)? {
                        model.tokenizer()?;
                    }
                }
                Ok(Models::Several(Box::new(move || offers.clone())))
            }
        }
    }
}

/// Each is opened by its path, since a name could start a download.
fn models_on_disk() -> Vec<Offer> {
    let stored = store::list().inspect_err(|error| warn!(%error, "cannot list the models on disk"));
    (stored.into_iter().flatten())
        .filter(|model| model.is_whole && model.quant.is_none())
        .map(|model| Offer { name: model.name, source: model.path, bytes: model.bytes })
        .collect()
}

/// Clients have no business knowing the folders above a model.
fn last_part(model: &Path) -> String {
    let name = std::path::absolute(model).ok().and_then(|path| Some(path.file_name()?.display().to_string()));
    name.unwrap_or_else(|| "redpoll".into())
}

impl ServerArgs {
    fn options(&self) -> Options {
        let mut options = Options::default();
        options.address = SocketAddr::new(self.host, self.port);
        options.api_key.clone_from(&self.api_key);
        options.allowed_origins.clone_from(&self.allow_origin);
        options.allowed_hosts.clone_from(&self.allow_host);
        options.max_batch = self.parallel;
        options.max_queue = self.max_queue;
        options.max_body_bytes = usize::from(self.max_body) << 20;
        options.client_timeout = Duration::from_secs(self.client_timeout);
        options
    }
}

fn parse_log_format(text: &str) -> Result<LogFormat, &'static str> {
    match text {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("expected text or json"),
    }
}

fn parse_host(text: &str) -> Result<IpAddr, &'static str> {
    if text == "localhost" {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    text.parse().map_err(|_| "expected an IP address, such as 127.0.0.1, 0.0.0.0 or ::1")
}

fn parse_state(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    parts
        .map(|(name, path)| (name.into(), path.into()))
        .ok_or("expected a name and a file, such as poet=poet.pth")
}
