//! The replicas, and what has been seen of them and of the load.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use gleaner_crds::{Backend, Backends};
use gleaner_policy::fleet::balance::{self, RetryBudget, Targets};
use gleaner_telemetry::{Component, reports::RouterLoad};
use tokio::sync::Notify;

use crate::{
    attempt::Attempt, connections::Connections, inspect::Profile, load::Load, lock, metrics::Metrics,
    sequences::Sequences,
};

pub struct Pool {
    start: Instant,
    state: Mutex<State>,
    changed: Notify,
}

pub struct State {
    pub list: Backends,
    pub targets: Targets,
    /// The listed replicas come first, in order, and then those that have left the list but are still in use.
    replicas: Vec<Replica>,
    pub budget: RetryBudget,
    /// This many requests that count as load have arrived and not ended.
    pub active_requests: usize,
    pub load: Load,
    pub metrics: Metrics,
}

pub struct Replica {
    pub backend: Backend,
    pub connections: Arc<Connections>,
    pub seen: balance::Replica,
    sequences: Sequences,
}

impl Pool {
    pub fn new(component: &Component) -> Self {
        let state = State {
            list: Backends::default(),
            targets: Targets::default(),
            replicas: Vec::new(),
            budget: RetryBudget::default(),
            active_requests: 0,
            load: Load::default(),
            metrics: Metrics::new(component),
        };
        Self { start: Instant::now(), state: state.into(), changed: Notify::new() }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Replaces the list of replicas. Those that stay keep their connections and their measurements.
    pub fn set(&self, list: Backends) {
        let mut state = self.state();
        let mut before = std::mem::take(&mut state.replicas);
        for backend in list.backends.iter().cloned() {
            let mut replica = match before.iter().position(|replica| replica.is(&backend)) {
                Some(index) => Replica { backend, ..before.swap_remove(index) },
                None => Replica::new(backend),
            };
            replica.seen.most_in_flight = replica.backend.most_in_flight;
            state.replicas.push(replica);
        }
        state.replicas.extend(before.into_iter().filter(Replica::is_in_use));
        state.metrics.backends.set(list.backends.len() as f64);
        let latency = list.target.map(|target| target.0);
        state.targets = Targets { latency, ..Targets::of(&gleaner_crds::targets(&list.objectives)) };
        state.load.set_objectives(&list.objectives);
        state.list = list;
        self.changed.notify_waiters();
    }

    pub fn load(&self) -> RouterLoad {
        let mut state = self.state();
        let now = self.now();
        state.replicas.iter_mut().for_each(|replica| replica.sequences.forget_idle(now));
        let has_requests = state.active_requests > 0 || state.metrics.held.get() > 0.0;
        let is_waiting = has_requests && !state.listed().any(Replica::is_on_gpu);
        let in_use = state.replicas.iter().enumerate();
        let in_use = in_use.filter(|(index, replica)| *index < state.list.backends.len() || replica.is_in_use());
        let report = state.load.report(now);
        RouterLoad {
            requests_per_second: report.requests_per_second.max(if is_waiting { 1e-3 } else { 0.0 }),
            gpu_in_flight: state
                .replicas
                .iter()
                .filter(|it| it.is_on_gpu())
                .map(|it| it.seen.load())
                .sum::<u32>()
                .into(),
            pods: in_use.map(|(_, replica)| replica.backend.pod.clone()).collect(),
            ..report
        }
    }

    /// Begins an attempt at the best replica, if there is any.
    pub fn try_attempt(self: &Arc<Self>, profile: &Profile) -> Option<Attempt> {
        self.choose(&mut self.state(), profile, |_| true)
    }

    /// Holds a request until there is a replica, and begins an attempt there.
    pub async fn await_attempt(self: &Arc<Self>, profile: &Profile) -> Attempt {
        let _held = Held::new(self.state().metrics.held.clone());
        loop {
            let changed = self.changed.notified();
            if let Some(attempt) = self.try_attempt(profile) {
                return attempt;
            }
            changed.await;
        }
    }

    /// Begins a retry at a healthy replica that is not one of `others`, if the retry budget allows.
    pub fn begin_retry(
        self: &Arc<Self>,
        profile: &Profile,
        others: &[Arc<Connections>],
        cause: &str,
    ) -> Option<Attempt> {
        let mut state = self.state();
        let now = self.now();
        let stuck = state.listed().filter(|it| state.is_stuck(now, it)).map(|it| it.connections.clone());
        let unfit: Vec<_> = stuck.chain(others.iter().cloned()).collect();
        let is_fit =
            |it: &Replica| !it.seen.is_avoided(now) && !unfit.iter().any(|other| Arc::ptr_eq(other, &it.connections));
        let is_possible = state.listed().any(is_fit) && state.spend_retry(cause);
        is_possible.then(|| self.choose(&mut state, profile, is_fit))?
    }

    pub fn has_healthy_replica(&self) -> bool {
        self.state().listed().any(|replica| !replica.seen.is_avoided(self.now()))
    }

    pub fn is_stuck(&self, connections: &Arc<Connections>) -> bool {
        let state = self.state();
        state.replicas.iter().any(|it| Arc::ptr_eq(&it.connections, connections) && state.is_stuck(self.now(), it))
    }

    fn choose(
        self: &Arc<Self>,
        state: &mut State,
        profile: &Profile,
        is_fit: impl Fn(&Replica) -> bool,
    ) -> Option<Attempt> {
        let now = self.now();
        let holder = profile
            .sequence
            .filter(|sequence| !sequence.is_start)
            .and_then(|sequence| state.replicas.iter().position(|replica| replica.sequences.has(now, sequence.key)));
        let index = holder.or_else(|| {
            let fit = state.listed().enumerate().filter(|(_, replica)| is_fit(replica));
            let offered = fit.map(|(index, it)| (index, &it.seen, it.backend.tier));
            balance::choose(now, &state.targets, &profile.request, offered)
        })?;
        if let Some(sequence) = profile.sequence {
            state.replicas.iter_mut().for_each(|replica| replica.sequences.forget(sequence.key));
            state.replicas[index].sequences.note(now, sequence);
        }
        Some(Attempt::begin(self.clone(), now, &mut state.replicas[index], &profile.request))
    }
}

impl State {
    pub fn find(&mut self, connections: &Arc<Connections>) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| Arc::ptr_eq(&replica.connections, connections))
    }

    pub fn spend_retry(&mut self, cause: &str) -> bool {
        let is_allowed = self.budget.spend();
        self.metrics.retries.with_label_values(&[cause]).inc_by(is_allowed.into());
        is_allowed
    }

    fn listed(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().take(self.list.backends.len())
    }

    /// Returns true if the replica has lost its cores and stopped answering. Silence alone may be a long request.
    fn is_stuck(&self, now: Duration, replica: &Replica) -> bool {
        self.list.displaced.contains(&replica.backend.pod) && replica.seen.is_stalled(now, &self.targets)
    }
}

impl Replica {
    fn new(backend: Backend) -> Self {
        let seen = balance::Replica::named(&backend.pod);
        Self { connections: Connections::new(&backend).into(), backend, seen, sequences: Sequences::default() }
    }

    /// Returns true if the entry names the same pod at the same ports. Anything else about a replica may change.
    fn is(&self, backend: &Backend) -> bool {
        let own = &self.backend;
        own.pod == backend.pod && own.address == backend.address && own.grpc_port == backend.grpc_port
    }

    pub fn is_on_gpu(&self) -> bool {
        self.backend.cores.is_none()
    }

    fn is_in_use(&self) -> bool {
        self.seen.is_busy() || !self.sequences.is_empty()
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
