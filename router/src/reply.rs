//! A response's body. The replica counts as busy, and the request is timed, until it has been sent.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use gleaner_policy::fleet::balance::{Outcome, Work};
use hyper::{
    Response, StatusCode, Version,
    body::{Body, Bytes, Frame, Incoming, SizeHint},
};

use crate::{activity::Presence, attempt::Attempt, grpc, memory::Share, request::ActiveRequest, tokens::Tokens};

pub struct Reply {
    pub content: Content,
    pub request: ActiveRequest,
    pub presence: Presence,
    pub _share: Option<Share>,
}

pub enum Content {
    Own(Option<Bytes>),
    Relayed(Box<Relay>),
}

pub struct Relay {
    body: Incoming,
    pub attempt: Attempt,
    /// The attempt has this outcome if the body arrives whole.
    outcome: Outcome,
    has_ended: bool,
    tokens: Option<Tokens>,
    /// The server has been handed a frame and has not yet asked for the next, which it does once the client reads.
    is_paused: bool,
    /// On a stream of inferences, the latest data came at this time on the attempt's clock.
    last_data: Option<Duration>,
}

impl Relay {
    pub fn of(response: Response<Incoming>, attempt: Attempt) -> Response<Box<Self>> {
        let outcome = outcome_of(status_of(&response));
        let tokens = match attempt.work {
            _ if outcome != Outcome::Answered => None,
            Work::Generation { .. } if response.version() == Version::HTTP_2 => Some(Tokens::of_messages()),
            Work::Generation { .. } | Work::Plain => Tokens::of_events(response.headers()),
            Work::Trivial => None,
        };
        response.map(|body| {
            let mut relay =
                Self { body, attempt, outcome, has_ended: false, tokens, is_paused: false, last_data: None };
            relay.set_paused(relay.tokens.is_some());
            relay.into()
        })
    }

    pub fn is_refusal(&self) -> bool {
        self.outcome == Outcome::Refused
    }

    fn set_paused(&mut self, is_paused: bool) {
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.attempt.set_paused(is_paused);
        }
    }

    fn pass(&mut self, frame: &Frame<Bytes>, request: &mut ActiveRequest) {
        let Some(data) = frame.data_ref() else {
            self.has_ended = true;
            if let Some(status) = frame.trailers_ref().and_then(grpc::error) {
                request.status = status;
                self.outcome = outcome_of(status);
            }
            return;
        };
        if request.call.as_ref().is_some_and(|call| call.is_inference_stream()) {
            self.last_data = Some(self.attempt.elapsed());
        }
        match &mut self.tokens {
            Some(tokens) if !request.is_session() => {
                let timing = tokens.read(data, self.attempt.elapsed());
                self.has_ended = tokens.is_done();
                self.attempt.record(&timing);
                request.record(&timing, &self.attempt);
            }
            _ => self.attempt.first_bytes(),
        }
        self.set_paused(!self.body.is_end_stream());
    }

    /// Hands the request's figures to the attempt, and the attempt's to the request, before each is recorded.
    fn settle(&mut self, request: &mut ActiveRequest) {
        request.excused = self.attempt.paused();
        if let Some(last_data) = self.last_data {
            request.excused += self.attempt.elapsed().saturating_sub(last_data);
        }
        self.attempt.ended_at = self.last_data;
        self.attempt.inferences = request.call.as_ref().map_or(1, |call| call.requests());
        self.attempt.is_session = request.is_session();
    }
}

/// Returns a response's status. A gRPC call that fails at once has its code among its headers.
pub fn status_of<B>(response: &Response<B>) -> StatusCode {
    grpc::error(response.headers()).unwrap_or(response.status())
}

fn outcome_of(status: StatusCode) -> Outcome {
    match status {
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => Outcome::Refused,
        status if status.is_success() => Outcome::Answered,
        status if status.is_server_error() => Outcome::Failed,
        _ => Outcome::Declined,
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let has_ended = self.has_ended || self.body.is_end_stream();
        self.attempt.was_left = !has_ended && self.outcome == Outcome::Answered;
        self.attempt.outcome = if has_ended || self.is_refusal() { self.outcome } else { Outcome::Declined };
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Content::Relayed(relay) = &mut self.content {
            relay.settle(&mut self.request);
        }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { content, request, presence, .. } = self.get_mut();
        let relay = match content {
            Content::Own(bytes) => return Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(bytes)))),
            Content::Relayed(relay) => relay,
        };
        presence.set_working(true);
        relay.set_paused(false);
        let frame = ready!(Pin::new(&mut relay.body).poll_frame(context));
        presence.set_working(false);
        match &frame {
            Some(Ok(frame)) => relay.pass(frame, request),
            Some(Err(_)) => {
                request.status = StatusCode::BAD_GATEWAY;
                relay.outcome = Outcome::Failed;
                relay.has_ended = true;
            }
            None => relay.has_ended = true,
        }
        Poll::Ready(frame)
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
