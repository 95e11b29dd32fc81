//! A cache of one kind's objects, kept fresh by a watch, with a record of how fresh it is.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Debug,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures::StreamExt;
use gleaner_crds::ScheduledInference;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::dra;

/// A kind that is not served is asked for this often. The watcher's own backoff starts anew with each attempt to list.
const UNSERVED_PAUSE: Duration = Duration::from_secs(30);

/// An object is keyed by its namespace and its name.
pub type Key = (String, String);

/// A position marks how far a kind's watch has come, or a write that the watch has yet to show.
#[derive(Clone, Copy)]
pub struct Position {
    pub version: u64,
    /// A watch's position dates from the start of its last list, and a write's from when it was made.
    pub at: Instant,
}

/// Positions are keyed by kind.
pub type Positions = HashMap<String, Position>;

/// Every watch notifies the loops through these channels.
#[derive(Clone, Default)]
pub struct Signals {
    /// A kind has a position here once it has been listed.
    pub seen: watch::Sender<Positions>,
    /// A message here triggers a pass, for a change that should not wait for the next resync.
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
    /// Starts a watch, and caches what `keep` makes of each object. Adding or deleting an object triggers a pass, as
    /// does a change for which `is_relevant` returns true.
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
        let is_optional = is_optional(api.resource_url());
        let mut apply = move |event: watcher::Result<_>| {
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
                // A kind that does not exist has no objects.
                if is_optional && event.as_ref().is_err_and(is_not_served) {
                    apply(Ok(watcher::Event::InitDone));
                    tokio::time::sleep(UNSERVED_PAUSE).await;
                } else {
                    apply(event);
                }
            }
        });
        cache
    }

    pub fn objects(&self) -> MutexGuard<'_, BTreeMap<Key, T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns true for the kinds that the rest must not wait for: DRA's, which came with Kubernetes 1.34, and that of
/// schedules, which is missing after an upgrade until someone who installs the CRDs by hand has done so.
fn is_optional(url: &str) -> bool {
    url.starts_with(&format!("/apis/{}/", dra::GROUP)) || url == ScheduledInference::url_path(&(), None)
}

fn is_not_served(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404)
}
