//! What the router knows of gRPC: its status codes, and where one message ends and the next begins.

use std::sync::{Arc, Mutex};

use hyper::{HeaderMap, StatusCode, Version, http::request::Parts};

use crate::{headers::content_type, lock, pool::Pool};

pub const STATUS: &str = "grpc-status";
pub const UNAVAILABLE: &str = "14";
/// A message starts with a byte that says whether it is compressed, and four that give its length.
pub const PREFIX_BYTES: usize = 5;
/// An inference's parameters are looked for in this much of its message. They come before its tensors.
pub const PEEK_BYTES: usize = 8 << 10;

pub fn is_grpc(head: &Parts) -> bool {
    head.version == Version::HTTP_2
        && matches!(content_type(&head.headers).strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
}

/// Returns HTTP's equivalent of the error in these headers or trailers, if there is one.
pub fn error(headers: &HeaderMap) -> Option<StatusCode> {
    match headers.get(STATUS)?.to_str().unwrap_or_default() {
        "0" => None,
        "8" => Some(StatusCode::TOO_MANY_REQUESTS),
        UNAVAILABLE => Some(StatusCode::SERVICE_UNAVAILABLE),
        "2" | "4" | "13" | "15" => Some(StatusCode::INTERNAL_SERVER_ERROR),
        _ => Some(StatusCode::BAD_REQUEST),
    }
}

/// Follows the messages in one direction of a call, however they are split into frames.
#[derive(Default)]
pub struct Framing {
    prefix_seen: usize,
    /// While the prefix is being read this is the length so far, and after that it is what is left of the message.
    length: usize,
}

impl Framing {
    /// Returns the number of messages that end in this data.
    pub fn count(&mut self, mut data: &[u8]) -> u32 {
        let mut ended = 0;
        while let Some((first, rest)) = data.split_first() {
            if self.prefix_seen < PREFIX_BYTES {
                self.length = if self.prefix_seen == 0 { 0 } else { self.length << 8 | usize::from(*first) };
                self.prefix_seen += 1;
                data = rest;
            } else {
                let taken = self.length.min(data.len());
                self.length -= taken;
                data = &data[taken..];
            }
            if self.prefix_seen == PREFIX_BYTES && self.length == 0 {
                self.prefix_seen = 0;
                ended += 1;
            }
        }
        ended
    }
}

/// A call counts the messages that its client sends.
pub struct Call {
    /// This is set if each message is an inference. Those after the first are then added to the pool's load.
    pool: Option<Arc<Pool>>,
    state: Mutex<CallState>,
}

#[derive(Default)]
struct CallState {
    framing: Framing,
    messages: u32,
    counted: u32,
    /// This is `None` until the call has a replica.
    is_on_gpu: Option<bool>,
}

impl Call {
    pub fn new(pool: Option<Arc<Pool>>) -> Arc<Self> {
        Arc::new(Self { pool, state: CallState { counted: 1, ..CallState::default() }.into() })
    }

    pub fn messages(&self) -> u32 {
        lock(&self.state).messages
    }

    /// Returns the number of requests that the call has been counted as.
    pub fn requests(&self) -> u32 {
        lock(&self.state).counted
    }

    pub fn is_inference_stream(&self) -> bool {
        self.pool.is_some()
    }

    pub fn receive(&self, data: &[u8]) {
        let mut state = lock(&self.state);
        state.messages = state.framing.count(data).saturating_add(state.messages);
        self.count(&mut state);
    }

    pub fn place(&self, is_on_gpu: bool) {
        let mut state = lock(&self.state);
        state.is_on_gpu = Some(is_on_gpu);
        self.count(&mut state);
    }

    fn count(&self, state: &mut CallState) {
        let Some((pool, is_on_gpu)) = self.pool.as_ref().zip(state.is_on_gpu) else { return };
        while state.counted < state.messages {
            state.counted += 1;
            pool.state().load.count_placed(pool.now(), is_on_gpu);
        }
    }
}
