//! Reading the cluster's objects, and small facts about them.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context, Result, anyhow};
use gleaner_crds::names;
use k8s_openapi::{
    api::{core::v1::Pod, rbac::v1::ClusterRoleBinding},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

const PAGE: u32 = 500;
const PROXY_TIMEOUT: Duration = Duration::from_secs(10);

pub trait Kind: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Kind for K {}

/// Lists objects in pages, which a large cluster's API server needs.
pub async fn list<K: Kind>(api: Api<K>, params: ListParams) -> Result<Vec<K>> {
    let mut params = params.limit(PAGE);
    let mut objects = Vec::new();
    loop {
        let page =
            api.list(&params).await.map_err(in_words).with_context(|| format!("cannot list {}", K::plural(&())))?;
        objects.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(objects);
        }
    }
}

pub async fn all<K: Kind>(client: &Client) -> Result<Vec<K>> {
    list(Api::all(client.clone()), ListParams::default()).await
}

/// Returns the chart's namespace. It is read from the operator's ClusterRoleBinding, since any tenant
/// can give a pod Gleaner's labels.
pub async fn release_namespace(client: &Client) -> String {
    let binding = Api::<ClusterRoleBinding>::all(client.clone()).get(names::OPERATOR).await.ok();
    binding.and_then(|it| it.subjects?.pop()?.namespace).unwrap_or("gleaner-system".into())
}

/// Returns the chart's pods.
pub async fn components(client: &Client) -> Result<Vec<Pod>> {
    let (key, value) = names::NAME_LABEL;
    let pods = Api::namespaced(client.clone(), &release_namespace(client).await);
    list(pods, ListParams::default().labels(&format!("{key}={value}"))).await
}

/// Returns a page that the API server fetches from a pod or a kubelet.
pub async fn proxied(client: &Client, path: &str) -> Result<String> {
    let text = client.request_text(hyper::Request::get(path).body(Vec::new())?);
    tokio::time::timeout(PROXY_TIMEOUT, text).await.context("no answer within 10 s")?.map_err(in_words)
}

/// Reduces an error to the API server's own message, or to its root cause.
pub fn in_words(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.message.starts_with("404 page") => {
            anyhow!("the cluster has no such kind; is Gleaner installed?")
        }
        kube::Error::Api(status) => anyhow!("{}", status.message),
        kube::Error::Service(_) | kube::Error::HyperError(_) => {
            anyhow!("cannot reach the API server: {}", anyhow::Error::from(error).root_cause())
        }
        other => other.into(),
    }
}

pub fn label<'a>(object: &'a impl Resource, key: &str) -> Option<&'a str> {
    object.labels().get(key).map(String::as_str)
}

pub fn is_component(pod: &Pod, component: &str) -> bool {
    label(pod, names::NAME_LABEL.0) == Some(names::NAME_LABEL.1)
        && label(pod, names::COMPONENT_LABEL) == Some(component)
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Returns why a pod does not run, in the scheduler's or the kubelet's words.
pub fn why_not_running(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let unscheduled = status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let waiting = containers.filter_map(|it| it.state.as_ref()?.waiting.as_ref()).next();
    (status.message.clone())
        .or_else(|| unscheduled?.message.clone())
        .or_else(|| waiting.and_then(|it| it.message.clone().or(it.reason.clone())))
}

pub fn condition<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// Parses an object from YAML that leaves out `apiVersion` and `kind`.
#[cfg(test)]
pub fn parse<K: Kind>(yaml: &str) -> K {
    let mut value: serde_json::Value = gleaner_crds::yaml::from_str(yaml).unwrap();
    (value["apiVersion"], value["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
    serde_json::from_value(value).unwrap()
}
