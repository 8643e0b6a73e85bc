//! A request's body, within the limits of size and time.

use std::{sync::Arc, time::Instant};

use axum::{
    body::HttpBody,
    extract::{FromRequest, Request},
    http::StatusCode,
};
use futures_util::StreamExt;
use serde_json::Value;

use super::fields::{Fields, shortened};
use crate::{
    app::App,
    error::{ApiError, Result},
};

/// Taken for JSON whatever its `Content-Type`, since `curl -d` calls everything a form.
pub struct Body {
    bytes: Vec<u8>,
    pub arrived: Instant,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (limit, patience) = (app.options.max_body_bytes, app.options.client_timeout);
        let check = |size: u64| {
            if size <= limit as u64 {
                return Ok(());
            }
            let message = format!("the body is larger than the limit of {limit} bytes");
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
        };
        check(request.body().size_hint().lower())?;
        let read = async {
            let (mut pieces, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
            while let Some(piece) = pieces.next().await {
                let piece = piece.map_err(|error| malformed(format!("the body cannot be read: {error}")))?;
                check((bytes.len() + piece.len()) as u64)?;
                bytes.extend_from_slice(&piece);
            }
            Ok(Self { bytes, arrived: Instant::now() })
        };
        tokio::time::timeout(patience, read).await.map_err(|_| {
            let message = format!("the body did not arrive within {patience:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
        })?
    }
}

impl Body {
    pub fn parse(self) -> Result<Fields> {
        let bytes = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        match serde_json::from_slice(bytes) {
            Ok(Value::Object(map)) => Ok(Fields::root(map)),
            Ok(_) => Err(malformed("the body must be a JSON object".into())),
            Err(error) => Err(match place_of_fault(bytes) {
                Some(path) => {
                    ApiError::invalid(&path, format!("not valid JSON: {error}")).with_code("invalid_json")
                }
                None => malformed(format!("the body is not valid JSON: {error}")),
            }),
        }
    }
}

/// Parses again, keeping track of the path, which would slow every sound request down.
fn place_of_fault(bytes: &[u8]) -> Option<String> {
    let parser = &mut serde_json::Deserializer::from_slice(bytes);
    let path = serde_path_to_error::deserialize::<_, Value>(parser).err()?.path().to_string();
    Some(shortened(path.trim_end_matches(['.', '?']))).filter(|path| !path.is_empty())
}

fn malformed(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}
