//! Passes a request to a replica, and to another if that one fails it.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use gleaner_policy::fleet::balance::Outcome;
use hyper::{Request, Response, Version, body::Incoming, http::request::Parts};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{
    activity::Presence,
    attempt::Attempt,
    connections::Fault,
    grpc, headers,
    inspect::{Profile, Route},
    memory::{Memory, Share},
    pool::Pool,
    refusal::Refusal,
    reply::{Content, Relay, Reply, status_of},
    request::ActiveRequest,
    upload::{self, Replay, Upload},
};

/// A request is sent to at most this many replicas, since it may itself be what kills them.
const MOST_ATTEMPTS: usize = 3;
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

type Relayed = Response<Box<Relay>>;

pub struct Proxy {
    pool: Arc<Pool>,
    memory: Memory,
}

impl Proxy {
    pub fn new(pool: Arc<Pool>, memory: Memory) -> Self {
        Self { pool, memory }
    }

    pub async fn handle(&self, request: Request<Incoming>, mut presence: Presence) -> Response<Reply> {
        let (head, body) = request.into_parts();
        let is_grpc = grpc::is_grpc(&head);
        let mut request = ActiveRequest::begin(&self.pool, Route::of(&head, is_grpc), is_grpc);
        let is_http2 = head.version == Version::HTTP_2;
        let (mut response, share) = match self.relay(head, body, &mut request).await {
            Ok((mut response, share)) => {
                headers::strip_hop_by_hop(response.headers_mut());
                (response.map(Content::Relayed), Some(share))
            }
            Err(refusal) => (refusal.response(is_grpc, is_http2).map(Content::Own), None),
        };
        *response.version_mut() = Version::default();
        request.status = status_of(&response);
        presence.set_working(false);
        response.map(|content| Reply { content, request, presence, _share: share })
    }

    async fn relay(
        &self,
        mut head: Parts,
        body: Incoming,
        request: &mut ActiveRequest,
    ) -> Result<(Relayed, Share), Refusal> {
        let is_grpc = request.call.is_some();
        let share = match self.memory.for_request(is_grpc) {
            Ok(share) => share,
            Err(_) if head.version != Version::HTTP_2 => return Err(upload::refuse_as_full(body).await),
            Err(refusal) => return Err(refusal),
        };
        let (upload, profile) = self.receive(&head, body, request).await?;
        headers::prepare(&mut head, is_grpc);
        Ok((self.forward(&head, &upload, &profile, request).await?, share))
    }

    /// Reads as much of the body as is needed to choose a replica.
    async fn receive(
        &self,
        head: &Parts,
        body: Incoming,
        request: &mut ActiveRequest,
    ) -> Result<(Upload, Profile), Refusal> {
        let route = request.route;
        let Some(call) = request.call.clone() else {
            let upload = Upload::whole(body, &self.memory).await?;
            let profile = Profile::of_http(route, head, &request.targets, || upload.joined());
            return Ok((upload, profile));
        };
        if !matches!(route, Route::Inference | Route::InferenceStream) {
            return Ok((Upload::streamed(body, call, &self.memory), Profile::of_grpc(route, &request.targets, &[])));
        }
        let (upload, start) = Upload::peeked(body, call, &self.memory).await?;
        request.restart();
        Ok((upload, Profile::of_grpc(route, &request.targets, &start)))
    }

    async fn forward(
        &self,
        head: &Parts,
        upload: &Upload,
        profile: &Profile,
        request: &mut ActiveRequest,
    ) -> Result<Relayed, Refusal> {
        // A sequence's state is at one replica, so its requests go nowhere else.
        let most_attempts = if profile.sequence.is_some() { 1 } else { MOST_ATTEMPTS };
        // A health check is answered at once, so it neither waits for a replica nor wakes the service.
        let hold_for = if request.route == Route::Health { Duration::ZERO } else { request.hold_for };
        let check_after = (request.targets.deadline() / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
        // `attempts` holds the attempts under way, and `waiting_at` holds the replica of each.
        let mut attempts = FuturesUnordered::new();
        let mut waiting_at = Vec::new();
        let mut next = None;
        let mut hold_until = None;
        let mut attempts_made = 0;
        loop {
            if next.is_none() && attempts.is_empty() {
                let deadline = *hold_until.get_or_insert_with(|| Instant::now() + hold_for);
                next = Some(self.begin_attempt(profile, deadline).await?);
            }
            if let Some(attempt) = next.take() {
                // A body that is still arriving can go to only one replica. Otherwise the first attempt goes on, since
                // its replica may get its cores back.
                if !upload.is_whole() {
                    attempts.clear();
                    waiting_at.clear();
                }
                attempts_made += 1;
                request.note_attempt(&attempt);
                waiting_at.push(attempt.connections.clone());
                attempts.push(send(head, upload.replay().ok_or(Refusal::NoAnswer)?, attempt));
            }
            let may_go_on = || attempts_made < most_attempts && upload.is_kept();
            let Ok(Some(outcome)) = timeout(check_after, attempts.next()).await else {
                if may_go_on() && waiting_at.iter().all(|replica| self.pool.is_stuck(replica)) {
                    next = self.pool.begin_retry(profile, &waiting_at, "stalled");
                }
                continue;
            };
            let (fault, mut attempt) = match outcome {
                Ok(response) if !response.body().is_refusal() => return Ok(response),
                Ok(refusal) => {
                    next = may_go_on().then(|| self.pool.begin_retry(profile, &waiting_at, "refused")).flatten();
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
            let is_hold_over = || attempts.is_empty() && hold_until.is_some_and(|end| Instant::now() >= end);
            match fault {
                Fault::Dropped(_) if !attempts.is_empty() => {}
                Fault::Dropped(_) if may_go_on() && self.pool.state().spend_retry("dropped") => hold_until = None,
                Fault::Dropped(_) => return Err(Refusal::NoAnswer),
                Fault::NotSent(_) if profile.sequence.is_some_and(|it| !it.is_start) => {
                    return Err(Refusal::SequenceLost);
                }
                Fault::NotSent(_) => {
                    let has_another = profile.sequence.is_none() && self.pool.has_healthy_replica();
                    if is_hold_over() && !(has_another && request.route == Route::Health) {
                        return Err(Refusal::NoReplica);
                    }
                    attempts_made -= 1;
                    if !has_another {
                        sleep(RECONNECT_PAUSE).await;
                    }
                }
            }
        }
    }

    async fn begin_attempt(&self, profile: &Profile, deadline: Instant) -> Result<Attempt, Refusal> {
        match self.pool.try_attempt(profile) {
            Some(attempt) => Ok(attempt),
            None if Instant::now() >= deadline => Err(Refusal::NoReplica),
            None => timeout_at(deadline, self.pool.await_attempt(profile)).await.map_err(|_| Refusal::NoReplica),
        }
    }
}

async fn send(head: &Parts, body: Replay, attempt: Attempt) -> Result<Relayed, (Fault, Attempt)> {
    match attempt.connections.send(Request::from_parts(head.clone(), body)).await {
        Ok(response) => Ok(Relay::of(response, attempt)),
        Err(fault) => Err((fault, attempt)),
    }
}
