//! One replica's GPU clock: the least energy that keeps its targets, and the driver's default when in doubt.
//!
//! The [`Governor`] sees only what a server and NVML publish. From that it corrects a model of the
//! replica, and keeps a budget of late answers for each target.

mod arrivals;
mod baseline;
mod belief;
mod budget;
mod governor;
mod model;
pub mod profile;
mod reading;
mod stillness;
mod supported;
pub mod sweep;
pub mod tail;

pub use baseline::{Comparison, StockWindows};
pub use governor::{Governor, LOWER_AFTER, ModelledSaving, PERIOD, period_for};
pub use model::Prior;
pub use reading::{GpuReading, Lateness, Reading, Timing};
pub use stillness::Stillness;
pub use supported::Supported;

/// Clocks are ordered by speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clock {
    Locked(u32),
    #[default]
    Default,
}

impl Clock {
    pub fn locked_mhz(self) -> Option<u32> {
        if let Self::Locked(mhz) = self { Some(mhz) } else { None }
    }
}

/// Returns the moving average `known`, updated with `seen` at this weight.
fn blend(known: f64, seen: f64, weight: f64) -> f64 {
    known + weight.min(1.0) * (seen - known)
}
