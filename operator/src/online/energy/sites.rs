//! GPU nodes, in groups that the planner need not tell apart.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, HashSet},
    rc::Rc,
};

use gleaner_crds::{GpuServing, names, quantity_value};
use gleaner_policy::{
    clocks::profile::Profile,
    fleet::{
        energy::Pool,
        placement::{self, Occupancy},
        power::Phase,
    },
};
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt;

use super::{Planned, owned_by};
use crate::{
    cluster::{
        PowerRecord, Snapshot,
        draining::{DrainClass, drain_class},
        gpus::GpuRequest,
        nodes, pods, readiness,
    },
    writer::digest,
};

pub(super) const NO_PRODUCT: &str = "GPUs of an unknown type";
/// A card's nominal memory is a multiple of this, and the driver shows up to `RESERVED_MEMORY` less.
const NOMINAL_MEMORY_STEP: f64 = (8_u64 << 30) as f64;
const RESERVED_MEMORY: f64 = 0.07;
const HOST_RESOURCES: [&str; 2] = ["cpu", "memory"];

pub(super) struct Site<'a> {
    /// The site's devices are of this resource. A node that has whole GPUs and slices may be in a site for each.
    pub resource: String,
    pub product: &'a str,
    /// The set has the `fit` digest of each planned service whose replicas may start here.
    pub fits: BTreeSet<String>,
    pub node_names: Rc<BTreeSet<String>>,
    pub members: Vec<Member<'a>>,
    gpus_per_node: u32,
    /// Each number of usable GPUs maps to the number of members that have it.
    sizes: BTreeMap<u32, u32>,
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
    let resources: BTreeSet<_> = services.iter().map(|service| &service.request.resource).collect();
    resources.into_iter().flat_map(|resource| sites_of(snapshot, services, resource)).collect()
}

fn sites_of<'a>(snapshot: &'a Snapshot, services: &[Planned], resource: &str) -> Vec<Site<'a>> {
    let gpus_of = |pod: &&Pod| snapshot.gpus_held(pod, resource);
    let is_planned = owned_by(services);
    let is_ours = |pod: &&Pod| is_planned(pod) && gpus_of(pod) > 0;
    let one_of_each_fit: BTreeMap<_, _> = services
        .iter()
        .filter(|service| service.request.resource == resource)
        .map(|service| (&service.fit, service))
        .collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in &snapshot.all.nodes {
        let (record, (ours, others)): (_, (Vec<_>, Vec<_>)) =
            (PowerRecord::of(node), snapshot.pods_for(node).partition(is_ours));
        let replicas: Vec<_> = ours.iter().filter(|pod| !pods::is_terminating(pod)).map(gpus_of).collect();
        // A kubelet that restarts offers no GPUs for a while, though its pods keep theirs.
        let gpus = if resource == names::NVIDIA_GPU {
            record.gpus_of(snapshot, node)
        } else {
            snapshot.gpus_offered(node, resource)
        };
        let usable_gpus = gpus.saturating_sub(others.iter().map(gpus_of).sum()).max(replicas.iter().sum());
        if usable_gpus == 0 {
            continue;
        }
        let is_selected = snapshot.is_selected(node);
        let used = LazyCell::new(|| host_usage(node, &others));
        let admitted =
            one_of_each_fit.values().filter(|service| is_selected && admits(node, &record, || *used, service));
        let fits: Vec<_> = admitted.map(|service| &service.fit).collect();
        let is_on_anyway =
            usable_gpus != gpus || others.iter().any(|pod| drain_class(snapshot, pod) == DrainClass::Work);
        let key = (snapshot.gpu_product(node).unwrap_or(NO_PRODUCT), gpus, fits);
        groups.entry(key).or_default().push(Member { node, record, usable_gpus, replicas, is_on_anyway });
    }
    groups
        .into_iter()
        .map(|((product, gpus_per_node, fits), members)| {
            let node_names = Rc::new(members.iter().map(|member| member.node.name_any()).collect());
            Site {
                resource: resource.into(),
                product,
                fits: fits.into_iter().cloned().collect(),
                node_names,
                sizes: sizes(&members),
                members,
                gpus_per_node,
            }
        })
        .collect()
}

fn sizes(members: &[Member]) -> BTreeMap<u32, u32> {
    let mut sizes = BTreeMap::<u32, u32>::new();
    for member in members {
        *sizes.entry(member.usable_gpus).or_default() += 1;
    }
    sizes
}

/// Returns the service's profile for each type of GPU that has one. Many sites may be of one type.
pub(super) fn profiles<'a>(sites: &[Site<'a>], service: &Planned) -> BTreeMap<&'a str, Profile> {
    let context = &service.context;
    let one_of_each: BTreeMap<_, _> = sites.iter().map(|site| (site.product, site.members[0].node)).collect();
    let profiles = one_of_each
        .into_iter()
        .filter_map(|(product, node)| Some((product, context.snapshot.gpu_profile(context.service, node)?)));
    profiles.collect()
}

/// Returns a digest of all that [`admits`] reads from a service, so that one check serves many services.
pub(super) fn fit(gpu: &GpuServing, spec: &PodSpec, request: &GpuRequest) -> String {
    digest(&(&spec.node_selector, &spec.affinity, &spec.tolerations, host_requests(spec), &gpu.memory, request))
}

pub(super) fn host_requests(spec: &PodSpec) -> [f64; 2] {
    HOST_RESOURCES.map(|resource| pods::requested_by(spec, resource))
}

/// Returns how much of each host resource these pods hold, and how much the node has.
fn host_usage(node: &Node, holders: &[&Pod]) -> [(f64, f64); 2] {
    HOST_RESOURCES.map(|resource| {
        (holders.iter().map(|pod| pods::requested(pod, resource)).sum::<f64>(), nodes::allocatable(node, resource))
    })
}

/// `usage` returns the node's [`host_usage`], and is called only if the service requests a host resource.
fn admits(node: &Node, record: &PowerRecord, usage: impl Fn() -> [(f64, f64); 2], service: &Planned) -> bool {
    let spec = &service.revision.template.spec;
    let has_room = || {
        let mut resources = service.host_requests.into_iter().zip(usage());
        resources.all(|(wanted, (held, allocatable))| wanted == 0.0 || wanted + held <= allocatable)
    };
    let needed_bytes = service.gpu.memory.as_ref().and_then(quantity_value);
    let snapshot = service.context.snapshot;
    record.admits_once_awake(node, spec)
        && (service.host_requests == [0.0; 2] || has_room())
        && snapshot.hands_out(node, &service.request)
        && needed_bytes.is_none_or(|needed| snapshot.gpu_memory_bytes(node).is_some_and(|it| has_memory(it, needed)))
}

/// Returns true if a GPU has the memory that is needed, or is sold as having it, like a 40 GB card that shows 39,538 MiB.
pub(super) fn has_memory(shown: f64, needed: f64) -> bool {
    needed <= shown || (needed % NOMINAL_MEMORY_STEP == 0.0 && needed * (1.0 - RESERVED_MEMORY) <= shown)
}

/// Returns true if a node outside the config's `nodeSelector` could take one of the service's replicas.
pub(super) fn has_room_outside_the_selector(sites: &[Site], service: &Planned) -> bool {
    let snapshot = service.context.snapshot;
    let members = sites.iter().filter(|it| it.resource == service.request.resource).flat_map(|site| &site.members);
    members.filter(|it| !snapshot.is_selected(it.node)).any(|it| {
        it.usable_gpus - it.replicas.iter().sum::<u32>() >= service.request.count
            && admits(it.node, &it.record, || host_usage(it.node, &Vec::from_iter(snapshot.pods_for(it.node))), service)
    })
}

impl Site<'_> {
    pub fn pool(&self, host_watts: f64) -> Pool {
        self.pool_with(host_watts, |member| member.is_on_anyway)
    }

    /// Returns the pool as a power budget sees it, in which a node costs more watts only if it is off now.
    pub fn pool_as_powered(&self, host_watts: f64) -> Pool {
        self.pool_with(host_watts, |member| member.record.phase != Phase::Off)
    }

    fn pool_with(&self, host_watts: f64, is_on: impl Fn(&Member) -> bool) -> Pool {
        let (on, others): (Vec<_>, Vec<_>) = self.members.iter().partition(|member| is_on(member));
        Pool {
            spare_devices: on.iter().map(|member| member.usable_gpus).sum(),
            nodes: others.len() as u32,
            devices_per_node: self.gpus_per_node,
            node_watts: host_watts,
        }
    }

    /// Returns how many replicas of this many GPUs fit on the nodes that are not avoided.
    pub fn room(&self, devices: u32, avoided: &BTreeSet<String>) -> u32 {
        if avoided.is_empty() {
            return self.sizes.iter().map(|(gpus, members)| members * (gpus / devices)).sum();
        }
        let open = self.members.iter().filter(|member| !avoided.contains(nodes::name(member.node)));
        open.map(|member| member.usable_gpus / devices).sum()
    }

    /// Splits the site into one for each key that its nodes have.
    pub fn split_by(mut self, key: impl Fn(&Node) -> usize) -> Vec<Self> {
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        self.members.drain(..).for_each(|member| parts.entry(key(member.node)).or_default().push(member));
        let part = |members: Vec<_>| Self {
            resource: self.resource.clone(),
            fits: self.fits.clone(),
            node_names: Rc::new(members.iter().map(|member: &Member| member.node.name_any()).collect()),
            sizes: sizes(&members),
            members,
            ..self
        };
        parts.into_values().map(part).collect()
    }

    /// Returns the name of the site's first node, which identifies it among its resource's sites from one pass to the next.
    pub fn name(&self) -> &str {
        nodes::name(self.members[0].node)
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
