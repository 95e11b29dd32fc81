//! Gives all of a service's replicas one commit of a hub model, wherever its branch goes meanwhile.
//!
//! A short-lived pod asks the hub, so the operator needs neither the internet nor the tenant's token. Its answer is kept
//! in the status under `model.uri`.

#[cfg(test)]
mod tests;

use std::time::Duration;

use gleaner_crds::{ConditionUpdate, Model, OnlineInference, OnlineInferenceSpec, PinnedModel, names};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::{Context, idle_nodes};
use crate::{
    cluster::{draining::SAFE_TO_EVICT, pods},
    workload::{
        kueue, quota,
        resources::{ResourceRequest, fit},
        server,
    },
    writer::{self, Writer, child_metadata, digest},
};

const ROLE: &str = "resolver";
/// Replicas wait this long for a resolver that has not failed. They may have the model in a cache, so they then start.
const LONGEST_WAIT: Duration = Duration::from_mins(2);
/// Earlier URIs keep their commits, so that going back to one brings back the model that it served.
const KEPT_URIS: usize = 4;

#[derive(Default)]
pub(super) struct Resolution<'a> {
    /// This is `None` while replicas wait, or if there is nothing to resolve.
    model: Option<PinnedModel>,
    /// The text says why replicas run with no commit.
    trouble: Option<String>,
    create: Option<Pod>,
    delete: Vec<&'a Pod>,
}

impl Resolution<'_> {
    pub async fn apply(&mut self, writer: &Writer, service: &OnlineInference) -> writer::Result {
        if let Some(pod) = &self.create {
            match writer.create_with_backoff(pod).await {
                outcome @ (Ok(()) | Err(writer::Error::Unreachable(_))) => outcome?,
                Err(refusal) => self.give_up(&service.spec, refusal.to_string()),
            }
        }
        for pod in &self.delete {
            // A resolver that lingers is no reason to hold up the service.
            writer.delete(*pod).await.unwrap_or_else(|error| tracing::warn!(%error, "cannot delete a resolver"));
        }
        Ok(())
    }

    fn give_up(&mut self, spec: &OnlineInferenceSpec, why: String) {
        self.model = spec.model.as_ref().map(|model| PinnedModel { uri: model.uri.clone(), commit: None });
        self.trouble = Some(why);
    }

    /// Returns the status's list of models, with the present one first.
    pub fn models(&self, service: &OnlineInference) -> Vec<PinnedModel> {
        let is_earlier = |other: &&PinnedModel| self.model.as_ref().is_none_or(|model| model.uri != other.uri);
        let earlier = service.status.iter().flat_map(|status| &status.models).filter(is_earlier);
        self.model.iter().chain(earlier).take(KEPT_URIS).cloned().collect()
    }

    pub fn condition(&self) -> Option<ConditionUpdate> {
        let message = format!("replicas may run different commits of the model: {}", self.trouble.as_ref()?);
        Some(ConditionUpdate::new("Unpinned", true, "CommitUnknown", message))
    }
}

pub(super) fn resolve<'a>(context: &Context<'a>) -> Resolution<'a> {
    let Context { snapshot, service, .. } = *context;
    let resolvers = snapshot.pods_of(service).filter(|pod| is_resolver(pod));
    let mut resolution = Resolution { model: stored(service).cloned(), ..Resolution::default() };
    let wanted = movable(&service.spec).filter(|_| pinned(service).is_none()).map(|it| (it, resolver(context, it)));
    let is_wanted = |pod: &&Pod| wanted.as_ref().is_some_and(|(_, wanted)| wanted.metadata.name == pod.metadata.name);
    let is_late =
        |pod: &Pod| pod.metadata.creation_timestamp.as_ref().is_some_and(|at| snapshot.age(at) >= LONGEST_WAIT);
    // One that ended with no answer stays for a while, since a kubelet may turn each successor away at once.
    let is_spent = |pod: &&Pod| !is_wanted(pod) || (pods::has_finished(pod) && answer(pod).is_none() && is_late(pod));
    resolution.delete = resolvers.clone().filter(|pod| is_spent(pod) && !pods::is_terminating(pod)).collect();
    let present = resolvers.clone().find(is_wanted);
    let Some((model, wanted)) = wanted else { return resolution };
    let Some(pod) = present else { return Resolution { create: Some(wanted), ..resolution } };

    let trouble = pods::trouble(pod);
    if let Some(commit) = answer(pod) {
        resolution.model = Some(PinnedModel { uri: model.uri.clone(), commit: Some(commit.into()) });
    } else if trouble.is_some() || is_late(pod) || pods::has_finished(pod) || resolution.model.is_some() {
        resolution.give_up(&service.spec, trouble.unwrap_or_else(|| format!("{} has not answered", pod.name_any())));
    }
    resolution
}

/// Returns true if no replica of this spec may be made yet. Replicas go by the stored status, so that the next leader
/// makes the same ones.
pub(super) fn is_awaited(service: &OnlineInference) -> bool {
    movable(&service.spec).is_some() && stored(service).is_none()
}

pub(super) fn pinned(service: &OnlineInference) -> Option<&str> {
    stored(service)?.commit.as_deref()
}

/// Returns the service's spec, with the commit in place of the model's revision.
pub(super) fn pinned_spec(service: &OnlineInference) -> OnlineInferenceSpec {
    let mut spec = service.spec.clone();
    if let Some((model, commit)) = spec.model.as_mut().zip(pinned(service)) {
        model.uri = format!("{}@{commit}", model.uri.split('@').next().unwrap_or_default());
    }
    spec
}

pub(super) fn is_resolver(pod: &Pod) -> bool {
    pods::has_label(pod, (names::ROLE_LABEL, ROLE))
}

fn stored(service: &OnlineInference) -> Option<&PinnedModel> {
    let uri = &movable(&service.spec)?.uri;
    service.status.as_ref()?.models.iter().find(|stored| stored.uri == *uri)
}

/// Returns the model if it is at a branch or a tag of the hub. A server that is kept offline has only what is cached.
fn movable(spec: &OnlineInferenceSpec) -> Option<&Model> {
    let variables = own_server(spec).into_iter().flat_map(|server| server.env.iter().flatten());
    let is_offline = variables.chain(&spec.pod.env).any(|variable| variable.name == "HF_HUB_OFFLINE");
    let names_commit = |uri: &str| uri.split_once('@').is_some_and(|(_, revision)| is_commit(revision));
    spec.model.as_ref().filter(|model| model.uri.starts_with("hf://") && !names_commit(&model.uri) && !is_offline)
}

/// Returns the container of the user's own that is given the model, if there is one.
fn own_server(spec: &OnlineInferenceSpec) -> Option<&Container> {
    spec.model_for_templates()?;
    let on_cpus = spec.cpu.as_ref().and_then(|cpu| cpu.template.as_ref());
    on_cpus.or(spec.gpu.as_ref().and_then(|gpu| gpu.template.as_ref()))?.spec.as_ref()?.containers.first()
}

fn answer(pod: &Pod) -> Option<&str> {
    pods::exit(pod).filter(|exit| exit.exit_code == 0)?.message.as_deref().filter(|message| is_commit(message))
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn resolver(context: &Context, model: &Model) -> Pod {
    let Context { snapshot, defaults, service, .. } = *context;
    let mut template = server::template(defaults, "resolve", &Model { cache_claim: None, ..model.clone() });
    template.flag("report", "/dev/termination-log");
    if let Some(server) = own_server(&service.spec) {
        let leads_to_hub = |name: &str| name.starts_with("HF_") || name.to_uppercase().ends_with("_PROXY");
        let variables = server.env.iter().flatten().filter(|variable| leads_to_hub(&variable.name));
        template.main().env.get_or_insert_default().extend(variables.cloned());
        template.main().env_from.get_or_insert_default().extend(server.env_from.iter().flatten().cloned());
    }
    template.apply_options(&service.spec.pod);
    // With no route to the hub it tries for ever, and must not keep a node on meanwhile.
    idle_nodes::avoid_gpu_nodes(&mut template);
    template.annotate(SAFE_TO_EVICT.0, SAFE_TO_EVICT.1);
    template.metadata.labels.get_or_insert_default().extend(context.labels(ROLE));
    template.spec.restart_policy = Some("OnFailure".into());
    let name = format!("{}-{ROLE}-{}", service.name_any(), digest(&template));

    let request = ResourceRequest { request_millicpus: Some(10), peak_millicpus: 500, memory_bytes: 64 << 20, pods: 1 };
    template.default_resources(fit(request, &quota::rules(snapshot, service)));
    let chosen = template.clone();
    kueue::enqueue(&mut template.metadata, service, &chosen);
    template.into_pod(child_metadata(service, &name))
}
