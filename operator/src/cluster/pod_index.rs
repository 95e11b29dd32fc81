//! Finds pods without a search, so that a pass takes time in proportion to the cluster.

use std::{
    cell::OnceCell,
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    rc::Rc,
    sync::Arc,
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{controller, pods};

#[derive(Clone, Copy, Hash)]
pub(super) enum Mention<'a> {
    /// An unfinished pod mentions the node that it is on or has been sent to.
    Node(&'a str),
    /// A pod mentions its controller by UID.
    Controller(&'a str),
    Label {
        namespace: &'a str,
        key: &'a str,
        value: &'a str,
    },
}

/// The index maps the hash of each mention to positions in the list of pods. Hashing saves copying the names, and
/// callers check the pods that they get.
pub(super) struct PodIndex {
    hasher: RandomState,
    places: HashMap<u64, Vec<u32>>,
}

impl PodIndex {
    pub fn new(all: &[Arc<Pod>]) -> Self {
        let mut index = Self { hasher: RandomState::new(), places: HashMap::new() };
        for (place, pod) in (0..).zip(all) {
            let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
            let labels = pod.labels().iter().map(|(key, value)| Mention::Label { namespace, key, value });
            let node = pods::intended_node(pod).filter(|_| !pods::has_finished(pod)).map(Mention::Node);
            for mention in labels.chain(node).chain(controller(pod.as_ref()).map(Mention::Controller)) {
                index.places.entry(index.hasher.hash_one(mention)).or_default().push(place);
            }
        }
        index
    }

    pub fn get(&self, mention: Mention) -> &[u32] {
        self.places.get(&self.hasher.hash_one(mention)).map_or(&[], Vec::as_slice)
    }
}

/// The index is built when it is first needed.
pub(super) type SharedIndex = Rc<OnceCell<PodIndex>>;

/// The latest index is kept, since most passes find the pods unchanged and can reuse it.
#[derive(Default)]
pub(super) struct LatestIndex {
    pods: Vec<Arc<Pod>>,
    index: SharedIndex,
}

impl LatestIndex {
    pub fn of(&mut self, pods: &[Arc<Pod>]) -> SharedIndex {
        if !self.pods.iter().map(Arc::as_ptr).eq(pods.iter().map(Arc::as_ptr)) {
            *self = Self { pods: pods.to_vec(), index: SharedIndex::default() };
        }
        self.index.clone()
    }
}

#[test]
fn an_index_is_shared_until_a_pod_changes() {
    let mut latest = LatestIndex::default();
    let pods = [Arc::default(), Arc::default()];
    let first = latest.of(&pods);
    assert!(Rc::ptr_eq(&first, &latest.of(&pods)));
    assert!(!Rc::ptr_eq(&first, &latest.of(&[pods[0].clone(), Arc::default()])));
}
