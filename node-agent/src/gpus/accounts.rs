//! Each service's energy on this node. What is measured and what is modelled are never mixed.

use std::{collections::BTreeSet, time::Instant};

use gleaner_crds::PlannedGpuServer;
use gleaner_policy::clocks::{Comparison, StockWindows};
use gleaner_telemetry::Component;
use prometheus::{Counter, CounterVec};

use crate::unix_time;

const COUNTERS: [(&str, &str); 7] = [
    ("gleaner_service_gpu_energy_joules_total", "The energy that NVML counted on the service's GPUs."),
    ("gleaner_service_gpu_requests_total", "The requests that those GPUs answered meanwhile."),
    ("gleaner_service_gpu_output_tokens_total", "The tokens that those GPUs generated meanwhile."),
    (
        "gleaner_service_gpu_modelled_saving_joules_total",
        "A model's estimate of the energy saved against the stock clock.",
    ),
    (
        "gleaner_service_gpu_possible_saving_joules_total",
        "In Observe, the model's estimate of what Enforce would save.",
    ),
    (
        "gleaner_service_gpu_governed_window_joules_total",
        "Measured in the windows just before those at the stock clock.",
    ),
    ("gleaner_service_gpu_stock_window_joules_total", "Measured in the windows at the stock clock, under a like load."),
];

#[derive(Clone)]
pub struct Accounts {
    counters: [CounterVec; 7],
    /// Each service is identified by its namespace and name.
    services: BTreeSet<[String; 2]>,
}

/// Accounts for one replica's energy.
pub struct Account {
    counters: [Counter; 7],
    last: Option<Totals>,
    comparison: Comparison,
}

#[derive(Clone, Copy)]
struct Totals {
    at: Instant,
    joules: f64,
    requests: Option<f64>,
    output_tokens: Option<f64>,
}

pub struct Entry {
    /// These three are running totals, if they could be read.
    pub joules: Option<f64>,
    pub requests: Option<f64>,
    pub output_tokens: Option<f64>,
    /// The savings are those since the last entry.
    pub modelled_saving: f64,
    pub possible_saving: f64,
    pub windows: Option<StockWindows>,
}

impl Accounts {
    pub fn new(component: &Component) -> Self {
        // Prometheus' own labels include namespace and service.
        let counters =
            COUNTERS.map(|(name, help)| component.counter(name, help, &["inference_namespace", "inference"]));
        Self { counters, services: BTreeSet::new() }
    }

    pub fn open(&self, server: &PlannedGpuServer) -> Account {
        let counters = self.counters.each_ref().map(|counter| counter.with_label_values(&labels(server)));
        Account { counters, last: None, comparison: Comparison::default() }
    }

    pub fn keep_only(&mut self, servers: &[PlannedGpuServer]) {
        let before = std::mem::replace(&mut self.services, servers.iter().map(labels).collect());
        for gone in before.difference(&self.services) {
            self.counters.iter().for_each(|counter| _ = counter.remove_label_values(gone));
        }
    }
}

fn labels(server: &PlannedGpuServer) -> [String; 2] {
    [server.pod.namespace.clone(), server.service.clone()]
}

impl Account {
    pub fn enter(&mut self, entry: Entry) {
        let [energy, requests, tokens, modelled, possible, governed, stock] = &self.counters;
        let growth = |before: f64, after: f64| Some(after - before).filter(|growth| (0.0..1e12).contains(growth));
        let now = entry.joules.map(|joules| Totals {
            at: Instant::now(),
            joules,
            requests: entry.requests,
            output_tokens: entry.output_tokens,
        });
        let Some((before, after)) = std::mem::replace(&mut self.last, now).zip(now) else { return };
        let Some(joules) = growth(before.joules, after.joules) else { return };
        let answered = before.requests.zip(after.requests).and_then(|(before, after)| growth(before, after));
        energy.inc_by(joules);
        requests.inc_by(answered.unwrap_or(0.0));
        let generated = before.output_tokens.zip(after.output_tokens).and_then(|(before, after)| growth(before, after));
        tokens.inc_by(generated.unwrap_or(0.0));
        modelled.inc_by(entry.modelled_saving);
        possible.inc_by(entry.possible_saving);

        let elapsed = after.at - before.at;
        let Some((windows, answered)) = entry.windows.zip(answered) else { return };
        if let Some(pair) = self.comparison.observe(windows, unix_time(), elapsed, answered, joules) {
            governed.inc_by(pair[0]);
            stock.inc_by(pair[1]);
        }
    }
}
