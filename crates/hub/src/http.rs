//! The hub's protocol. Redirects are followed here, so that this code decides who sees the token.

use std::{
    cell::{Cell, RefCell},
    io::Read,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use serde_json::Value;
use ureq::{
    Agent, Body,
    http::{Method, Request, Response, Uri},
    tls::{RootCerts, TlsConfig},
};
use url::Url;

use crate::{
    Error, Hub, Progress, Result, Source, Stage,
    names::{is_commit, is_hash, url_segment},
};

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// How often in a row something that made no progress is tried again.
const RETRIES: u32 = 3;
/// The longest pause that a server may ask for. The hub counts requests over five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(300);

pub struct Client<'a> {
    hub: &'a Hub,
    agent: Agent,
    /// The hub's token, until the hub refuses it.
    token: Cell<Option<&'a str>>,
    progress: RefCell<&'a mut dyn FnMut(Progress<'_>)>,
}

/// A file as the hub describes it.
pub struct RemoteFile {
    /// Its name in the repository.
    pub name: String,
    /// `OWNER/REPO/FILE`, for messages.
    pub what: String,
    pub commit: String,
    /// SHA-256 of a large file, or git's SHA-1 of a small one.
    pub hash: String,
    pub size: u64,
    route: String,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, progress: &'a mut dyn FnMut(Progress<'_>)) -> Self {
        #[allow(
            deprecated,
            reason = "`ring` lacks post-quantum key exchange, but builds far faster than aws-lc"
        )]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .user_agent(concat!("redpoll/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(hub.timeout))
            .timeout_connect(Some(hub.timeout))
            .timeout_per_read(Some(hub.timeout))
            .timeout_per_write(Some(hub.timeout));
        Self {
            hub,
            agent: config.build().new_agent(),
            token: Cell::new(hub.token.as_deref()),
            progress: RefCell::new(progress),
        }
    }

    pub fn report(&self, progress: Progress<'_>) {
        self.progress.borrow_mut()(progress);
    }

    /// Repeats `attempt` after network failures. It sets its argument when it got further than before.
    pub fn retrying<T>(&self, mut attempt: impl FnMut(&mut bool) -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut advanced = false;
            match attempt(&mut advanced) {
                Err(Error::Network { what, retry_after, .. })
                    if (advanced || failures < RETRIES)
                        && retry_after.is_none_or(|pause| pause <= MAX_PAUSE) =>
                {
                    failures = if advanced { 0 } else { failures };
                    if let Some(pause) = retry_after {
                        self.report(Progress {
                            file: &what,
                            stage: Stage::Paused,
                            done: 0,
                            total: pause.as_secs(),
                        });
                    }
                    thread::sleep(retry_after.unwrap_or_default() + self.hub.retry_delay * (1 << failures));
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
        Ok(RemoteFile { route: route(&commit), name: file.into(), what, commit, hash, size })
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
        let address = Url::parse(&format!("{}/{route}", self.hub.endpoint.trim_end_matches('/')));
        let mut url = (address.ok().filter(|url| matches!(url.scheme(), "http" | "https")))
            .ok_or_else(|| Error::bad_reply(what, "HF_ENDPOINT is not an http:// or https:// address"))?;
        let mut token = self.token.get();
        for _ in 0..=MAX_REDIRECTS {
            let mut response = self.request(what, &method, &url, offset, token)?;
            // The hub refuses an expired token even for a public model.
            if response.status() == 401 && token.take().is_some() {
                self.token.set(None);
                response = self.request(what, &method, &url, offset, None)?;
            }

            let follows = follow(&response);
            let refusal =
                format!("{}: HTTP {}", url.host_str().unwrap_or_default(), response.status().as_u16());
            match response.status().as_u16() {
                301..=303 | 307 | 308 if follows => {}
                200..=399 => return Ok(response),
                416 if offset > 0 => return Ok(response),
                status @ (401 | 403) => return Err(Error::Denied { what: what.into(), status }),
                404 => return Err(Error::NotFound(what.into())),
                408 | 429 | 500.. => {
                    let retry_after = retry_after(&response);
                    let advice = retry_after.map(|pause| format!("; try again in {} s", pause.as_secs()));
                    let reason = refusal + &advice.unwrap_or_default();
                    return Err(Error::Network { what: what.into(), reason, retry_after });
                }
                _ => return Err(Error::bad_reply(what, refusal)),
            }
            let next =
                header(&response, "location").and_then(|location| redirect(&url, location)).ok_or_else(
                    || Error::bad_reply(what, "the server redirects to an invalid or unencrypted address"),
                )?;
            token = token.filter(|_| next.origin() == url.origin());
            url = next;
        }
        Err(Error::bad_reply(what, "too many redirects"))
    }

    fn request(
        &self,
        what: &str,
        method: &Method,
        url: &Url,
        offset: u64,
        token: Option<&str>,
    ) -> Result<Response<Body>> {
        let uri: Uri =
            url.as_str().parse().map_err(|_| Error::bad_reply(what, "the address is not valid"))?;
        let proxy = self.hub.proxies.choose(&uri).map_err(|reason| Error::network(what, reason))?;
        let mut request = Request::builder().method(method).uri(uri).header("accept-encoding", "identity");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let request =
            request.body(()).map_err(|_| Error::bad_reply(what, "HF_TOKEN holds a control character"))?;
        let response = self.agent.run(self.agent.configure_request(request).proxy(proxy).build());
        response
            .map_err(|error| Error::network(what, format!("{}: {error}", url.host_str().unwrap_or_default())))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The pause that `Retry-After` asks for in seconds or by a date, or that the hub's `RateLimit` gives as `t`.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let rate_limit = header(response, "ratelimit").filter(|_| response.status() == 429);
    let until_reset = || rate_limit?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let value = header(response, "retry-after").or_else(until_reset)?;
    let by_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(by_date)
}

/// Resolves a `Location`. A redirect may not give up encryption.
fn redirect(from: &Url, location: &str) -> Option<Url> {
    from.join(location).ok().filter(|to| to.scheme() == "https" || to.scheme() == from.scheme())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_keep_encryption() {
        let from = Url::parse("https://hub.invalid/a/b?c").unwrap();
        let resolved = |location| redirect(&from, location).map(|url| url.to_string());
        assert_eq!(resolved("/x?u=http://y").unwrap(), "https://hub.invalid/x?u=http://y");
        assert_eq!(resolved("x").unwrap(), "https://hub.invalid/a/x");
        assert_eq!(resolved("../x y").unwrap(), "https://hub.invalid/x%20y");
        assert_eq!(resolved("?d").unwrap(), "https://hub.invalid/a/b?d");
        assert_eq!(resolved("//store.invalid/x").unwrap(), "https://store.invalid/x");
        assert_eq!(resolved("http://hub.invalid/x"), None);
        assert_eq!(resolved("ftp://hub.invalid/x"), None);
    }
}
