//! How `spec.model` reaches a server that is not `gleaner-server`.

use gleaner_crds::Model;
use k8s_openapi::api::core::v1::{EnvFromSource, SecretEnvSource};

use super::{Defaults, Template, server::mount_cache};

pub const MODEL_VARIABLE: &str = "GLEANER_MODEL";
const HUB_CACHE_VARIABLES: [&str; 2] = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"];

/// A location names a model as stock servers do.
pub enum Location {
    Hub { repository: String, revision: Option<String> },
    Folder(String),
    S3 { path: String, endpoint: Option<String> },
    Web(String),
}

impl Location {
    pub fn name(&self) -> String {
        match self {
            Self::Hub { repository: name, .. } | Self::Folder(name) | Self::Web(name) => name.clone(),
            Self::S3 { path, .. } => format!("s3://{path}"),
        }
    }

    pub fn revision(&self) -> Option<&str> {
        if let Self::Hub { revision, .. } = self { revision.as_deref() } else { None }
    }
}

impl Template {
    /// Gives the main container the model's variables, Secret, claim and cache. The Secret's keys have no prefix, since
    /// other servers know only the usual names.
    pub fn provide_model(&mut self, defaults: &Defaults, model: &Model) -> Location {
        let Model { uri, access, .. } = model;
        let location = match uri.split_once("://") {
            Some(("hf", name)) => {
                let (repository, revision) = name.split_once('@').map_or((name, None), |(it, at)| (it, Some(at)));
                if let Some(mirror) = access.endpoint.as_ref().or(defaults.hugging_face_endpoint.as_ref()) {
                    self.default_main_variable("HF_ENDPOINT", mirror);
                }
                self.cache_downloads(model);
                Location::Hub { repository: repository.into(), revision: revision.map(Into::into) }
            }
            Some(("s3", path)) => {
                access.endpoint.iter().for_each(|endpoint| self.default_main_variable("AWS_ENDPOINT_URL", endpoint));
                Location::S3 { path: path.into(), endpoint: access.endpoint.clone() }
            }
            Some(("pvc" | "file", _)) => Location::Folder(self.locate(uri, false)),
            _ => Location::Web(uri.clone()),
        };
        self.ask_for_identity(uri);
        self.default_main_variable(MODEL_VARIABLE, location.name());
        location.revision().iter().for_each(|revision| self.default_main_variable("GLEANER_MODEL_REVISION", revision));
        if let Some(secret) = &access.secret_ref {
            let secret_ref = Some(SecretEnvSource { name: secret.name.clone(), optional: None });
            self.main().env_from.get_or_insert_default().insert(0, EnvFromSource { secret_ref, ..Default::default() });
        }
        location
    }

    /// Keeps downloads in a volume, which outlives a container's crash and can be written by any user. A template that
    /// has a cache of its own keeps it.
    fn cache_downloads(&mut self, model: &Model) {
        let main = self.main();
        let sets_cache =
            main.env.iter().flatten().any(|it| it.name == "HF_HOME" || HUB_CACHE_VARIABLES.contains(&&*it.name));
        // The image of text-embeddings-inference has its cache in /data.
        let is_cache = |folder: &str| folder.contains("/.cache") || folder == "/data";
        if sets_cache || main.volume_mounts.iter().flatten().any(|mount| is_cache(&mount.mount_path)) {
            return;
        }
        let cache = mount_cache(self, model);
        self.default_main_variable("HF_HOME", format!("{cache}/huggingface"));
        for name in HUB_CACHE_VARIABLES {
            self.default_main_variable(name, format!("{cache}/huggingface/hub"));
        }
    }
}
