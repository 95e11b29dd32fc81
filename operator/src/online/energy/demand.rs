//! What one service's routers report, turned into the rate to plan for.

use std::time::Duration;

use gleaner_policy::fleet::energy::Forecast;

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
}

impl Default for Demand {
    fn default() -> Self {
        Self { forecast: Forecast::new(LEAD_STEPS as usize), step: None, planned_rate: 0.0, core_seconds: None }
    }
}

impl Demand {
    /// Returns the rate to plan for, or `None` until the forecast has a history and while any ready router's report is
    /// missing.
    pub fn rate(&mut self, context: &Context) -> Option<f64> {
        let now = context.now();
        let settings = &context.snapshot.config.energy;
        let rate: f64 =
            context.router_loads()?.iter().map(|it| it.requests_per_second + it.gpu_requests_per_second).sum();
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
