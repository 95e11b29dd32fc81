//! Passes a request to a replica, and to another if that one fails it.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use gleaner_policy::fleet::balance::Outcome;
use hyper::{
    HeaderMap, Request, Response, Uri, Version,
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
    pool::{Pool, Turn, Visit},
    refusal::Refusal,
    reply::{Content, Relay, Reply, status_of},
    upload::{BUFFER_BYTES, Replay, Upload},
};

/// This very request may be what kills or stalls replicas, so it reaches only so many.
const MOST_SENDINGS: usize = 3;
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
        let (mut visit, is_grpc) = (self.pool.visit(), is_grpc(&request));
        let mut response = match self.forward(request, is_grpc, &visit).await {
            Ok(response) => response.map(Content::Relayed),
            Err(refusal) => refusal.response(is_grpc).map(Content::Own),
        };
        strip_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::default();
        visit.status = status_of(&response);
        response.map(|content| Reply { content, _visit: visit })
    }

    async fn forward(
        &self,
        request: Request<Incoming>,
        is_grpc: bool,
        visit: &Visit,
    ) -> Result<Response<Relay>, Refusal> {
        let (mut head, body) = request.into_parts();
        let upload = match is_grpc {
            true => Upload::streamed(body, &self.buffer)?,
            false => Upload::whole(body, &self.buffer).await?,
        };
        prepare(&mut head, is_grpc);
        // The attempts under way, and the replica of each.
        let (mut attempts, mut waiting_at) = (FuturesUnordered::new(), Vec::new());
        let (mut next, mut hold_until, mut sendings) = (None, None, 0);
        loop {
            if next.is_none() && attempts.is_empty() {
                let deadline = *hold_until.get_or_insert_with(|| Instant::now() + visit.hold_for);
                next = Some(timeout_at(deadline, self.pool.take_turn()).await.map_err(|_| Refusal::NoReplica)?);
            }
            if let Some(turn) = next.take() {
                // A body that is still arriving can go to only one replica. Otherwise the first attempt
                // goes on, since a stall may be only a long request.
                if !upload.is_whole() {
                    attempts.clear();
                    waiting_at.clear();
                }
                sendings += 1;
                waiting_at.push(turn.connections.clone());
                attempts.push(attempt(&head, upload.replay().ok_or(Refusal::NoAnswer)?, turn));
            }
            let may_go_on = || sendings < MOST_SENDINGS && upload.is_kept();
            let check_after = (visit.patience / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
            let Ok(Some(outcome)) = timeout(check_after, attempts.next()).await else {
                if may_go_on() && waiting_at.iter().all(|replica| self.pool.is_stalled(replica)) {
                    next = self.pool.another_turn(&waiting_at, "stalled");
                }
                continue;
            };
            let (fault, mut turn) = match outcome {
                Ok(response) if !response.body().is_refusal() => return Ok(response),
                Ok(refusal) => {
                    next = may_go_on().then(|| self.pool.another_turn(&waiting_at, "refused")).flatten();
                    if next.is_none() && attempts.is_empty() {
                        return Ok(refusal);
                    }
                    waiting_at.retain(|replica| !refusal.body().turn.is_at(replica));
                    continue;
                }
                Err(_) if upload.is_broken() => return Err(Refusal::Truncated),
                Err(failure) => failure,
            };
            tracing::debug!(%fault, "a replica did not answer");
            waiting_at.retain(|replica| !turn.is_at(replica));
            turn.outcome = Outcome::Unreachable;
            drop(turn);
            match fault {
                Fault::Dropped(_) if !attempts.is_empty() => {}
                Fault::Dropped(_) if may_go_on() && self.pool.spend_retry("dropped") => hold_until = None,
                Fault::Dropped(_) => return Err(Refusal::NoAnswer),
                Fault::NotSent(_) if attempts.is_empty() && hold_until.is_some_and(|end| Instant::now() >= end) => {
                    return Err(Refusal::NoReplica);
                }
                Fault::NotSent(_) => {
                    sendings -= 1;
                    if !self.pool.has_healthy_replica() {
                        sleep(RECONNECT_PAUSE).await;
                    }
                }
            }
        }
    }
}

async fn attempt(head: &Parts, body: Replay, turn: Turn) -> Result<Response<Relay>, (Fault, Turn)> {
    let request = Request::from_parts(head.clone(), body);
    let sent = match head.version {
        Version::HTTP_2 => Box::pin(turn.connections.send_grpc(request)).await.map(|response| (response, None)),
        _ => turn.connections.send(request).await.map(|(response, connection)| (response, Some(connection))),
    };
    match sent {
        Ok((response, connection)) => Ok(Relay::of(response, turn, connection)),
        Err(fault) => Err((fault, turn)),
    }
}

fn is_grpc(request: &Request<Incoming>) -> bool {
    let kind = request.headers().get(header::CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    request.version() == Version::HTTP_2
        && matches!(kind.strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
}

/// gRPC needs HTTP/2. All else goes as HTTP/1.1, which every server speaks.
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
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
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
