//! Passes a request to a replica, and to another if that one fails it.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use gleaner_policy::fleet::balance::Outcome;
use hyper::{
    HeaderMap, Request, Response, Version,
    body::Incoming,
    header::{self, HeaderName, HeaderValue},
    http::request::Parts,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    connections::Fault,
    pool::{ActiveRequest, Attempt, Pool},
    refusal::Refusal,
    reply::{Content, Relay, Reply, status_of},
    upload::{BUFFER_BYTES, Replay, Upload},
};

/// A request is sent to at most this many replicas, since it may itself be what kills or stalls them.
const MOST_ATTEMPTS: usize = 3;
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

pub struct Proxy {
    pool: Arc<Pool>,
    buffer: Arc<Semaphore>,
}

impl Proxy {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, buffer: Semaphore::new(BUFFER_BYTES).into() }
    }

    pub async fn handle(&self, request: Request<Incoming>) -> Response<Reply> {
        let mut active = self.pool.begin_request();
        let is_grpc = is_grpc(&request);
        let mut response = match self.forward(request, is_grpc, &active).await {
            Ok(response) => response.map(Content::Relayed),
            Err(refusal) => refusal.response(is_grpc).map(Content::Own),
        };
        strip_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::default();
        active.status = status_of(&response);
        response.map(|content| Reply { content, _request: active })
    }

    async fn forward(
        &self,
        request: Request<Incoming>,
        is_grpc: bool,
        active: &ActiveRequest,
    ) -> Result<Response<Relay>, Refusal> {
        let (mut head, body) = request.into_parts();
        let upload = match is_grpc {
            true => Upload::streamed(body, &self.buffer)?,
            false => Upload::whole(body, &self.buffer).await?,
        };
        prepare(&mut head, is_grpc);
        // `attempts` holds the attempts under way, and `waiting_at` holds the replica of each.
        let mut attempts = FuturesUnordered::new();
        let mut waiting_at = Vec::new();
        let mut next = None;
        let mut hold_until = None;
        let mut attempts_made = 0;
        loop {
            if next.is_none() && attempts.is_empty() {
                let deadline = *hold_until.get_or_insert_with(|| Instant::now() + active.hold_for);
                next = Some(timeout_at(deadline, self.pool.begin_attempt()).await.map_err(|_| Refusal::NoReplica)?);
            }
            if let Some(attempt) = next.take() {
                // A body that is still arriving can go to only one replica. Otherwise the first attempt
                // goes on, since a stall may be only a long request.
                if !upload.is_whole() {
                    attempts.clear();
                    waiting_at.clear();
                }
                attempts_made += 1;
                waiting_at.push(attempt.connections.clone());
                attempts.push(send(&head, upload.replay().ok_or(Refusal::NoAnswer)?, attempt));
            }
            let may_go_on = || attempts_made < MOST_ATTEMPTS && upload.is_kept();
            let check_after = (active.stall_timeout / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
            let Ok(Some(outcome)) = timeout(check_after, attempts.next()).await else {
                if may_go_on() && waiting_at.iter().all(|replica| self.pool.is_stalled(replica)) {
                    next = self.pool.begin_retry(&waiting_at, "stalled");
                }
                continue;
            };
            let (fault, mut attempt) = match outcome {
                Ok(response) if !response.body().is_refusal() => return Ok(response),
                Ok(refusal) => {
                    next = may_go_on().then(|| self.pool.begin_retry(&waiting_at, "refused")).flatten();
                    if next.is_none() && attempts.is_empty() {
                        return Ok(refusal);
                    }
                    waiting_at.retain(|replica| !refusal.body().attempt.is_at(replica));
                    continue;
                }
                Err(_) if upload.is_broken() => return Err(Refusal::Truncated),
                Err(failure) => failure,
            };
            tracing::debug!(%fault, "a replica did not answer");
            waiting_at.retain(|replica| !attempt.is_at(replica));
            attempt.outcome = Outcome::Unreachable;
            drop(attempt);
            match fault {
                Fault::Dropped(_) if !attempts.is_empty() => {}
                Fault::Dropped(_) if may_go_on() && self.pool.spend_retry("dropped") => hold_until = None,
                Fault::Dropped(_) => return Err(Refusal::NoAnswer),
                Fault::NotSent(_) if attempts.is_empty() && hold_until.is_some_and(|end| Instant::now() >= end) => {
                    return Err(Refusal::NoReplica);
                }
                Fault::NotSent(_) => {
                    attempts_made -= 1;
                    if !self.pool.has_healthy_replica() {
                        sleep(RECONNECT_PAUSE).await;
                    }
                }
            }
        }
    }
}

async fn send(head: &Parts, body: Replay, attempt: Attempt) -> Result<Response<Relay>, (Fault, Attempt)> {
    match attempt.connections.send(Request::from_parts(head.clone(), body)).await {
        Ok(response) => Ok(Relay::of(response, attempt)),
        Err(fault) => Err((fault, attempt)),
    }
}

fn is_grpc(request: &Request<Incoming>) -> bool {
    let kind = request.headers().get(header::CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    request.version() == Version::HTTP_2
        && matches!(kind.strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
}

/// Prepares a request's head for a replica. gRPC needs HTTP/2. All else goes as HTTP/1.1, which every server speaks.
fn prepare(head: &mut Parts, is_grpc: bool) {
    strip_hop_by_hop(&mut head.headers);
    head.extensions.clear();
    if is_grpc {
        head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
        return;
    }
    head.version = Version::HTTP_11;
    if let Some(host) = head.uri.authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
        head.headers.insert(header::HOST, host);
    }
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = |name: &&HeaderName| {
        let name = name.as_str();
        matches!(
            name,
            "connection" | "expect" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade"
        )
    };
    let listed = headers.get_all(header::CONNECTION).iter().flat_map(HeaderValue::to_str).flat_map(|it| it.split(','));
    let listed = listed.filter_map(|name| name.trim().parse().ok());
    let unwanted: Vec<HeaderName> = listed.chain(headers.keys().filter(is_hop_by_hop).cloned()).collect();
    for name in unwanted {
        headers.remove(name);
    }
}
