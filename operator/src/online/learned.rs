//! Keeps what the agents learn in a `ModelProfile`, for the planner and for later replicas.

use gleaner_crds::{GpuProfile, ModelProfile};

use super::{Context, gpu_pods};
use crate::{cluster::learned_profile_name, writer::child_metadata};

/// A relative change smaller than this is not worth a write, and a new plan for every node.
const NOTABLE: f64 = 0.1;

/// Returns the profile to write, or `None` while the stored one is close enough.
pub(super) fn update(context: &Context) -> Option<ModelProfile> {
    let Context { snapshot, service, .. } = *context;
    let stored = snapshot.learned_profiles(service).map(|profile| profile.spec.clone()).unwrap_or_default();
    let reports = gpu_pods(snapshot, service).filter_map(|pod| {
        let report =
            snapshot.gpus_beside(pod)?.profiles.iter().find(|it| Some(&it.pod.uid) == pod.metadata.uid.as_ref())?;
        let product = snapshot.gpu_product(snapshot.node_of(pod)?)?;
        Some(GpuProfile { product: product.into(), ..report.learned.clone()? })
    });
    // Only the first replica on each GPU type is used, so that two never overwrite each other's profile.
    let mut reports: Vec<_> = reports.collect();
    reports.sort_by(|a, b| a.product.cmp(&b.product));
    reports.dedup_by(|a, b| a.product == b.product);
    reports.retain(|new| {
        stored.of(&new.product).is_none_or(|old| new.to_policy().differs_from(&old.to_policy(), NOTABLE))
    });
    if reports.is_empty() {
        return None;
    }
    let mut spec = stored;
    spec.source = Some("Learned from live traffic. Clocks that were seldom used are estimates.".into());
    reports.into_iter().for_each(|profile| spec.set(profile));
    Some(ModelProfile { metadata: child_metadata(service, &learned_profile_name(service)), spec })
}
