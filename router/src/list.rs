//! Where the list of replicas comes from.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use gleaner_crds::Backends;
use gleaner_telemetry::Component;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher::watch_object},
};

use crate::pool::Pool;

pub fn read(path: &Path) -> Result<Backends> {
    parse(&std::fs::read_to_string(path)?)
}

/// Watches the ConfigMap that lists the replicas. Whatever happens to it or to the API server, the last
/// good list stays in use.
pub async fn follow(api: Api<ConfigMap>, name: String, pool: Arc<Pool>, component: Component) {
    let text = |map: Option<ConfigMap>| {
        map.and_then(|map| map.data?.remove(Backends::KEY)).context("the ConfigMap is missing or empty")
    };
    let mut updates = watch_object(api, &name).default_backoff().boxed();
    while let Some(update) = updates.next().await {
        match update.map_err(Into::into).and_then(text).and_then(|text| parse(&text)) {
            Ok(list) => {
                tracing::info!(replicas = list.backends.len(), "the list changed");
                pool.set(list);
                component.set_ready(true);
            }
            Err(error) => tracing::warn!(%error, "keeping the last list of replicas"),
        }
    }
}

fn parse(text: &str) -> Result<Backends> {
    let list: Backends = serde_json::from_str(text)?;
    ensure!(list.version <= Backends::VERSION, "the list has format version {}", list.version);
    Ok(list)
}
