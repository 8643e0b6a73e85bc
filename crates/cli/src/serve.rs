//! `redpoll serve`.

use std::{
    env,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::value_parser;
use redpoll::{Scheduler, State};
use redpoll_server::{Options, Server, Signals};

use crate::{cache::CacheArgs, model::ModelArgs, output::note, text::TokenizerArg};

/// Unlike an argument, a variable is hidden from the machine's other users.
const KEY_VARIABLE: &str = "REDPOLL_API_KEY";

/// Serve a model to OpenAI clients, and a chat page
#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArg,
    /// Offer the tuned RWKV state in this file to requests that name it; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_state)]
    named_state: Vec<(String, PathBuf)>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    cache: CacheArgs,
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
    /// What clients are told that the model is called [default: the last part of MODEL]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Require this bearer token [default: $REDPOLL_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Let pages of this origin, or with `*` of any, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Also answer to this host name, on loopback with no key; may be repeated
    #[arg(long, value_name = "NAME")]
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
    /// Write no line for each reply
    #[arg(long)]
    quiet: bool,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let mut options = self.server.options(&self.model.model);
        // Loading can take minutes.
        options.check()?;
        let model = self.tokenizer.load(&self.model)?.model;
        for (name, path) in self.named_state {
            let state = State::load_tuned(&model, path).with_context(|| format!("the state {name}"))?;
            options.states.push((name, state));
        }
        let is_open = options.is_exposed() && options.api_key.is_none();
        let (cache, threads, mut signals) = (self.cache, self.model.threads, Signals::catch()?);
        let server = Server::start(move || Scheduler::new(&model, threads).cache(&cache.options()), options)?;
        if is_open {
            note(
                "warning: anyone who can reach this machine can use the model; set --api-key or REDPOLL_API_KEY",
            );
        }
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
}

impl ServerArgs {
    fn options(self, model: &Path) -> Options {
        let mut options = Options::default();
        options.address = SocketAddr::new(self.host, self.port);
        // Clients have no business knowing the folders above it.
        let last_part =
            std::path::absolute(model).ok().and_then(|path| Some(path.file_name()?.display().to_string()));
        options.model_name = self.name.or(last_part).unwrap_or(options.model_name);
        options.api_key = self.api_key.or_else(|| Some(env::var_os(KEY_VARIABLE)?.display().to_string()));
        options.allowed_origins = self.allow_origin;
        options.allowed_hosts = self.allow_host;
        options.max_batch = self.parallel;
        options.max_queue = self.max_queue;
        options.max_body_bytes = usize::from(self.max_body) << 20;
        options.client_timeout = Duration::from_secs(self.client_timeout);
        options.log = !self.quiet;
        options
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
