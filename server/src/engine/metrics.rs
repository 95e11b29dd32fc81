use std::time::Duration;

use gleaner_telemetry::Component;
use prometheus::{Counter, Gauge, GaugeVec};

use super::EngineReport;
use crate::model::Model;

pub(super) struct Metrics {
    items: Counter,
    batches: Counter,
    busy: Counter,
    cores: Gauge,
    instances: Gauge,
    threads: Gauge,
    queued: Gauge,
    capacity: GaugeVec,
}

impl Metrics {
    pub fn new(component: &Component, model: &Model) -> Self {
        let counter = |name, help| component.plain_counter(name, help);
        let gauge = |name, help| component.plain_gauge(name, help);
        if let Some(quantised) = &model.quantised {
            gauge("gleaner_server_int8_agreement", "How closely int8 followed fp32 on the samples, up to 1.")
                .set(quantised.agreement);
            gauge("gleaner_server_int8_speedup", "How many times as fast as fp32 int8 ran the samples.")
                .set(quantised.speedup);
        }
        Self {
            items: counter(
                "gleaner_server_items_total",
                "Texts, pairs, images or raw requests that the model has run.",
            ),
            batches: counter("gleaner_server_batches_total", "Runs of the model."),
            busy: counter("gleaner_server_busy_seconds_total", "The time that instances have spent running the model."),
            cores: gauge("gleaner_server_cpus", "The CPUs that the cpuset and the quota allow."),
            instances: gauge("gleaner_server_instances", "Batches that may run at once."),
            threads: gauge("gleaner_server_threads", "Threads for each instance."),
            queued: gauge("gleaner_server_queued_items", "Items that are waiting."),
            capacity: component.gauge(
                "gleaner_server_capacity_items_per_second",
                "What the model could do with this many CPUs.",
                &["cpus"],
            ),
        }
    }

    pub fn count_batch(&self, items: usize, took: Duration) {
        self.items.inc_by(items as f64);
        self.batches.inc();
        self.busy.inc_by(took.as_secs_f64());
    }

    pub fn show(&self, report: &EngineReport, queued: usize) {
        let gauges = [
            (&self.cores, report.cores),
            (&self.instances, report.instances),
            (&self.threads, report.threads),
            (&self.queued, queued),
        ];
        gauges.into_iter().for_each(|(gauge, value)| gauge.set(value as f64));
        self.capacity.reset();
        for (cores, estimate) in &report.capacity {
            self.capacity.with_label_values(&[cores.to_string()]).set(estimate.items_per_second);
        }
    }
}
