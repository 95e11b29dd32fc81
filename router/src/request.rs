//! One request as its client sees it, from its arrival to the end of its answer. It is counted once, however often it
//! is sent.

use std::{sync::Arc, time::Duration};

use gleaner_policy::fleet::balance::Targets;
use hyper::StatusCode;

use crate::{attempt::Attempt, grpc::Call, inspect::Route, pool::Pool, tokens::Timing};

/// The request ends when this is dropped.
pub struct ActiveRequest {
    pool: Arc<Pool>,
    arrived: Duration,
    pub route: Route,
    pub call: Option<Arc<Call>>,
    pub hold_for: Duration,
    pub targets: Targets,
    pub status: StatusCode,
    /// This part of the request's time was the client's own, and cannot make it late.
    pub excused: Duration,
    has_been_on_gpu: bool,
    had_late_first_token: bool,
}

impl ActiveRequest {
    pub fn begin(pool: &Arc<Pool>, route: Route, is_grpc: bool) -> Self {
        let mut state = pool.state();
        let arrived = pool.now();
        state.budget.earn();
        if route.is_load() {
            state.active_requests += 1;
            state.load.arrivals.count(arrived);
        }
        Self {
            pool: pool.clone(),
            arrived,
            route,
            call: is_grpc.then(|| Call::new((route == Route::InferenceStream).then(|| pool.clone()))),
            hold_for: state.list.hold_for.0,
            targets: state.targets,
            // 499 is nginx's code for a client that left before its response began.
            status: StatusCode::from_u16(499).expect("it has three digits"),
            excused: Duration::ZERO,
            has_been_on_gpu: false,
            had_late_first_token: false,
        }
    }

    /// Starts the clock again, since a gRPC stream may be opened long before it has a request to carry.
    pub fn restart(&mut self) {
        self.arrived = self.pool.now();
    }

    pub fn note_attempt(&mut self, attempt: &Attempt) {
        if attempt.is_on_gpu && self.route.is_load() && !std::mem::replace(&mut self.has_been_on_gpu, true) {
            self.pool.state().load.on_gpus.count(self.pool.now());
        }
        self.call.iter().for_each(|call| call.place(attempt.is_on_gpu));
    }

    /// Returns true for a gRPC call whose client has sent several messages. Which answer belongs to which is not known,
    /// so it is not timed.
    pub fn is_session(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.messages() > 1)
    }

    pub fn record(&mut self, timing: &Timing, attempt: &Attempt) {
        let mut state = self.pool.state();
        if let Some(took) = timing.first_token {
            let before_attempt = (self.pool.now() - self.arrived).saturating_sub(attempt.elapsed() + attempt.paused());
            self.had_late_first_token =
                state.metrics.first_token.record(before_attempt + took, self.targets.first_token);
        }
        (0..timing.gaps).for_each(|_| _ = state.metrics.gap.record(timing.gap, self.targets.gap));
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        if !self.route.is_load() {
            return;
        }
        let is_failure = self.status.is_server_error() || self.status == StatusCode::TOO_MANY_REQUESTS;
        let is_timed = !self.is_session();
        let mut state = self.pool.state();
        state.active_requests -= 1;
        let took = self.pool.now() - self.arrived;
        let is_slow = state.targets.latency.is_some_and(|target| took.saturating_sub(self.excused) > target);
        if is_timed || is_failure {
            state.metrics.record(self.status, took, is_failure || is_slow || self.had_late_first_token);
        }
    }
}
