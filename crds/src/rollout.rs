//! What an `OnlineInference` remembers of its rollouts.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{OnlineInferenceSpec, Scaling, Span};

const DEADLINE_ON_CPUS: Span = Span(Duration::from_mins(10));
/// A large model takes tens of minutes to download.
const DEADLINE_ON_GPUS: Span = Span(Duration::from_hours(1));

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Rollout {
    /// The most that this attempt has reached: one for each new replica on a node, and one more for each that is ready.
    pub progress: i32,
    /// The time from which progressDeadline counts. Absent while the rollout has to wait, as for old replicas to drain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress_time: Option<Time>,
    /// Why the last attempt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<RolloutFailure>,
    /// The attempts whose replicas ran and failed. Each doubles the pause before the next.
    pub failed_attempts: i32,
    /// Until this time, the last good revision runs in place of the spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_time: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutFailure {
    /// ReplicaFailed, ProgressDeadlineExceeded or NoRoom.
    pub reason: String,
    /// What went wrong.
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GoodRevision {
    /// The revision's name.
    pub revision: String,
    /// Its spec, as JSON.
    pub spec: String,
}

impl OnlineInferenceSpec {
    pub fn progress_deadline(&self) -> Span {
        let runs_on_gpus = self.gpu.as_ref().is_some_and(|gpu| gpu.template.is_some());
        self.progress_deadline.unwrap_or(if runs_on_gpus { DEADLINE_ON_GPUS } else { DEADLINE_ON_CPUS })
    }

    /// Returns the spec of an earlier revision, with this spec's mode and numbers of replicas. Those are no part of a
    /// revision, and going back must not undo them. Returns `None` if this release cannot read the revision.
    pub fn rolled_back_to(&self, good: &GoodRevision) -> Option<Self> {
        let mut spec: Self = serde_json::from_str(&good.spec).ok()?;
        spec.mode = self.mode;
        spec.replicas = self.replicas.filter(|_| spec.gpu.as_ref().is_none_or(|gpu| gpu.selector.is_none()));
        spec.progress_deadline = self.progress_deadline;
        spec.scaling = Scaling { drain_for: spec.scaling.drain_for, ..self.scaling.clone() };
        if let Some((old, new)) = spec.cpu.as_mut().zip(self.cpu.as_ref()) {
            old.min_replicas = new.min_replicas;
            old.max_replicas = new.max_replicas;
            old.fallback = new.fallback;
        }
        if let Some((old, new)) = spec.gpu.as_mut().zip(self.gpu.as_ref()) {
            old.min_replicas = new.min_replicas;
            old.max_replicas = new.max_replicas;
        }
        Some(spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    #[test]
    fn going_back_restores_what_shapes_a_replica_and_keeps_the_mode_and_the_size() {
        let spec = |fields: &str| yaml::from_str::<OnlineInferenceSpec>(&format!("{{{fields}}}")).unwrap();
        let old = spec("slo: [{target: 1s}], model: {uri: 'hf://a/old'}, cpu: {memory: 2Gi, maxReplicas: 2}");
        let new = spec("slo: [{target: 2s}], model: {uri: 'hf://a/new'}, cpu: {}, mode: Observe, replicas: 3");
        let good = GoodRevision { revision: "old".into(), spec: serde_json::to_string(&old).unwrap() };
        let expected =
            "slo: [{target: 1s}], model: {uri: 'hf://a/old'}, cpu: {memory: 2Gi}, mode: Observe, replicas: 3";
        assert_eq!(new.rolled_back_to(&good), Some(spec(expected)));
    }
}
