//! The router's memory budget. Each connection, request and kept body is charged before it is taken on, and every
//! other buffer is small and fixed.

use std::sync::Arc;

use hyper::body::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::{MAX_BODY_BYTES, Refusal};

/// The pod's limit is 256 MiB. The rest is for the program, idle connections to replicas, and one body being parsed.
pub const BUDGET_BYTES: usize = 160 << 20;
/// Requests leave this much free, so that new connections can still be accepted and told that the router is full.
const RESERVE_BYTES: usize = 16 << 20;
const CONNECTION_BYTES: usize = 32 << 10;
/// This covers a connection to a replica, and the buffers that fill when the client stops reading, the kernel's among
/// them.
const REQUEST_BYTES: usize = 96 << 10;

/// Each read and write buffer has at most this size, which also limits a message's headers.
pub const BUFFER_BYTES: usize = 16 << 10;
/// The kernel doubles this for a socket to a replica. It would otherwise grow to megabytes, all charged to the pod.
pub const RECEIVE_BUFFER_BYTES: usize = 32 << 10;
/// An HTTP/2 peer may send this much on a stream before any of it has been passed on.
pub const STREAM_WINDOW_BYTES: u32 = 64 << 10;
/// Streams are charged for their own windows, so this is wide enough that stuck ones never hold up the rest.
pub const CONNECTION_WINDOW_BYTES: u32 = BUDGET_BYTES as u32;

/// A share of the budget is given back when it is dropped.
pub type Share = OwnedSemaphorePermit;

#[derive(Clone)]
pub struct Memory(Arc<Semaphore>);

impl Memory {
    pub fn new(bytes: usize) -> Self {
        Self(Semaphore::new(bytes).into())
    }

    /// Waits until there is room for another connection.
    pub async fn for_connection(&self) -> Share {
        self.0.clone().acquire_many_owned(CONNECTION_BYTES as u32).await.expect("the semaphore is never closed")
    }

    pub fn for_request(&self, is_grpc: bool) -> Result<Share, Refusal> {
        self.take(REQUEST_BYTES + if is_grpc { 2 * STREAM_WINDOW_BYTES as usize } else { 0 })
    }

    fn take(&self, bytes: usize) -> Result<Share, Refusal> {
        if self.0.available_permits() < RESERVE_BYTES + bytes {
            return Err(Refusal::Full);
        }
        self.0.clone().try_acquire_many_owned(bytes as u32).map_err(|_| Refusal::Full)
    }
}

/// A body is copied into blocks of one size. Its frames would each hold on to a whole read buffer, however little of
/// it they used, and blocks of mixed sizes would fragment the heap.
pub struct Blocks {
    memory: Memory,
    share: Option<Share>,
    closed: Vec<Bytes>,
    open: Vec<u8>,
    len: usize,
}

impl Blocks {
    pub fn new(memory: &Memory) -> Self {
        Self { memory: memory.clone(), share: None, closed: Vec::new(), open: Vec::new(), len: 0 }
    }

    /// Keeps a body that came in one frame as it is. The request's own share covers it.
    pub fn only(self, data: Bytes) -> Self {
        Self { len: data.len(), closed: vec![data], ..self }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, mut data: &[u8]) -> Result<(), Refusal> {
        self.len += data.len();
        if self.len > MAX_BODY_BYTES {
            return Err(Refusal::TooLarge);
        }
        while !data.is_empty() {
            if self.open.len() == self.open.capacity() {
                let more = self.memory.take(BUFFER_BYTES)?;
                match &mut self.share {
                    Some(share) => share.merge(more),
                    None => self.share = Some(more),
                }
                self.close();
                self.open = Vec::with_capacity(BUFFER_BYTES);
            }
            let (fits, rest) = data.split_at(data.len().min(self.open.capacity() - self.open.len()));
            self.open.extend_from_slice(fits);
            data = rest;
        }
        Ok(())
    }

    pub fn pieces(&mut self) -> &[Bytes] {
        self.close();
        &self.closed
    }

    /// Returns the body in one piece. The copy is not charged, so a large one must not be held across an `await`.
    pub fn joined(&mut self) -> Bytes {
        match self.pieces() {
            [only] => only.clone(),
            pieces => pieces.concat().into(),
        }
    }

    fn close(&mut self) {
        if !self.open.is_empty() {
            self.closed.push(std::mem::take(&mut self.open).into());
        }
    }
}
