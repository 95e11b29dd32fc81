//! What the protocols share: reading a body, and refusing a request.

use std::time::Duration;

use axum::{
    Json,
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use serde::de::IgnoredAny;
use serde_json::{Value, json, value::RawValue};

use super::{App, MAX_BODY_BYTES, check_count, room::Room};
use crate::failure::{Failure, Result, require};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// A body is in memory this many times over while it is parsed and decoded.
const BODY_COPIES: usize = 3;

/// Returns a request's body, and the room that it has taken. Memory is taken as bytes arrive, so a client that only
/// promises them holds none.
pub(super) async fn read_body(service: &App, request: Request) -> Result<(Bytes, Room)> {
    let (mut head, mut body) = request.into_parts();
    let room: Room = head.extensions.remove().unwrap_or_default();
    let too_large = || Failure::TooLarge(format!("the request's body is over the limit of {MAX_BODY_BYTES} bytes"));
    let read = async {
        let memory = &service.engine()?.model.memory;
        let coding = head.headers.get(header::CONTENT_ENCODING);
        require!(coding.is_none_or(|coding| coding == "identity"), "compressed requests are not supported");
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let mut content = Vec::new();
        while let Some(frame) = body.frame().await {
            let data = frame
                .map_err(|_| Failure::bad_input("the request's body was cut short"))?
                .into_data()
                .unwrap_or_default();
            if content.len() + data.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            room.resize(memory, BODY_COPIES * (content.len() + data.len()))?;
            content.extend_from_slice(&data);
        }
        Ok(content.into())
    };
    let stalled = || Failure::bad_input(format!("the request's body did not arrive within {BODY_TIMEOUT:?}"));
    let content = tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| stalled())?;
    if content.is_err() {
        tokio::spawn(tokio::time::timeout(BODY_TIMEOUT, discard(body)));
    }
    Ok((content?, room))
}

/// Reads the rest of a refused body. Most clients send all of it first, and would see a reset in place of the refusal.
async fn discard(mut body: Body) {
    while let Some(Ok(_)) = body.frame().await {}
}

pub(super) fn parse_json<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| match error.classify() {
        serde_json::error::Category::Eof => Failure::bad_input(format!("the request's JSON is cut short: {error}")),
        _ => Failure::bad_input(format!("the request's JSON is not valid: {}", explain(&error))),
    })
}

/// Words an error of the JSON parser, which speaks only of a hex escape where a character has been cut in half.
pub(super) fn explain(error: &serde_json::Error) -> String {
    let said = format!("{:.300}", error.to_string());
    if error.is_syntax() && said.contains("hex escape") {
        return "a string has half of a UTF-16 surrogate pair, and so is not valid Unicode".into();
    }
    said
}

/// Returns the elements of a list of items, or `None` if the JSON is not a list.
pub(super) fn elements(json: &RawValue) -> Result<Option<Vec<&RawValue>>> {
    // They are counted first, since millions of empty ones take far more memory than their JSON.
    let Ok(counted) = serde_json::from_str::<Vec<IgnoredAny>>(json.get()) else { return Ok(None) };
    check_count(counted.len())?;
    parse_json(json.get().as_bytes()).map(Some)
}

pub(super) fn parse_text(json: &RawValue) -> Result<String> {
    require!(json.get().starts_with('"'), "{:.40} is not a string", json.get());
    serde_json::from_str(json.get()).map_err(|error| Failure::BadInput(explain(&error)))
}

/// Builds the error response for a failure. `body` is the protocol's own form of the message.
pub(super) fn refusal(failure: &Failure, body: Value) -> Response {
    let status = match failure {
        Failure::BadInput(_) => StatusCode::BAD_REQUEST,
        Failure::TooLarge(_) | Failure::OverCap(_) => StatusCode::PAYLOAD_TOO_LARGE,
        Failure::NotFound(_) => StatusCode::NOT_FOUND,
        Failure::Overloaded { .. } | Failure::Full(_) | Failure::Loading => StatusCode::SERVICE_UNAVAILABLE,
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
