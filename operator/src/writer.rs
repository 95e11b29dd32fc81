//! Every write to the API server. None touches an object that belongs to someone else.

use std::{
    cell::RefCell,
    collections::HashMap,
    fmt::Debug,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryFutureExt};
use gleaner_crds::{NodePlan, names};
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
    cache::{self, Key, Mark, Marks},
    children::{Child, Children, DIGEST_ANNOTATION},
    controller,
};

pub const MANAGER: &str = "gleaner-operator";
const CONCURRENT_OBJECTS: usize = 16;
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} already exists and belongs to something else")]
    NameTaken(String),
    /// The API server's own words.
    #[error("{0}")]
    Refused(String),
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

/// Each loop has its own, so that it waits to see only its own writes.
pub struct Writer {
    client: Client,
    events: Recorder,
    children: Children,
    /// By kind and key, the edition at which each child was last known to be right.
    checked: RefCell<HashMap<(String, Key), u64>>,
    written: RefCell<Marks>,
    /// By the digest of what was to be written: when that failed, and why.
    failures: RefCell<HashMap<String, (Instant, String)>>,
}

impl Writer {
    pub fn new(client: Client, cluster: &Cluster) -> Self {
        let (events, children) = (Recorder::new(client.clone(), MANAGER.into()), cluster.children.clone());
        Self {
            client,
            events,
            children,
            checked: RefCell::default(),
            written: RefCell::default(),
            failures: RefCell::default(),
        }
    }

    /// Ends a pass. Returns its last write of each kind.
    pub fn finish_pass(&self) -> Marks {
        let mut checked = self.checked.borrow_mut();
        if checked.len() > self.children.count() * 2 {
            checked.retain(|(kind, key), _| self.children.get(kind, key).is_some());
        }
        self.failures.borrow_mut().retain(|_, (at, _)| at.elapsed() < RETRY_AFTER);
        self.written.take()
    }

    /// Creates the child, or brings it up to date.
    pub async fn apply<K: Namespaced>(&self, child: &K) -> Result<K> {
        self.check_owner(child).await?;
        let (params, patch) = (PatchParams::apply(MANAGER).force(), Patch::Apply(child));
        Ok(self.note(self.api(child).patch(&child.name_any(), &params, &patch).await?))
    }

    /// For one of the [`Children`]. It writes only if the child is missing, out of date or has been edited.
    pub async fn ensure<K: Namespaced>(&self, mut child: K) -> Result {
        let (id, digest) = ((K::kind(&()).into_owned(), cache::key(&child)), digest(&child));
        let checked = self.checked.borrow().get(&id).copied();
        let is_right = |seen: &Child| {
            seen.digest.as_ref() == Some(&digest) && checked.map_or(!seen.has_other_editor, |it| it == seen.edition)
        };
        let edition = match self.children.get(&id.0, &id.1).filter(is_right) {
            Some(seen) => seen.edition,
            None => {
                child.annotations_mut().insert(DIGEST_ANNOTATION.into(), digest);
                Child::of(&self.unless_it_just_failed(&child, self.apply(&child)).await?).edition
            }
        };
        self.checked.borrow_mut().insert(id, edition);
        Ok(())
    }

    pub async fn ensure_absent<K: Namespaced>(&self, mut child: K) -> Result {
        let seen = self.children.get(&K::kind(&()), &cache::key(&child));
        let Some(ours) = seen.filter(|seen| seen.owner_uid.as_deref() == controller(&child)) else { return Ok(()) };
        child.meta_mut().uid = ours.uid;
        self.delete(&child).await
    }

    /// Names are deterministic, so creating again from a stale cache does no harm.
    pub async fn create<K: Namespaced>(&self, child: &K) -> Result {
        match self.api(child).create(&PostParams { field_manager: Some(MANAGER.into()), dry_run: false }, child).await {
            Ok(created) => tracing::info!("created {}", describe(&self.note(created))),
            Err(kube::Error::Api(status)) if status.is_already_exists() => self.check_owner(child).await?,
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    pub async fn patch_spec<K: Namespaced>(&self, object: &K, spec: Value) -> Result {
        let patch = Patch::Merge(json!({"metadata": {"uid": object.uid()}, "spec": spec}));
        self.note(self.api(object).patch(&object.name_any(), &PatchParams::default(), &patch).await?);
        Ok(())
    }

    pub async fn delete<K: Namespaced>(&self, object: &K) -> Result {
        tracing::info!("deleting {}", describe(object));
        let params =
            DeleteParams::background().preconditions(Preconditions { uid: object.uid(), resource_version: None });
        unless_gone(
            self.api(object).delete(&object.name_any(), &params).await.map(|it| it.map_left(|it| self.note(it))),
        )
    }

    /// Unlike a deletion, an eviction is not charged to a Job's failure budget.
    pub async fn evict(&self, pod: &Pod, why: &str) -> Result {
        tracing::info!(why, "evicting {}", describe(pod));
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name_any()},
            "deleteOptions": {"preconditions": {"uid": pod.uid()}},
        });
        let api = self.api(pod);
        unless_gone(
            api.create_subresource::<_, Value>("eviction", &pod.name_any(), &PostParams::default(), &eviction).await,
        )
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
        let (version, kind) = (K::api_version(&()), K::kind(&()));
        let patch = json!({"apiVersion": version, "kind": kind, "metadata": {"uid": object.uid()}, "status": new});
        let (params, patch) = (PatchParams::apply(MANAGER).force(), Patch::Apply(patch));
        unless_gone(self.api(object).patch_status(&object.name_any(), &params, &patch).await.map(|it| self.note(it)))
    }

    /// For an object whose status cannot be read, and so must otherwise stay as it is.
    pub async fn add_condition(&self, object: &Undecodable, condition: Condition) -> Result {
        let (namespace, name) = (object.metadata.namespace.as_deref(), object.metadata.name.as_deref());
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
        let (name, params, patch) = (plan.name_any(), PatchParams::apply(MANAGER).force(), Patch::Apply(plan));
        self.note(self.unless_it_just_failed(plan, api.patch(&name, &params, &patch).err_into()).await?);
        Ok(())
    }

    /// False if the node has changed since the patch's `resourceVersion`.
    pub async fn patch_node(&self, node: &Node, patch: Value) -> Result<bool> {
        let api = Api::<Node>::all(self.client.clone());
        match api.patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
            outcome => Ok(outcome.map(|node| self.note(node)).map(|_| true)?),
        }
    }

    /// An Event. Losing one is no reason to fail.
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

    /// Passes can come twenty times a second, and a refusal usually lasts.
    async fn unless_it_just_failed<K: Serialize>(
        &self,
        object: &K,
        write: impl Future<Output = Result<K>>,
    ) -> Result<K> {
        let id = digest(object);
        if let Some((_, message)) = self.failures.borrow().get(&id) {
            return Err(Error::Refused(message.clone()));
        }
        write.await.inspect_err(|error| _ = self.failures.borrow_mut().insert(id, (Instant::now(), error.to_string())))
    }

    /// Fails if the child's name is that of an object with another owner.
    async fn check_owner<K: Namespaced>(&self, child: &K) -> Result {
        match self.api(child).get_opt(&child.name_any()).await? {
            Some(existing) if controller(&existing) != controller(child) => Err(Error::NameTaken(describe(child))),
            _ => Ok(()),
        }
    }

    fn note<K: Resource<DynamicType = ()>>(&self, written: K) -> K {
        let (mut marks, kind) = (self.written.borrow_mut(), K::kind(&()));
        let version = marks.get(kind.as_ref()).map_or(0, |mark| mark.version).max(cache::version(&written));
        marks.insert(kind.into(), Mark { version, at: Instant::now() });
        written
    }

    fn api<K: Namespaced>(&self, object: &K) -> Api<K> {
        Api::namespaced(self.client.clone(), &object.namespace().unwrap_or_default())
    }
}

/// The metadata of a child that is deleted with its owner.
pub fn child_metadata(owner: &impl Resource<DynamicType = ()>, name: &str) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.into()),
        namespace: owner.namespace(),
        labels: Some([(names::MANAGED_BY.0.into(), names::MANAGED_BY.1.into())].into()),
        owner_references: Some(owner.controller_owner_ref(&()).into_iter().collect()),
        ..ObjectMeta::default()
    }
}

/// Eight hex digits that change when the value does.
pub fn digest(value: &impl Serialize) -> String {
    let hash = Sha256::digest(serde_json::to_vec(value).unwrap_or_default());
    hash[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Does each object's work, several at once, and starts them in order. Returns the number that failed, and logs why.
pub async fn each<'a, K: Resource<DynamicType = ()> + 'a>(
    work: impl Iterator<Item = (&'a K, impl Future<Output = Result>)>,
) -> usize {
    let outcomes = futures::stream::iter(work).map(async |(object, work)| {
        let outcome = work.await.inspect_err(|error| tracing::warn!(%error, "cannot reconcile {}", describe(object)));
        // Most work writes nothing and so never waits. The other loops and the Lease need their turns.
        tokio::task::consume_budget().await;
        usize::from(outcome.is_err())
    });
    outcomes.buffer_unordered(CONCURRENT_OBJECTS).fold(0, async |sum, failures| sum + failures).await
}

fn describe<K: Resource<DynamicType = ()>>(object: &K) -> String {
    let namespace = object.namespace().map(|namespace| namespace + "/").unwrap_or_default();
    format!("{} {namespace}{}", K::kind(&()), object.name_any())
}

/// A conflict is a failed UID precondition: the name now belongs to a successor.
fn unless_gone<T>(outcome: kube::Result<T>) -> Result {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}
