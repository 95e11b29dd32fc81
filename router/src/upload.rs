//! A request's body, kept so that it can be sent again.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    lock,
    refusal::{MAX_BODY_BYTES, Refusal},
};

pub const BUFFER_BYTES: usize = 128 << 20;
/// Each request is charged this much buffer space besides its body, which bounds the number of requests.
const OVERHEAD_BYTES: usize = 32 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Upload(Arc<Mutex<BodyBuffer>>);

struct BodyBuffer {
    /// The source is `None` once it has all been read.
    source: Option<Incoming>,
    /// The frames are `None` once the body cannot be sent again.
    frames: Option<Vec<Bytes>>,
    bytes: usize,
    room: OwnedSemaphorePermit,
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
    pub fn streamed(source: Incoming, buffer: &Arc<Semaphore>) -> Result<Self, Refusal> {
        Ok(Self(Arc::new(BodyBuffer::new(Some(source), buffer)?.into())))
    }

    pub async fn whole(mut source: Incoming, buffer: &Arc<Semaphore>) -> Result<Self, Refusal> {
        if source.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(Refusal::TooLarge);
        }
        let mut buffered = BodyBuffer::new(None, buffer)?;
        let read = async {
            while !source.is_end_stream()
                && let Some(frame) = source.frame().await
            {
                frame.map_err(|_| Refusal::Truncated)?.data_ref().map_or(Ok(()), |data| buffered.keep(data))?;
            }
            Ok(())
        };
        tokio::time::timeout(BODY_TIMEOUT, read).await.unwrap_or(Err(Refusal::Truncated))?;
        Ok(Self(Arc::new(buffered.into())))
    }

    pub fn replay(&self) -> Option<Replay> {
        let mut buffered = lock(&self.0);
        let kept = buffered.frames.clone()?.into_iter();
        buffered.reader += 1;
        Some(Replay { buffered: self.0.clone(), reader: buffered.reader, kept, is_whole: buffered.source.is_none() })
    }

    pub fn is_kept(&self) -> bool {
        lock(&self.0).frames.is_some()
    }

    /// Returns true if the whole body has arrived. Only then can it be sent to two replicas at once.
    pub fn is_whole(&self) -> bool {
        lock(&self.0).source.is_none()
    }

    pub fn is_broken(&self) -> bool {
        lock(&self.0).is_broken
    }
}

/// Frees the kept frames. A response has begun by now, so a stream that goes on need not be kept.
impl Drop for Upload {
    fn drop(&mut self) {
        lock(&self.0).forget();
    }
}

impl BodyBuffer {
    fn new(source: Option<Incoming>, buffer: &Arc<Semaphore>) -> Result<Self, Refusal> {
        let room = buffer.clone().try_acquire_many_owned(OVERHEAD_BYTES as u32).map_err(|_| Refusal::Full)?;
        Ok(Self { source, frames: Some(Vec::new()), bytes: 0, room, reader: 0, is_broken: false })
    }

    fn keep(&mut self, data: &Bytes) -> Result<(), Refusal> {
        let Some(frames) = &mut self.frames else { return Ok(()) };
        self.bytes += data.len();
        if self.bytes > MAX_BODY_BYTES {
            return Err(Refusal::TooLarge);
        }
        // A frame of one byte costs more than that to keep.
        let cost = data.len().max(64) as u32;
        self.room.merge(self.room.semaphore().clone().try_acquire_many_owned(cost).map_err(|_| Refusal::Full)?);
        frames.push(data.clone());
        Ok(())
    }

    fn forget(&mut self) {
        self.frames = None;
        drop(self.room.split(self.room.num_permits() - OVERHEAD_BYTES));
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
            Some(Ok(frame)) if frame.data_ref().is_some_and(|data| buffered.keep(data).is_err()) => buffered.forget(),
            Some(Err(_)) => buffered.is_broken = true,
            _ => {}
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
