use std::time::Duration;

use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector},
};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{GuardStatus, Mode, Percent, Span};

/// Training pods whose idle cores may be lent to inference.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "TrainingJob",
    namespaced,
    status = "TrainingJobStatus",
    shortname = "gtj",
    category = "gleaner",
    doc = "Training pods whose idle cores may be lent to inference.",
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "Pods", type_ = "integer", json_path = ".status.pods"),
    printcolumn(name = "Lending", type_ = "string", json_path = ".status.conditions[?(@.type==\"Lending\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Lending\")].reason"),
    printcolumn(name = "Guard", type_ = "string", json_path = ".status.guard.regime.level"),
    printcolumn(name = "Slowdown%", type_ = "number", json_path = ".status.guard.slowdownPercent"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    validation = Rule::new("!has(self.spec.template) || self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')")
        .message("metadata.name names a Service and its pods, so it must be a DNS label of at most 50 characters")
)]
#[x_kube(
    validation = Rule::new("has(self.selector) != has(self.template)").message("set exactly one of selector and template"),
    validation = Rule::new("has(self.template) == has(oldSelf.template)").message("template cannot be added or removed"),
    validation = Rule::new("has(self.template) || self.workers == 1").message("needs a template").field_path(".workers")
)]
#[serde(rename_all = "camelCase")]
pub struct TrainingJobSpec {
    /// Adopts the pods of this namespace that match, whoever runs them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("(has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions) && size(self.matchExpressions) > 0)")
        .message("must not be empty, which would adopt every pod of the namespace"))]
    pub selector: Option<LabelSelector>,

    /// Runs this pod as an Indexed Job, with a headless Service and torchrun's variables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change, since training is never restarted"))]
    pub template: Option<PodTemplateSpec>,

    /// How many pods to run from the template.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 1, max = 10000))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change, since training is never restarted"))]
    pub workers: i32,

    /// How often a template's workers are restarted, all together, after one fails. Evictions and lost nodes do not count.
    #[serde(default = "default_max_restarts")]
    #[schemars(range(min = 0))]
    pub max_restarts: i32,

    /// The most that lending may slow this job.
    #[serde(default = "default_max_slowdown")]
    pub max_slowdown: Percent,

    /// Physical cores that each pod keeps, however idle it is.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 1, max = 1024))]
    pub min_cores_per_pod: i32,

    /// Nothing is lent from a pod that has run for less than this.
    #[serde(default = "default_warmup")]
    pub warmup: Span,

    /// Where the job reports its progress, by which slowdown is judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,

    /// Enforce lends, Observe reports what would be lent, Disabled does neither.
    #[serde(default)]
    pub mode: Mode,
}

pub fn default_max_slowdown() -> Percent {
    Percent(2.0)
}

fn default_max_restarts() -> i32 {
    3
}

pub fn default_warmup() -> Span {
    Span(Duration::from_secs(120))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Progress {
    /// A counter that each pod serves in Prometheus' text format.
    pub prometheus: ProgressCounter,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ProgressCounter {
    /// The pod's metrics port.
    #[schemars(range(min = 1, max = 65535))]
    pub port: i32,
    /// The path of the metrics page.
    #[serde(default = "crate::metrics_path")]
    #[schemars(length(max = 256), pattern(crate::URL_PATH))]
    pub path: String,
    /// The counter's name, such as train_steps_total.
    #[schemars(length(max = 256), pattern(crate::METRIC_NAME))]
    pub metric: String,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TrainingJobStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// Pods of this job that are on a node and have not finished.
    pub pods: i32,
    /// How often a template's workers have been restarted.
    pub restarts: i32,
    /// How many of those restarts count towards maxRestarts.
    pub failures: i32,
    /// What lending costs the job. Absent if its progress is not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<GuardStatus>,
    /// Lending; WithinBudget; with a template, Complete; and Overlapping while another job selects one of its pods.
    pub conditions: Vec<Condition>,
}
