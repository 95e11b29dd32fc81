//! A response's body. The replica counts as busy, and the request is timed, until it has been sent.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use gleaner_policy::fleet::balance::Outcome;
use hyper::{
    Response, StatusCode,
    body::{Body, Bytes, Frame, Incoming, SizeHint},
};

use crate::{
    pool::{ActiveRequest, Attempt},
    refusal::{GRPC_STATUS, GRPC_UNAVAILABLE},
};

pub struct Reply {
    pub content: Content,
    pub _request: ActiveRequest,
}

pub enum Content {
    Own(Option<Bytes>),
    Relayed(Relay),
}

pub struct Relay {
    body: Incoming,
    pub attempt: Attempt,
    /// The attempt has this outcome if the body arrives whole.
    outcome: Outcome,
    has_ended: bool,
}

impl Relay {
    pub fn of(response: Response<Incoming>, attempt: Attempt) -> Response<Self> {
        let outcome = match status_of(&response) {
            StatusCode::SERVICE_UNAVAILABLE => Outcome::Refused,
            status if status.is_success() => Outcome::Answered,
            status if status.is_server_error() => Outcome::Failed,
            _ => Outcome::Declined,
        };
        response.map(|body| Self { body, attempt, outcome, has_ended: false })
    }

    pub fn is_refusal(&self) -> bool {
        self.outcome == Outcome::Refused
    }
}

/// Returns a response's status, mapping gRPC codes to HTTP's. A gRPC call that fails at once has its
/// code among its headers.
pub fn status_of<B>(response: &Response<B>) -> StatusCode {
    match response.headers().get(GRPC_STATUS).map(|code| code.to_str().unwrap_or_default()) {
        None | Some("0") => response.status(),
        Some(GRPC_UNAVAILABLE) => StatusCode::SERVICE_UNAVAILABLE,
        Some("2" | "4" | "13" | "15") => StatusCode::INTERNAL_SERVER_ERROR,
        Some(_) => StatusCode::BAD_REQUEST,
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let has_ended = self.has_ended || self.body.is_end_stream();
        self.attempt.outcome = if has_ended || self.is_refusal() { self.outcome } else { Outcome::Declined };
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Poll::Ready(match &mut self.content {
            Content::Own(bytes) => bytes.take().map(|bytes| Ok(Frame::data(bytes))),
            Content::Relayed(relay) => {
                let frame = ready!(Pin::new(&mut relay.body).poll_frame(context));
                relay.has_ended = frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
                frame
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Own(bytes) => bytes.is_none(),
            Content::Relayed(relay) => relay.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Own(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64)),
            Content::Relayed(relay) => relay.body.size_hint(),
        }
    }
}
