//! Failures. Each dialect gives them its own shape.

use std::fmt::Display;

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use redpoll::ErrorKind;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// The most characters of a client's text, or of a message that may quote it, in an error.
const MAX_PARAM_CHARS: usize = 100;
const MAX_PROBLEM_CHARS: usize = 380;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The path of the field at fault, such as `messages[0].role`.
    pub param: Option<String>,
    /// What the log says. Unlike the message it has no text of the client's, and it may name files.
    pub cause: String,
}

impl ApiError {
    /// `message` must quote nothing of the client's.
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, code, cause: message.clone(), message, param: None }
    }

    /// `param` must start with a name that the server knows.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        let cause = format!("the field `{}`", param.split(['.', '[']).next().unwrap_or_default());
        let param = shortened(param, MAX_PARAM_CHARS);
        let message = format!("`{param}`: {}", shortened(&problem.to_string(), MAX_PROBLEM_CHARS));
        Self { status: StatusCode::BAD_REQUEST, code: "invalid_value", message, param: Some(param), cause }
    }

    pub fn missing(param: &str) -> Self {
        Self::invalid(param, "is required").with_code("missing_field")
    }

    pub fn unsupported(param: &str, problem: impl Display) -> Self {
        Self::invalid(param, problem).with_code("unsupported_parameter")
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    pub fn with_cause(self, cause: impl Display) -> Self {
        Self { cause: cause.to_string(), ..self }
    }

    /// The work for a request panicked.
    pub fn lost() -> Self {
        let message = "the server failed while it worked on this request";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// The library's error, which blames the field `param` if the request is at fault.
    pub fn about(param: &str, error: redpoll::Error) -> Self {
        match error.kind() {
            ErrorKind::ContextFull => {
                Self::invalid(param, &error).with_code("context_length_exceeded").with_cause(error)
            }
            ErrorKind::InvalidArgument | ErrorKind::Unsupported => Self::invalid(param, error),
            _ => error.into(),
        }
    }

    pub fn log(&self, request: &str, route: &str) {
        let (status, code, cause) = (self.status.as_u16(), self.code, self.cause.as_str());
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(request, route, status, code, cause, "failed");
        } else {
            tracing::info!(request, route, status, code, cause, "refused");
        }
    }
}

/// An error of the library that is no field's fault.
impl From<redpoll::Error> for ApiError {
    fn from(error: redpoll::Error) -> Self {
        let (status, code) = match error.kind() {
            ErrorKind::OutOfMemory if error.is_transient() => (StatusCode::TOO_MANY_REQUESTS, "memory_full"),
            ErrorKind::OutOfMemory => (StatusCode::BAD_REQUEST, "memory_limit"),
            ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "model_error"),
        };
        Self::new(status, code, error)
    }
}

/// The response has no body yet. It carries the error out to the router, which knows the route's dialect.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        let headers = response.headers_mut();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response.extensions_mut().insert(self);
        response
    }
}

fn shortened(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
