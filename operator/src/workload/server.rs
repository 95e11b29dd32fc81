//! Pods that run `gleaner-server`, and the storage that they reach.

use gleaner_crds::{Access, Model, Task};
use k8s_openapi::api::core::v1::{
    EmptyDirVolumeSource, EnvFromSource, PersistentVolumeClaimVolumeSource, SecretEnvSource, Volume, VolumeMount,
};

use super::{Defaults, Template, variable};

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
    template.default_empty_dir(CACHE, "gleaner-cache", EmptyDirVolumeSource::default());
    template.default_variables(&[variable("GLEANER_MODEL_CACHE", CACHE)]);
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
    template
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
        self.locate(uri, purpose == Purpose::Output)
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
            security.fs_group.get_or_insert(GROUP);
            security.fs_group_change_policy.get_or_insert_with(|| "OnRootMismatch".into());
        }
        folder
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
