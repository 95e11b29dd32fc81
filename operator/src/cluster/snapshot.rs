//! The cluster at one moment, with the look-ups that a pass needs.

use std::{
    cell::OnceCell,
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use gleaner_crds::{
    BorrowerRule, GleanerConfig, GleanerConfigSpec, GpuProfile, GpusStatus, GrantStatus, Mode, ModelProfile, NodePlan,
    OfflineInference, OnlineInference, ScheduledInference, TrainingJob, names, selects,
};
use gleaner_policy::clocks::profile::{self, Profile};
use k8s_openapi::{
    api::{
        autoscaling::v2::HorizontalPodAutoscaler,
        batch::v1::Job,
        core::v1::{LimitRange, Namespace, Node, Pod, ResourceQuota},
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, Time},
    jiff::Timestamp,
};
use kube::{
    Resource, ResourceExt,
    core::{Selector, SelectorExt},
};

use super::{
    Undecodable,
    claims::NodeSlices,
    controller,
    dra::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice},
    is_controlled_by, nodes,
    pod_index::{Mention, PodIndex, SharedIndex},
    pods,
};

#[derive(Default)]
pub struct Objects {
    pub configs: Vec<Arc<GleanerConfig>>,
    pub training_jobs: Vec<Arc<TrainingJob>>,
    pub services: Vec<Arc<OnlineInference>>,
    pub batches: Vec<Arc<OfflineInference>>,
    pub schedules: Vec<Arc<ScheduledInference>>,
    pub profiles: Vec<Arc<ModelProfile>>,
    pub plans: Vec<Arc<NodePlan>>,
    pub nodes: Vec<Arc<Node>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub pods: Vec<Arc<Pod>>,
    pub jobs: Vec<Arc<Job>>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    pub limit_ranges: Vec<Arc<LimitRange>>,
    pub autoscalers: Vec<Arc<HorizontalPodAutoscaler>>,
    pub device_classes: Vec<Arc<DeviceClass>>,
    /// The slices are those of NVIDIA's GPU driver.
    pub slices: Vec<Arc<ResourceSlice>>,
    pub claims: Vec<Arc<ResourceClaim>>,
    pub claim_templates: Vec<Arc<ResourceClaimTemplate>>,
    pub undecodable: Vec<Arc<Undecodable>>,
}

impl Objects {
    pub fn has_undecodable_config(&self) -> bool {
        self.undecodable.iter().any(|object| object.resource.kind == GleanerConfig::kind(&()))
    }
}

/// Every list is sorted by namespace and name, so that ties break the same way in every pass.
pub struct Snapshot {
    /// The wall-clock time is for comparing with the API's timestamps.
    pub now: Timestamp,
    /// The uptime measures every wait that only this process knows of, since the wall clock can jump.
    pub uptime: Duration,
    pub config: GleanerConfigSpec,
    pub all: Objects,
    own_namespace: String,
    pod_index: SharedIndex,
    lenders: OnceCell<Vec<(Arc<Node>, u32)>>,
    slices: OnceCell<HashMap<String, NodeSlices>>,
}

impl Snapshot {
    pub(super) fn new(
        all: Objects,
        own_namespace: &str,
        pod_index: SharedIndex,
        now: Timestamp,
        uptime: Duration,
    ) -> Self {
        let mut config = all.configs.first().map(|config| config.spec.clone()).unwrap_or_default();
        if all.has_undecodable_config() {
            config.mode = Mode::Disabled;
        }
        Self {
            now,
            uptime,
            config,
            own_namespace: own_namespace.into(),
            pod_index,
            all,
            lenders: OnceCell::new(),
            slices: OnceCell::new(),
        }
    }

    pub fn plan(&self, node: &str) -> Option<&NodePlan> {
        named(&self.all.plans, None, node)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        named(&self.all.nodes, None, name)
    }

    pub fn node_of(&self, pod: &Pod) -> Option<&Node> {
        self.node(pods::node(pod)?)
    }

    /// Returns the pods that `owner` controls.
    pub fn pods_of<'a, K: Resource>(&'a self, owner: &'a K) -> impl Iterator<Item = &'a Pod> + Clone {
        self.controlled(owner.meta().uid.as_deref(), &owner.meta().namespace)
    }

    /// Returns the pods that have the same controller as this pod, itself included.
    pub fn siblings<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Pod> {
        self.controlled(controller(pod), &pod.metadata.namespace)
    }

    fn controlled<'a>(
        &'a self,
        uid: Option<&'a str>,
        namespace: &'a Option<String>,
    ) -> impl Iterator<Item = &'a Pod> + Clone {
        let places = uid.map_or(&[][..], |uid| self.mentions(Mention::Controller(uid)));
        let pods = places.iter().map(|place| self.pod_at(place));
        pods.filter(move |pod| pod.metadata.namespace == *namespace && controller(*pod) == uid)
    }

    /// Returns the pods in this object's namespace that the selector matches. An invalid selector matches nothing.
    pub fn pods_selected<'a>(&'a self, object: &impl Resource, selector: &LabelSelector) -> Vec<&'a Pod> {
        let Ok(rules) = Selector::try_from(selector.clone()) else { return Vec::new() };
        let is_selected = |pod: &&Pod| pod.metadata.namespace == object.meta().namespace && rules.matches(pod.labels());
        let namespace = object.meta().namespace.as_deref().unwrap_or_default();
        let having = |key: &String, value: &String| self.mentions(Mention::Label { namespace, key, value });
        let labelled = selector.match_labels.iter().flatten().map(|(key, value)| having(key, value));
        let listed = selector.match_expressions.iter().flatten().find(|rule| rule.operator == "In");
        match (labelled.min_by_key(|places| places.len()), listed) {
            (Some(fewest), _) => fewest.iter().map(|place| self.pod_at(place)).filter(is_selected).collect(),
            (None, Some(rule)) => {
                let places =
                    BTreeSet::from_iter(rule.values.iter().flatten().flat_map(|value| having(&rule.key, value)));
                places.into_iter().map(|place| self.pod_at(place)).filter(is_selected).collect()
            }
            (None, None) => beside(&self.all.pods, object).filter(is_selected).collect(),
        }
    }

    /// Returns the unfinished pods that are on this node, or that the operator has sent there.
    pub fn pods_for<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pod> {
        let name = nodes::name(node);
        let pods = self.mentions(Mention::Node(name)).iter().map(|place| self.pod_at(place));
        pods.filter(move |pod| self.claimed_node(pod) == Some(name))
    }

    fn mentions(&self, mention: Mention) -> &[u32] {
        self.pod_index.get_or_init(|| PodIndex::new(&self.all.pods)).get(mention)
    }

    fn pod_at(&self, place: &u32) -> &Pod {
        &self.all.pods[*place as usize]
    }

    pub(super) fn slices(&self) -> &HashMap<String, NodeSlices> {
        self.slices.get_or_init(|| NodeSlices::by_node(&self.all.slices))
    }

    pub(super) fn own_namespace(&self) -> &str {
        &self.own_namespace
    }

    pub fn job_of(&self, owner: &impl Resource, name: &str) -> Option<&Job> {
        named(&self.all.jobs, owner.meta().namespace.as_deref(), name).filter(|job| is_controlled_by(*job, owner))
    }

    /// Returns the nodes that lend, each with the surplus cores that are not dedicated to a borrower. Those with the
    /// most come first.
    pub fn lenders(&self) -> &[(Arc<Node>, u32)] {
        self.lenders.get_or_init(|| {
            let rooms =
                self.all.nodes.iter().filter_map(|node| Some((node.clone(), self.room_beside(node, |_| true)?)));
            let mut rooms: Vec<_> = rooms.collect();
            rooms.sort_by_key(|(_, room)| Reverse(*room));
            rooms
        })
    }

    /// Returns the node's surplus, less the dedicated cores of the pods for which `counts` returns true.
    pub fn room_beside(&self, node: &Node, counts: impl Fn(&Pod) -> bool) -> Option<u32> {
        let surplus = self.surplus_cores(nodes::name(node))?;
        let grants = self.pods_for(node).filter(|pod| counts(pod)).filter_map(|pod| self.grant(pod));
        Some(surplus.saturating_sub(grants.map(|grant| grant.dedicated_cores.unsigned_abs()).sum()))
    }

    /// Returns the number of cores that replicas may have, or `None` unless the node lends.
    pub fn surplus_cores(&self, node: &str) -> Option<u32> {
        let plan = self.plan(node).filter(|plan| plan.spec.cores.mode == Mode::Enforce)?;
        Some(plan.cores_status()?.cores_for_replicas())
    }

    /// Returns a borrower's grant, as its node's agent reports it.
    pub fn grant(&self, pod: &Pod) -> Option<&GrantStatus> {
        let grants = &self.plan(pods::node(pod)?)?.cores_status()?.grants;
        grants.iter().find(|grant| Some(&grant.pod.uid) == pod.metadata.uid.as_ref())
    }

    /// Returns true if the node is inside the config's `nodeSelector`.
    pub fn is_selected(&self, node: &Node) -> bool {
        self.config.node_selector.as_ref().is_none_or(|selector| selects(selector, node.labels()))
    }

    pub fn mode_on(&self, node: &Node) -> Mode {
        if self.is_selected(node) { self.config.mode } else { Mode::Disabled }
    }

    pub fn is_namespace_selected(&self, selector: Option<&LabelSelector>, name: &str) -> bool {
        let namespace = named(&self.all.namespaces, None, name);
        selector.is_none_or(|selector| namespace.is_some_and(|namespace| selects(selector, namespace.labels())))
    }

    /// Returns the rule that applies to this namespace, or `None` if it may not borrow.
    pub fn borrower_rule(&self, namespace: &str) -> Option<BorrowerRule> {
        if self.config.borrowers.is_empty() {
            return Some(BorrowerRule::default());
        }
        let mut rules = self.config.borrowers.iter();
        rules.find(|rule| self.is_namespace_selected(rule.namespace_selector.as_ref(), namespace)).cloned()
    }

    /// Returns the profile to plan by, for the service's model on this node's GPUs. A profile is of whole GPUs, so
    /// there is none for a template that asks for slices.
    pub fn gpu_profile(&self, service: &OnlineInference, node: &Node) -> Option<Profile> {
        let template = service.spec.gpu.as_ref().and_then(|gpu| gpu.template.as_ref()?.spec.as_ref());
        if template.is_some_and(|it| self.gpu_request(service.metadata.namespace.as_deref(), it).is_for_slices()) {
            return None;
        }
        let [given, learned] = [self.given_profile(service, node), self.learned_profile(service, node)]
            .map(|it| it.map(GpuProfile::to_policy));
        profile::to_plan_by(given, learned, &gleaner_crds::targets(&service.spec.slo))
    }

    pub fn given_profile(&self, service: &OnlineInference, node: &Node) -> Option<&GpuProfile> {
        let profile = named(&self.all.profiles, service.metadata.namespace.as_deref(), service.spec.profile.as_ref()?)?;
        profile.spec.of(self.gpu_product(node)?).filter(|it| it.suits(service))
    }

    pub fn learned_profile(&self, service: &OnlineInference, node: &Node) -> Option<&GpuProfile> {
        // What was learned from figures that have since proved false is false too.
        let is_false =
            service.status.iter().flat_map(|it| &it.conditions).any(|it| it.reason == names::IMPLAUSIBLE_METRICS);
        self.learned_profiles(service)?.spec.of(self.gpu_product(node)?).filter(|it| it.suits(service) && !is_false)
    }

    pub fn learned_profiles(&self, service: &OnlineInference) -> Option<&ModelProfile> {
        let profile = named(&self.all.profiles, service.metadata.namespace.as_deref(), &learned_profile_name(service));
        profile.filter(|profile| is_controlled_by(*profile, service))
    }

    /// Returns the status that the GPUs agent reports from this pod's node.
    pub fn gpus_beside(&self, pod: &Pod) -> Option<&GpusStatus> {
        self.plan(pods::node(pod)?)?.gpus_status()
    }

    /// Returns for how long the pod's node has not been ready.
    pub fn node_down_for(&self, pod: &Pod) -> Option<Duration> {
        let conditions = self.node_of(pod)?.status.as_ref()?.conditions.as_ref()?;
        let down = conditions.iter().find(|condition| condition.type_ == "Ready" && condition.status != "True")?;
        Some(self.age(down.last_transition_time.as_ref()?))
    }

    /// Returns true if the pod is well past the end of its grace period, as happens when its node has gone.
    pub fn is_stranded(&self, pod: &Pod) -> bool {
        pod.metadata.deletion_timestamp.as_ref().is_some_and(|end| self.age(end) > Duration::from_secs(30))
    }

    pub fn unix_time(&self) -> Duration {
        self.now.as_duration().unsigned_abs()
    }

    pub fn age(&self, time: &Time) -> Duration {
        self.now.duration_since(time.0).try_into().unwrap_or_default()
    }
}

pub fn learned_profile_name(service: &OnlineInference) -> String {
    format!("{}-learned", service.name_any())
}

/// Returns the items of a snapshot's list that are in this object's namespace.
pub fn beside<'a, K: Resource, O: Resource>(
    list: &'a [Arc<K>],
    object: &O,
) -> impl Iterator<Item = &'a K> + Clone + use<'a, K, O> {
    let namespace = &object.meta().namespace;
    let start = list.partition_point(|it| it.meta().namespace < *namespace);
    list[start..list.partition_point(|it| it.meta().namespace <= *namespace)].iter().map(Arc::as_ref)
}

pub(super) fn named<'a, K: Resource>(list: &'a [Arc<K>], namespace: Option<&str>, name: &str) -> Option<&'a K> {
    let place = list.binary_search_by_key(&(namespace, Some(name)), |it| {
        (it.meta().namespace.as_deref(), it.meta().name.as_deref())
    });
    place.ok().map(|place| list[place].as_ref())
}

#[cfg(test)]
impl Snapshot {
    /// Builds a snapshot from YAML documents, at 2030-01-01T00:10:00Z. An object's UID is its name.
    pub fn from_yaml(documents: &str) -> Self {
        fn add<K: Resource<DynamicType = ()> + serde::de::DeserializeOwned>(
            list: &mut Vec<Arc<K>>,
            mut value: serde_json::Value,
        ) {
            value["apiVersion"] = K::api_version(&()).into();
            value["metadata"]["uid"] = value["metadata"]["name"].clone();
            list.push(Arc::new(serde_json::from_value(value).unwrap()));
            list.sort_by_key(|object| super::cache::key(object.as_ref()));
        }
        let mut all = Objects::default();
        for document in documents.split("\n---") {
            let value: serde_json::Value = gleaner_crds::yaml::from_str(document).unwrap();
            match value["kind"].as_str().unwrap() {
                "GleanerConfig" => add(&mut all.configs, value),
                "TrainingJob" => add(&mut all.training_jobs, value),
                "OnlineInference" => add(&mut all.services, value),
                "OfflineInference" => add(&mut all.batches, value),
                "ScheduledInference" => add(&mut all.schedules, value),
                "ModelProfile" => add(&mut all.profiles, value),
                "NodePlan" => add(&mut all.plans, value),
                "Node" => add(&mut all.nodes, value),
                "Namespace" => add(&mut all.namespaces, value),
                "Pod" => add(&mut all.pods, value),
                "Job" => add(&mut all.jobs, value),
                "ResourceQuota" => add(&mut all.quotas, value),
                "LimitRange" => add(&mut all.limit_ranges, value),
                "HorizontalPodAutoscaler" => add(&mut all.autoscalers, value),
                "DeviceClass" => add(&mut all.device_classes, value),
                "ResourceSlice" => add(&mut all.slices, value),
                "ResourceClaim" => add(&mut all.claims, value),
                "ResourceClaimTemplate" => add(&mut all.claim_templates, value),
                kind => panic!("unexpected kind {kind}"),
            }
        }
        Self::new(
            all,
            "gleaner-system",
            SharedIndex::default(),
            "2030-01-01T00:10:00Z".parse().unwrap(),
            Duration::from_mins(10),
        )
    }

    pub fn advance(&mut self, time: Duration) {
        (self.now, self.uptime) = (self.now + time, self.uptime + time);
    }
}

#[test]
fn a_selector_finds_the_same_pods_with_or_without_the_index() {
    let pod = |name: &str| format!("{{kind: Pod, metadata: {{name: {name}, namespace: n, labels: {{job: {name}}}}}}}");
    let snapshot = Snapshot::from_yaml(&["a", "b", "c"].map(pod).join("\n---\n"));
    let selected = |rule: &str| -> String {
        let selector = gleaner_crds::yaml::from_str(&format!("matchExpressions: [{{key: job, {rule}}}]")).unwrap();
        snapshot.pods_selected(&*snapshot.all.pods[0], &selector).iter().map(|pod| pod.name_any()).collect()
    };
    assert_eq!(["operator: In, values: [c, a, a]", "operator: NotIn, values: [b]"].map(selected), ["ac"; 2]);
}
