//! The pod that a short service keeps pending, so that an autoscaler adds a node for it. It must not take a GPU that
//! the plan has refused it, and Karpenter ignores a pod that names a host.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use gleaner_crds::{names, quantity_value};
use gleaner_policy::fleet::{
    energy::{Counts, Fleet, Service},
    margins,
};
use k8s_openapi::{
    api::core::v1::{Node, NodeSelectorRequirement},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::{
    Planned,
    sites::{self, Site},
};
use crate::cluster::{Snapshot, nodes};

const HOSTNAME: &str = "kubernetes.io/hostname";
/// Both autoscalers know the first of these before a node exists, so they add no node of a refused type.
const TYPE_LABELS: [&str; 3] = ["node.kubernetes.io/instance-type", names::NVIDIA_GPU_PRODUCT, HOSTNAME];
const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";
/// A node may be this old before its GPUs are described. Refusing it sooner would have another node added.
const DESCRIBED_WITHIN: Duration = Duration::from_mins(15);

/// This holds what the short services of one pass share, so that not each of them looks at every node.
pub(super) struct ScaleUp<'a> {
    sites: &'a [Site<'a>],
    /// Each pool has the services that wait for its GPUs. A pending pod would take each GPU that is freed for them.
    waiting: BTreeMap<usize, Vec<&'a Service>>,
    one_of_each_type: BTreeMap<Option<&'a str>, &'a Node>,
    outside_full_limits: Option<Vec<NodeSelectorRequirement>>,
    known: HashMap<Needs<'a>, Vec<NodeSelectorRequirement>>,
}

/// Services with the same needs refuse the same nodes.
#[derive(PartialEq, Eq, Hash)]
struct Needs<'a> {
    fit: String,
    too_slow: BTreeSet<Option<&'a str>>,
    avoided: BTreeSet<String>,
    /// Other services are waiting for the GPUs of these pools.
    awaited: Vec<usize>,
}

impl<'a> ScaleUp<'a> {
    /// `full_limits` names the power limits that cut some service's GPU replicas.
    pub fn new(
        snapshot: &'a Snapshot,
        sites: &'a [Site<'a>],
        fleet: &'a Fleet,
        plans: [&Counts; 2],
        full_limits: &BTreeSet<&str>,
    ) -> Self {
        let mut waiting = BTreeMap::<usize, Vec<&Service>>::new();
        for (service, counts) in plans.into_iter().flat_map(|plan| fleet.services.iter().zip(plan)) {
            for (offer, _) in service.offers.iter().zip(counts).filter(|(offer, count)| **count > offer.running) {
                waiting.entry(offer.pool).or_default().push(service);
            }
        }
        Self {
            sites,
            waiting,
            one_of_each_type: snapshot.all.nodes.iter().map(|it| (snapshot.gpu_product(it), &**it)).collect(),
            outside_full_limits: outside_limits(snapshot, full_limits),
            known: HashMap::new(),
        }
    }

    /// Returns what the service's pod requires of a node, or `None` if no new node would have power.
    pub fn requirements(
        &mut self,
        planned: &Planned,
        own: &Service,
        avoided: &BTreeSet<String>,
    ) -> Option<Vec<NodeSelectorRequirement>> {
        let outside = self.outside_full_limits.as_ref()?;
        let awaited = self.waiting.iter().filter(|(_, services)| services.iter().any(|it| !std::ptr::eq(*it, own)));
        let needs = Needs {
            fit: planned.fit.clone(),
            too_slow: self.types_that_miss_the_target(planned),
            avoided: avoided.clone(),
            awaited: awaited.map(|(pool, _)| *pool).collect(),
        };
        let sites = self.sites;
        let rules = self.known.entry(needs).or_insert_with_key(|needs| rules_for(planned, needs, sites));
        Some(rules.iter().chain(outside).cloned().collect())
    }

    /// Returns no type if all that have a profile miss the target, since the plan then uses them all.
    fn types_that_miss_the_target(&self, planned: &Planned) -> BTreeSet<Option<&'a str>> {
        let (snapshot, service) = (planned.context.snapshot, planned.context.service);
        let targets = gleaner_crds::targets(&service.spec.slo);
        let profiles =
            self.one_of_each_type.iter().filter_map(|(it, node)| Some((*it, snapshot.gpu_profile(service, node)?)));
        let (meeting, missing): (Vec<_>, Vec<_>) =
            profiles.partition(|(_, profile)| profile.planned_rate(&targets, margins::UTILISATION).is_some());
        missing.into_iter().map(|(product, _)| product).filter(|_| !meeting.is_empty()).collect()
    }
}

fn rules_for(planned: &Planned, needs: &Needs, sites: &[Site]) -> Vec<NodeSelectorRequirement> {
    let snapshot = planned.context.snapshot;
    let has_karpenter = snapshot.all.nodes.iter().any(|node| node.labels().contains_key(KARPENTER_LABEL));
    let awaited = needs.awaited.iter().filter_map(|pool| sites.get(*pool)).flat_map(|site| site.node_names.iter());
    // These nodes would suit the pod, but it must keep off them.
    let closed: BTreeSet<_> = needs.avoided.iter().chain(awaited).map(String::as_str).collect();
    let mut refused = BTreeMap::<&str, BTreeSet<&String>>::new();
    for node in snapshot.all.nodes.iter().filter(|node| snapshot.is_selected(node)) {
        let is_wrong_type = lacks_memory(planned, node) || needs.too_slow.contains(&snapshot.gpu_product(node));
        // The scheduler takes each slice of a time-sliced card for a free GPU.
        let resource = &planned.request.resource;
        let is_sliced = nodes::allocatable(node, resource) > f64::from(snapshot.gpus_offered(node, resource));
        let keys: &[&str] = match (is_wrong_type, is_sliced || closed.contains(nodes::name(node))) {
            (false, false) => continue,
            (false, true) if !has_karpenter => &[HOSTNAME],
            _ => &TYPE_LABELS,
        };
        if let Some((key, value)) = keys.iter().find_map(|key| Some((*key, node.labels().get(*key)?))) {
            refused.entry(key).or_default().insert(value);
        }
    }
    let refusals =
        refused.into_iter().map(|(key, values)| rule(key, "NotIn", Some(values.into_iter().cloned().collect())));
    snapshot.config.node_selector.iter().flat_map(rules_of).chain(refusals).collect()
}

/// Returns rules that keep the pod out of the groups with these power limits, where one more host would take yet more
/// watts from the services that are cut. Returns `None` if one of the limits covers every node.
fn outside_limits(snapshot: &Snapshot, limits: &BTreeSet<&str>) -> Option<Vec<NodeSelectorRequirement>> {
    let outside = |limit: &&str| {
        let group = snapshot.power_budget()?.groups.iter().find(|group| group.name == *limit)?;
        // A node is outside a group if it breaks any one rule, and the narrowest rule leaves the most nodes open.
        let narrowest = rules_of(&group.node_selector).min_by_key(|rule| count_nodes(snapshot, rule))?;
        let opposite = match narrowest.operator.as_str() {
            "In" => "NotIn",
            "NotIn" => "In",
            "Exists" => "DoesNotExist",
            _ => "Exists",
        };
        Some(rule(&narrowest.key, opposite, narrowest.values))
    };
    limits.iter().map(outside).collect()
}

fn count_nodes(snapshot: &Snapshot, rule: &NodeSelectorRequirement) -> usize {
    let NodeSelectorRequirement { key, operator, values } = rule.clone();
    let match_expressions = Some(vec![LabelSelectorRequirement { key, operator, values }]);
    let Ok(selector) = Selector::try_from(LabelSelector { match_expressions, match_labels: None }) else { return 0 };
    snapshot.all.nodes.iter().filter(|node| selector.matches(node.labels())).count()
}

fn lacks_memory(planned: &Planned, node: &Node) -> bool {
    let snapshot = planned.context.snapshot;
    let Some(needed) = planned.gpu.memory.as_ref().and_then(quantity_value) else { return false };
    let is_new = node.metadata.creation_timestamp.as_ref().is_some_and(|at| snapshot.age(at) < DESCRIBED_WITHIN);
    match snapshot.gpu_memory_bytes(node) {
        Some(shown) => !sites::has_memory(shown, needed),
        None => !is_new && snapshot.gpus_offered(node, &planned.request.resource) > 0,
    }
}

fn rules_of(selector: &LabelSelector) -> impl Iterator<Item = NodeSelectorRequirement> {
    let labels = selector.match_labels.iter().flatten().map(|(key, value)| rule(key, "In", Some(vec![value.clone()])));
    labels.chain(selector.match_expressions.iter().flatten().map(|it| rule(&it.key, &it.operator, it.values.clone())))
}

fn rule(key: &str, operator: &str, values: Option<Vec<String>>) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: key.into(), operator: operator.into(), values }
}
