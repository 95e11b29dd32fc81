//! Where a model's files come from, and the cache that they are kept in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::storage::{
    Access, Store, download,
    web::{Presence, Site},
    write_atomically,
};

const DEFAULT_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];
/// The cache records this in place of a version, for a file that the source does not have.
const MISSING: &str = "missing";

pub struct Source {
    /// The name is for messages, so it has no credentials.
    name: String,
    origin: Origin,
    cache: PathBuf,
    /// The ONNX file has this name within the source, and this local path.
    model_file: (String, PathBuf),
    /// Every file that was used is listed here, for [`Self::fingerprint`].
    used: Vec<PathBuf>,
    is_offline: bool,
}

enum Origin {
    Store(Store),
    Web(Site),
}

impl Source {
    /// Fetches the ONNX file. `uri` names its folder or repository, or the file itself.
    pub fn open(uri: &str, file: Option<&str>, access: Access, cache: &Path) -> Result<Self> {
        let (location, query) = uri.split_once('?').filter(|_| uri.starts_with("http")).unwrap_or((uri, ""));
        let (location, file) = match location.rsplit_once('/').unwrap_or((".", location)) {
            (folder, name) if name.ends_with(".onnx") && file.is_none() && !uri.starts_with("hf://") => {
                (folder, Some(name))
            }
            _ => (location, file),
        };
        let (name, origin) = origin(if location.is_empty() { "/" } else { location }, query, access)?;
        let cache = cache.join(hex(&Sha256::digest(format!("{name} {:?}", access.endpoint))[..12]));
        let mut source =
            Self { name, origin, cache, model_file: Default::default(), used: Vec::new(), is_offline: false };

        let candidates = file.map_or(DEFAULT_FILES.to_vec(), |file| vec![file]);
        for candidate in &candidates {
            if let Some(path) = source.fetch(candidate, true)? {
                source.model_file = (candidate.to_string(), path);
                // Weights of over 2 GB are kept beside the graph.
                source.fetch(&format!("{candidate}_data"), false)?;
                source.fetch(&format!("{candidate}.data"), false)?;
                return Ok(source);
            }
        }
        bail!(
            "there is no {} in {}; check --model, or name the ONNX file with --file",
            candidates.join(" or "),
            source.name
        )
    }

    pub fn model_path(&self) -> &Path {
        &self.model_file.1
    }

    pub fn describe(&self, file: &str) -> String {
        format!("{}/{file}", self.name.trim_end_matches('/'))
    }

    pub fn describe_model(&self) -> String {
        self.describe(&self.model_file.0)
    }

    /// Fetches a file that belongs with the model, from the root or else from beside the ONNX file.
    pub fn companion(&mut self, file: &str) -> Result<Option<PathBuf>> {
        let beside = self.model_file.0.rsplit_once('/').map(|(folder, _)| format!("{folder}/{file}"));
        match (self.fetch(file, false)?, beside) {
            (None, Some(beside)) => self.fetch(&beside, false),
            (found, _) => Ok(found),
        }
    }

    /// Parses a JSON file that belongs with the model. Returns null if there is no such file.
    pub fn json(&mut self, file: &str) -> Result<Value> {
        let Some(path) = self.companion(file)? else { return Ok(Value::Null) };
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", self.describe(file)))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .with_context(|| format!("{} is not valid JSON", self.describe(file)))
    }

    /// Returns a digest of every file that was used, wherever it came from.
    pub fn fingerprint(&self) -> Result<String> {
        let mut digest = Sha256::new();
        for path in &self.used {
            std::io::copy(&mut std::fs::File::open(path)?, &mut digest)?;
        }
        Ok(hex(&digest.finalize()))
    }

    fn fetch(&mut self, file: &str, is_required: bool) -> Result<Option<PathBuf>> {
        ensure!(
            file.split('/').all(|part| !matches!(part, "" | "..")),
            "{file:?} is not a path within the model's folder"
        );
        let path = match &self.origin {
            Origin::Store(store) if store.local_path(file).is_some() => store.stat(file)?.and(store.local_path(file)),
            _ => {
                self.fetch_remote(file, is_required).with_context(|| format!("cannot fetch {}", self.describe(file)))?
            }
        };
        self.used.extend(path.clone());
        Ok(path)
    }

    /// Downloads a file into the cache. The cached copy is used if it is up to date, or if the source
    /// cannot be reached.
    fn fetch_remote(&mut self, file: &str, is_required: bool) -> Result<Option<PathBuf>> {
        let path = self.cache.join("files").join(file);
        let version_path = self.cache.join("versions").join(file);
        let cached = std::fs::read_to_string(&version_path).ok().filter(|version| version == MISSING || path.exists());
        let from_cache = cached.as_ref().map(|version| (version != MISSING).then(|| path.clone()));
        if let Some(found) = from_cache.clone().filter(|_| self.is_offline) {
            return Ok(found);
        }
        let version = match (self.probe(file), from_cache.clone()) {
            (Ok(Presence::Forbidden), _) if is_required => {
                bail!("access was refused; it may not exist, or it needs a token in HF_TOKEN")
            }
            (Ok(Presence::Missing | Presence::Forbidden), _) => Some(MISSING.into()),
            (Ok(Presence::Present(version)), _) => version,
            (Err(error), None) => return Err(error),
            (Err(error), Some(found)) => {
                tracing::warn!("using the cached copy of {}: {error:#}", self.name);
                self.is_offline = true;
                return Ok(found);
            }
        };
        if let Some(found) = from_cache.filter(|_| version.is_some() && version == cached) {
            return Ok(found);
        }
        let is_present = version.as_deref() != Some(MISSING);
        if is_present {
            tracing::info!("downloading {}", self.describe(file));
            self.download(file, &path)?;
        }
        write_atomically(&version_path, version.unwrap_or_default().as_bytes())?;
        Ok(is_present.then_some(path))
    }

    fn probe(&self, file: &str) -> Result<Presence> {
        match &self.origin {
            Origin::Web(site) => site.probe(file),
            Origin::Store(store) => {
                Ok(store.stat(file)?.map_or(Presence::Missing, |entry| Presence::Present(Some(entry.version))))
            }
        }
    }

    fn download(&self, file: &str, path: &Path) -> Result<()> {
        match &self.origin {
            Origin::Web(site) => site.open(file).and_then(|(content, size)| download(content, size, path)),
            Origin::Store(store) => {
                let entry = store.stat(file)?.context("it has just been deleted")?;
                download(store.reader(&entry)?, Some(entry.size), path)
            }
        }
    }
}

fn origin(location: &str, query: &str, access: Access) -> Result<(String, Origin)> {
    match location.split_once("://") {
        Some(("hf", repository)) => Ok((location.into(), Origin::Web(hugging_face(repository, access)?))),
        Some(("https" | "http", _)) => {
            let mut url = Url::parse(location).context("--model is not a valid URL")?;
            let name = format!("{}{}", url.origin().ascii_serialization(), url.path());
            url.set_query(Some(query).filter(|query| !query.is_empty()));
            Ok((name, Origin::Web(Site::new(url, None)?)))
        }
        _ => Ok((location.into(), Origin::Store(Store::open(location, access)?))),
    }
}

/// Opens a Hugging Face repository, which is named `owner/name` with an optional `@revision`.
fn hugging_face(repository: &str, access: Access) -> Result<Site> {
    let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
    let parts: Vec<_> = repository.trim_end_matches('/').split('/').collect();
    ensure!(
        parts.len() == 2 && !parts.contains(&""),
        "hf://{repository} should be hf://owner/name[@revision]; name a file in it with --file"
    );
    let endpoint = access.endpoint.map(Into::into).or_else(|| access.variable("HF_ENDPOINT"));
    let mut url = Url::parse(endpoint.as_deref().unwrap_or("https://huggingface.co"))
        .context("the hub's endpoint is not a valid URL")?;
    url.path_segments_mut()
        .ok()
        .context("the hub's endpoint has no path")?
        .pop_if_empty()
        .extend(parts)
        .extend(["resolve", revision]);
    let saved_token = || {
        let home = access
            .variable("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")))?;
        Some(std::fs::read_to_string(home.join("token")).ok()?.trim().to_owned())
    };
    Site::new(url, access.variable("HF_TOKEN").or_else(saved_token))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
