//! The cores agent's metrics. No label names a pod, so the series do not churn with them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use gleaner_crds::Mode;
use gleaner_policy::{cpuset::CpuSet, topology::Topology};
use gleaner_telemetry::Component;
use prometheus::{Counter, CounterVec, Gauge, GaugeVec};

use super::State;

/// How long a namespace's series outlive its last borrower, so that their last values are scraped.
const LINGER: Duration = Duration::from_secs(600);

pub(super) struct Metrics {
    zone_cores: GaugeVec,
    surplus: CounterVec,
    lent: CounterVec,
    training_demand: Gauge,
    repairs: Counter,
    paused: Counter,
    updated_at: Instant,
    /// When each series of `lent` last had a borrower.
    borrowed_at: HashMap<[String; 2], Instant>,
}

impl Metrics {
    pub fn new(component: &Component) -> Self {
        let counter = |name, help| component.plain_counter(name, help);
        let surplus = "Core-time that training did not need. In Observe, none of it was lent.";
        let lent = "Core-time that borrowers were given, used or not. Gaps on training's cores do not count.";
        let demand = "Training's recent peak of use plus waiting.";
        Self {
            zone_cores: component.gauge("gleaner_zone_cores", "Physical cores in each zone.", &["zone"]),
            surplus: component.counter("gleaner_surplus_core_seconds_total", surplus, &["mode"]),
            lent: component.counter("gleaner_lent_core_seconds_total", lent, &["borrower_namespace", "zone"]),
            training_demand: component.plain_gauge("gleaner_training_demand_cpus", demand),
            repairs: counter("gleaner_cgroup_repairs_total", "Values that another program overwrote."),
            paused: counter("gleaner_offline_paused_seconds_total", "Time that the guard spent measuring."),
            updated_at: Instant::now(),
            borrowed_at: HashMap::new(),
        }
    }

    pub fn update(&mut self, state: &State, topology: &Topology) {
        let (partition, now) = (&state.report.partition, Instant::now());
        let seconds = (now - std::mem::replace(&mut self.updated_at, now)).as_secs_f64();
        for (zone, cpus) in
            [("training", partition.training), ("online", partition.online), ("offline", partition.offline)]
        {
            self.zone_cores.with_label_values(&[zone]).set(topology.count_cores(cpus) as f64);
        }
        for (mode, label) in [(Mode::Enforce, "Enforce"), (Mode::Observe, "Observe")] {
            let cores = if mode == state.planned.spec.cores.mode { state.surplus_cores(topology) } else { 0 };
            self.surplus.with_label_values(&[label]).inc_by(cores as f64 * seconds);
        }
        for (labels, cores) in lent_cores(state, topology) {
            self.lent.with_label_values(&labels).inc_by(cores * seconds);
            self.borrowed_at.insert(labels, now);
        }
        for (labels, _) in self.borrowed_at.extract_if(|_, at| now - *at > LINGER) {
            _ = self.lent.remove_label_values(&labels);
        }
        self.training_demand.set(state.report.training_demand_cpus);
        for (counter, total) in [(&self.repairs, state.repairs as f64), (&self.paused, state.paused.as_secs_f64())] {
            counter.inc_by((total - counter.get()).max(0.0));
        }
    }
}

/// Each borrower's cores, by namespace and zone. A core that several share is split between them.
fn lent_cores(state: &State, topology: &Topology) -> Vec<([String; 2], f64)> {
    let (report, partition) = (&state.report, &state.report.partition);
    let offline = if report.is_offline_paused { CpuSet::default() } else { partition.offline };
    let holders = |core: CpuSet| report.borrowers.iter().filter(|it| it.grant.cpus().overlaps(&core)).count();
    let borrowers = state.planned.spec.cores.borrowers.iter().zip(&report.borrowers);
    let shares = borrowers.flat_map(|(planned, borrower)| {
        [("online", partition.online), ("offline", offline)].map(|(zone, cpus)| {
            let held = topology.cores.iter().filter(|core| core.cpus.overlaps(&(borrower.grant.cpus() & cpus)));
            ([planned.pod.namespace.clone(), zone.into()], held.map(|core| 1.0 / holders(core.cpus) as f64).sum())
        })
    });
    shares.collect()
}
