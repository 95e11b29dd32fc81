//! A rollout in the status, by the conventions of kstatus, which Flux and Helm use.
//!
//! It takes the first of `Reconciling` and `Stalled` that is true, so only one is ever present. With neither, it goes by
//! `Ready`.

use gleaner_crds::{ConditionUpdate, OnlineInferenceStatus, RolloutFailure, conditions, names};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;

use super::{Course, progress::REPLICA_FAILED};
use crate::{
    cluster::pods,
    online::{Context, gpu_pods},
};

impl Course {
    /// Adds the revisions, the counts, `Ready` and the rollout's condition to a status whose first condition is
    /// `Available`.
    pub fn report(&self, own: &Context, mut status: OnlineInferenceStatus) -> OnlineInferenceStatus {
        let Context { snapshot, service, .. } = *own;
        if own.only_governs_clocks() {
            status.replicas = gpu_pods(snapshot, service).count() as i32;
            status.updated_replicas = status.replicas;
        } else {
            let live = || own.replicas().filter(|pod| !pods::is_terminating(pod) && !pods::has_finished(pod));
            status.replicas = live().count() as i32;
            status.updated_replicas = live().filter(|pod| own.is_updated(pod)).count() as i32;
            let (of_service, role) = (names::ONLINE_INFERENCE_LABEL, names::ROLE_LABEL);
            status.selector = Some(format!("{of_service}={},{role} in (gpu,reserved,surplus)", service.name_any()));
        }
        status.good_revisions = self.good_revisions(service);
        status.current_revision = status.good_revisions.first().map(|good| good.revision.clone());
        status.update_revision = Some(self.revision.clone());
        status.rollout = self.rollout.clone();

        let updates = match service.spec.replicas {
            Some(0) => vec![ConditionUpdate::new("Ready", true, "ScaledToZero", "spec.replicas is 0")],
            _ => self.conditions(&status),
        };
        let previous = service.status.as_ref().map_or(&[][..], |status| &status.conditions);
        status.conditions.splice(..0, conditions(updates, previous, status.observed_generation, snapshot.now));
        status
    }

    /// Returns `Ready`, and then `Reconciling` or `Stalled` if one applies.
    fn conditions(&self, status: &OnlineInferenceStatus) -> Vec<ConditionUpdate> {
        let Condition { status: available, reason, message, .. } = &status.conditions[0];
        let is_available = available == "True";
        let as_available = ConditionUpdate::new("Ready", is_available, reason, message);
        let Some(rollout) = &self.rollout else { return vec![as_available] };
        let stalled = |reason: &str, message: &str| ConditionUpdate::new("Stalled", true, reason, message);

        if let Some(RolloutFailure { reason, message }) = &rollout.failure {
            let mut message = format!("revision {} has failed: {message}", self.revision);
            if let Some(good) = status.current_revision.as_ref().filter(|_| self.is_rolled_back()) {
                message += &format!("; revision {good} runs until it is tried again");
            }
            // For a service that has yet to find room, that says more than its deadline does.
            let ready = match is_available || reason == REPLICA_FAILED {
                true => ConditionUpdate::new("Ready", false, "RolloutFailed", &message),
                false => as_available,
            };
            return vec![ready, stalled(reason, &message)];
        }
        if let Some(message) = &self.blocked {
            let ready = ConditionUpdate::new("Ready", false, "RolloutBlocked", message);
            return vec![ready, stalled("RolloutBlocked", message)];
        }
        let OnlineInferenceStatus { replicas, updated_replicas, .. } = status;
        let progress =
            format!("revision {} is rolling out: {updated_replicas} of {replicas} replicas are updated", self.revision);
        let ready = match reason.as_str() {
            _ if !is_available => as_available,
            "Serving" | "Asleep" => ConditionUpdate::new("Ready", None, "RollingOut", &progress),
            _ => ConditionUpdate { holds: None, ..as_available },
        };
        vec![ready, ConditionUpdate::new("Reconciling", true, "RollingOut", progress)]
    }
}
