//! The label by which a user's own gateway selects the replicas that are meant to get traffic.

use gleaner_crds::{Backends, names::ACTIVE_LABEL};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::Context;
use crate::{cluster::pods, writer::Writer};

/// Lent cores that the plan uses are in tier 0, and active GPU replicas in tier 1. Higher tiers are held in reserve.
const LAST_ACTIVE_TIER: u32 = 1;

/// A failure is only logged, since routers do not need the label, and the rest of the service must not wait for it.
pub(super) async fn reconcile(writer: &Writer, context: &Context<'_>, backends: &Backends) {
    for (pod, is_active) in changes(context, backends) {
        if let Err(error) = writer.label(pod, ACTIVE_LABEL.0, is_active.then_some(ACTIVE_LABEL.1)).await {
            tracing::warn!(%error, "cannot label the replica {}", pod.name_any());
            // Otherwise the old replicas could lose the label when no new one has it.
            return;
        }
    }
}

/// Returns the replicas whose label is wrong, and whether each should have it. Those that gain it come first, so that
/// a selector is never left empty in between.
pub(super) fn changes<'a>(context: &Context<'a>, backends: &Backends) -> Vec<(&'a Pod, bool)> {
    let last_tier = backends.backends.iter().map(|it| it.tier).min().unwrap_or(0).max(LAST_ACTIVE_TIER);
    let change = |pod: &'a Pod| {
        let name = pod.metadata.name.as_ref()?;
        let is_active = backends.backends.iter().any(|it| it.pod == *name && it.tier <= last_tier);
        (is_active != pods::has_label(pod, ACTIVE_LABEL) && !pods::is_terminating(pod)).then_some((pod, is_active))
    };
    let mut changes: Vec<_> = context.replicas().filter_map(change).collect();
    changes.sort_by_key(|(_, is_active)| !is_active);
    changes
}
