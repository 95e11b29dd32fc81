//! Untyped calls to the API server.

use std::time::Duration;

use anyhow::{Context, Result};
use gleaner_e2e::cluster::text;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::Value;

pub fn of(client: &Client, version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    let (group, version) = version.split_once('/').unwrap_or(("", version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

pub async fn apply(client: &Client, object: Value) -> Result<()> {
    let api =
        of(client, text(&object, "/apiVersion"), text(&object, "/kind"), object["metadata"]["namespace"].as_str());
    let name = text(&object, "/metadata/name");
    api.patch(name, &PatchParams::apply("fleet").force(), &Patch::Apply(&object)).await.context(name.to_owned())?;
    Ok(())
}

/// Patches a status, and retries until that succeeds or the object has gone or been replaced.
pub async fn patch_status(api: &Api<DynamicObject>, name: &str, patch: Value) {
    let params = PatchParams::default();
    let patch = Patch::Merge(patch);
    loop {
        match api.patch_status(name, &params, &patch).await {
            Ok(_) => return,
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) || status.message.contains("uid") => {
                return;
            }
            Err(error) => eprintln!("a stand-in cannot write the status of {name}: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
