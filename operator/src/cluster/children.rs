//! The children that the operator only writes. Their metadata is enough to tell when one needs writing again.

use std::collections::HashMap;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service, ServiceAccount},
    policy::v1::PodDisruptionBudget,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, PartialObjectMeta},
};

use super::{
    cache::{self, Cache, Key, Signals},
    controller, only_ours,
};

/// The operator uses this name as its field manager.
pub const MANAGER: &str = "gleaner-operator";
/// This annotation holds the digest of the child as the operator last wrote it.
pub const DIGEST_ANNOTATION: &str = "gleaner.dev/digest";

#[derive(Clone)]
pub struct Child {
    pub uid: Option<String>,
    pub owner_uid: Option<String>,
    pub digest: Option<String>,
    pub revision: u64,
    /// Another field manager has set some field, which may be one of ours.
    pub has_other_editor: bool,
}

/// Each kind of child has its own cache.
#[derive(Clone)]
pub struct Children(HashMap<String, Cache<Child>>);

impl Children {
    pub(super) fn watch(client: &Client, signals: &Signals) -> Self {
        let kinds = [
            ApiResource::erase::<ConfigMap>(&()),
            ApiResource::erase::<Deployment>(&()),
            ApiResource::erase::<PodDisruptionBudget>(&()),
            ApiResource::erase::<Role>(&()),
            ApiResource::erase::<RoleBinding>(&()),
            ApiResource::erase::<Service>(&()),
            ApiResource::erase::<ServiceAccount>(&()),
        ];
        let follow = |resource: ApiResource| {
            let api = Api::<PartialObjectMeta<DynamicObject>>::all_with(client.clone(), &resource);
            // Most changes are our own, so they trigger no pass. Anyone else's edit is reverted in the next pass.
            let cache = Cache::follow(
                resource.kind.clone(),
                api,
                only_ours(),
                signals.clone(),
                |it| Child::of(&it),
                |_, _| false,
            );
            (resource.kind, cache)
        };
        Self(kinds.into_iter().map(follow).collect())
    }

    pub(super) fn kinds(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, kind: &str, key: &Key) -> Option<Child> {
        self.0.get(kind)?.objects().get(key).cloned()
    }

    pub fn count(&self) -> usize {
        self.0.values().map(|cache| cache.objects().len()).sum()
    }
}

impl Child {
    pub fn of(object: &impl Resource) -> Self {
        let mut editors = object.managed_fields().iter().filter(|entry| entry.subresource.as_deref() != Some("status"));
        Self {
            uid: object.uid(),
            owner_uid: controller(object).map(Into::into),
            digest: object.annotations().get(DIGEST_ANNOTATION).cloned(),
            // The generation is preferred, since it does not change with the status.
            revision: object.meta().generation.map_or_else(|| cache::version(object), i64::unsigned_abs),
            has_other_editor: editors.any(|entry| entry.manager.as_deref() != Some(MANAGER)),
        }
    }
}
