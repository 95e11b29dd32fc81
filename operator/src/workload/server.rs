//! Pods that run `gleaner-server`, and the storage that they reach.

use gleaner_crds::{Access, Model, Pooling, Precision, Task, names, openshift};
use k8s_openapi::api::core::v1::{
    EmptyDirVolumeSource, EnvFromSource, EnvVar, EnvVarSource, ObjectFieldSelector, PersistentVolumeClaimVolumeSource,
    SecretEnvSource, Volume, VolumeMount,
};
use kube::Resource;

use super::{Defaults, Template, variable};
use crate::cluster::Snapshot;

pub(super) const CACHE: &str = "/var/cache/gleaner";
/// The image runs with this group ID.
const GROUP: i64 = 65532;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Model,
    Input,
    Output,
}

/// Returns a template that runs `gleaner-server` with `command`, which is `serve` or `batch`.
pub fn template(defaults: &Defaults, command: &str, model: &Model) -> Template {
    let mut template = Template::of_program(defaults, "server", "gleaner-server");
    template.main().args = Some(vec![command.into()]);
    let cache = mount_cache(&mut template, model);
    template.default_variables(&[variable("GLEANER_MODEL_CACHE", cache), memory_cap()]);
    if let Some(mirror) = &defaults.hugging_face_endpoint {
        template.default_variables(&[variable("HF_ENDPOINT", mirror)]);
    }
    let location = template.reach(Purpose::Model, &model.uri, &model.access);
    template.flag("model", location);
    template.flag(
        "task",
        match model.task {
            Task::Embedding => "embedding",
            Task::TextClassification => "text-classification",
            Task::Reranking => "reranking",
            Task::ImageClassification => "image-classification",
            Task::Tensors => "tensors",
        },
    );
    if let Some(file) = &model.file {
        template.flag("file", file);
    }
    if model.precision == Some(Precision::Int8) {
        template.flag("precision", "int8");
    }
    model.max_length.iter().for_each(|tokens| template.flag("max-length", tokens));
    model.pooling.iter().for_each(|pooling| template.flag("pooling", pooling_name(*pooling)));
    model.prompts.iter().for_each(|prompt| template.flag("prompt", format!("{}={}", prompt.name, prompt.text)));
    model.prompt_name.iter().for_each(|name| template.flag("prompt-name", name));
    if model.matryoshka == Some(true) {
        template.argument("--matryoshka");
    }
    template
}

fn pooling_name(pooling: Pooling) -> &'static str {
    match pooling {
        Pooling::Cls => "cls",
        Pooling::Max => "max",
        Pooling::Mean => "mean",
        Pooling::MeanSqrtLenTokens => "mean_sqrt_len_tokens",
        Pooling::WeightedMean => "weightedmean",
        Pooling::LastToken => "lasttoken",
    }
}

/// Gives the pod a volume for downloads, and returns their folder.
pub(super) fn mount_cache(template: &mut Template, model: &Model) -> String {
    if let Some(claim) = &model.cache_claim {
        // The dot hides it from a job whose input is on the same claim.
        return format!("{}/.gleaner-cache", template.mount_claim(claim, true));
    }
    template.default_empty_dir(CACHE, "gleaner-cache", EmptyDirVolumeSource::default());
    CACHE.into()
}

/// Tells a borrower its cap. The agent sets that on the pod's cgroup, which a container cannot see.
fn memory_cap() -> EnvVar {
    let field_path = format!("metadata.annotations['{}']", names::MEMORY_ANNOTATION);
    let source = EnvVarSource {
        field_ref: Some(ObjectFieldSelector { field_path, api_version: None }),
        ..EnvVarSource::default()
    };
    EnvVar { name: "GLEANER_MEMORY".into(), value: None, value_from: Some(source) }
}

impl Template {
    /// Gives the pod what it needs to reach a URI, and returns the URI as the pod sees it. Each
    /// purpose's variables have a prefix of their own, so that their credentials can differ.
    pub fn reach(&mut self, purpose: Purpose, uri: &str, access: &Access) -> String {
        let prefix = match purpose {
            Purpose::Model => "GLEANER_MODEL_",
            Purpose::Input => "GLEANER_INPUT_",
            Purpose::Output => "GLEANER_OUTPUT_",
        };
        if let Some(endpoint) = &access.endpoint {
            self.default_variables(&[variable(&format!("{prefix}ENDPOINT"), endpoint)]);
        }
        if let Some(secret) = &access.secret_ref {
            self.main().env_from.get_or_insert_default().push(EnvFromSource {
                prefix: Some(prefix.into()),
                secret_ref: Some(SecretEnvSource { name: secret.name.clone(), optional: None }),
                config_map_ref: None,
            });
        }
        self.ask_for_identity(uri);
        self.locate(uri, purpose == Purpose::Output)
    }

    /// AKS gives a service account's identity only to pods with this label. The other clouds need nothing of a pod.
    pub(super) fn ask_for_identity(&mut self, uri: &str) {
        if uri.starts_with("az://") {
            let labels = self.metadata.labels.get_or_insert_default();
            labels.entry("azure.workload.identity/use".into()).or_insert_with(|| "true".into());
        }
    }

    /// Mounts the URI's claim if it has one, and returns the URI as the pod sees it.
    pub(super) fn locate(&mut self, uri: &str, writable: bool) -> String {
        match uri.strip_prefix("pvc://") {
            Some(rest) => {
                let (claim, path) = rest.split_once('/').unwrap_or((rest, ""));
                format!("{}/{path}", self.mount_claim(claim, writable))
            }
            None => uri.strip_prefix("file://").unwrap_or(uri).into(),
        }
    }

    /// Mounts the claim and returns its folder. Each claim is mounted once, since a claim that two volumes name keeps a
    /// pod from starting.
    fn mount_claim(&mut self, claim: &str, writable: bool) -> String {
        let folder = format!("/mnt/gleaner/{claim}");
        let volumes = self.spec.volumes.get_or_insert_default();
        let name = format!("gleaner-claim-{}", volumes.len());
        let mut claims = volumes.iter_mut().filter(|volume| volume.name.starts_with("gleaner-claim-"));
        match claims
            .find_map(|volume| volume.persistent_volume_claim.as_mut().filter(|source| source.claim_name == claim))
        {
            Some(source) => source.read_only = source.read_only.filter(|_| !writable),
            None => {
                let source = PersistentVolumeClaimVolumeSource {
                    claim_name: claim.into(),
                    read_only: (!writable).then_some(true),
                };
                self.mount(&folder, Volume { name, persistent_volume_claim: Some(source), ..Volume::default() });
            }
        }
        if writable {
            let security = self.spec.security_context.get_or_insert_default();
            self.has_default_group |= security.fs_group.is_none();
            security.fs_group.get_or_insert(GROUP);
            security.fs_group_change_policy.get_or_insert_with(|| "OnRootMismatch".into());
        }
        folder
    }

    /// Replaces the image's group with the one that OpenShift allots to the owner's namespace, if there is one.
    pub fn use_allotted_group(&mut self, snapshot: &Snapshot, owner: &impl Resource) {
        let mut namespaces = snapshot.all.namespaces.iter();
        if self.has_default_group
            && let Some(namespace) = namespaces.find(|it| it.metadata.name == owner.meta().namespace)
            && let Some(group) = openshift::fs_group(namespace)
        {
            self.spec.security_context.get_or_insert_default().fs_group = Some(group);
        }
    }

    /// Mounts an empty folder, unless the main container has a volume there already.
    pub fn default_empty_dir(&mut self, folder: &str, name: &str, source: EmptyDirVolumeSource) {
        if self.main().volume_mounts.iter().flatten().all(|mount| mount.mount_path.trim_end_matches('/') != folder) {
            self.mount(folder, Volume { name: name.into(), empty_dir: Some(source), ..Volume::default() });
        }
    }

    pub fn mount(&mut self, folder: &str, volume: Volume) {
        let mount = VolumeMount { name: volume.name.clone(), mount_path: folder.into(), ..VolumeMount::default() };
        self.main().volume_mounts.get_or_insert_default().push(mount);
        self.spec.volumes.get_or_insert_default().push(volume);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_reaches_azure_asks_for_its_workload_identity() {
        let labels = |uri: &str| {
            let model = serde_json::from_value(json!({"uri": uri})).unwrap();
            json!(template(&Defaults::example(), "serve", &model).metadata.labels)
        };
        assert_eq!(labels("az://models/e5")["azure.workload.identity/use"], "true");
        assert!(labels("gs://models/e5").get("azure.workload.identity/use").is_none());
    }

    #[test]
    fn a_models_settings_and_its_cap_reach_the_server() {
        let model = json!({
            "uri": "pvc://data/e5", "precision": "Int8", "maxLength": 64, "pooling": "CLS", "matryoshka": true, "cacheClaim": "data",
            "promptName": "query", "prompts": [{"name": "query", "text": "$(HOME): "}],
        });
        let mut template = template(&Defaults::example(), "serve", &serde_json::from_value(model).unwrap());
        let main = json!(template.main());
        let flags = [
            "--precision=int8",
            "--max-length=64",
            "--pooling=cls",
            "--prompt=query=$$(HOME): ",
            "--prompt-name=query",
            "--matryoshka",
        ];
        assert_eq!(main["args"].as_array().unwrap()[3..], flags);
        assert_eq!(main["env"][0]["value"], "/mnt/gleaner/data/.gleaner-cache");
        assert_eq!(main["env"][1]["valueFrom"]["fieldRef"]["fieldPath"], "metadata.annotations['gleaner.dev/memory']");
        assert_eq!(json!(template.spec.volumes)[0]["persistentVolumeClaim"], json!({"claimName": "data"}));
    }
}
