//! What the person who starts a server decides.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use redpoll::GenerateOptions;

use crate::Error;

/// Settings for [`Server::start`](crate::Server::start).
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Where to listen: 127.0.0.1:8000 by default. Port 0 takes a free one.
    pub address: SocketAddr,
    /// The key that every route but the page and `/health` then needs.
    pub api_key: Option<String>,
    /// Origins, such as `https://example.com`, whose pages may call the server. `*` is all.
    pub allowed_origins: Vec<String>,
    /// Host names that a server on loopback with no key answers to, besides `localhost`.
    pub allowed_hosts: Vec<String>,
    /// The system message of a conversation that does not start with one.
    pub system: Option<String>,
    /// What a request's own options are put over.
    pub defaults: GenerateOptions,
    /// Choices that are generated at once.
    pub max_batch: usize,
    /// Choices that may wait besides those.
    pub max_queue: usize,
    /// The size of a request's body.
    pub max_body_bytes: usize,
    /// How long a client may take over its headers or its body, or leave a reply unread.
    pub client_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 8000).into(),
            api_key: None,
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            system: None,
            defaults: GenerateOptions::default(),
            max_batch: 16,
            max_queue: 256,
            max_body_bytes: 4 << 20,
            client_timeout: Duration::from_secs(30),
        }
    }
}

impl Options {
    /// Whether other machines may be able to connect.
    pub fn is_exposed(&self) -> bool {
        !self.address.ip().to_canonical().is_loopback()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.find_fault().map_err(Error::Options)
    }

    fn find_fault(&self) -> Result<(), String> {
        if !(1..=1024).contains(&self.max_batch) || self.max_queue > 65_536 {
            return Err("the batch must be from 1 to 1024, and the queue at most 65536".into());
        }
        if self.client_timeout.is_zero() || self.client_timeout > Duration::from_secs(86_400) {
            return Err("the clients' timeout must be more than zero, and at most a day".into());
        }
        // An empty key is likely an unset variable in a script, and must not open the server.
        let fits_header = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        if !self.api_key.iter().all(fits_header) {
            return Err("the API key must be ASCII without spaces, and not empty".into());
        }
        let is_origin = |text: &str| text.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
        if let Some(origin) = self.allowed_origins.iter().find(|text| *text != "*" && !is_origin(text)) {
            return Err(format!("{origin:?} is not an origin such as https://example.com, with no path"));
        }
        if let Some(host) = self.allowed_hosts.iter().find(|host| host.contains([':', '/'])) {
            return Err(format!("{host:?} is not a host name such as example.com, with no port"));
        }
        Ok(())
    }
}
