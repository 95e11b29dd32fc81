//! What is known of one GPU.

use std::{path::Path, time::Duration};

use gleaner_policy::clocks::Supported;
use serde::{Deserialize, Serialize};

use super::Fault;
use crate::error::read_text;

#[derive(Clone, Debug, Default)]
pub struct Gpu {
    pub uuid: String,
    pub product: String,
    /// The GPU's device file is `/dev/nvidia` followed by this number, which need not be its index.
    pub minor: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub has_mig_on: bool,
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

/// Returns the NUMA node of the device at this PCI address, or `None` if the machine does not say.
pub fn numa_node(sysfs: &Path, pci_address: &str) -> Option<usize> {
    let is_address = pci_address.chars().all(|it| it.is_ascii_hexdigit() || ":.".contains(it));
    let path = sysfs.join("bus/pci/devices").join(pci_address.to_lowercase()).join("numa_node");
    read_text(is_address.then_some(&path)?).ok()?.parse().ok()
}
