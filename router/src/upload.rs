//! A request's body, kept so that it can be sent again.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};

use crate::{
    grpc::{self, Call},
    lock,
    memory::{Blocks, Memory},
    refusal::{MAX_BODY_BYTES, Refusal},
};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Upload(Arc<Mutex<BodyBuffer>>);

struct BodyBuffer {
    /// The source is `None` once it has all been read.
    source: Option<Incoming>,
    /// Nothing is kept once the body cannot be sent again.
    kept: Option<Blocks>,
    /// A gRPC call is told of all that is read from the source.
    call: Option<Arc<Call>>,
    /// Only the latest reader, which has this number, may take from the source.
    reader: u32,
    /// The client broke off its upload, which is no fault of a replica.
    is_broken: bool,
}

/// Streams the body for one attempt.
pub struct Replay {
    buffered: Arc<Mutex<BodyBuffer>>,
    reader: u32,
    kept: std::vec::IntoIter<Bytes>,
    is_whole: bool,
}

impl Upload {
    /// Keeps a body as it streams through, since a gRPC client may wait for a response before it sends the rest.
    pub fn streamed(source: Incoming, call: Arc<Call>, memory: &Memory) -> Self {
        Self::new(Some(source), Blocks::new(memory), Some(call))
    }

    /// Does the same, but first waits for the start of the first message, which it also returns.
    pub async fn peeked(mut source: Incoming, call: Arc<Call>, memory: &Memory) -> Result<(Self, Bytes), Refusal> {
        let mut kept = Blocks::new(memory);
        while call.messages() == 0
            && kept.len() < grpc::PEEK_BYTES
            && let Some(data) = next_data(&mut source).await?
        {
            call.receive(&data);
            kept.push(&data)?;
        }
        let start = kept.joined();
        Ok((Self::new(Some(source).filter(|it| !it.is_end_stream()), kept, Some(call)), start))
    }

    pub async fn whole(mut source: Incoming, memory: &Memory) -> Result<Self, Refusal> {
        if source.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(Refusal::TooLarge);
        }
        let read = async {
            let mut kept = Blocks::new(memory);
            while let Some(data) = next_data(&mut source).await? {
                if kept.len() == 0 && source.is_end_stream() {
                    return Ok(kept.only(data));
                }
                kept.push(&data)?;
            }
            Ok(kept)
        };
        match tokio::time::timeout(BODY_TIMEOUT, read).await.unwrap_or(Err(Refusal::Truncated)) {
            Ok(kept) => Ok(Self::new(None, kept, None)),
            Err(Refusal::Full) => Err(refuse_as_full(source).await),
            Err(refusal) => Err(refusal),
        }
    }

    fn new(source: Option<Incoming>, kept: Blocks, call: Option<Arc<Call>>) -> Self {
        Self(Arc::new(BodyBuffer { source, kept: Some(kept), call, reader: 0, is_broken: false }.into()))
    }

    /// Returns what is kept of the body, in one piece.
    pub fn joined(&self) -> Bytes {
        lock(&self.0).kept.as_mut().map(Blocks::joined).unwrap_or_default()
    }

    pub fn replay(&self) -> Option<Replay> {
        let mut buffered = lock(&self.0);
        let kept = buffered.kept.as_mut()?.pieces().to_vec().into_iter();
        buffered.reader += 1;
        Some(Replay { buffered: self.0.clone(), reader: buffered.reader, kept, is_whole: buffered.source.is_none() })
    }

    pub fn is_kept(&self) -> bool {
        lock(&self.0).kept.is_some()
    }

    /// Returns true if the whole body has arrived. Only then can it be sent to two replicas at once.
    pub fn is_whole(&self) -> bool {
        lock(&self.0).source.is_none()
    }

    pub fn is_broken(&self) -> bool {
        lock(&self.0).is_broken
    }
}

/// Frees what was kept. A response has begun by now, so a stream that goes on need not be kept.
impl Drop for Upload {
    fn drop(&mut self) {
        lock(&self.0).kept = None;
    }
}

/// Discards the rest of a body. A client that is still sending would otherwise get a reset in place of the refusal.
pub async fn refuse_as_full(mut source: Incoming) -> Refusal {
    let discard = async { while let Ok(Some(_)) = next_data(&mut source).await {} };
    _ = tokio::time::timeout(BODY_TIMEOUT, discard).await;
    Refusal::Full
}

async fn next_data(source: &mut Incoming) -> Result<Option<Bytes>, Refusal> {
    if source.is_end_stream() {
        return Ok(None);
    }
    let frame = source.frame().await.transpose().map_err(|_| Refusal::Truncated)?;
    Ok(frame.and_then(|frame| frame.into_data().ok()))
}

impl BodyBuffer {
    fn receive(&mut self, data: &[u8]) {
        self.call.iter().for_each(|call| call.receive(data));
        self.kept.take_if(|kept| kept.push(data).is_err());
    }
}

impl Body for Replay {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        match self.kept.next() {
            Some(data) => return Poll::Ready(Some(Ok(Frame::data(data)))),
            None if self.is_whole => return Poll::Ready(None),
            None => {}
        }
        let buffered = &mut *lock(&self.buffered);
        let Some(source) = &mut buffered.source else { return Poll::Ready(None) };
        if buffered.reader != self.reader {
            return Poll::Ready(Some(Err(Refusal::Truncated)));
        }
        let frame = ready!(Pin::new(&mut *source).poll_frame(context));
        if frame.as_ref().is_none_or(|frame| frame.is_ok() && source.is_end_stream()) {
            buffered.source = None;
        }
        match &frame {
            Some(Ok(frame)) => frame.data_ref().into_iter().for_each(|data| buffered.receive(data)),
            Some(Err(_)) => buffered.is_broken = true,
            None => {}
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|_| Refusal::Truncated)))
    }

    fn is_end_stream(&self) -> bool {
        self.is_whole && self.kept.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        let kept = self.kept.as_slice().iter().map(|data| data.len() as u64);
        if self.is_whole { SizeHint::with_exact(kept.sum()) } else { SizeHint::new() }
    }
}
