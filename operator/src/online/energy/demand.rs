//! What one service's routers report, turned into the rate to plan for.

use std::time::Duration;

use gleaner_policy::fleet::{
    energy::Forecast,
    lateness::{Lateness, Sample, Timed},
};
use gleaner_telemetry::reports::RouterLoad;

use crate::online::{Context, sizing};

/// The forecast takes this many steps in one lead time.
const LEAD_STEPS: u32 = 6;

pub(super) struct Demand {
    forecast: Forecast,
    /// The forecast's current step has a start time, and the rates seen since then.
    step: Option<(Duration, Vec<f64>)>,
    planned_rate: f64,
    /// A request last cost a CPU replica this many core-seconds.
    pub core_seconds: Option<f64>,
    pub lateness: Lateness,
}

impl Default for Demand {
    fn default() -> Self {
        Self {
            forecast: Forecast::new(LEAD_STEPS as usize),
            step: None,
            planned_rate: 0.0,
            core_seconds: None,
            lateness: Lateness::default(),
        }
    }
}

impl Demand {
    /// Returns the rate to plan for, or `None` until the forecast has a history and while any ready router's report is
    /// missing.
    pub fn rate(&mut self, context: &Context) -> Option<f64> {
        let now = context.now();
        let settings = &context.snapshot.config.energy;
        let loads = context.router_loads();
        self.lateness.observe(now, &sample(context, loads.as_deref().unwrap_or_default()));
        let rate: f64 = loads?.iter().map(|it| it.requests_per_second + it.gpu_requests_per_second).sum();
        self.core_seconds = sizing::load(context).and_then(|load| load.core_seconds).or(self.core_seconds);

        let (since, rates) = self.step.get_or_insert_with(|| (now, Vec::new()));
        rates.push(rate);
        if now.saturating_sub(*since) >= settings.lead_time.0 / LEAD_STEPS {
            let mean = rates.iter().sum::<f64>() / rates.len() as f64;
            (self.planned_rate, self.step) =
                (self.forecast.observe(now, mean, settings.hold.0), Some((now, Vec::new())));
        }
        self.forecast.has_history().then_some(self.planned_rate)
    }
}

fn sample(context: &Context, loads: &[&RouterLoad]) -> Sample {
    let service = context.service;
    let timed = |(index, target): (usize, _)| {
        let reports = || loads.iter().filter_map(|load| load.gpu_lateness.get(index));
        Timed {
            per_second: reports().map(|it| it.timed_per_second).sum(),
            late_per_second: reports().map(|it| it.late_per_second).sum(),
            target,
        }
    };
    Sample {
        rate: loads.iter().map(|it| it.gpu_requests_per_second).sum(),
        in_flight: loads.iter().map(|it| it.gpu_in_flight).sum(),
        replicas: service.status.as_ref().and_then(|it| it.active_gpu_replicas).unwrap_or(0).unsigned_abs() as usize,
        targets: gleaner_crds::targets(&service.spec.slo).into_iter().enumerate().map(timed).collect(),
    }
}
