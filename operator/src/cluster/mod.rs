//! The operator's view of the cluster: caches that watches keep fresh, and snapshots of them.

pub mod cache;
pub mod children;
mod claims;
mod dra;
pub mod draining;
#[cfg(test)]
pub mod gpu_tests;
pub mod gpus;
mod held_back;
pub mod nodes;
mod ownership;
mod pod_index;
pub mod pods;
mod power_record;
mod snapshot;

use std::{
    cell::RefCell,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use gleaner_crds::{
    GleanerConfig, ModelProfile, NodePlan, OfflineInference, OnlineInference, ScheduledInference, TrainingJob, names,
};
use k8s_openapi::{
    api::{
        autoscaling::v2::HorizontalPodAutoscaler,
        batch::v1::Job,
        core::v1::{LimitRange, Namespace, Node, Pod, ResourceQuota},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, ObjectMeta},
    core::DeserializeGuard,
    runtime::watcher,
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use self::{
    cache::{Cache, Positions, Signals},
    children::Children,
    dra::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice},
    pod_index::LatestIndex,
};
pub use self::{
    ownership::{ROUTER_ROLE, Role},
    power_record::{PowerRecord, readiness},
    snapshot::{Objects, Snapshot, beside, learned_profile_name},
};

/// A write that no watch has shown within this time never will be shown.
const LONGEST_LAG: Duration = Duration::from_secs(120);

/// This release cannot decode the object. Other objects are reconciled regardless.
pub struct Undecodable {
    pub resource: ApiResource,
    pub metadata: ObjectMeta,
    pub error: String,
}

type Kept<K> = Result<Arc<K>, Arc<Undecodable>>;
type Store<K> = Cache<Kept<K>>;

pub struct Cluster {
    start: Instant,
    own_namespace: String,
    signals: Signals,
    pod_index: RefCell<LatestIndex>,
    pub children: Children,
    configs: Store<GleanerConfig>,
    training_jobs: Store<TrainingJob>,
    services: Store<OnlineInference>,
    batches: Store<OfflineInference>,
    schedules: Store<ScheduledInference>,
    profiles: Store<ModelProfile>,
    plans: Store<NodePlan>,
    nodes: Store<Node>,
    namespaces: Store<Namespace>,
    pods: Store<Pod>,
    jobs: Store<Job>,
    quotas: Store<ResourceQuota>,
    limit_ranges: Store<LimitRange>,
    autoscalers: Store<HorizontalPodAutoscaler>,
    device_classes: Store<DeviceClass>,
    slices: Store<ResourceSlice>,
    claims: Store<ResourceClaim>,
    claim_templates: Store<ResourceClaimTemplate>,
}

impl Cluster {
    /// Starts the watches and returns once every cache is full, since a partial view would undo plans that are still
    /// right.
    pub async fn watch(client: &Client) -> Self {
        let signals = Signals::default();
        let mut watches = Watches { client, signals: &signals, kinds: 0 };
        let cluster = Self {
            start: Instant::now(),
            own_namespace: client.default_namespace().into(),
            signals: signals.clone(),
            pod_index: RefCell::default(),
            children: Children::watch(client, &signals),
            configs: watches.all(),
            training_jobs: watches.all(),
            services: watches.all(),
            batches: watches.all(),
            schedules: watches.all(),
            profiles: watches.all(),
            // The operator writes a plan's spec itself, so only the agents' answer in the status triggers a pass.
            plans: watches.sifting(|_| (), |before: &NodePlan, after| before.status != after.status),
            nodes: watches.sifting(nodes::trim, nodes::is_relevant),
            namespaces: watches.all(),
            pods: watches.sifting(pods::trim, |_, _| true),
            jobs: watches.start(only_ours(), |_| (), |_, _| true),
            quotas: watches.all(),
            limit_ranges: watches.all(),
            autoscalers: watches.sifting(
                |it: &mut HorizontalPodAutoscaler| it.status = None,
                |before, after| before.spec != after.spec,
            ),
            device_classes: watches.all(),
            slices: watches.start(only_nvidias_gpus(), |_| (), |_, _| true),
            claims: watches.all(),
            claim_templates: watches.all(),
        };
        _ = signals.seen.subscribe().wait_for(|seen| seen.len() == watches.kinds + cluster.children.kinds()).await;
        cluster
    }

    pub fn has_power_budget(&self) -> bool {
        self.configs.objects().values().flatten().any(|config| config.spec.power_budget.is_some())
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.signals.changes.subscribe()
    }

    /// Waits until the watches show these writes, or `LONGEST_LAG` has passed. A pass that did not see the last one's
    /// writes would do their work again, or undo it.
    pub async fn catch_up_with(&self, writes: Positions) {
        let shows_all =
            |seen: &Positions| writes.iter().all(|(kind, write)| seen.get(kind).is_none_or(|it| it.shows(write)));
        if tokio::time::timeout(LONGEST_LAG, self.signals.seen.subscribe().wait_for(shows_all)).await.is_err() {
            tracing::warn!("the watches have not shown our own writes; going on without them");
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut undecodable = Vec::new();
        let objects = Objects {
            configs: read(&self.configs, &mut undecodable),
            training_jobs: read(&self.training_jobs, &mut undecodable),
            services: read(&self.services, &mut undecodable),
            batches: read(&self.batches, &mut undecodable),
            schedules: read(&self.schedules, &mut undecodable),
            profiles: read(&self.profiles, &mut undecodable),
            plans: read(&self.plans, &mut undecodable),
            nodes: read(&self.nodes, &mut undecodable),
            namespaces: read(&self.namespaces, &mut undecodable),
            pods: read(&self.pods, &mut undecodable),
            jobs: read(&self.jobs, &mut undecodable),
            quotas: read(&self.quotas, &mut undecodable),
            limit_ranges: read(&self.limit_ranges, &mut undecodable),
            autoscalers: read(&self.autoscalers, &mut undecodable),
            device_classes: read(&self.device_classes, &mut undecodable),
            slices: read(&self.slices, &mut undecodable),
            claims: read(&self.claims, &mut undecodable),
            claim_templates: read(&self.claim_templates, &mut undecodable),
            undecodable,
        };
        let pod_index = self.pod_index.borrow_mut().of(&objects.pods);
        Snapshot::new(objects, &self.own_namespace, pod_index, Timestamp::now(), self.start.elapsed())
    }
}

fn read<K: Watchable>(store: &Store<K>, undecodable: &mut Vec<Arc<Undecodable>>) -> Vec<Arc<K>> {
    store.objects().values().filter_map(|object| object.clone().map_err(|it| undecodable.push(it)).ok()).collect()
}

struct Watches<'a> {
    client: &'a Client,
    signals: &'a Signals,
    kinds: usize,
}

trait Watchable: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Watchable for K {}

impl Watches<'_> {
    fn all<K: Watchable>(&mut self) -> Store<K> {
        self.sifting(|_| (), |_, _| true)
    }

    fn sifting<K: Watchable>(&mut self, trim: fn(&mut K), is_relevant: fn(&K, &K) -> bool) -> Store<K> {
        self.start(watcher::Config::default(), trim, is_relevant)
    }

    /// `trim` drops what the operator never reads, to keep the cache small.
    fn start<K: Watchable>(
        &mut self,
        config: watcher::Config,
        trim: fn(&mut K),
        is_relevant: fn(&K, &K) -> bool,
    ) -> Store<K> {
        self.kinds += 1;
        let keep = move |DeserializeGuard(decoded): DeserializeGuard<K>| match decoded {
            Ok(mut object) => {
                object.meta_mut().managed_fields = None;
                object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
                trim(&mut object);
                Ok(Arc::new(object))
            }
            Err(it) => Err(Arc::new(Undecodable {
                resource: ApiResource::erase::<K>(&()),
                metadata: it.metadata,
                error: it.error,
            })),
        };
        let is_relevant = move |before: &Kept<K>, after: &Kept<K>| match (before, after) {
            (Ok(before), Ok(after)) => is_relevant(before, after),
            _ => true,
        };
        Cache::follow(
            K::kind(&()).into(),
            Api::all(self.client.clone()),
            config,
            self.signals.clone(),
            keep,
            is_relevant,
        )
    }
}

fn only_ours() -> watcher::Config {
    watcher::Config::default().labels(&format!("{}={}", names::MANAGED_BY.0, names::MANAGED_BY.1))
}

fn only_nvidias_gpus() -> watcher::Config {
    watcher::Config::default().fields(&format!("spec.driver={}", names::NVIDIA_DRA_DRIVER))
}

/// Returns the UID of the object's controller.
pub fn controller(object: &impl Resource) -> Option<&str> {
    object.owner_references().iter().find(|reference| reference.controller == Some(true)).map(|it| it.uid.as_str())
}

/// Returns true if `owner` is the controller of `object`.
pub fn is_controlled_by(object: &impl Resource, owner: &impl Resource) -> bool {
    controller(object).is_some_and(|uid| Some(uid) == owner.meta().uid.as_deref())
}

/// Returns the objects that are not being deleted. Only those get new children.
pub fn live<K: Resource>(objects: &[Arc<K>]) -> impl Iterator<Item = &K> {
    live_shared(objects).map(Arc::as_ref)
}

pub fn live_shared<K: Resource>(objects: &[Arc<K>]) -> impl Iterator<Item = &Arc<K>> {
    objects.iter().filter(|object| object.meta().deletion_timestamp.is_none())
}
