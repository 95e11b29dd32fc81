//! Every write to the API server. None touches an object that belongs to someone else.

use std::{
    cell::RefCell,
    collections::HashMap,
    fmt::Debug,
    time::{Duration, Instant},
};

use futures::TryFutureExt;
use gleaner_crds::{GleanerConfig, GleanerConfigStatus, NodePlan, names};
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Node, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
    runtime::events::{Event, EventType, Recorder},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::cluster::{
    Cluster, Undecodable,
    cache::{self, Key, Position, Positions},
    children::{Child, Children, DIGEST_ANNOTATION, MANAGER},
    controller,
};

/// A write that has failed is not tried again for this long. The wait doubles with each failure.
const FIRST_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(16);

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} already exists and belongs to something else")]
    NameTaken(String),
    /// The string is the server's own message.
    #[error("{0}")]
    Refused(String),
    /// The write was not tried, since it has just failed with this message.
    #[error("{0}")]
    BackingOff(String),
    #[error("{0}")]
    Unreachable(Box<kube::Error>),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status.message),
            other => Self::Unreachable(other.into()),
        }
    }
}

pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned
{
}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned>
    Namespaced for K
{
}

/// This holds the desired state of one of the [`Children`]. Computing its digest is most of the cost of checking it, so
/// callers can keep it between passes.
pub struct Desired<K> {
    child: K,
    /// The ID is the child's kind and key.
    id: (String, Key),
    digest: String,
}

impl<K: Namespaced> Desired<K> {
    pub fn new(mut child: K) -> Self {
        let digest = digest(&child);
        child.annotations_mut().insert(DIGEST_ANNOTATION.into(), digest.clone());
        Self { id: (K::kind(&()).into_owned(), cache::key(&child)), child, digest }
    }
}

/// Each loop has its own writer, so that it waits to see only its own writes.
pub struct Writer {
    client: Client,
    events: Recorder,
    children: Children,
    /// Each child's kind and key map to the revision at which it was last known to be right.
    checked: RefCell<HashMap<(String, Key), u64>>,
    written: RefCell<Positions>,
    /// A key names the object, and includes the digest of what was to be written.
    failures: RefCell<HashMap<String, Failure>>,
}

struct Failure {
    at: Instant,
    backoff: Duration,
    message: String,
}

impl Writer {
    pub fn new(client: Client, cluster: &Cluster) -> Self {
        let events = Recorder::new(client.clone(), MANAGER.into());
        let children = cluster.children.clone();
        Self {
            client,
            events,
            children,
            checked: RefCell::default(),
            written: RefCell::default(),
            failures: RefCell::default(),
        }
    }

    /// Returns the last write of each kind since the last call, and forgets what is no longer needed.
    pub fn take_writes(&self) -> Positions {
        let mut checked = self.checked.borrow_mut();
        if checked.len() > self.children.count() * 2 {
            checked.retain(|(kind, key), _| self.children.get(kind, key).is_some());
        }
        self.failures.borrow_mut().retain(|_, failure| failure.at.elapsed() < LONGEST_BACKOFF * 4);
        self.written.take()
    }

    /// Creates the child, or brings it up to date.
    pub async fn apply<K: Namespaced>(&self, child: &K) -> Result<K> {
        self.check_owner(child).await?;
        let params = PatchParams::apply(MANAGER).force();
        let patch = Patch::Apply(child);
        Ok(self.note(self.api(child).patch(&child.name_any(), &params, &patch).await?))
    }

    /// Writes the child only if it is missing, out of date or has been edited.
    pub async fn ensure<K: Namespaced>(&self, Desired { child, id, digest }: &Desired<K>) -> Result {
        let checked = self.checked.borrow().get(id).copied();
        let is_right = |seen: &Child| {
            seen.digest.as_ref() == Some(digest) && checked.map_or(!seen.has_other_editor, |it| it == seen.revision)
        };
        let revision = match self.children.get(&id.0, &id.1).filter(is_right) {
            Some(seen) => seen.revision,
            None => Child::of(&Box::pin(self.with_backoff(version_key(child), self.apply(child))).await?).revision,
        };
        if checked != Some(revision) {
            self.checked.borrow_mut().insert(id.clone(), revision);
        }
        Ok(())
    }

    pub async fn ensure_absent<K: Namespaced>(&self, Desired { child, id, .. }: &Desired<K>) -> Result {
        let seen = self.children.get(&id.0, &id.1);
        let Some(ours) = seen.filter(|seen| seen.owner_uid.as_deref() == controller(child)) else { return Ok(()) };
        let mut child = Box::new(child.clone());
        child.meta_mut().uid = ours.uid;
        Box::pin(self.delete(child.as_ref())).await
    }

    /// Creates the child. Names are deterministic, so creating it again from a stale cache does no harm.
    pub async fn create<K: Namespaced>(&self, child: &K) -> Result {
        match self.api(child).create(&PostParams { field_manager: Some(MANAGER.into()), dry_run: false }, child).await {
            Ok(created) => tracing::info!("created {}", describe(&self.note(created))),
            Err(kube::Error::Api(status)) if status.is_already_exists() => self.check_owner(child).await?,
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Creates the child, for a caller that has no backoff of its own. Only a refusal starts one, so `BackingOff` always
    /// stands for a refusal.
    pub async fn create_with_backoff<K: Namespaced>(&self, child: &K) -> Result {
        let key = version_key(child);
        let outcome = Box::pin(self.with_backoff(key.clone(), self.create(child))).await;
        if matches!(outcome, Err(Error::Unreachable(_))) {
            self.failures.borrow_mut().remove(&key);
        }
        outcome
    }

    pub async fn patch_spec<K: Namespaced>(&self, object: &K, spec: Value) -> Result {
        let patch = Patch::Merge(json!({"metadata": {"uid": object.uid()}, "spec": spec}));
        self.note(self.api(object).patch(&object.name_any(), &PatchParams::default(), &patch).await?);
        Ok(())
    }

    /// Sets one of the pod's labels, or removes it if `value` is `None`.
    pub async fn label(&self, pod: &Pod, key: &str, value: Option<&str>) -> Result {
        self.mark(pod, "labels", key, value).await
    }

    /// Sets one of the pod's annotations, or removes it if `value` is `None`.
    pub async fn annotate(&self, pod: &Pod, key: &str, value: Option<&str>) -> Result {
        self.mark(pod, "annotations", key, value).await
    }

    async fn mark(&self, pod: &Pod, field: &str, key: &str, value: Option<&str>) -> Result {
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid(), field: {key: value}}}));
        let write = async {
            let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
            unless_gone(self.api(pod).patch(&pod.name_any(), &params, &patch).await.map(|it| self.note(it)))
        };
        self.with_backoff(format!("{field} {}", pod.uid().unwrap_or_default()), write).await
    }

    pub async fn delete<K: Namespaced>(&self, object: &K) -> Result {
        self.delete_within(object, None).await
    }

    /// Deletes the object. `grace_seconds` takes the place of a pod's own termination grace.
    pub async fn delete_within<K: Namespaced>(&self, object: &K, grace_seconds: Option<u32>) -> Result {
        tracing::info!("deleting {}", describe(object));
        let params = DeleteParams { grace_period_seconds: grace_seconds, ..DeleteParams::background() }
            .preconditions(Preconditions { uid: object.uid(), resource_version: None });
        unless_gone(
            self.api(object).delete(&object.name_any(), &params).await.map(|it| it.map_left(|it| self.note(it))),
        )
    }

    /// Evicts the pod, and records the first refusal as an Event on it. Unlike a deletion, an eviction is not charged
    /// to a Job's failure budget.
    pub async fn evict(&self, pod: &Pod, why: &str) -> Result {
        let key = format!("eviction {}", pod.uid().unwrap_or_default());
        let has_failed_before = self.failures.borrow().contains_key(&key);
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name_any()},
            "deleteOptions": {"preconditions": {"uid": pod.uid()}},
        });
        let evict = async {
            tracing::info!(why, "evicting {}", describe(pod));
            let name = pod.name_any();
            let params = PostParams::default();
            unless_gone(self.api(pod).create_subresource::<_, Value>("eviction", &name, &params, &eviction).await)
        };
        let outcome = self.with_backoff(key, evict).await;
        if let (Err(error), false) = (&outcome, has_failed_before) {
            let note =
                format!("This pod must leave, since {why}. Its eviction failed, and will be tried again: {error}");
            self.announce(&pod.object_ref(&()), true, "EvictionRefused", note).await;
        }
        outcome
    }

    pub async fn write_status<K: Namespaced, S: Serialize + PartialEq>(
        &self,
        object: &K,
        old: Option<&S>,
        new: &S,
    ) -> Result {
        if old == Some(new) {
            return Ok(());
        }
        let version = K::api_version(&());
        let kind = K::kind(&());
        let patch = json!({"apiVersion": version, "kind": kind, "metadata": {"uid": object.uid()}, "status": new});
        let params = PatchParams::apply(MANAGER).force();
        let patch = Patch::Apply(patch);
        unless_gone(self.api(object).patch_status(&object.name_any(), &params, &patch).await.map(|it| self.note(it)))
    }

    pub async fn write_config_status(&self, config: &GleanerConfig, status: &GleanerConfigStatus) -> Result {
        let api = Api::<GleanerConfig>::all(self.client.clone());
        let object = GleanerConfig {
            metadata: config.metadata.clone(),
            spec: config.spec.clone(),
            status: Some(status.clone()),
        };
        unless_gone(
            api.replace_status(&config.name_any(), &PostParams::default(), &object).await.map(|it| self.note(it)),
        )
    }

    /// Sets one condition on an object whose status cannot be decoded, and leaves the rest of the status as it is.
    pub async fn add_condition(&self, object: &Undecodable, condition: Condition) -> Result {
        let namespace = object.metadata.namespace.as_deref();
        let name = object.metadata.name.as_deref();
        let api =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), namespace.unwrap_or_default(), &object.resource);
        let stored = api.get_status(name.unwrap_or_default()).await?;
        let others = stored.data["status"]["conditions"].as_array().into_iter().flatten();
        let conditions = others.filter(|it| it["type"] != condition.type_).cloned().chain([json!(condition)]);
        let patch = json!({
            "metadata": {"resourceVersion": stored.resource_version()},
            "status": {"conditions": Value::from_iter(conditions)},
        });
        api.patch_status(&stored.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    pub async fn write_plan(&self, plan: &NodePlan) -> Result {
        let api = Api::<NodePlan>::all(self.client.clone());
        let name = plan.name_any();
        let params = PatchParams::apply(MANAGER).force();
        let patch = Patch::Apply(plan);
        self.note(self.with_backoff(version_key(plan), api.patch(&name, &params, &patch).err_into()).await?);
        Ok(())
    }

    /// Patches the node. Returns false if it has changed since the patch's `resourceVersion`.
    pub async fn patch_node(&self, node: &Node, patch: Value) -> Result<bool> {
        let api = Api::<Node>::all(self.client.clone());
        match api.patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
            outcome => Ok(outcome.map(|node| self.note(node)).map(|_| true)?),
        }
    }

    /// Records an Event. A failure is only logged, since losing an Event is no reason to fail.
    pub async fn announce(&self, object: &ObjectReference, is_warning: bool, reason: &str, mut note: String) {
        note.truncate(note.floor_char_boundary(1000));
        let type_ = if is_warning { EventType::Warning } else { EventType::Normal };
        // Events that differ only in their notes would be merged, and all but the first note lost.
        let action = format!("{reason}-{}", digest(&note));
        let event = Event { type_, reason: reason.into(), note: Some(note), action, secondary: None };
        if let Err(error) = self.events.publish(&event, object).await {
            tracing::warn!(%error, object = object.name, "cannot record an Event");
        }
    }

    /// Runs the write, or repeats its last error at once if its backoff has not passed. Passes can come twenty times a
    /// second, and a refusal usually lasts.
    async fn with_backoff<T>(&self, key: String, write: impl Future<Output = Result<T>>) -> Result<T> {
        let backoff = match self.failures.borrow().get(&key) {
            Some(last) if last.at.elapsed() < last.backoff => return Err(Error::BackingOff(last.message.clone())),
            Some(last) => (last.backoff * 2).min(LONGEST_BACKOFF),
            None => FIRST_BACKOFF,
        };
        let outcome = write.await;
        let mut failures = self.failures.borrow_mut();
        match &outcome {
            Ok(_) => failures.remove(&key),
            Err(error) => failures.insert(key, Failure { at: Instant::now(), backoff, message: error.to_string() }),
        };
        outcome
    }

    /// Fails if the child's name is that of an object with another owner.
    async fn check_owner<K: Namespaced>(&self, child: &K) -> Result {
        match self.api(child).get_opt(&child.name_any()).await? {
            Some(existing) if controller(&existing) != controller(child) => Err(Error::NameTaken(describe(child))),
            _ => Ok(()),
        }
    }

    fn note<K: Resource<DynamicType = ()>>(&self, written: K) -> K {
        let mut positions = self.written.borrow_mut();
        let kind = K::kind(&());
        let version = positions.get(kind.as_ref()).map_or(0, |position| position.version).max(cache::version(&written));
        positions.insert(kind.into(), Position { version, at: Instant::now() });
        written
    }

    fn api<K: Namespaced>(&self, object: &K) -> Api<K> {
        Api::namespaced(self.client.clone(), &object.namespace().unwrap_or_default())
    }
}

/// Returns the metadata of a child that is deleted with its owner.
pub fn child_metadata(owner: &impl Resource<DynamicType = ()>, name: &str) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.into()),
        namespace: owner.namespace(),
        labels: Some([(names::MANAGED_BY.0.into(), names::MANAGED_BY.1.into())].into()),
        owner_references: Some(owner.controller_owner_ref(&()).into_iter().collect()),
        ..ObjectMeta::default()
    }
}

/// Returns eight hex digits that change when the value does.
pub fn digest(value: &impl Serialize) -> String {
    let hash = Sha256::digest(serde_json::to_vec(value).unwrap_or_default());
    hash[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn version_key<K: Resource<DynamicType = ()> + Serialize>(object: &K) -> String {
    format!("{} {}", describe(object), digest(object))
}

pub fn describe<K: Resource<DynamicType = ()>>(object: &K) -> String {
    let namespace = object.namespace().map(|namespace| namespace + "/").unwrap_or_default();
    format!("{} {namespace}{}", K::kind(&()), object.name_any())
}

/// Treats an object that has gone as a success. A conflict is a failed UID precondition: the name now belongs to a
/// successor.
fn unless_gone<T>(outcome: kube::Result<T>) -> Result {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}
