//! One kind's objects, kept fresh by a watch, and how fresh that is.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Debug,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

/// A namespace and a name.
pub type Key = (String, String);

/// How far a kind's watch has come, or a write that it has yet to show.
#[derive(Clone, Copy)]
pub struct Mark {
    pub version: u64,
    /// When its last list began, or when the write was made.
    pub at: Instant,
}

/// By kind.
pub type Marks = HashMap<String, Mark>;

impl Mark {
    pub fn shows(&self, write: &Self) -> bool {
        self.version >= write.version || self.at > write.at
    }
}

pub fn key(object: &impl Resource) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

pub fn version(object: &impl Resource) -> u64 {
    object.meta().resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

#[derive(Clone)]
pub struct Cache<T>(Arc<Mutex<BTreeMap<Key, T>>>);

impl<T: Clone + Send + 'static> Cache<T> {
    /// It holds what `keep` makes of each object. `seen` has a mark for this kind once it has been listed.
    pub fn follow<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static>(
        kind: String,
        api: Api<K>,
        config: watcher::Config,
        seen: watch::Sender<Marks>,
        keep: impl Fn(K) -> T + Send + 'static,
    ) -> Self {
        let cache = Self(Arc::default());
        let (own, mut listed, mut mark) = (cache.clone(), BTreeMap::new(), Mark { version: 0, at: Instant::now() });
        let mut apply = move |event| {
            use watcher::Event::*;
            if let Ok(Apply(object) | Delete(object) | InitApply(object)) = &event {
                mark.version = mark.version.max(version(object));
            }
            let is_visible = matches!(event, Ok(InitDone | Apply(_) | Delete(_)));
            match event {
                Err(error) => tracing::warn!(kind, %error, "the watch failed; retrying"),
                Ok(Init) => (listed, mark) = (BTreeMap::new(), Mark { version: 0, at: Instant::now() }),
                Ok(InitApply(object)) => _ = listed.insert(key(&object), keep(object)),
                Ok(InitDone) => *own.objects() = std::mem::take(&mut listed),
                Ok(Apply(object)) => _ = own.objects().insert(key(&object), keep(object)),
                Ok(Delete(object)) => _ = own.objects().remove(&key(&object)),
            }
            if is_visible {
                seen.send_modify(|seen| _ = seen.insert(kind.clone(), mark));
            }
        };
        let mut events = watcher(api, config).default_backoff().boxed();
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                apply(event);
            }
        });
        cache
    }

    pub fn objects(&self) -> MutexGuard<'_, BTreeMap<Key, T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
