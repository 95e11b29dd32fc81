use std::time::Duration;

use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time},
};
use kube::{CustomResource, KubeSchema};
use regex::{Regex, RegexBuilder};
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
    printcolumn(name = "Mode", type_ = "string", json_path = ".status.mode"),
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

    /// Where the job reports its progress. Without this, Gleaner looks for a signal by itself.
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
#[x_kube(validation = Rule::new("has(self.prometheus) || has(self.log)").message("set prometheus or log"))]
pub struct Progress {
    /// A counter that one of the job's pods serves in Prometheus' text format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prometheus: Option<ProgressCounter>,
    /// Step numbers in the job's log, in a form that Gleaner does not know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<ProgressLog>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ProgressLog {
    /// A regular expression whose first group is the step number, such as `step (\d+)`.
    #[schemars(length(min = 1, max = 256))]
    pub pattern: String,
}

impl ProgressLog {
    /// Compiles the pattern, or says what is wrong with it. Its size is bounded, since the node's agent runs it.
    pub fn compile(&self) -> Result<Regex, String> {
        let regex = RegexBuilder::new(&self.pattern).size_limit(1 << 18).dfa_size_limit(1 << 18).build();
        // The lines before the last only repeat the pattern.
        let regex =
            regex.map_err(|error| error.to_string().lines().last().unwrap_or_default().replace("error: ", ""))?;
        (regex.captures_len() > 1).then_some(regex).ok_or_else(|| "it has no group around the step number".into())
    }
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
    /// The mode in force, which is the more cautious of the job's and GleanerConfig's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// Pods of this job that are on a node and have not finished.
    pub pods: i32,
    /// How often a template's workers have been restarted.
    pub restarts: i32,
    /// How many of those restarts count towards maxRestarts.
    pub failures: i32,
    /// What lending costs the job. Absent if its progress is not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<GuardStatus>,
    /// Its groups of threads that share an affinity mask: up to 32 of those that wait the most.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<RankStatus>,
    /// Cores that were taken back at once for starved threads, since the agents of its nodes started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reclaims: Option<Reclaims>,
    /// When ranks and reclaims were measured. They are written again only when they change markedly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured_at: Option<Time>,
    /// Lending; WithinBudget; with a template, Complete; and Overlapping while another job selects one of its pods.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RankStatus {
    /// The node that it runs on.
    pub node: String,
    /// The CPUs that it may run on. Ranks that are not bound apart are listed as one.
    pub cpus: String,
    /// How many CPUs it uses.
    pub used_cpus: f64,
    /// How many of its threads are waiting for a CPU, on average.
    pub waiting_cpus: f64,
}

impl RankStatus {
    /// Keeps the 32 ranks that wait the most, sorted by node and CPUs. This bounds a job that pins each of its threads.
    pub fn keep_the_worst(ranks: &mut Vec<Self>) {
        ranks.sort_by(|a, b| b.waiting_cpus.total_cmp(&a.waiting_cpus));
        ranks.truncate(32);
        let first_cpu = |rank: &Self| rank.cpus.split([',', '-']).next().and_then(|cpu| cpu.parse::<u32>().ok());
        ranks.sort_by_cached_key(|rank| (rank.node.clone(), first_cpu(rank), rank.cpus.clone()));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reclaims {
    /// How many there have been.
    pub count: i64,
    /// The longest that one took, from the start of the look that showed the starvation.
    pub slowest_millis: i64,
}

impl Reclaims {
    pub fn and(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            slowest_millis: self.slowest_millis.max(other.slowest_millis),
        }
    }
}
