//! The hub's protocol. Redirects are followed here, so that this code decides who sees the token.

use std::{io::Read, sync::Arc, thread};

use serde_json::Value;
use ureq::{
    Agent, Body, Proxy,
    http::{Method, Request, Response, Uri},
    tls::{RootCerts, TlsConfig},
};

use crate::{
    Error, Hub, Result, Source,
    names::{is_commit, is_hash, url_segment},
};

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// How often in a row something that made no progress is tried again.
const RETRIES: u32 = 3;

pub struct Client<'a> {
    hub: &'a Hub,
    agent: Agent,
}

/// A file as the hub describes it.
pub struct RemoteFile {
    /// `OWNER/REPO/FILE`, for messages.
    pub what: String,
    pub commit: String,
    /// SHA-256 of a large file, or git's SHA-1 of a small one.
    pub hash: String,
    pub size: u64,
    route: String,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub) -> Self {
        #[allow(
            deprecated,
            reason = "`ring` lacks post-quantum key exchange, but builds far faster than aws-lc"
        )]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(hub.use_proxy_variables.then(Proxy::try_from_env).flatten())
            .user_agent(concat!("redpoll/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(hub.timeout))
            .timeout_connect(Some(hub.timeout))
            .timeout_per_read(Some(hub.timeout))
            .timeout_per_write(Some(hub.timeout));
        Self { hub, agent: config.build().new_agent() }
    }

    /// Repeats `attempt` after network failures. It sets its argument when it got further than before.
    pub fn retrying<T>(&self, mut attempt: impl FnMut(&mut bool) -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut advanced = false;
            match attempt(&mut advanced) {
                Err(Error::Network { .. }) if advanced || failures < RETRIES => {
                    failures = if advanced { 0 } else { failures };
                    thread::sleep(self.hub.retry_delay * (1 << failures));
                    failures += 1;
                }
                result => return result,
            }
        }
    }

    /// The commit that a revision names, and its files.
    pub fn list(&self, source: &Source) -> Result<(String, Vec<String>)> {
        let what = &source.to_string();
        let route = format!("api/models/{}/revision/{}", source.repo, url_segment(&source.revision));
        let body = self.retrying(|_| {
            let mut body = Vec::new();
            let response = self.send(what, Method::GET, &route, 0, |_| true)?;
            let read = response.into_body().into_reader().take(MAX_LISTING_BYTES).read_to_end(&mut body);
            read.map(|_| body).map_err(|error| Error::network(what, error))
        })?;
        let info: Value = serde_json::from_slice(&body).unwrap_or_default();
        let (commit, files) = (info["sha"].as_str().filter(|commit| is_commit(commit)))
            .zip(info["siblings"].as_array())
            .ok_or_else(|| Error::bad_reply(what, "the server's answer is not a commit and its files"))?;
        Ok((
            commit.into(),
            files.iter().filter_map(|file| file["rfilename"].as_str()).map(String::from).collect(),
        ))
    }

    pub fn describe(&self, repo: &str, revision: &str, file: &str) -> Result<RemoteFile> {
        let what = format!("{repo}/{file}");
        let path = file.split('/').map(url_segment).collect::<Vec<_>>().join("/");
        let route = |revision| format!("{repo}/resolve/{}/{path}", url_segment(revision));
        // A large file is described by the hub's redirect, not by the storage that it points to.
        let (mut commit, mut linked_hash) = (is_commit(revision).then(|| revision.to_owned()), None);
        let last = self.retrying(|_| {
            self.send(&what, Method::HEAD, &route(revision), 0, |response| {
                commit = commit.take().or(header(response, "x-repo-commit").map(String::from));
                linked_hash = linked_hash.take().or(header(response, "x-linked-etag").map(String::from));
                header(response, "x-linked-size").is_none()
            })
        })?;

        let lacks = |item| Error::bad_reply(&what, format!("the server gave no valid {item}"));
        let commit = commit.filter(|commit| is_commit(commit)).ok_or_else(|| lacks("commit"))?;
        let hash = (linked_hash.as_deref().or(header(&last, "etag")))
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|hash| is_hash(hash))
            .ok_or_else(|| lacks("checksum"))?;
        let size = (header(&last, "x-linked-size").or(header(&last, "content-length")))
            .and_then(|size| size.parse().ok())
            .ok_or_else(|| lacks("size"))?;
        Ok(RemoteFile { route: route(&commit), what, commit, hash, size })
    }

    /// Asks for the file from `offset` on. Returns the offset that the server chose, and the bytes.
    pub fn open(&self, file: &RemoteFile, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let mut response = self.send(&file.what, Method::GET, &file.route, offset, |_| true)?;
        let start = |response: &Response<Body>| match response.status().as_u16() {
            200 => Some(0),
            206 => header(response, "content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok(),
            _ => None,
        };
        if start(&response).is_none_or(|start| start > offset) {
            response = self.send(&file.what, Method::GET, &file.route, 0, |_| true)?;
        }
        let start = start(&response).filter(|&start| start <= offset);
        let start = start.ok_or_else(|| Error::bad_reply(&file.what, "the server sent the wrong range"))?;
        Ok((start, response.into_body().into_reader()))
    }

    /// Shows `follow` each response, and follows a redirect if it agrees.
    fn send(
        &self,
        what: &str,
        method: Method,
        route: &str,
        offset: u64,
        mut follow: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        let mut url = web_address(&format!("{}/{route}", self.hub.endpoint.trim_end_matches('/')))
            .ok_or_else(|| Error::bad_reply(what, "HF_ENDPOINT is not an http:// or https:// address"))?;
        let mut token = self.hub.token.as_deref();
        for _ in 0..=MAX_REDIRECTS {
            let mut request =
                Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let request =
                request.body(()).map_err(|_| Error::bad_reply(what, "HF_TOKEN holds a control character"))?;
            let host = url.host().unwrap_or_default();
            let response =
                self.agent.run(request).map_err(|error| Error::network(what, format!("{host}: {error}")))?;

            let follows = follow(&response);
            match response.status().as_u16() {
                301..=303 | 307 | 308 if follows => {}
                200..=399 => return Ok(response),
                416 if offset > 0 => return Ok(response),
                status @ (401 | 403) => return Err(Error::Denied { what: what.into(), status }),
                404 => return Err(Error::NotFound(what.into())),
                status @ (408 | 429 | 500..) => {
                    return Err(Error::network(what, format!("{host}: HTTP {status}")));
                }
                status => return Err(Error::bad_reply(what, format!("{host}: HTTP {status}"))),
            }
            let next =
                header(&response, "location").and_then(|location| redirect(&url, location)).ok_or_else(
                    || Error::bad_reply(what, "the server redirects to an invalid or unencrypted address"),
                )?;
            token = token.filter(|_| next.scheme() == url.scheme() && next.authority() == url.authority());
            url = next;
        }
        Err(Error::bad_reply(what, "too many redirects"))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn web_address(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
}

/// Resolves a `Location`. A redirect may not give up encryption.
fn redirect(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    let is_absolute = location.split(['/', '?']).next()?.contains(':');
    let absolute = match location.as_bytes() {
        _ if is_absolute => location.into(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/')?.0),
    };
    web_address(&absolute).filter(|to| scheme == "http" || to.scheme_str() == Some("https"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_keep_encryption() {
        let from = web_address("https://hub.invalid/a/b?c").unwrap();
        let resolved = |location| redirect(&from, location).map(|url| url.to_string());
        assert_eq!(resolved("/x?u=http://y").unwrap(), "https://hub.invalid/x?u=http://y");
        assert_eq!(resolved("x").unwrap(), "https://hub.invalid/a/x");
        assert_eq!(resolved("//store.invalid/x").unwrap(), "https://store.invalid/x");
        assert_eq!(resolved("http://hub.invalid/x"), None);
        assert_eq!(resolved("ftp://hub.invalid/x"), None);
    }
}
