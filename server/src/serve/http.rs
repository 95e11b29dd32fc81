//! What the protocols share: reading a body, and refusing a request.

use std::time::Duration;

use axum::{
    Json,
    body::{Body, Bytes, HttpBody},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;

use super::{App, MAX_BODY_BYTES};
use crate::failure::{Failure, Result};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns a request's body and a permit for its buffer space, which must be held until the request is answered. Space
/// is taken as bytes arrive, so a client that only promises them holds none.
pub(super) async fn read_body(service: &App, mut body: Body) -> Result<(Bytes, SemaphorePermit<'_>)> {
    let too_large = || Failure::TooLarge(format!("the request's body is over the limit of {MAX_BODY_BYTES} bytes"));
    let reserve = |bytes: usize| {
        service.buffer.try_acquire_many(bytes as u32).map_err(|_| Failure::Overloaded { retry_after: Duration::ZERO })
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let read = async {
        let mut content = Vec::new();
        let mut room = reserve(0)?;
        while let Some(frame) = body.frame().await {
            let data = frame
                .map_err(|_| Failure::bad_input("the request's body was cut short"))?
                .into_data()
                .unwrap_or_default();
            if content.len() + data.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            room.merge(reserve(data.len())?);
            content.extend_from_slice(&data);
        }
        Ok((content.into(), room))
    };
    let stalled = || Failure::bad_input(format!("the request's body did not arrive within {BODY_TIMEOUT:?}"));
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| stalled())?
}

pub(super) fn parse_json<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| match error.classify() {
        serde_json::error::Category::Eof => Failure::bad_input(format!("the request's JSON is cut short: {error}")),
        _ => Failure::bad_input(format!("the request's JSON is not valid: {:.300}", error.to_string())),
    })
}

/// Builds the error response for a failure. `body` is the protocol's own form of the message.
pub(super) fn refusal(failure: &Failure, body: Value) -> Response {
    let status = match failure {
        Failure::BadInput(_) => StatusCode::BAD_REQUEST,
        Failure::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        Failure::NotFound(_) => StatusCode::NOT_FOUND,
        Failure::Overloaded { .. } | Failure::Loading => StatusCode::SERVICE_UNAVAILABLE,
        Failure::Internal(cause) => {
            tracing::error!(cause, "a request failed");
            StatusCode::INTERNAL_SERVER_ERROR
        }
    };
    (status, failure.retry_after().map(|seconds| [(header::RETRY_AFTER, seconds)]), Json(body)).into_response()
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        refusal(&self, json!({"error": self.to_string()}))
    }
}
