//! What both inference kinds share.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar, LocalObjectReference, Toleration, Volume, VolumeMount};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Model {
    /// hf://owner/name[@revision], s3://bucket/folder, gs://bucket/folder, az://container/folder, https://host/folder, pvc://claim/folder, or file:///folder on one of pod.volumes.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = Rule::new("self.matches('^((hf://[^/]+/|s3://|gs://|az://|https://|pvc://)[^/]+(/.*)?|file:///.+)$')")
        .message("must be hf://owner/name, or start with s3://, gs://, az://, https://, pvc:// or file:///"))]
    #[x_kube(validation = Rule::new("!self.matches('^(https|s3|gs|az)://[^/]*@')").message("must hold no credentials; use secretRef"))]
    pub uri: String,
    /// The ONNX file under the URI. By default onnx/model.onnx or model.onnx.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub file: Option<String>,
    /// What the model does. Tensors serves its own inputs and outputs as they are.
    #[serde(default)]
    pub task: Task,
    /// Int8 quantises a transformer's fp32 graph as it loads, for speed. By default FP32, which runs the graph as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    /// Texts are cut to this many tokens. By default, the model's own limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 8))]
    pub max_length: Option<i32>,
    /// How to pool an embedding, where the model's files do not say. By default Mean.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pooling: Option<Pooling>,
    /// The prompt to put before each text, unless a request names another. By default the model's own, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub prompt_name: Option<String>,
    /// Prompts to add to those in the model's files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub prompts: Vec<Prompt>,
    /// Lets requests shorten embeddings with dimensions, where the model's files do not say that it was trained so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub matryoshka: Option<bool>,
    /// A claim in which pods share their downloads, so that each file is fetched once. Across nodes it must be ReadWriteMany.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern("^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub cache_claim: Option<String>,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Precision {
    #[serde(rename = "FP32")]
    Fp32,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Pooling {
    #[serde(rename = "CLS")]
    Cls,
    Max,
    Mean,
    MeanSqrtLenTokens,
    WeightedMean,
    LastToken,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Prompt {
    /// The name by which promptName and requests choose it.
    #[schemars(length(max = 64), pattern("^[^=]+$"))]
    pub name: String,
    /// What goes before the text, with any space that it needs.
    #[schemars(length(max = 2048))]
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Task {
    #[default]
    Embedding,
    TextClassification,
    Reranking,
    ImageClassification,
    Tensors,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// The address of an S3-compatible server, of an Azure storage account, or of a Hugging Face mirror, with no credentials in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), pattern("^https?://[^@]+$"))]
    pub endpoint: Option<String>,
    /// A Secret of this namespace that holds HF_TOKEN, or a cloud's keys, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodOptions {
    /// Extra labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Extra annotations.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// The service account of replicas and workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Extra variables for the first container.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// Extra sources of variables for the first container.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<EnvFromSource>,
    /// Extra volumes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
    /// Extra mounts for the first container.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<VolumeMount>,
    /// Extra tolerations. The taint nvidia.com/gpu is always tolerated.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// Labels that a node must have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// Secrets of this namespace with which to pull images.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<LocalObjectReference>,
}
