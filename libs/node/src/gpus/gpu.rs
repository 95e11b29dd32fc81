//! What is known of one GPU.

use std::time::Duration;

use gleaner_policy::clocks::Supported;
use serde::{Deserialize, Serialize};

use super::Fault;

#[derive(Clone, Debug, Default)]
pub struct Gpu {
    pub uuid: String,
    pub product: String,
    pub supported: Option<Supported>,
    pub readings: Readings,
    pub locked_mhz: Option<u32>,
    pub fault: Option<Fault>,
}

/// Holds a GPU's latest readings. Older GPUs lack some of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Readings {
    pub clock_mhz: Option<u32>,
    /// A power cap or heat is holding the clock down.
    pub is_throttled: bool,
    pub watts: Option<f64>,
    /// The GPU ran a kernel for this fraction of NVML's last sampling period.
    pub utilisation: Option<f64>,
    /// Energy is counted from when the driver was loaded.
    pub joules: Option<f64>,
    /// The counters are read only while the GPU has no clock order.
    pub counters: Counters,
}

/// Counts the work that a GPU has done since this process first read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub nvlink_bytes: Option<Total>,
    pub pcie_bytes: Option<Total>,
    pub tensor_cycles: Option<Total>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Total {
    /// The timestamp is the middle of the NVML call, as the time since the Unix epoch.
    pub at: Duration,
    pub value: f64,
}
