use std::{collections::HashMap, time::Duration};

use gleaner_telemetry::Component;
use hyper::StatusCode;
use prometheus::{Counter, CounterVec, Gauge, Histogram, HistogramVec};

pub struct Metrics {
    pub backends: Gauge,
    pub held: Gauge,
    pub retries: CounterVec,
    late: Counter,
    durations: HistogramVec,
    by_status: HashMap<StatusCode, Histogram>,
}

impl Metrics {
    pub fn new(component: &Component) -> Self {
        let gauge = |name, help| component.plain_gauge(name, help);
        let late = "Requests that took longer than the tightest latency target, or got a 5xx.";
        let duration = "The time from a request's arrival to the end of its answer.";
        Self {
            backends: gauge("gleaner_router_backends", "Replicas in the router's list."),
            held: gauge("gleaner_router_held_requests", "Requests that are waiting for a replica."),
            retries: component.counter("gleaner_router_retries_total", "Requests that were sent again.", &["cause"]),
            late: component.plain_counter("gleaner_router_late_requests_total", late),
            durations: component.latency_histogram("gleaner_router_request_duration_seconds", duration, &["code"]),
            by_status: HashMap::new(),
        }
    }

    pub fn record(&mut self, status: StatusCode, took: Duration, target: Option<Duration>) {
        let series = || self.durations.with_label_values(&[status.as_str()]);
        self.by_status.entry(status).or_insert_with(series).observe(took.as_secs_f64());
        if status.is_server_error() || target.is_some_and(|target| took > target) {
            self.late.inc();
        }
    }
}
