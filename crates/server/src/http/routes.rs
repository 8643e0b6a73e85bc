//! Which handler has which path. No path leads to a file: the page is in the binary.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::HttpBody,
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{any, get, post},
};
use serde_json::{Value, json};

use super::guard;
use crate::{
    api::{anthropic, count_tokens, generate, ollama, openai, rerank, responses, tokenize},
    app::App,
    error::{ApiError, Result},
    incoming::Ticket,
    metrics, page,
};

/// The page gets only its own files, and Trusted Types keep any script from turning text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn router(app: Arc<App>) -> Router {
    api_routes()
        .route("/metrics", get(metrics))
        .route_layer(from_fn_with_state(app.clone(), guard::check_key))
        .route("/health", get(health))
        .merge(page::routes())
        .fallback(async || {
            let message = "there is no such route; OpenAI's clients need a base URL that ends in /v1, \
                and Anthropic's and Ollama's one that does not";
            ApiError::new(StatusCode::NOT_FOUND, "unknown_route", message)
                .with_cause("there is no such route")
        })
        .method_not_allowed_fallback(async || {
            let message = "the route does not take this method";
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
        })
        .layer(from_fn_with_state(app.clone(), guard::check_site))
        .layer(from_fn_with_state(app.clone(), finish))
        .with_state(app)
}

fn api_routes() -> Router<Arc<App>> {
    let mut router = Router::new()
        .route("/v1/chat/completions", post(generate::<openai::Chat>))
        .route("/v1/completions", post(generate::<openai::Completions>))
        .route("/v1/embeddings", post(openai::embed))
        .route("/v1/models", get(openai::list_models))
        .route("/v1/models/{*name}", get(openai::describe_model))
        .route("/v1/responses", post(generate::<responses::Responses>))
        .route("/v1/responses/input_tokens", post(count_tokens::<responses::Responses>))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", post(generate::<anthropic::Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens::<anthropic::Messages>))
        .route("/api/chat", post(generate::<ollama::Chat>))
        .route("/api/generate", post(generate::<ollama::Generate>))
        .route("/api/embed", post(ollama::embed))
        .route("/api/embeddings", post(ollama::embed_one))
        .route("/api/tags", get(ollama::list_models))
        .route("/api/ps", get(ollama::list_loaded))
        .route("/api/show", post(ollama::show))
        .route("/api/version", get(ollama::version))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize));
    // Cohere's clients ask the second, and some of llama.cpp's and vLLM's the third.
    for path in ["/v1/rerank", "/v2/rerank", "/rerank"] {
        router = router.route(path, post(rerank));
    }
    for path in ["/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"] {
        router = router.route(path, any(ollama::refuse_change));
    }
    router
}

/// Gives a request its id. Then counts its response, writes an error in the route's dialect, and adds the
/// headers that all responses have.
async fn finish(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    // The pattern and never the path, which is the client's text.
    let route = request.extensions().get().map_or("other", MatchedPath::as_str);
    let ticket = Ticket::new(route);
    let write_error = error_writer(&request);
    let has_body = !request.body().is_end_stream();
    request.extensions_mut().insert(ticket.clone());

    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        // Whoever waits for the model to load asks many times a second.
        if error.code != "loading" {
            error.log(&ticket.id, &ticket.route);
        }
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.headers_mut().remove(header::CONTENT_LENGTH);
        // A body that was left unread ends the connection. A client that is not told would send its next
        // request there, and lose it.
        if has_body {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        *response.body_mut() = write_error(&error).to_string().into();
    }
    let labels = [("route", ticket.route), ("status", response.status().as_str().into())];
    app.metrics.responses.get_or_create(&labels).inc();

    let headers = response.headers_mut();
    if let Ok(id) = HeaderValue::try_from(ticket.id) {
        // OpenAI's clients read the first, and Anthropic's the second.
        headers.insert("x-request-id", id.clone());
        headers.insert("request-id", id);
    }
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn error_writer(request: &Request) -> fn(&ApiError) -> Value {
    let path = request.uri().path();
    if path.starts_with("/api/") {
        ollama::error_json
    } else if path.starts_with("/v1/messages") || request.headers().contains_key("anthropic-version") {
        anthropic::error_json
    } else {
        openai::error_json
    }
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.catalog()?;
    app.engine
        .check()
        .map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", error))?;
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], app.metrics.text(&app.engine.stats()))
}
