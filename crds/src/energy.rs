//! `GleanerConfig`'s settings for the energy plan and for powering nodes.

use std::time::Duration;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct EnergySettings {
    /// What a GPU node draws by being on, without its GPUs.
    #[schemars(range(min = 0, max = 100000))]
    pub host_watts: f64,
    /// What a lent core adds while it is busy.
    #[schemars(range(min = 0, max = 1000))]
    pub core_watts: f64,
    /// The time from wanting a GPU replica to its first answer, a node's boot included. Load is forecast this far ahead.
    pub lead_time: Span,
    /// How long the load must stay low before a GPU replica is given up.
    pub hold: Span,
}

impl Default for EnergySettings {
    fn default() -> Self {
        let lead_time = Span(Duration::from_mins(3));
        let hold = Span(gleaner_policy::fleet::margins::HOLD);
        Self { host_watts: 250.0, core_watts: 5.0, lead_time, hold }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePower {
    /// The nodes that may be powered off. They are listed here, and not marked, since a node can edit its own marks.
    #[schemars(length(max = 5000))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub nodes: Vec<PoweredNode>,
    /// A Secret of Gleaner's namespace, with the BMCs' username and password, and perhaps ca.crt.
    #[schemars(length(min = 1, max = 253), pattern("^[-a-z0-9.]+$"))]
    pub secret_name: String,
    /// Accept any certificate where none is pinned, which lets whoever can intercept a connection read the password.
    #[serde(default)]
    pub insecure_skip_tls_verify: bool,
    /// So many of those nodes always stay on.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 0))]
    pub min_nodes_on: i32,
    /// How often one node may be taken out of service in any 24 hours.
    #[serde(default = "default_cycles")]
    #[schemars(range(min = 0, max = 100))]
    pub max_cycles_per_day: i32,
    /// How long a node must have been unneeded.
    #[serde(default = "ten_minutes")]
    pub idle_for: Span,
    /// How long a boot or a shutdown may take before the node is given up on, and another is used.
    #[serde(default = "ten_minutes")]
    pub boot_timeout: Span,
}

impl NodePower {
    /// This taint keeps pods off a node while it is drained, off or booting.
    pub const TAINT: &str = "gleaner.dev/power";
    /// A person sets this on a node to keep Gleaner from calling its BMC.
    pub const HANDS_OFF_ANNOTATION: &str = "gleaner.dev/power-hands-off";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoweredNode {
    /// The Node's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Its Redfish ComputerSystem, such as https://10.0.0.7/redfish/v1/Systems/1.
    #[schemars(length(max = 512), pattern("^https://[^@?# ]+$"))]
    pub redfish: String,
    /// The SHA-256 fingerprint of the BMC's certificate, in hex. Then only that one is accepted, whatever its issuer, names and dates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 95), pattern("^[0-9A-Fa-f]{2}(:?[0-9A-Fa-f]{2}){31}$"))]
    pub certificate_sha256: Option<String>,
    /// The UUID that the ComputerSystem must have. By default, the Node's status.nodeInfo.systemUUID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 36), pattern("^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$"))]
    pub uuid: Option<String>,
    /// In place of the common Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253), pattern("^[-a-z0-9.]+$"))]
    pub secret_name: Option<String>,
}

fn default_cycles() -> i32 {
    4
}

fn ten_minutes() -> Span {
    Span(Duration::from_mins(10))
}
