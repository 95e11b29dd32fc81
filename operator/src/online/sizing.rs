//! How many cores and CPU replicas a service's load calls for.

use std::collections::HashSet;

use gleaner_crds::{CpuServing, OnlineInference};
use gleaner_policy::{
    peak::Peak,
    scaling::{self, Goal, Load},
    steady::Steady,
};

use super::{
    Context,
    energy::Assignment,
    replica::{Revision, Role},
};
use crate::cluster::{is_controlled_by, nodes, pods};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Size {
    pub cores: u32,
    pub replicas: u32,
}

impl Size {
    pub fn stored(service: &OnlineInference) -> Option<Self> {
        service.status.as_ref().map(|it| Self { cores: it.wanted_cores as u32, replicas: it.wanted_replicas as u32 })
    }
}

#[derive(Default)]
pub(super) struct Sizer {
    last: Option<Size>,
    generation: Option<i64>,
    /// Those that the load has called for under this spec. Only they are kept through noise, so an undone edit leaves none.
    earned_cores: u32,
    busy_cores: Steady,
    cores: Peak<u32>,
    replicas: Peak<u32>,
}

impl Sizer {
    pub fn size(&mut self, context: &Context, assignment: Option<&Assignment>) -> Size {
        let spec = &context.service.spec;
        let Some(cpu) = &spec.cpu else { return Size::default() };
        // A new service starts awake, which shows whether its model loads.
        let stored = Size::stored(context.service);
        // While GPUs have all the load, one core is needed to learn what a request would cost there.
        let planned = assignment.map_or(0, |it| it.cores.unwrap_or(it.rate.is_some_and(|rate| rate > 0.0).into()));
        if self.generation != context.service.metadata.generation {
            (self.generation, self.earned_cores) = (context.service.metadata.generation, 0);
        }
        let needed = match self.last {
            None => stored.or(Some(Size { cores: 1, replicas: (context.fewest_gpu_replicas() == 0).into() })),
            Some(_) => self.steady_load(context).map(|load| needed(context, cpu, load, self.earned_cores, planned)),
        };
        let earned_cores = self.earned_cores.max(needed.map_or(0, |size| size.cores));
        let needed = needed.or(self.last).unwrap_or_default();
        let (now, memory, range) = (context.now(), spec.scaling.down_after.0, &cpu.cores_per_replica);
        let replicas = self.replicas.observe(now, needed.replicas, memory);
        let replicas = replicas.min(cpu.max_replicas as u32).max(cpu.min_replicas as u32);
        let cores = self.cores.observe(now, needed.cores, memory);
        let cores = cores.min(replicas * range.max as u32).max(replicas * range.min as u32);
        self.earned_cores = earned_cores.min(cores);
        *self.last.insert(Size { cores, replicas })
    }

    /// Sizing allows for random arrivals already. Every record that chance sets would otherwise cost a core, and writes.
    fn steady_load(&mut self, context: &Context) -> Option<Load> {
        let load = load(context)?;
        let Some(cost) = load.core_seconds.filter(|cost| *cost > 0.0) else { return Some(load) };
        let busy = self.busy_cores.observe(context.now(), load.requests_per_second * cost);
        Some(Load { requests_per_second: busy / cost, ..load })
    }
}

pub(super) fn load(context: &Context) -> Option<Load> {
    let reports = context.router_loads()?;
    let costs = || reports.iter().filter_map(|it| Some((it.core_seconds?, it.requests_per_second)));
    let (busy, rate) = (costs().map(|(cost, rate)| cost * rate).sum::<f64>(), costs().map(|it| it.1).sum::<f64>());
    Some(Load {
        requests_per_second: reports.iter().map(|it| it.requests_per_second).sum(),
        core_seconds: (rate > 0.0).then(|| busy / rate),
    })
}

pub(super) fn goals(context: &Context) -> Vec<Goal> {
    let latencies = context.service.spec.latencies();
    latencies.map(|it| Goal { seconds: it.target.0.as_secs_f64(), late_share: 1.0 - it.percentile / 100.0 }).collect()
}

fn needed(context: &Context, cpu: &CpuServing, load: Load, has_cores: u32, planned_cores: u32) -> Size {
    let cores = scaling::cores_to_keep(has_cores, load, &goals(context)).max(planned_cores);
    let range = &cpu.cores_per_replica;
    Size {
        cores,
        replicas: scaling::replicas_for(cores, range.min as u32, range.max as u32, &rooms(context, cpu, cores)),
    }
}

/// The surplus that others do not hold on each node that has room for a replica: first the nodes of ours, and then
/// the roomiest. It stops at the number of nodes that so many cores could be spread over.
pub(super) fn rooms(context: &Context, cpu: &CpuServing, cores: u32) -> Vec<u32> {
    let (Context { snapshot, service, .. }, floor) = (*context, cpu.cores_per_replica.min as u32);
    let Some(revision) = Revision::new(context, Role::Surplus) else { return Vec::new() };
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
