//! The leader's loops. Each has its own pace, so that a new training pod never waits behind other work.

use std::{
    cell::RefCell,
    collections::HashSet,
    time::{Duration, Instant},
};

use gleaner_telemetry::Component;
use kube::{Api, Client};
use prometheus::{CounterVec, HistogramVec};
use tokio::sync::watch;

use crate::{
    cluster::{Cluster, Snapshot},
    metrics::Metrics,
    offline, online, plans,
    polls::{self, Polled},
    power::Power,
    rejected, training,
    undecodable::Complaints,
    workload::Defaults,
    writer::Writer,
};

const FIRST_POLL_WITHIN: Duration = Duration::from_secs(5);

/// A pass covers the whole cluster, so in a large one, what can wait waits longer.
#[derive(Clone, Copy)]
struct Pace {
    /// After each pass. News that comes meanwhile is handled together.
    rest: RangeOfWaits,
    /// How long news is waited for. Loads change, and warm-ups and backoffs end, with no event to say so.
    turn: RangeOfWaits,
}

/// The shortest and the longest, in milliseconds. Between them a wait has one for each pod of the cluster.
type RangeOfWaits = (u64, u64);

impl Pace {
    const PLANS: Self = Self { rest: (50, 50), turn: (2000, 5000) };
    const SERVICES: Self = Self { rest: (50, 50), turn: (2000, 2000) };
    /// In a large cluster that never rests, these must leave the others time.
    const SLOW: Self = Self { rest: (250, 4000), turn: (2000, 2000) };

    fn rest_and_turn(self, pods: usize) -> [Duration; 2] {
        [self.rest, self.turn].map(|(shortest, longest)| Duration::from_millis((pods as u64).clamp(shortest, longest)))
    }
}

struct Loops<'a> {
    client: &'a Client,
    cluster: &'a Cluster,
    durations: HistogramVec,
    errors: CounterVec,
}

pub async fn run(client: &Client, cluster: &Cluster, defaults: &Defaults, component: &Component) {
    let durations =
        component.latency_histogram("gleaner_operator_pass_duration_seconds", "The time that a pass takes.", &["loop"]);
    let errors =
        component.counter("gleaner_operator_errors_total", "Objects that a pass could not reconcile.", &["loop"]);
    let loops = Loops { client, cluster, durations, errors };
    let metrics = Metrics::new(component);
    let (publisher, polled) = watch::channel(Polled::default());
    let (mut memory, mut complaints) = (online::Memory::default(), Complaints::default());
    let mut power = Power::new(Api::default_namespaced(client.clone()));
    let nodes_to_wake = RefCell::new(HashSet::new());

    let plans = loops.repeat("plans", Pace::PLANS, async |writer, snapshot| plans::reconcile(writer, snapshot).await);
    let services = loops.repeat("services", Pace::SERVICES, async |writer, snapshot| {
        let loads = polled.borrow().routers.clone();
        let failures = online::reconcile(writer, snapshot, defaults, loads.as_deref(), &mut memory).await;
        nodes_to_wake.replace(memory.planner.nodes_to_wake.clone());
        failures
    });
    let jobs = loops.repeat("jobs", Pace::SLOW, async |writer, snapshot| {
        let Polled { agents, workers, .. } = polled.borrow().clone();
        component.between_scrapes(|| metrics.update(snapshot));
        training::reconcile(writer, snapshot, agents.as_deref()).await
            + offline::reconcile(writer, snapshot, defaults, workers.as_deref()).await
            + rejected::clear_away(writer, snapshot).await
            + complaints.make(writer, snapshot).await
    });
    // Without the load, a new leader's first pass would wake every standby.
    let services = async {
        _ = tokio::time::timeout(FIRST_POLL_WITHIN, polled.clone().wait_for(|polled| polled.routers.is_some())).await;
        services.await;
    };
    // A slow BMC holds up nothing else.
    let power = loops.repeat("power", Pace::SLOW, async |writer, snapshot| {
        let planned = nodes_to_wake.borrow().clone();
        power.reconcile(writer, snapshot, &planned).await
    });
    tokio::join!(plans, services, jobs, power, polls::run(cluster, publisher));
}

impl Loops<'_> {
    /// Like every `reconcile`, a pass returns the number of objects that failed, and has logged why.
    async fn repeat(&self, name: &str, pace: Pace, mut pass: impl AsyncFnMut(&Writer, &Snapshot) -> usize) {
        let (writer, mut news) = (Writer::new(self.client.clone(), self.cluster), self.cluster.news());
        loop {
            news.mark_unchanged();
            let start = Instant::now();
            let snapshot = self.cluster.snapshot();
            let (failures, [rest, turn]) =
                (pass(&writer, &snapshot).await, pace.rest_and_turn(snapshot.all.pods.len()));
            drop(snapshot);
            self.errors.with_label_values(&[name]).inc_by(failures as f64);
            self.durations.with_label_values(&[name]).observe(start.elapsed().as_secs_f64());
            self.cluster.catch_up_with(writer.finish_pass()).await;
            _ = tokio::time::timeout(turn, news.changed()).await;
            tokio::time::sleep(rest).await;
        }
    }
}
