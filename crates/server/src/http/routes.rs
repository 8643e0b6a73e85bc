//! Which handler has which path. No path leads to a file: the page is in the binary.

use std::sync::{Arc, atomic::Ordering};

use axum::{
    Json, Router,
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};

use super::guard;
use crate::{
    api::{self, Chat, Completions},
    app::App,
    error::{ApiError, Result},
    metrics,
};

/// The page gets only its own files, and Trusted Types keep any script from turning text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(api::generate::<Chat>))
        .route("/v1/completions", post(api::generate::<Completions>))
        .route("/v1/embeddings", post(api::embed))
        .route("/v1/models", get(api::list_models))
        .route("/v1/models/{*name}", get(api::describe_model))
        .route("/metrics", get(metrics))
        .route_layer(from_fn_with_state(app.clone(), guard::check_key))
        .route("/health", get(health))
        .merge(crate::page::routes())
        .fallback(async || {
            let message = "there is no such route; OpenAI's clients need a base URL that ends in /v1";
            ApiError::new(StatusCode::NOT_FOUND, "unknown_route", message)
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "wrong_method",
                "the route does not take this method",
            )
        })
        .layer(from_fn_with_state(app.clone(), guard::check_site))
        .layer(from_fn_with_state(app.clone(), finish))
        .with_state(app)
}

/// Counts a response, and gives it the headers that all have.
async fn finish(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    // The pattern and never the path, which is the client's text.
    let route = request.extensions().get().map_or("other", MatchedPath::as_str).to_owned();
    let mut response = next.run(request).await;
    let status = response.status();
    if !status.is_success() {
        app.log.line(format_args!("{status} on the route {route}"));
    }
    app.metrics.responses.get_or_create(&[("route", route), ("status", status.as_str().into())]).inc();
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let unavailable =
        |message: String| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message);
    if app.metrics.is_down.load(Ordering::Relaxed) {
        return Err(unavailable("the scheduler failed, and cannot be restarted".into()));
    }
    redpoll::internal::check_gpu(&app.model).map_err(|error| unavailable(error.to_string()))?;
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], app.metrics.text())
}
