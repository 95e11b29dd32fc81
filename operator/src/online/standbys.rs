//! Which GPU replicas get no traffic while the others keep up, so that their GPUs are parked.

use gleaner_crds::Mode;
use gleaner_policy::{clocks::profile::Profile, fleet::scaling::ActiveReplicas};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Context, Role, assignment::Assignment};
use crate::cluster::pods;

/// Returns the standbys. There are none unless the load and every replica's profile are known, and a router can tell by
/// the targets when one is needed.
pub(super) fn choose<'a>(
    context: &Context<'a>,
    leaving: &[&Pod],
    fewest_active: usize,
    active: &mut ActiveReplicas,
) -> Vec<&'a Pod> {
    let Context { snapshot, service, .. } = *context;
    let targets = gleaner_crds::targets(&service.spec.slo);
    let is_serving = |pod: &&Pod| {
        let is_leaving = leaving.iter().any(|gone| gone.uid() == pod.uid());
        Role::of(pod) == Some(Role::Gpu) && pods::is_ready(pod) && !is_leaving && !context.is_being_swept(pod)
    };
    let profiled = |pod| Some((pod, snapshot.gpu_profile(service, snapshot.node_of(pod)?)?));
    let replicas: Option<Vec<_>> = context.replicas().filter(is_serving).map(profiled).collect();
    let is_judged =
        |(_, profile): &(_, Profile)| matches!(profile, Profile::Llm(_)) || service.spec.tightest_latency().is_some();
    let is_allowed = context.mode() == Mode::Enforce && replicas.iter().flatten().all(is_judged);
    let Some((mut replicas, loads)) = replicas.zip(context.router_loads()).filter(|_| is_allowed) else {
        return Vec::new();
    };

    if !replicas.iter().all(|(_, profile)| *profile == replicas[0].1) {
        replicas.sort_by_cached_key(|(_, profile)| profile.joules_per_request(&targets).map_or(u64::MAX, f64::to_bits));
    }
    let profiles: Vec<_> = replicas.iter().map(|(_, profile)| profile).collect();
    let count =
        active.count(context.now(), &profiles, &targets, loads.iter().map(|it| it.gpu_requests_per_second).sum());
    replicas.into_iter().skip(count.max(fewest_active)).map(|(pod, _)| pod).collect()
}

/// Returns the replica's routing tier. Lent cores come first if the plan uses them or has yet to measure them, and last
/// if it has decided against them.
pub(super) fn tier(pod: &Pod, standbys: &[&Pod], assignment: Option<&Assignment>) -> u32 {
    match (Role::of(pod), assignment.and_then(|it| it.cores)) {
        (Some(Role::Gpu), _) => {
            standbys.iter().position(|it| it.uid() == pod.uid()).map_or(1, |place| place as u32 + 2)
        }
        (_, Some(0)) => u32::MAX,
        _ => 0,
    }
}
