use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Condition},
};
use kube::{CustomResource, KubeSchema, core::Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{GoodRevision, GpuServing, Mode, Model, PodOptions, Rollout, Span};

/// A service with a latency target, on lent cores, on GPUs, or on both.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "OnlineInference",
    namespaced,
    status = "OnlineInferenceStatus",
    shortname = "gon",
    category = "gleaner",
    doc = "A service with a latency target, on lent cores, on GPUs, or on both.",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Updated", type_ = "integer", json_path = ".status.updatedReplicas"),
    printcolumn(name = "GPU", type_ = "string", json_path = ".status.gpuProduct"),
    printcolumn(name = "Revision", type_ = "string", json_path = ".status.currentRevision", priority = 1),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url", priority = 1),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')")
        .message("metadata.name names a Service and its pods, so it must be a DNS label of at most 40 characters")
)]
#[x_kube(
    validation = Rule::new("has(self.cpu) || has(self.gpu)").message("set cpu, gpu or both"),
    validation = Rule::new("!has(self.cpu) || has(self.cpu.template) || has(self.model)")
        .message("is required by cpu, unless cpu.template runs your own server").field_path(".model"),
    validation = Rule::new("!(has(self.cpu) && has(self.gpu) && has(self.gpu.selector))")
        .message("cannot be combined with gpu.selector, which only governs clocks").field_path(".cpu"),
    validation = Rule::new(format!("!{} || (has(self.cpu) && !has(self.cpu.template) && !has(self.gpu))", is_int8("self")))
        .message("Int8 cannot be combined with gpu or cpu.template, whose servers would answer in another precision")
        .field_path(".model.precision"),
    validation = Rule::new(format!("{} == {}", is_int8("self"), is_int8("oldSelf")))
        .message("cannot change, since a rollout would mix two precisions; create a new service")
        .field_path(".model.precision"),
    validation = Rule::new("!(has(self.replicas) && has(self.gpu) && has(self.gpu.selector))")
        .message("cannot be set for the pods that gpu.selector adopts; scale the workload that runs them").field_path(".replicas"),
    validation = Rule::new(format!("{} || (oldSelf.hasValue() && !{})", has_target_for_cpus("self"), has_target_for_cpus("oldSelf.value()")))
        .optional_old_self(true)
        .message("needs a target whose metric is Latency, since CPU replicas of gleaner-server generate no tokens").field_path(".slo"),
    validation = model_rule("!has(self.gpu.selector)", "cannot be given to the pods that gpu.selector adopts; remove it"),
    validation = model_rule(
        "!(has(self.model.file) || has(self.model.maxLength) || has(self.model.pooling) || has(self.model.promptName) || has(self.model.prompts) || has(self.model.matryoshka))",
        "has file, maxLength, pooling, promptName, prompts or matryoshka, which only gleaner-server reads; use the server's own flags"),
    validation = model_rule(
        "!(self.gpu.server in ['Triton', 'TritonVLLM']) || self.model.uri.matches('^(s3|pvc|file)://')",
        "must be a model repository at s3://, pvc:// or file:/// for Triton"),
    validation = model_rule(
        "self.gpu.server != 'VLLM' || self.model.uri.matches('^(hf://[^/]+/[^/@]+(@.+)?$|(s3|pvc|file)://)')",
        "must be hf://owner/name, or at s3://, pvc:// or file:/// for vLLM"),
    validation = model_rule(
        "!(self.gpu.server in ['SGLang', 'TextEmbeddingsInference']) || self.model.uri.matches('^(hf://[^/]+/[^/@]+(@.+)?$|(pvc|file)://)')",
        "must be hf://owner/name, or at pvc:// or file:/// for this server")
)]
#[serde(rename_all = "camelCase")]
pub struct OnlineInferenceSpec {
    /// The model that gleaner-server runs on CPU replicas. Where that does not run, the model and its Secret are given to the templates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Model>,
    /// The targets to meet, all at once.
    #[schemars(length(min = 1, max = 8))]
    #[x_kube(validation = Rule::new("self.all(it, it.percentile > 1.0) || (oldSelf.hasValue() && oldSelf.value() == self)")
        .optional_old_self(true)
        .message("percentile is a percentage, and must be above 1; write 99 for 0.99"))]
    pub slo: Vec<Objective>,
    /// Replicas on cores lent by training.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<CpuServing>,
    /// Replicas on GPUs, whose clocks are governed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuServing>,
    /// The ModelProfile of this namespace by which GPU types and clocks are chosen. Without one, one is learned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub profile: Option<String>,
    /// A fixed number of replicas, which kubectl scale sets: GPU replicas if there is gpu.template, or else CPU replicas. 0 stops both. Without it, replicas follow the load.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: Option<i32>,
    /// How long a rollout may make no progress before it has failed. By default 10m, or 1h with gpu.template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self.matches('[1-9]')").message("must be above zero"))]
    pub progress_deadline: Option<Span>,
    /// How replicas follow the load, and how they leave.
    #[serde(default)]
    pub scaling: Scaling,
    /// When cores or GPUs are short, higher priorities are served first.
    #[serde(default)]
    pub priority: i32,
    /// Only Enforce borrows cores and locks clocks. Observe reports the clock that it would lock.
    #[serde(default)]
    pub mode: Mode,
    /// Additions to the pods that Gleaner generates.
    #[serde(default)]
    pub pod: PodOptions,
}

fn is_int8(spec: &str) -> String {
    format!("(has({spec}.model) && has({spec}.model.precision) && {spec}.model.precision == 'Int8')")
}

fn has_target_for_cpus(spec: &str) -> String {
    format!("(!has({spec}.cpu) || has({spec}.cpu.template) || {spec}.slo.exists(it, it.metric == 'Latency'))")
}

/// Returns a rule for a model that goes to a GPU server. An object that was stored before the rule existed can still be
/// edited, as long as its model goes to the same server.
fn model_rule(requirement: &str, message: &str) -> Rule {
    let applies = |it: &str| format!("has({it}.model) && has({it}.gpu) && (!has({it}.cpu) || has({it}.cpu.template))");
    let old = "oldSelf.value()";
    let is_unchanged = format!(
        "oldSelf.hasValue() && {} && {old}.model == self.model && {old}.gpu.server == self.gpu.server \
         && has({old}.gpu.selector) == has(self.gpu.selector)",
        applies(old)
    );
    let rule = format!("!({}) || {requirement} || ({is_unchanged})", applies("self"));
    Rule::new(rule).optional_old_self(true).message(message).field_path(".model")
}

impl OnlineInferenceSpec {
    /// Returns the model, unless it is the ONNX model of gleaner-server.
    pub fn model_for_templates(&self) -> Option<&Model> {
        self.model.as_ref().filter(|_| self.cpu.as_ref().is_none_or(|cpu| cpu.template.is_some()))
    }

    pub fn latencies(&self) -> impl Iterator<Item = &Objective> {
        self.slo.iter().filter(|objective| objective.metric == SloMetric::Latency)
    }

    pub fn tightest_latency(&self) -> Option<Span> {
        self.latencies().map(|objective| objective.target).min_by_key(|target| target.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Scaling {
    /// How long the load must stay low before cores or replicas are given up.
    pub down_after: Span,
    /// How long a router holds a request while there is no replica, as when the service wakes from zero.
    pub hold_for: Span,
    /// How long a replica or a router that is to go may take to finish the requests that it has.
    pub drain_for: Span,
}

impl Default for Scaling {
    fn default() -> Self {
        let minutes = |count| Span(std::time::Duration::from_mins(count));
        Self { down_after: minutes(5), hold_for: minutes(2), drain_for: minutes(10) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Objective {
    /// What is timed.
    #[serde(default)]
    pub metric: SloMetric,
    /// The percentage of requests that must meet the target, such as 99 or 99.9.
    #[serde(default = "default_percentile")]
    #[x_kube(validation = Rule::new("self > 0.0 && self < 100.0").message("must be above 0 and below 100"))]
    pub percentile: f64,
    /// The time allowed, such as 200ms.
    #[x_kube(validation = Rule::new("self.matches('[1-9]')").message("must be above zero"))]
    pub target: Span,
}

fn default_percentile() -> f64 {
    99.0
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SloMetric {
    #[default]
    Latency,
    TimeToFirstToken,
    InterTokenLatency,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("self.minReplicas <= self.maxReplicas").message("must not be above maxReplicas").field_path(".minReplicas"))]
#[serde(rename_all = "camelCase")]
pub struct CpuServing {
    /// Physical cores for each replica.
    #[serde(default)]
    pub cores_per_replica: CoreRange,
    /// The fewest replicas. With 0, an idle service sleeps, and a request wakes it.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 0, max = 1000))]
    pub min_replicas: i32,
    /// The most replicas.
    #[serde(default = "default_max_replicas")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_replicas: i32,
    /// Each replica's memory cap.
    #[serde(default = "default_memory")]
    #[schemars(schema_with = "crate::scalars::memory_schema")]
    pub memory: Quantity,
    /// Reserved starts ordinary replicas, with CPU requests, while there is no surplus.
    #[serde(default)]
    pub fallback: Fallback,
    /// Your own server, in place of gleaner-server. Requests go to its port named http, or else its first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<PodTemplateSpec>,
}

pub(crate) fn default_max_replicas() -> i32 {
    8
}

fn default_memory() -> Quantity {
    Quantity("1Gi".into())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("self.min <= self.max").message("must not be above max").field_path(".min"))]
pub struct CoreRange {
    /// The floor, which only training overrides.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 1, max = 1024))]
    pub min: i32,
    /// How far a busy replica may grow, with no restart.
    #[serde(default = "default_max_cores")]
    #[schemars(range(min = 1, max = 1024))]
    pub max: i32,
}

impl Default for CoreRange {
    fn default() -> Self {
        Self { min: 1, max: default_max_cores() }
    }
}

fn default_max_cores() -> i32 {
    16
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Fallback {
    #[default]
    None,
    Reserved,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
// With no status at all, kstatus would take a new service for one that has rolled out.
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct OnlineInferenceStatus {
    /// The generation that this status describes, or -1 until the operator has seen the service.
    pub observed_generation: i64,
    /// Where to send requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// Replicas of any revision, other than those that are stopping.
    pub replicas: i32,
    /// Replicas that can take requests.
    pub ready_replicas: i32,
    /// Replicas of updateRevision.
    pub updated_replicas: i32,
    /// The label selector of the replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// The last revision that rolled out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_revision: Option<String>,
    /// The revision that the spec asks for. It changes with each edit that replaces replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_revision: Option<String>,
    /// The rollout of updateRevision. Absent once it has finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
    /// The last two revisions that rolled out, the later first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub good_revisions: Vec<GoodRevision>,
    /// The CPU replicas that the load calls for.
    pub wanted_replicas: i32,
    /// The cores that it calls for, over all of them.
    pub wanted_cores: i32,
    /// The GPU types that the replicas are on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_product: Option<String>,
    /// The GPU replicas that get traffic. The rest are standbys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_gpu_replicas: Option<i32>,
    /// The commits that model.uri and the last few before it were resolved to, if they name a branch or tag of the hub.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<PinnedModel>,
    /// Ready and Available; Reconciling or Stalled during a rollout; with gpu, ClocksGoverned; with gpu.template, Planned; and AutoscalerConflict, Held, HeldBack, Late and Unpinned while they apply.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PinnedModel {
    /// A value of model.uri.
    pub uri: String,
    /// The commit that every replica is given for it. It is absent while the hub cannot be asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

impl OnlineInferenceStatus {
    /// Returns false for the API server's default, which the operator has yet to replace.
    pub fn is_observed(&self) -> bool {
        self.observed_generation >= 0
    }
}
