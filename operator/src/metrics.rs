//! What objects' specs and statuses say, for dashboards and alerts. Only the leader publishes these.

use std::{cell::RefCell, collections::HashMap};

use gleaner_crds::{OnlineInference, SloMetric::*, TrainingJob, names};
use gleaner_telemetry::Component;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use prometheus::{CounterVec, GaugeVec};

use crate::{
    cluster::{PowerRecord, Snapshot, pods},
    training::{self, guard},
};

const OF_JOBS: [(&str, &str); 7] = [
    ("gleaner_training_slowdown_ratio", "How much longer borrowers make steps. Absent with too few trials."),
    ("gleaner_training_slowdown_margin_ratio", "Half the width of its 95% interval."),
    ("gleaner_training_slowdown_budget_ratio", "The job's maxSlowdown."),
    ("gleaner_training_guard_trials", "Pauses that gave a measurement."),
    ("gleaner_training_guard_level", "The guard's level: 0 is Soak, 1 Apart, 4 NoOffline and 5 OnlineFloors."),
    ("gleaner_training_offline_duty_ratio", "The share of the time for which the guard lets offline work run."),
    ("gleaner_training_gpus", "The GPUs that the job's pods hold."),
];
const OF_SERVICES: [(&str, &str); 4] = [
    ("gleaner_service_latency_target_seconds", "The service's tightest Latency target."),
    (
        "gleaner_service_late_budget_ratio",
        "The share of requests that may be late or fail, by that target or else by one on tokens.",
    ),
    ("gleaner_service_ready_replicas", "Replicas that can take requests."),
    ("gleaner_service_wanted_cores", "The cores that the load calls for."),
];
const OF_POWER_LIMITS: [(&str, &str); 5] = [
    ("gleaner_power_limit_watts", "The limit now. Absent if there is none at this time of day."),
    ("gleaner_power_drawn_watts", "What its nodes draw, measured and declared."),
    ("gleaner_power_measured_watts", "The part of that which their GPUs report."),
    ("gleaner_power_fixed_watts", "The part that never yields, at its highest in the last minute."),
    ("gleaner_power_unmeasured_gpus", "GPUs from which there is no reading."),
];

pub struct Metrics {
    jobs: [GaugeVec; 7],
    services: [GaugeVec; 4],
    power_limits: [GaugeVec; 5],
    held_back: GaugeVec,
    power_phase: GaugeVec,
    agent_ready: GaugeVec,
    rows: CounterVec,
    /// Each offline job's UID maps to its rows that have been counted. It is `None` before the first update.
    counted_rows: RefCell<Option<HashMap<Option<String>, i64>>>,
}

impl Metrics {
    pub fn new(component: &Component) -> Self {
        let phase = "1 for the phase that a node of nodePower is in.";
        Self {
            jobs: OF_JOBS.map(|(name, help)| component.gauge(name, help, &["namespace", "training_job", "signal"])),
            services: OF_SERVICES
                .map(|(name, help)| component.gauge(name, help, &["inference_namespace", "inference"])),
            power_limits: OF_POWER_LIMITS.map(|(name, help)| component.gauge(name, help, &["limit"])),
            held_back: component.gauge(
                "gleaner_power_held_back_pods",
                "The replicas or workers that a power limit withholds, or in Observe, would.",
                &["limit", "kind", "inference_namespace", "inference"],
            ),
            power_phase: component.gauge("gleaner_node_power_phase", phase, &["node", "phase"]),
            agent_ready: component.gauge(
                "gleaner_agent_ready",
                "0 for an agent's pod that is not ready.",
                &["node", "agent"],
            ),
            rows: component.counter(
                "gleaner_offline_rows_total",
                "Rows that offline jobs have answered.",
                &["borrower_namespace"],
            ),
            counted_rows: RefCell::default(),
        }
    }

    /// Sets every gauge from the snapshot. Call it within [`Component::between_scrapes`].
    pub fn update(&self, snapshot: &Snapshot) {
        self.jobs.iter().chain(&self.services).chain([&self.power_phase, &self.agent_ready]).for_each(GaugeVec::reset);
        self.set_power_budget(snapshot);
        snapshot.all.training_jobs.iter().for_each(|job| self.set_job(snapshot, job));
        self.count_rows(snapshot);
        snapshot.all.services.iter().for_each(|service| self.set_service(service));
        snapshot.all.pods.iter().for_each(|pod| self.set_agent(snapshot, pod));
        let listed = snapshot.config.node_power.iter().flat_map(|power| &power.nodes);
        for node in listed.filter_map(|listed| snapshot.node(&listed.name)) {
            self.power_phase
                .with_label_values(&[node.name_any(), format!("{:?}", PowerRecord::of(node).phase)])
                .set(1.0);
        }
    }

    /// Reports an agent's readiness. A pod that never starts is never scraped, so Prometheus cannot tell by itself that
    /// it is down.
    fn set_agent(&self, snapshot: &Snapshot, pod: &Pod) {
        let agent = [names::CORES_AGENT, names::GPUS_AGENT].into_iter().find(|name| snapshot.is_agent(pod, name));
        if let Some((node, agent)) = pods::node(pod).zip(agent) {
            self.agent_ready.with_label_values(&[node, agent]).add(pods::is_ready(pod).into());
        }
    }

    /// Counts the rows since the last update. Those that a new leader finds were counted by the one before it.
    fn count_rows(&self, snapshot: &Snapshot) {
        let before = self.counted_rows.take();
        let mut counted = HashMap::new();
        for job in &snapshot.all.batches {
            let done = job.status.as_ref().map_or(0, |status| status.rows_done);
            let known = before.as_ref().map_or(done, |before| before.get(&job.uid()).copied().unwrap_or(0));
            let rows = self.rows.with_label_values(&[job.namespace().unwrap_or_default()]);
            rows.inc_by(done.saturating_sub(known).max(0) as f64);
            counted.insert(job.uid(), done.max(known));
        }
        self.counted_rows.replace(Some(counted));
    }

    fn set_power_budget(&self, snapshot: &Snapshot) {
        self.power_limits.iter().chain([&self.held_back]).for_each(GaugeVec::reset);
        let Some(status) = snapshot.config_status() else { return };
        for it in &status.power_limits {
            let values = [
                it.watts,
                Some(it.drawn_watts),
                Some(it.measured_watts),
                Some(it.fixed_watts),
                Some(it.unmeasured_gpus),
            ];
            set(&self.power_limits, std::slice::from_ref(&it.name), values.map(|value| value.map(f64::from)));
        }
        for it in &status.held_back {
            // No label names a pod.
            let name = if it.kind == "Pod" { "" } else { &it.name };
            self.held_back.with_label_values(&[it.limit.as_str(), &it.kind, &it.namespace, name]).add(it.pods.into());
        }
    }

    fn set_job(&self, snapshot: &Snapshot, job: &TrainingJob) {
        let status = job.status.as_ref().and_then(|status| status.guard.as_ref());
        let signal = status.map_or("None".into(), |status| format!("{:?}", status.signal));
        let regime = guard::regime(job);
        let values = [
            status.and_then(|status| status.slowdown_percent).map(|percent| percent / 100.0),
            status.and_then(|status| status.margin_percent).map(|percent| percent / 100.0),
            Some(job.spec.max_slowdown.share()),
            Some(status.map_or(0, |status| status.trials).into()),
            Some((regime.level() as u8).into()),
            Some(regime.dose.duty),
            Some(
                training::selected_pods(snapshot, job)
                    .map(|pod| f64::from(snapshot.gpus_held(pod, names::NVIDIA_GPU)))
                    .sum(),
            ),
        ];
        set(&self.jobs, &[job.namespace().unwrap_or_default(), job.name_any(), signal], values);
    }

    fn set_service(&self, service: &OnlineInference) {
        let tightest = |metric| service.spec.slo.iter().filter(|it| it.metric == metric).min_by_key(|it| it.target.0);
        // Routers count a late first token as a late request, and a failure under any target.
        let budgeted = [Latency, TimeToFirstToken, InterTokenLatency].into_iter().find_map(tightest);
        let values = [
            tightest(Latency).map(|objective| objective.target.0.as_secs_f64()),
            budgeted.map(|objective| (100.0 - objective.percentile) / 100.0),
            service.status.as_ref().map(|status| status.ready_replicas.into()),
            service.status.as_ref().map(|status| status.wanted_cores.into()),
        ];
        set(&self.services, &[service.namespace().unwrap_or_default(), service.name_any()], values);
    }
}

fn set<const N: usize>(gauges: &[GaugeVec; N], labels: &[String], values: [Option<f64>; N]) {
    for (gauge, value) in gauges.iter().zip(values) {
        value.inspect(|value| gauge.with_label_values(labels).set(*value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_with_only_token_targets_has_a_budget_for_late_requests() {
        let metrics = Metrics::new(&Component::default());
        metrics.update(&Snapshot::from_yaml(
            "{kind: OnlineInference, metadata: {name: s, namespace: a}, spec: {slo: [
              {metric: InterTokenLatency, target: 50ms}, {metric: TimeToFirstToken, target: 1s, percentile: 95}]}}",
        ));
        assert_eq!(metrics.services[1].with_label_values(&["a", "s"]).get(), 0.05);
    }

    #[test]
    fn rows_are_counted_once_and_never_those_from_before_the_election() {
        let job = |(name, rows): &(&str, i64)| {
            format!(
                "{{apiVersion: gleaner.dev/v1alpha1, kind: OfflineInference, metadata: {{name: {name}, namespace: a}},
                  spec: {{input: {{uri: 's3://a/b'}}, output: {{uri: 's3://a/c'}}}}, status: {{rowsDone: {rows}}}}}"
            )
        };
        let metrics = Metrics::new(&Component::default());
        for (jobs, total) in [
            (&[("old", 500)][..], 0.0),
            (&[("old", 700), ("new", 30)], 230.0),
            (&[("old", 600)], 230.0),
            (&[("old", 710)], 240.0),
        ] {
            metrics.update(&Snapshot::from_yaml(&jobs.iter().map(job).collect::<Vec<_>>().join("\n---\n")));
            assert_eq!(metrics.rows.with_label_values(&["a"]).get(), total);
        }
    }
}
