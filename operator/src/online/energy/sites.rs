//! GPU nodes, in groups that the planner need not tell apart.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    rc::Rc,
};

use gleaner_crds::{GpuServing, names, quantity_value};
use gleaner_policy::fleet::{
    energy::Pool,
    placement::{self, Occupancy},
};
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt;

use super::{Planned, owned_by};
use crate::{
    cluster::{
        PowerRecord, Snapshot,
        draining::{DrainClass, drain_class},
        nodes, pods, readiness,
    },
    writer::digest,
};

pub(super) const NO_PRODUCT: &str = "GPUs with no product label";

pub(super) struct Site<'a> {
    pub product: &'a str,
    /// The set has the `fit` digest of each planned service whose replicas may start here.
    pub fits: BTreeSet<String>,
    pub node_names: Rc<BTreeSet<String>>,
    pub members: Vec<Member<'a>>,
    gpus_per_node: u32,
}

pub(super) struct Member<'a> {
    pub node: &'a Node,
    record: PowerRecord,
    /// These GPUs are not held by any pod other than our replicas.
    pub usable_gpus: u32,
    /// Each entry is the GPU count of one of our replicas on the node.
    replicas: Vec<u32>,
    is_on_anyway: bool,
}

pub(super) fn sites<'a>(snapshot: &'a Snapshot, services: &[Planned]) -> Vec<Site<'a>> {
    let gpus_of = |pod: &&Pod| pods::requested(pod, names::NVIDIA_GPU) as u32;
    let is_planned = owned_by(services);
    let is_ours = |pod: &&Pod| is_planned(pod) && gpus_of(pod) > 0;
    let one_of_each_fit: BTreeMap<_, _> = services.iter().map(|service| (&service.fit, service)).collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in snapshot.all.nodes.iter().filter(|_| !services.is_empty()) {
        let (record, (ours, others)): (_, (Vec<_>, Vec<_>)) =
            (PowerRecord::of(node), snapshot.pods_for(node).partition(is_ours));
        let replicas: Vec<_> = ours.iter().filter(|pod| !pods::is_terminating(pod)).map(gpus_of).collect();
        // A kubelet that restarts offers no GPUs for a while, though its pods keep theirs.
        let gpus = record.gpus_of(node);
        let usable_gpus = gpus.saturating_sub(others.iter().map(gpus_of).sum()).max(replicas.iter().sum());
        if usable_gpus == 0 {
            continue;
        }
        let admitted = one_of_each_fit.values().filter(|service| admits(node, &record, &others, service));
        let fits: Vec<_> = admitted.map(|service| &service.fit).collect();
        let is_on_anyway =
            usable_gpus != gpus || others.iter().any(|pod| drain_class(snapshot, pod) == DrainClass::Work);
        let key = (nodes::gpu_product(node).unwrap_or(NO_PRODUCT), gpus, fits);
        groups.entry(key).or_default().push(Member { node, record, usable_gpus, replicas, is_on_anyway });
    }
    groups
        .into_iter()
        .map(|((product, gpus_per_node, fits), members)| {
            let node_names = Rc::new(members.iter().map(|member| member.node.name_any()).collect());
            Site { product, fits: fits.into_iter().cloned().collect(), node_names, members, gpus_per_node }
        })
        .collect()
}

/// Returns a digest of all that [`admits`] reads from a service, so that one check serves many services.
pub(super) fn fit(gpu: &GpuServing, spec: &PodSpec) -> String {
    let requests = ["cpu", "memory"].map(|resource| pods::requested_by(spec, resource));
    digest(&(&spec.node_selector, &spec.affinity, &spec.tolerations, requests, &gpu.memory))
}

fn admits(node: &Node, record: &PowerRecord, others: &[&Pod], service: &Planned) -> bool {
    let spec = &service.revision.template.spec;
    let has_room = |resource: &str| {
        let wanted = pods::requested_by(spec, resource);
        let held = others.iter().map(|pod| pods::requested(pod, resource));
        wanted == 0.0 || wanted + held.sum::<f64>() <= nodes::allocatable(node, resource)
    };
    let needed_bytes = service.gpu.memory.as_ref().and_then(quantity_value);
    let gpu_bytes = node
        .labels()
        .get(names::NVIDIA_GPU_MEMORY)
        .and_then(|mib| mib.parse().ok())
        .map(|mib: f64| mib * f64::from(1 << 20));
    service.context.snapshot.mode_on(node) >= service.context.snapshot.config.mode
        && record.admits_once_awake(node, spec)
        && has_room("cpu")
        && has_room("memory")
        && needed_bytes <= gpu_bytes
}

impl Site<'_> {
    pub fn pool(&self, host_watts: f64) -> Pool {
        let (on_anyway, others): (Vec<_>, Vec<_>) = self.members.iter().partition(|member| member.is_on_anyway);
        Pool {
            spare_devices: on_anyway.iter().map(|member| member.usable_gpus).sum(),
            nodes: others.len() as u32,
            devices_per_node: self.gpus_per_node,
            node_watts: host_watts,
        }
    }

    /// Returns the name of the site's first node, which identifies the site from one pass to the next.
    pub fn name(&self) -> String {
        self.members[0].node.name_any()
    }

    /// Returns the sleeping nodes that must wake to make room for new replicas. `replicas` has the GPU count of each.
    /// They may not start on the `closed` nodes.
    pub fn to_wake(&self, replicas: &[u32], closed: &BTreeSet<&str>) -> Vec<String> {
        let mut members: Vec<_> = self.members.iter().filter(|it| !closed.contains(nodes::name(it.node))).collect();
        members.sort_by_key(|member| readiness(member.record.phase));
        let rooms: Vec<_> =
            members.iter().map(|member| member.usable_gpus - member.replicas.iter().sum::<u32>()).collect();
        let needed = members.into_iter().take(placement::nodes_needed(&rooms, replicas));
        needed.filter(|member| member.record.is_asleep()).map(|member| member.node.name_any()).collect()
    }

    pub fn to_empty(&self) -> Option<String> {
        let awake: Vec<_> = self.members.iter().filter(|member| !member.record.is_asleep()).collect();
        let occupancies = awake.iter().map(|it| Occupancy {
            gpus: it.usable_gpus,
            replicas: &it.replicas,
            is_on_anyway: it.is_on_anyway,
        });
        placement::node_to_empty(&occupancies.collect::<Vec<_>>()).map(|index| awake[index].node.name_any())
    }

    pub fn is_emptying(&self, emptying: &HashSet<String>) -> bool {
        emptying.iter().any(|node| self.node_names.contains(node))
    }
}
