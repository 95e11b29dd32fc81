//! The replicas, and what has been seen of them and of the load.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use gleaner_crds::{Backend, Backends};
use gleaner_policy::fleet::{
    balance::{self, Outcome, RetryBudget, Ticket},
    scaling::Rate,
};
use gleaner_telemetry::{Component, reports::RouterLoad};
use hyper::StatusCode;
use tokio::sync::Notify;

use crate::{connections::Connections, lock, metrics::Metrics};

pub struct Pool {
    start: Instant,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    list: Backends,
    /// The listed replicas come first, in order, and then those that have left the list but may still be answering.
    replicas: Vec<Replica>,
    budget: RetryBudget,
    active_requests: usize,
    arrivals: Rate,
    on_gpus: Rate,
    core_seconds: Option<f64>,
    metrics: Metrics,
}

struct Replica {
    backend: Backend,
    connections: Arc<Connections>,
    seen: balance::Replica,
}

/// Tracks one request from its arrival until this is dropped.
pub struct ActiveRequest {
    pool: Arc<Pool>,
    arrived: Duration,
    pub hold_for: Duration,
    pub stall_timeout: Duration,
    pub status: StatusCode,
}

/// Tracks one request's use of a replica, which ends when this is dropped.
pub struct Attempt {
    pool: Arc<Pool>,
    ticket: Ticket,
    pub connections: Arc<Connections>,
    pub outcome: Outcome,
}

impl Pool {
    pub fn new(component: &Component) -> Self {
        let state = State {
            list: Backends::default(),
            replicas: Vec::new(),
            budget: RetryBudget::default(),
            active_requests: 0,
            arrivals: Rate::default(),
            on_gpus: Rate::default(),
            core_seconds: None,
            metrics: Metrics::new(component),
        };
        Self { start: Instant::now(), state: state.into(), changed: Notify::new() }
    }

    /// Replaces the list of replicas. Those that stay keep their connections and their measurements.
    pub fn set(&self, list: Backends) {
        let mut state = lock(&self.state);
        let mut before = std::mem::take(&mut state.replicas);
        for backend in list.backends.iter().cloned() {
            let is_same =
                |it: &Replica| Backend { cores: backend.cores, tier: backend.tier, ..it.backend.clone() } == backend;
            state.replicas.push(match before.iter().position(is_same) {
                Some(index) => Replica { backend, ..before.swap_remove(index) },
                None => Replica { connections: Connections::new(&backend).into(), backend, seen: Default::default() },
            });
        }
        state.replicas.extend(before.into_iter().filter(|replica| replica.seen.is_busy()));
        state.metrics.backends.set(list.backends.len() as f64);
        state.list = list;
        self.changed.notify_waiters();
    }

    pub fn load(&self) -> RouterLoad {
        let state = lock(&self.state);
        let now = self.start.elapsed();
        let rate = state.arrivals.per_second(now) - state.on_gpus.per_second(now);
        let is_waiting = state.active_requests > 0 && state.list.backends.iter().all(|backend| backend.cores.is_some());
        let in_use = state.replicas.iter().enumerate();
        let in_use = in_use.filter(|(index, replica)| *index < state.list.backends.len() || replica.seen.is_busy());
        RouterLoad {
            requests_per_second: rate.max(if is_waiting { 1e-3 } else { 0.0 }),
            gpu_requests_per_second: state.on_gpus.per_second(now),
            core_seconds: state.core_seconds,
            pods: in_use.map(|(_, replica)| replica.backend.pod.clone()).collect(),
            ..RouterLoad::default()
        }
    }

    pub fn begin_request(self: &Arc<Self>) -> ActiveRequest {
        let mut state = lock(&self.state);
        let arrived = self.start.elapsed();
        state.active_requests += 1;
        state.arrivals.count(arrived);
        state.budget.earn();
        let hold_for = state.list.hold_for.0;
        let stall_timeout = state.list.stall_timeout();
        // 499 is nginx's code for a client that left before its response began.
        let status = StatusCode::from_u16(499).expect("it has three digits");
        ActiveRequest { pool: self.clone(), arrived, hold_for, stall_timeout, status }
    }

    /// Begins an attempt at the best replica, and waits while there are none.
    pub async fn begin_attempt(self: &Arc<Self>) -> Attempt {
        loop {
            let changed = self.changed.notified();
            if let Some(attempt) = self.choose(&mut lock(&self.state), |_| true) {
                return attempt;
            }
            let _held = Held::new(lock(&self.state).metrics.held.clone());
            changed.await;
        }
    }

    /// Begins a retry at a healthy replica that is not one of `others`, if the retry budget allows.
    pub fn begin_retry(self: &Arc<Self>, others: &[Arc<Connections>], cause: &str) -> Option<Attempt> {
        let mut state = lock(&self.state);
        let now = self.start.elapsed();
        let stall_timeout = state.list.stall_timeout();
        let is_fit = |it: &Replica| {
            !it.seen.is_stalled(now, stall_timeout)
                && !it.seen.is_avoided(now)
                && !others.iter().any(|other| Arc::ptr_eq(other, &it.connections))
        };
        let is_possible = state.listed().any(is_fit) && state.spend_retry(cause);
        is_possible.then(|| self.choose(&mut state, is_fit))?
    }

    pub fn spend_retry(&self, cause: &str) -> bool {
        lock(&self.state).spend_retry(cause)
    }

    pub fn has_healthy_replica(&self) -> bool {
        lock(&self.state).listed().any(|replica| !replica.seen.is_avoided(self.start.elapsed()))
    }

    pub fn is_stalled(&self, connections: &Arc<Connections>) -> bool {
        let mut state = lock(&self.state);
        let stall_timeout = state.list.stall_timeout();
        state.find(connections).is_some_and(|replica| replica.seen.is_stalled(self.start.elapsed(), stall_timeout))
    }

    fn choose(self: &Arc<Self>, state: &mut State, is_fit: impl Fn(&Replica) -> bool) -> Option<Attempt> {
        let now = self.start.elapsed();
        let fit = state.listed().enumerate().filter(|(_, replica)| is_fit(replica));
        let index = balance::choose(
            now,
            state.list.stall_timeout(),
            fit.map(|(index, it)| (index, &it.seen, it.backend.tier)),
        )?;
        let replica = &mut state.replicas[index];
        if replica.backend.cores.is_none() {
            state.on_gpus.count(now);
        }
        let ticket = replica.seen.begin(now);
        let connections = replica.connections.clone();
        Some(Attempt { pool: self.clone(), ticket, connections, outcome: Outcome::Abandoned })
    }
}

impl State {
    fn listed(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().take(self.list.backends.len())
    }

    fn find(&mut self, connections: &Arc<Connections>) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| Arc::ptr_eq(&replica.connections, connections))
    }

    fn spend_retry(&mut self, cause: &str) -> bool {
        let is_allowed = self.budget.spend();
        self.metrics.retries.with_label_values(&[cause]).inc_by(is_allowed.into());
        is_allowed
    }
}

impl Attempt {
    pub fn is_at(&self, replica: &Arc<Connections>) -> bool {
        Arc::ptr_eq(&self.connections, replica)
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        let now = self.pool.start.elapsed();
        let Some(replica) = state.find(&self.connections) else { return };
        replica.seen.end(now, self.ticket, self.outcome);
        if let Some(cores) = replica.backend.cores.filter(|_| self.outcome == Outcome::Answered) {
            state.core_seconds = Some(balance::average(state.core_seconds, self.ticket.core_seconds(now, cores)));
        }
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        let target = state.list.target.map(|target| target.0);
        state.active_requests -= 1;
        state.metrics.record(self.status, self.pool.start.elapsed() - self.arrived, target);
    }
}

struct Held(prometheus::Gauge);

impl Held {
    fn new(gauge: prometheus::Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.dec();
    }
}
