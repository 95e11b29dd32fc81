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
pub struct Position {
    pub version: u64,
    /// When its last list began, or when the write was made.
    pub at: Instant,
}

/// By kind.
pub type Positions = HashMap<String, Position>;

/// What every watch tells the loops.
#[derive(Clone, Default)]
pub struct Signals {
    /// It has a position for each kind that has been listed.
    pub seen: watch::Sender<Positions>,
    /// Something has changed that should not wait for a loop's next turn.
    pub changes: watch::Sender<()>,
}

impl Position {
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
    /// It holds what `keep` makes of each object. One that comes or goes triggers a pass, as does a change that `is_relevant`.
    pub fn follow<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static>(
        kind: String,
        api: Api<K>,
        config: watcher::Config,
        signals: Signals,
        keep: impl Fn(K) -> T + Send + 'static,
        is_relevant: impl Fn(&T, &T) -> bool + Send + 'static,
    ) -> Self {
        let cache = Self(Arc::default());
        let own = cache.clone();
        let mut listed = BTreeMap::new();
        let mut position = Position { version: 0, at: Instant::now() };
        let mut apply = move |event| {
            use watcher::Event::*;
            if let Ok(Apply(object) | Delete(object) | InitApply(object)) = &event {
                position.version = position.version.max(version(object));
            }
            let is_visible = matches!(event, Ok(InitDone | Apply(_) | Delete(_)));
            let mut triggers = is_visible;
            match event {
                Err(error) => tracing::warn!(kind, %error, "the watch failed; retrying"),
                Ok(Init) => (listed, position) = (BTreeMap::new(), Position { version: 0, at: Instant::now() }),
                Ok(InitApply(object)) => _ = listed.insert(key(&object), keep(object)),
                Ok(InitDone) => *own.objects() = std::mem::take(&mut listed),
                Ok(Apply(object)) => {
                    let key = key(&object);
                    let after = keep(object);
                    let before = own.objects().insert(key, after.clone());
                    triggers = before.is_none_or(|before| is_relevant(&before, &after));
                }
                Ok(Delete(object)) => _ = own.objects().remove(&key(&object)),
            }
            if is_visible {
                signals.seen.send_modify(|seen| _ = seen.insert(kind.clone(), position));
            }
            signals.changes.send_if_modified(|()| triggers);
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
