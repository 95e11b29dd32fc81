//! The GPUs' half of a `NodePlan`.

use std::time::Duration;

use gleaner_policy::clocks::sweep;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{GpuProfile, MetricsMapping, Mode, Objective, PodRef, Span, StockWindows};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedGpuServer {
    /// The pod.
    pub pod: PodRef,
    /// The name of its OnlineInference.
    pub service: String,
    /// The pod's IP address.
    pub address: String,
    /// Only Enforce locks clocks.
    pub mode: Mode,
    /// How to read its load.
    pub metrics: MetricsMapping,
    /// For Triton, its HTTP port, at which it tells which models are steps of an ensemble.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub triton_port: Option<i32>,
    /// Its routers see a target missed, so its clocks are left alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_late: bool,
    /// The power budget holds its clocks to two thirds of the top one, even while it is late.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_capped: bool,
    /// No router of ours stands before it, so it is governed only if it publishes percentiles.
    #[serde(default)]
    pub needs_percentiles: bool,
    /// The latency targets to keep.
    #[schemars(length(max = 8))]
    pub slo: Vec<Objective>,
    /// Its model's profile on this node's GPU type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<GpuProfile>,
    /// With no profile, what earlier replicas learned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub learned: Option<GpuProfile>,
    /// When it runs at the stock clock, for comparison.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stock_windows: Option<StockWindows>,
    /// What `gleaner profile` has asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sweep: Option<ClockSweep>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuType {
    /// The GPUs' name, spelled as in the node label nvidia.com/gpu.product.
    pub product: String,
    /// The memory of each.
    #[serde(rename = "memoryMiB", skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<i64>,
    /// How many cards the agent has counted, unless one is under MIG.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cards: Option<i32>,
    /// They come from NVIDIA's DRA driver.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dra: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimedGpu {
    /// The namespace of the ResourceClaim.
    pub namespace: String,
    /// Its name.
    pub claim: String,
    /// The device's name in the node's ResourceSlice.
    pub device: String,
    /// The UUID of the GPU, or of the MIG device.
    pub uuid: String,
    /// Its address on the PCI bus, which tells its NUMA node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci_address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClockSweep {
    /// In seconds since the Unix epoch.
    pub start: i64,
    /// The time at each clock, in each of three passes.
    pub step: Span,
    /// How many clocks.
    pub clocks: i32,
}

impl ClockSweep {
    pub const MOST_CLOCKS: i32 = 64;

    /// Converts the sweep to the policy's type. Returns `None` if it is out of bounds.
    pub fn to_policy(self) -> Option<sweep::Sweep> {
        let start = Duration::from_secs(self.start.try_into().ok()?);
        let sweep = sweep::Sweep { start, step: self.step.0, clocks: self.clocks.unsigned_abs() };
        let is_bounded = sweep.step >= Duration::from_secs(1) && sweep.length() <= sweep::Sweep::LONGEST;
        (is_bounded && (2..=Self::MOST_CLOCKS).contains(&self.clocks)).then_some(sweep)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpusStatus {
    /// The generation of the plan in force.
    pub observed_generation: i64,
    /// Each GPU of the node.
    pub devices: Vec<GpuStatus>,
    /// What has been measured of the planned servers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub profiles: Vec<MeasuredProfiles>,
    /// NvmlAvailable.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuStatus {
    /// NVML's UUID.
    pub uuid: String,
    /// NVML's name for the GPU.
    pub product: String,
    /// Its memory.
    #[serde(rename = "memoryMiB", default, skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<i64>,
    /// MIG is on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mig: bool,
    /// The planned server or the trainer that holds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodRef>,
    /// Governed, or why not.
    pub reason: String,
    /// The reason in full.
    pub message: String,
}

/// Each profile's product is NVML's name for the GPU, and not the node's label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MeasuredProfiles {
    /// The server.
    pub pod: PodRef,
    /// From live traffic, if it has no profile or generates tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub learned: Option<GpuProfile>,
    /// The outcome of its sweep.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swept: Option<Swept>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Swept {
    /// That of the sweep.
    pub start: i64,
    /// What it measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<GpuProfile>,
    /// Or why it could not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}
