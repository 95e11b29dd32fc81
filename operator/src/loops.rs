//! The leader's loops. Each has its own pace, so that a new training pod never waits behind other work.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use gleaner_telemetry::Component;
use kube::Client;
use prometheus::{CounterVec, HistogramVec};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    cluster::Cluster,
    metrics::Metrics,
    offline, online,
    pass::{Pass, Reconciler},
    plans,
    polls::{self, Polled},
    power::Power,
    rejected, scheduled, training,
    undecodable::Complaints,
    workload::Defaults,
};

const FIRST_POLL_WITHIN: Duration = Duration::from_secs(5);
/// A loop that has finished no pass for this long has stalled.
const STALL: Duration = Duration::from_secs(45);

/// A pass covers the whole cluster, so in a large one, what can wait waits longer. Each wait has a millisecond for
/// each pod of the cluster, within its range.
struct Pace {
    /// This wait follows each trigger, so that changes that come close together are handled in one pass.
    debounce_ms: RangeInclusive<u64>,
    /// A pass is run this often with no trigger, since loads change, and warm-ups end, with no event to say so.
    resync_ms: RangeInclusive<u64>,
}

impl Pace {
    const PLANS: Self = Self { debounce_ms: 50..=50, resync_ms: 2000..=5000 };
    const SERVICES: Self = Self { debounce_ms: 50..=50, resync_ms: 2000..=3000 };
    /// In a large cluster that changes constantly, the slow loops must leave time for the others.
    const SLOW: Self = Self { debounce_ms: 250..=4000, resync_ms: 2000..=2000 };
}

fn wait_for(pods: usize, range_ms: &RangeInclusive<u64>) -> Duration {
    Duration::from_millis((pods as u64).clamp(*range_ms.start(), *range_ms.end()))
}

struct Loops<'a> {
    client: &'a Client,
    cluster: &'a Cluster,
    durations: HistogramVec,
    errors: CounterVec,
    /// Each loop records here when it last began to wait for its next pass.
    last_passes: RefCell<HashMap<&'static str, Instant>>,
}

pub async fn run(client: &Client, cluster: &Cluster, defaults: &'static Defaults, component: &Component) {
    let durations =
        component.latency_histogram("gleaner_operator_pass_duration_seconds", "The time that a pass takes.", &["loop"]);
    let errors =
        component.counter("gleaner_operator_errors_total", "Objects that a pass could not reconcile.", &["loop"]);
    let loops = Loops { client, cluster, durations, errors, last_passes: RefCell::default() };
    let metrics = Metrics::new(component);
    let (publisher, polled) = watch::channel(Polled::default());
    let mut memory = online::Memory::default();
    let complaints = Complaints::default();
    let mut power = Power::new(client);
    let nodes_to_wake = RefCell::new(HashSet::new());

    let plans = loops.repeat("plans", Pace::PLANS, async |pass| plans::reconcile(pass).await);
    let services = loops.repeat("services", Pace::SERVICES, async |pass| {
        let loads = polled.borrow().routers.clone();
        memory.planner.budget.readings = polled.borrow().gpus.clone();
        online::reconcile(pass, defaults, loads, &mut memory).await;
        memory.planner.budget.report(pass).await;
        nodes_to_wake.replace(memory.planner.nodes_to_wake.clone());
    });
    let mut guards = training::Memory::default();
    let mut batches = offline::Memory::default();
    let jobs = loops.repeat("jobs", Pace::SLOW, async |pass| {
        let Polled { agents, workers, .. } = polled.borrow().clone();
        component.between_scrapes(|| metrics.update(&pass.snapshot));
        training::reconcile(pass, agents.as_deref(), &mut guards).await;
        offline::reconcile(pass, defaults, workers, &mut batches).await;
        scheduled::reconcile(pass, defaults).await;
        rejected::clear_away(pass).await;
        complaints.make(pass).await;
    });
    // Without the load, a new leader's first pass would wake every standby. Without the GPUs' draw, it would start
    // what the power budget has stopped.
    let services = async {
        let is_known = |it: &Polled| it.routers.is_some() && (it.gpus.is_some() || !cluster.has_power_budget());
        _ = timeout(FIRST_POLL_WITHIN, polled.clone().wait_for(is_known)).await;
        services.await;
    };
    let power = loops.repeat("power", Pace::SLOW, async |pass| {
        let planned = nodes_to_wake.borrow().clone();
        power.reconcile(pass, &planned).await;
    });
    tokio::join!(plans, services, jobs, power, polls::run(cluster, publisher), loops.report_stalls(component));
}

impl Loops<'_> {
    async fn repeat(&self, name: &'static str, pace: Pace, mut pass: impl AsyncFnMut(&mut Pass)) {
        let mut reconciler = Reconciler::new(self.client, self.cluster);
        let mut changes = self.cluster.changes();
        self.last_passes.borrow_mut().insert(name, Instant::now());
        loop {
            changes.mark_unchanged();
            let snapshot = reconciler.snapshot().await;
            let start = Instant::now();
            let pods = snapshot.all.pods.len();
            // Held inline, the passes' futures would overflow the stack of an unoptimised build.
            Box::pin(reconciler.run(snapshot, &mut pass)).await;
            self.errors.with_label_values(&[name]).inc_by(reconciler.take_failures() as f64);
            self.durations.with_label_values(&[name]).observe(start.elapsed().as_secs_f64());
            self.last_passes.borrow_mut().insert(name, Instant::now());
            tokio::select! {
                _ = changes.changed() => {}
                () = reconciler.slow_task_finishes() => {}
                () = sleep(wait_for(pods, &pace.resync_ms)) => {}
            }
            sleep(wait_for(pods, &pace.debounce_ms)).await;
        }
    }

    /// Marks the leader as not ready while a loop has stalled, which is how `gleaner doctor` learns of it.
    async fn report_stalls(&self, component: &Component) {
        let help = "1 for a loop that has finished no pass for 45 s.";
        let stalled = component.gauge("gleaner_operator_loop_stalled", help, &["loop"]);
        loop {
            let mut is_ready = true;
            for (name, last_pass) in self.last_passes.borrow().iter() {
                let is_stalled = last_pass.elapsed() > STALL;
                stalled.with_label_values(&[name]).set(is_stalled.into());
                is_ready &= !is_stalled;
            }
            component.set_ready(is_ready);
            sleep(Duration::from_secs(1)).await;
        }
    }
}
