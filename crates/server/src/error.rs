//! Failures, in OpenAI's shape.

use std::fmt::Display;

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use redpoll::ErrorKind;
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    /// The path of the field at fault, such as `messages[0].role`.
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), param: None }
    }

    pub fn invalid(param: &str, problem: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("`{param}`: {problem}"));
        Self { param: Some(param.into()), ..error }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    /// The work for a request panicked, and dropped its channel.
    pub fn lost() -> Self {
        let message = "the server failed while it worked on this request";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// The library's verdict on a request whose prompt is in the field `prompt`.
    pub fn refused(error: &redpoll::Error, prompt: &str) -> Self {
        let param = match error.field() {
            None | Some("prompt" | "messages") => prompt,
            Some("guidance") => "cfg_scale",
            Some("initial_state") => "state",
            Some("json_schema") => "response_format",
            Some("prompt_logprobs") => "logprobs",
            Some("stop_token") => "stop_token_ids",
            Some(field) => field,
        };
        match error.kind() {
            ErrorKind::ContextFull => Self::invalid(param, error).with_code("context_length_exceeded"),
            _ => Self::invalid(param, error),
        }
    }

    /// The failure of a request that had started to run.
    pub fn failed(error: &redpoll::Error, prompt: &str) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::ContextFull => Self::refused(error, prompt),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_error", error),
        }
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.json())).into_response();
        let extra = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(extra.0, HeaderValue::from_static(extra.1));
        response
    }
}
