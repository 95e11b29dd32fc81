//! How many cores and CPU replicas a service's load calls for.

use std::collections::HashSet;

use gleaner_crds::{CpuServing, OnlineInference};
use gleaner_policy::fleet::{
    scaling::{Goal, Load},
    sizing::{Size, Sizer, SizingInput},
};

use super::{Context, Role, assignment::Assignment};
use crate::cluster::{is_controlled_by, nodes, pods};

pub(super) fn stored(service: &OnlineInference) -> Option<Size> {
    service
        .status
        .as_ref()
        .filter(|status| status.is_observed())
        .map(|it| Size { cores: it.wanted_cores as u32, replicas: it.wanted_replicas as u32 })
}

pub(super) fn size(sizer: &mut Sizer, context: &Context, assignment: Option<&Assignment>) -> Size {
    let OnlineInference { metadata, spec, .. } = context.service;
    let Some(cpu) = &spec.cpu else { return Size::default() };
    // A new service starts awake, which shows whether its model loads.
    let awake = || Size { cores: 1, replicas: (context.fewest_gpu_replicas() == 0).into() };
    // While GPUs have all the load, one core is needed to learn what a request would cost there.
    let planned = |it: &Assignment| it.cores.unwrap_or(it.rate.is_some_and(|rate| rate > 0.0).into());
    let service = SizingInput {
        generation: metadata.generation.unwrap_or(0),
        goals: goals(context),
        replicas: cpu.min_replicas as u32..=cpu.max_replicas as u32,
        cores_per_replica: cpu.cores_per_replica.min as u32..=cpu.cores_per_replica.max as u32,
        down_after: spec.scaling.down_after.0,
        initial: stored(context.service).unwrap_or_else(awake),
        load: load(context),
        planned_cores: assignment.map_or(0, planned),
    };
    sizer.size(context.now(), &service, |cores| rooms(context, cpu, cores))
}

pub(super) fn load(context: &Context) -> Option<Load> {
    let reports = context.router_loads()?;
    let costs = || reports.iter().filter_map(|it| Some((it.core_seconds?, it.requests_per_second)));
    let busy = costs().map(|(cost, rate)| cost * rate).sum::<f64>();
    let rate = costs().map(|it| it.1).sum::<f64>();
    Some(Load {
        requests_per_second: reports.iter().map(|it| it.requests_per_second).sum(),
        core_seconds: (rate > 0.0).then(|| busy / rate),
    })
}

pub(super) fn goals(context: &Context) -> Vec<Goal> {
    let latencies = context.service.spec.latencies();
    latencies.map(|it| Goal { seconds: it.target.0.as_secs_f64(), late_share: 1.0 - it.percentile / 100.0 }).collect()
}

/// Returns the surplus that other borrowers do not hold, for each node that has room for a replica. The nodes of the
/// service's own replicas come first, and then those with the most room. The list stops at the number of nodes that
/// `cores` could be spread over.
pub(super) fn rooms(context: &Context, cpu: &CpuServing, cores: u32) -> Vec<u32> {
    let Context { snapshot, service, .. } = *context;
    let floor = cpu.cores_per_replica.min as u32;
    let Some(revision) = context.revision(Role::Surplus) else { return Vec::new() };
    let mut replicas: Vec<_> = context.replicas().filter(|pod| Role::of(pod) == Some(Role::Surplus)).collect();
    replicas.sort_by_key(|pod| revision.slot_of(pod).unwrap_or(usize::MAX));
    let own = replicas.into_iter().filter(|pod| !pods::has_finished(pod)).filter_map(|pod| {
        let node = snapshot.node(pods::intended_node(pod)?)?;
        Some((node, snapshot.room_beside(node, |other| !is_controlled_by(other, service))?))
    });
    let others =
        snapshot.lenders().iter().map(|(node, room)| (node.as_ref(), *room)).take_while(|(_, room)| *room >= floor);
    let mut seen = HashSet::new();
    let allowed = own.chain(others).filter(|(node, room)| {
        seen.insert(nodes::name(node)) && *room >= floor && nodes::admits(node, &revision.template.spec)
    });
    allowed.map(|(_, room)| room).take(cores.div_ceil(floor) as usize).collect()
}
