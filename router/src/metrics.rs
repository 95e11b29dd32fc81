use std::{collections::HashMap, time::Duration};

use gleaner_telemetry::Component;
use hyper::StatusCode;
use prometheus::{Counter, CounterVec, Gauge, Histogram, HistogramVec};

pub struct Metrics {
    pub backends: Gauge,
    pub held: Gauge,
    pub retries: CounterVec,
    pub lent_core_answers: Counter,
    pub first_token: TokenTimes,
    pub gap: TokenTimes,
    late: Counter,
    durations: HistogramVec,
    by_status: HashMap<StatusCode, Histogram>,
}

pub struct TokenTimes {
    seconds: Histogram,
    late: Counter,
}

impl Metrics {
    pub fn new(component: &Component) -> Self {
        let gauge = |name, help| component.plain_gauge(name, help);
        let counter = |name, help| component.plain_counter(name, help);
        let histogram = |name, help| component.latency_histogram(name, help, &[]).with_label_values::<&str>(&[]);
        let late = "Requests that missed the tightest target on latency or on the first token, or got a 429 or a 5xx.";
        let duration = "The time from a request's arrival to the end of its answer.";
        let first_token = "The time from a streamed request's arrival to its first token.";
        Self {
            backends: gauge("gleaner_router_backends", "Replicas in the router's list."),
            held: gauge("gleaner_router_held_requests", "Requests that are waiting for a replica."),
            retries: component.counter("gleaner_router_retries_total", "Requests that were sent again.", &["cause"]),
            lent_core_answers: counter("gleaner_router_lent_core_answers_total", "Requests that lent cores answered."),
            first_token: TokenTimes {
                seconds: histogram("gleaner_router_time_to_first_token_seconds", first_token),
                late: counter(
                    "gleaner_router_late_first_tokens_total",
                    "First tokens that missed the tightest target.",
                ),
            },
            gap: TokenTimes {
                seconds: histogram("gleaner_router_inter_token_latency_seconds", "The gaps between a stream's tokens."),
                late: counter("gleaner_router_late_token_gaps_total", "Gaps that missed the tightest target."),
            },
            late: counter("gleaner_router_late_requests_total", late),
            durations: component.latency_histogram("gleaner_router_request_duration_seconds", duration, &["code"]),
            by_status: HashMap::new(),
        }
    }

    pub fn record(&mut self, status: StatusCode, took: Duration, is_late: bool) {
        let series = || self.durations.with_label_values(&[status.as_str()]);
        self.by_status.entry(status).or_insert_with(series).observe(took.as_secs_f64());
        if is_late {
            self.late.inc();
        }
    }
}

impl TokenTimes {
    /// Records a time, and returns true if it was late.
    pub fn record(&mut self, took: Duration, target: Option<Duration>) -> bool {
        let is_late = target.is_some_and(|target| took > target);
        self.seconds.observe(took.as_secs_f64());
        if is_late {
            self.late.inc();
        }
        is_late
    }
}
