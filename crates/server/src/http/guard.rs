//! Who may call: host names, origins and the API key.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;

use crate::{
    Options,
    app::App,
    error::{ApiError, Result},
};

/// Names that nobody else's DNS can point here. Containers reach their host by the last two.
const LOCAL_NAMES: [&str; 3] = ["localhost", "host.docker.internal", "host.containers.internal"];

/// Keeps out other sites' pages. Leaving out the CORS headers would not do: a browser sends a simple
/// POST without asking, and hides only the answer.
pub async fn check_site(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    let (headers, options) = (request.headers(), &app.options);
    if !is_known_host(headers, options) {
        let message = "the server does not answer to this host name; start it with --allow-host or --api-key";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
    }
    let Some(origin) = headers.get(header::ORIGIN).filter(|origin| !is_own(origin, headers)).cloned() else {
        return Ok(next.run(request).await);
    };
    let is_allowed =
        |known: &String| known == "*" || known.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    if !options.allowed_origins.iter().any(is_allowed) {
        let message = "pages of this origin may not call the server; start it with --allow-origin";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
    }

    let mut response = if request.method() == Method::OPTIONS {
        let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let granted = asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]);
        let terms = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
            (header::ACCESS_CONTROL_MAX_AGE, "600"),
        ];
        (StatusCode::NO_CONTENT, granted, terms, ()).into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers
        .insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After, X-Request-Id"));
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    Ok(response)
}

/// A site can point its own name at 127.0.0.1, after which its pages have the server's origin. They
/// cannot know the key, though, and an exposed server has names that it cannot list.
fn is_known_host(headers: &HeaderMap, options: &Options) -> bool {
    let is_guarded = options.api_key.is_none() && !options.is_exposed();
    let Some(host) = headers.get(header::HOST).filter(|_| is_guarded) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let name = authority.host().to_ascii_lowercase();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || LOCAL_NAMES.contains(&name.as_str())
        || name.ends_with(".localhost")
        || options.allowed_hosts.iter().any(|known| known.eq_ignore_ascii_case(&name))
}

/// Behind a proxy that rewrites `Host`, only the browser can tell. No script can set that header.
fn is_own(origin: &HeaderValue, headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site == "same-origin";
    }
    let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    authority.zip(headers.get(header::HOST)).is_some_and(|((_, authority), host)| host == authority)
}

pub async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    if let Some(key) = &app.options.api_key
        && !given_keys(request.headers()).any(|given| given.trim().as_bytes().ct_eq(key.as_bytes()).into())
    {
        let message =
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
    }
    Ok(next.run(request).await)
}

/// Anthropic's clients may send both headers, with a placeholder in one.
fn given_keys(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let authorization = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, key)| key).into_iter().chain(text("x-api-key"))
}
