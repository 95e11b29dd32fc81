//! One service, as the planner sees it.

use std::collections::{BTreeMap, BTreeSet};

use gleaner_crds::Mode;
use gleaner_policy::fleet::{
    energy::{Curve, Offer, Service},
    margins,
};
use k8s_openapi::api::core::v1::Pod;

use super::{
    Planned,
    sites::{self, Site},
};
use crate::{
    cluster::pods,
    online::{Role, pools, sizing},
};

/// Describes a service for the planner, and names the nodes that are to get none of its new replicas. `emptying` returns
/// true for a pod whose node is being emptied.
pub(super) fn service(
    planned: &Planned,
    sites: &[Site],
    emptying: impl Fn(&Pod) -> bool,
) -> (Service, BTreeSet<String>) {
    let Planned { context, revision, gpu, request, .. } = planned;
    let devices = request.count.max(1);
    let targets = gleaner_crds::targets(&context.service.spec.slo);
    let snapshot = context.snapshot;
    let profiles = sites::profiles(sites, planned);
    let curves: BTreeMap<&str, Curve> = profiles
        .iter()
        .filter_map(|(product, profile)| {
            let capacity = profile.planned_rate(&targets, margins::UTILISATION)?;
            let watts = |rate: f64| f64::from(devices) * profile.watts(&targets, rate).unwrap_or(f64::NAN);
            Some((*product, Curve::new(capacity, watts)?))
        })
        .collect();
    let is_known = !curves.is_empty();
    let is_enforced = context.mode() == Mode::Enforce;
    let rate = planned.rate.filter(|_| is_known && is_enforced);

    let replicas = context
        .replicas()
        .filter(|pod| Role::of(pod) == Some(Role::Gpu) && !pods::is_terminating(pod) && !pods::has_finished(pod));
    let replicas: Vec<_> = replicas.filter(|pod| !context.cannot_start(pod)).collect();
    let is_suitable = |pool: usize| {
        let product = sites[pool].product;
        let misses_target = is_known && profiles.contains_key(product) && !curves.contains_key(product);
        sites[pool].fits.contains(&planned.fit) && !misses_target
    };
    let suitable = (0..sites.len()).filter(|pool| is_suitable(*pool)).flat_map(|pool| &sites[pool].members);
    let avoided = planned.past.failed_starts.avoided(snapshot, suitable.map(|member| member.node));
    let offer = |(pool, site): (usize, &Site)| {
        let is_here = |pod: &&&Pod| pods::intended_node(pod).is_some_and(|node| site.node_names.contains(node));
        let here: Vec<_> = replicas.iter().filter(is_here).collect();
        // A replica and its successor count once, even between the end of one and the start of the other.
        let staying = here.iter().filter(|pod| revision.slot_of(pod).is_some() && !emptying(pod)).count();
        let given = planned.past.replicas.get(site.name()).filter(|_| staying < here.len());
        let running = (staying.max(here.len() - staying) as u32).max(given.copied().unwrap_or(0));
        let on_avoided = here.iter().filter(|pod| pods::intended_node(pod).is_some_and(|node| avoided.contains(node)));
        let most = if is_suitable(pool) { site.room(devices, &avoided) + on_avoided.count() as u32 } else { running };
        let ready = running.min(here.iter().filter(|pod| pods::is_ready(pod)).count() as u32);
        let curve = curves.get(site.product).cloned().unwrap_or_else(|| guess(&curves));
        (most > 0 || running > 0).then_some(Offer { pool, devices, curve, is_core: false, running, ready, most })
    };
    let mut offers: Vec<_> =
        sites.iter().enumerate().filter(|(_, site)| site.resource == request.resource).filter_map(offer).collect();
    let running = offers.iter().map(|offer| offer.running).sum::<u32>();
    let most = gpu.max_replicas as u32;
    // With no rate, or no profile to compare it with, the replicas are held where they are.
    let is_in_doubt = planned.rate.is_some_and(|rate| rate > 0.0) && !is_known;
    let held = if rate.is_some() { 0 } else { running.max((is_in_doubt || !is_enforced).into()) };
    // Another replica is no cure for a target that the profiles say none can keep.
    let may_help = is_known || profiles.is_empty();
    let for_lateness = if is_enforced && may_help { planned.fewest_active as u32 } else { 0 };
    let fewest = context.fewest_gpu_replicas().max(held).max(for_lateness).min(most);
    if rate.is_none() && running >= fewest {
        offers.iter_mut().for_each(|offer| offer.most = offer.running);
    }
    offers.extend(rate.and_then(|rate| on_cores(planned, rate, sites.len())));
    (Service { rate: rate.unwrap_or(0.0), priority: context.priority(), fewest, most, offers }, avoided)
}

/// Returns a curve for a GPU type that has not been measured. It is worse than any measured one, so that the type is
/// the last resort.
fn guess(curves: &BTreeMap<&str, Curve>) -> Curve {
    let capacity = curves.values().map(Curve::capacity).reduce(f64::min).unwrap_or(1.0);
    let watts = curves.values().map(|curve| curve.watts(curve.capacity())).fold(100.0, f64::max);
    Curve::new(capacity, |_| watts * 1.5).expect("it is made from sound curves")
}

fn on_cores(Planned { context, core_seconds, past, .. }: &Planned, rate: f64, pool: usize) -> Option<Offer> {
    let spec = &context.service.spec;
    let cost = (*core_seconds)?;
    let cpu =
        spec.cpu.as_ref().filter(|_| spec.tightest_latency().is_some_and(|target| cost < target.0.as_secs_f64()))?;
    let capacity = margins::core_capacity(rate, cost, &sizing::goals(context));
    let curve = Curve::new(capacity, |rate| rate * cost * context.snapshot.config.energy.core_watts)?;

    let replicas = pools::allowance(context, cpu.max_replicas as usize).0.min(cpu.max_replicas as usize) as u32;
    let most = replicas * cpu.cores_per_replica.max as u32;
    let most = most.min(sizing::rooms(context, cpu, most).into_iter().sum());
    let granted = context.replicas().filter(|pod| pods::is_ready(pod)).filter_map(|pod| context.snapshot.grant(pod));
    let ready: u32 = granted.map(|grant| grant.dedicated_cores as u32).sum();
    let most = if context.now() < past.cores_doubted_until { most.min(ready) } else { most };
    Some(Offer { pool, devices: 1, curve, is_core: true, running: ready.max(most.min(past.cores)), ready, most })
}
