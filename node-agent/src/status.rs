//! Writes one agent's half of the `NodePlan`'s status, when it has changed.

use std::time::Duration;

use gleaner_crds::{NodePlan, NodePlanStatus};
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
};

use crate::feeds::Planned;

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct StatusWriter {
    api: Api<NodePlan>,
    node_name: String,
    /// Each agent has a field manager of its own, so neither disturbs the other's half of the status.
    manager: &'static str,
    /// The last status written is kept with the UID of the plan that it was written to.
    written: Option<(String, NodePlanStatus)>,
}

impl StatusWriter {
    pub fn new(api: Api<NodePlan>, node_name: &str, manager: &'static str) -> Self {
        Self { api, node_name: node_name.into(), manager, written: None }
    }

    /// Writes the status if it has changed. A failure is logged, and the next call tries again.
    pub async fn write(&mut self, planned: &Planned, status: NodePlanStatus) {
        let next = (planned.uid.clone(), status);
        if planned.uid.is_empty() || self.written.as_ref() == Some(&next) {
            return;
        }
        let version = NodePlan::api_version(&());
        let kind = NodePlan::kind(&());
        let patch = serde_json::json!({"apiVersion": version, "kind": kind, "status": next.1});
        let params = PatchParams::apply(self.manager).force();
        let patch = Patch::Apply(patch);
        // A write that seems to fail may have been made.
        self.written = None;
        match tokio::time::timeout(TIMEOUT, self.api.patch_status(&self.node_name, &params, &patch)).await {
            Ok(Ok(_)) => self.written = Some(next),
            Ok(Err(error)) => tracing::warn!(%error, "cannot write the NodePlan's status"),
            Err(_) => tracing::warn!("the API server did not answer a write of the NodePlan's status"),
        }
    }
}
