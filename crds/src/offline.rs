use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{Condition, Time},
    },
};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Access, Model, Percent, PodOptions, Span};

/// A batch job on the lent cores that online services leave.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gleaner.dev",
    version = "v1alpha1",
    kind = "OfflineInference",
    namespaced,
    status = "OfflineInferenceStatus",
    shortname = "goff",
    category = "gleaner",
    doc = "A batch job on the lent cores that online services leave.",
    printcolumn(name = "Complete", type_ = "string", json_path = ".status.conditions[?(@.type==\"Complete\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Complete\")].reason"),
    printcolumn(name = "Workers", type_ = "integer", json_path = ".status.workers"),
    printcolumn(name = "Rows", type_ = "integer", json_path = ".status.rowsDone"),
    printcolumn(name = "Total", type_ = "integer", json_path = ".status.rowsTotal"),
    printcolumn(name = "Rejected", type_ = "integer", json_path = ".status.rowsRejected"),
    printcolumn(name = "Rate", type_ = "number", json_path = ".status.rowsPerSecond"),
    printcolumn(name = "Left", type_ = "string", json_path = ".status.timeLeft"),
    printcolumn(name = "Reused", type_ = "integer", json_path = ".status.rowsReused", priority = 1),
    printcolumn(name = "Done", type_ = "integer", json_path = ".status.completedShards", priority = 1),
    printcolumn(name = "Shards", type_ = "integer", json_path = ".status.shards", priority = 1),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    validation = Rule::new("self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,48}[a-z0-9])?$')")
        .message("metadata.name names a Job and its pods, so it must be a DNS label of at most 50 characters")
)]
#[x_kube(
    validation = Rule::new("has(self.model) != has(self.template)").message("set exactly one of model and template"),
    validation = Rule::new("has(self.model) == has(oldSelf.model)").message("model and template cannot be swapped; create a new job"),
    validation = Rule::new("has(self.shards) == has(oldSelf.shards)").message("cannot change; create a new job").field_path(".shards"),
    validation = Rule::new("!has(self.model) || self.model.task != 'Tensors'").message("cannot be Tensors in a batch job").field_path(".model.task"),
    validation = Rule::new("has(self.model) || !(has(self.input.queryColumn) || has(self.input.encoding) || has(self.output.format) || has(self.output.maxRejected) || has(self.output.incremental))")
        .message("input.queryColumn, input.encoding, output.format, output.maxRejected and output.incremental need model, since your own worker is not told them"),
    validation = Rule::new("!has(self.model) || !has(self.input.queryColumn) || self.model.task == 'Reranking'").message("needs model.task Reranking").field_path(".input.queryColumn"),
    validation = Rule::new("self.input.uri != self.output.uri").message("must differ from input.uri").field_path(".output.uri")
)]
#[serde(rename_all = "camelCase")]
pub struct OfflineInferenceSpec {
    /// The model that gleaner-server runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub model: Option<Model>,
    /// Your own worker. It is told its share by GLEANER_SHARD, GLEANER_SHARDS, GLEANER_INPUT and GLEANER_OUTPUT.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub template: Option<PodTemplateSpec>,
    /// The rows to process.
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub input: Input,
    /// Where the results go.
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub output: Output,
    /// The most workers to run at once.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_workers: i32,
    /// The pieces in which work is handed out. By default, eight for each worker, or fewer for a small input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100_000))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub shards: Option<i32>,
    /// Stops the workers. What they have finished is kept.
    #[serde(default)]
    pub suspend: bool,
    /// The job fails if it has not finished this long after it started, or was last resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub active_deadline_seconds: Option<i64>,
    /// The job and its pods are deleted this long after it completes or fails. Its output stays. By default it is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub ttl_seconds_after_finished: Option<i32>,
    /// Each worker's memory cap.
    #[serde(default = "default_memory")]
    #[schemars(schema_with = "crate::scalars::memory_schema")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub memory: Quantity,
    /// Additions to the workers' pods.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot change; create a new job"))]
    pub pod: PodOptions,
}

fn default_memory() -> Quantity {
    Quantity("2Gi".into())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Input {
    /// A file or folder: s3://bucket/path, gs://bucket/path, az://container/path, pvc://claim/path, or file:///path on one of pod.volumes.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = Rule::new("self.matches('^((s3|gs|az|pvc)://[^/]+(/.*)?|file:///.+)$')").message("must start with s3://, gs://, az://, pvc:// or file:///"))]
    #[x_kube(validation = Rule::new("!self.matches('^(s3|gs|az)://[^/]*@')").message("must hold no credentials; use secretRef"))]
    pub uri: String,
    /// The field that holds each row's text.
    #[serde(default = "default_column")]
    #[schemars(length(min = 1, max = 256))]
    pub column: String,
    /// For reranking, the field that holds each row's query. By default, query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub query_column: Option<String>,
    /// The encoding of text files that are neither UTF-8 nor UTF-16, such as windows-1252.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub encoding: Option<String>,
    #[serde(flatten)]
    pub access: Access,
}

fn default_column() -> String {
    "text".into()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Output {
    /// A folder: s3://bucket/path, gs://bucket/path, az://container/path, pvc://claim/path, or file:///path on one of pod.volumes.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = Rule::new("self.matches('^((s3|gs|az|pvc)://[^/]+(/.*)?|file:///.+)$')").message("must start with s3://, gs://, az://, pvc:// or file:///"))]
    #[x_kube(validation = Rule::new("!self.matches('^(s3|gs|az)://[^/]*@')").message("must hold no credentials; use secretRef"))]
    pub uri: String,
    /// The form of the results. By default, OpenAI if the input is requests for OpenAI's Batch API, and otherwise JSONL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<OutputFormat>,
    /// Processes only the files that are new or changed since the last job with this output, and publishes the results as a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incremental: Option<bool>,
    /// The job fails if more than this share of its rows are rejected. By default, 10%.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_rejected: Option<Percent>,
    /// The input fields to copy to the output. By default, all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(min = 1, max = 256)))]
    pub keep_columns: Vec<String>,
    /// The most rows in one file, and so the most that a stopped worker loses. By default, 1024.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65536))]
    pub rows_per_part: Option<i32>,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OutputFormat {
    #[serde(rename = "JSONL")]
    Jsonl,
    Parquet,
    #[serde(rename = "OpenAI")]
    OpenAi,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct OfflineInferenceStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// Workers that are running.
    pub workers: i32,
    /// The parts into which the input is divided.
    pub shards: i32,
    /// Shards whose output is whole.
    pub completed_shards: i32,
    /// Rows that have been answered. Your own worker's are not counted.
    pub rows_done: i64,
    /// Rows that could not be processed.
    pub rows_rejected: i64,
    /// Rows that this job has to answer or reject. It is an estimate until the job is complete.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_total: Option<i64>,
    /// In an incremental job, the further rows whose results earlier jobs made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_reused: Option<i64>,
    /// Over all running workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_per_second: Option<f64>,
    /// At that rate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_left: Option<Span>,
    /// When it started, or was last resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When it completed. A job that failed has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
    /// Complete and, after a failure, Failed.
    pub conditions: Vec<Condition>,
}

impl OfflineInferenceStatus {
    /// Returns the condition, Complete or Failed, with which the job ended.
    pub fn end(&self) -> Option<&Condition> {
        self.conditions.iter().find(|it| matches!(it.type_.as_str(), "Complete" | "Failed") && it.status == "True")
    }
}
