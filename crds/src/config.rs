use gleaner_policy::fleet::admission::Allowance;
use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    EnergySettings, GleanerConfigStatus, Mode, NodePower, Percent, PowerBudget, Progress, Span, quantity_value,
};

/// Cluster-wide settings. Without this object, every default applies.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "GleanerConfig",
    status = "GleanerConfigStatus",
    shortname = "gcfg",
    category = "gleaner",
    doc = "Cluster-wide settings. Without this object, every default applies.",
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    validation = Rule::new("self.metadata.name == 'default'").message("metadata.name must be default: a cluster has one GleanerConfig")
)]
#[serde(rename_all = "camelCase", default)]
pub struct GleanerConfigSpec {
    /// Enforce acts, Observe only reports, Disabled restores every node. An object's own mode can only be more cautious.
    pub mode: Mode,
    /// The nodes on which Gleaner may lend cores, start GPU replicas, lock clocks and switch power. By default, all of them. Routers, reserved replicas and training may run anywhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// Rules that make TrainingJobs, so that nobody writes one for each run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub lenders: Vec<LenderRule>,
    /// Who may borrow. The first rule that matches a namespace applies. With no rules, anyone may.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub borrowers: Vec<BorrowerRule>,
    /// What the energy plan assumes.
    pub energy: EnergySettings,
    /// Powering idle nodes off, over Redfish. Without it, empty nodes are left to the cluster's autoscaler.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_power: Option<NodePower>,
    /// Limits in watts, which all draw counts against, and to which only inference yields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_budget: Option<PowerBudget>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LenderRule {
    /// The namespaces to look in. By default, all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// The pods that train. By default, all that have the groupBy label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// A pod label. Each of its values gets one TrainingJob.
    #[schemars(length(min = 1, max = 317))]
    pub group_by: String,
    /// As in a TrainingJob.
    #[serde(default = "crate::default_max_slowdown")]
    pub max_slowdown: Percent,
    /// As in a TrainingJob.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 1, max = 1024))]
    pub min_cores_per_pod: i32,
    /// As in a TrainingJob.
    #[serde(default = "crate::default_warmup")]
    pub warmup: Span,
    /// As in a TrainingJob.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// As in a TrainingJob.
    #[serde(default)]
    pub mode: Mode,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BorrowerRule {
    /// The namespaces that may borrow. By default, all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// The most cores that each of these namespaces may hold, for online replicas and offline work together.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub max_cores: Option<i32>,
    /// The most that the memory caps of each namespace's borrowers may add up to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "crate::scalars::memory_schema")]
    pub max_memory: Option<Quantity>,
    /// Higher priorities are lowered to this, for cores and for GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<i32>,
}

impl BorrowerRule {
    pub fn allowance(&self) -> Allowance {
        let memory_bytes = self.max_memory.as_ref().map(|most| quantity_value(most).unwrap_or(0.0) as u64);
        Allowance { cores: self.max_cores.map(i32::unsigned_abs), memory_bytes }
    }
}
