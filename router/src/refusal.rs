//! The router's own answers.

use hyper::{Response, StatusCode, body::Bytes, header};

use crate::grpc;

pub const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the request's body is over the limit of {MAX_BODY_BYTES} bytes")]
    TooLarge,
    #[error("the request's body was cut short")]
    Truncated,
    #[error("the router holds too many requests")]
    Full,
    #[error("no replica is available")]
    NoReplica,
    #[error("the replica closed the connection without answering, and the request cannot be sent again")]
    NoAnswer,
    #[error("the replica that holds this sequence cannot be reached, so start the sequence again")]
    SequenceLost,
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Truncated => StatusCode::BAD_REQUEST,
            Self::NoAnswer | Self::SequenceLost => StatusCode::BAD_GATEWAY,
            Self::Full | Self::NoReplica => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    pub fn response(&self, is_grpc: bool, is_http2: bool) -> Response<Option<Bytes>> {
        let mut response = Response::builder();
        if self.status() == StatusCode::SERVICE_UNAVAILABLE {
            response = response.header(header::RETRY_AFTER, "1");
        }
        // Refused clients' connections would otherwise use up the room that is kept for telling others.
        if matches!(self, Self::Full) && !is_http2 {
            response = response.header(header::CONNECTION, "close");
        }
        let response = if is_grpc {
            let response = response.header(grpc::STATUS, grpc::UNAVAILABLE).header("grpc-message", self.to_string());
            response.header(header::CONTENT_TYPE, "application/grpc").body(None)
        } else {
            let body = serde_json::json!({"error": self.to_string()}).to_string();
            response.status(self.status()).header(header::CONTENT_TYPE, "application/json").body(Some(body.into()))
        };
        response.expect("the headers are constants")
    }
}
