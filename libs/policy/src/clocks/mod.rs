//! One replica's GPU clock: the least energy that keeps its targets, and the driver's default when in doubt.
//!
//! The [`Governor`] sees only what a server and NVML publish. From that it corrects a model of the
//! replica, as a batch server or as an LLM server, and keeps a budget of late answers for each target.

mod baseline;
mod batch;
mod correction;
mod governor;
mod llm;
mod pacing;
mod plausibility;
pub mod profile;
mod reading;
mod reports;
mod server;
mod supported;
pub mod sweep;
pub mod tail;

pub use baseline::{Comparison, StockWindows};
pub use governor::{Governor, LOWER_AFTER};
pub use pacing::{PERIOD, Pacing};
pub use plausibility::{Doubt, Plausibility};
pub use reading::{GpuReading, Histogram, Lateness, Reading, Timing, Tokens};
pub use reports::Reports;
pub use server::{ModelledSaving, Prior};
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
