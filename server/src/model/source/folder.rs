//! The folder that holds a model's files, and the cache that remote ones are kept in.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use reqwest::Url;
use sha2::{Digest, Sha256};

use super::{
    hex,
    hub::{Repository, is_commit},
    in_step::InStep,
};
use crate::storage::{
    Access, Store, download,
    web::{Presence, Site},
    write_atomically,
};

/// The cache records this in place of a version, for a file that the source does not have.
const MISSING: &str = "missing";

pub struct Folder {
    /// The name is for messages, so it has no credentials.
    pub name: String,
    origin: Origin,
    cache: PathBuf,
    /// The cache is believed without asking if the folder is a commit, which never changes, or cannot be reached.
    trusts_cache: bool,
    in_step: InStep,
}

enum Origin {
    Store(Store),
    Web(Site),
    Hub(Site),
}

impl Folder {
    pub fn open(location: &str, query: &str, access: Access, cache: &Path) -> Result<Self> {
        let (name, origin) = if location.starts_with("http://") || location.starts_with("https://") {
            let mut url = Url::parse(location).context("--model is not a valid URL")?;
            let name = format!("{}{}", url.origin().ascii_serialization(), url.path());
            url.set_query(Some(query).filter(|query| !query.is_empty()));
            (name, Origin::Web(Site::new(url, None)?))
        } else {
            (location.into(), Origin::Store(Store::open(location, access)?))
        };
        let cache = cache_of(&name, access, cache);
        Ok(Self { in_step: InStep::new(&cache), cache, name, origin, trusts_cache: false })
    }

    /// Opens a hub repository at one commit, so that a push cannot give it files of two. `graphs` are the ONNX files
    /// that it may have.
    pub fn on_hub(repository: &Repository, graphs: &[String], access: Access, cache: &Path) -> Result<Self> {
        let name_at = |revision: &str| format!("hf://{}@{revision}", repository.name);
        let asked = name_at(&repository.revision);
        let record = cache_of(&asked, access, cache).join("commit");
        let recorded = std::fs::read_to_string(&record).ok().filter(|commit| is_commit(commit));
        let commit = match repository.commit(graphs) {
            Err(error) if record.parent().is_some_and(Path::exists) => {
                tracing::warn!("using the cached copy of {asked}: {error:#}");
                recorded.clone()
            }
            commit => commit.with_context(|| format!("cannot fetch {asked}"))?,
        };
        if let Some(commit) = commit.as_ref().filter(|_| commit != recorded) {
            write_atomically(&record, commit.as_bytes())?;
        }
        let revision = commit.as_ref().unwrap_or(&repository.revision);
        let name = name_at(revision);
        let origin = Origin::Hub(repository.site(revision)?);
        let cache = cache_of(&name, access, cache);
        Ok(Self { in_step: InStep::new(&cache), cache, name, origin, trusts_cache: commit.is_some() })
    }

    pub fn describe(&self, file: &str) -> String {
        format!("{}/{file}", self.name.trim_end_matches('/'))
    }

    /// Returns a file's local path, or `None` if the folder has no such file.
    pub fn fetch(&mut self, file: &str, is_required: bool) -> Result<Option<PathBuf>> {
        match &self.origin {
            Origin::Store(store) if store.local_path(file).is_some() => {
                Ok(store.stat(file)?.and(store.local_path(file)))
            }
            _ => self.fetch_remote(file, is_required).with_context(|| format!("cannot fetch {}", self.describe(file))),
        }
    }

    /// Makes the next start ask the source for a file again. The cache may have no record of it.
    pub fn forget(&self, file: &str) {
        _ = std::fs::remove_file(self.version_path(file));
    }

    fn version_path(&self, file: &str) -> PathBuf {
        self.cache.join("versions").join(file)
    }

    /// Downloads a file into the cache. The cached copy is used if it is up to date, or if the source
    /// cannot be reached and the copy is in step with the other files.
    fn fetch_remote(&mut self, file: &str, is_required: bool) -> Result<Option<PathBuf>> {
        let path = self.cache.join("files").join(file);
        let version_path = self.version_path(file);
        let cached =
            || std::fs::read_to_string(&version_path).ok().filter(|version| version == MISSING || path.exists());
        let found = |version: &str| (version != MISSING).then(|| path.clone());
        let is_in_step = self.in_step.contains(file);
        if let Some(version) = cached().filter(|_| self.trusts_cache && is_in_step) {
            return Ok(found(&version));
        }
        let version = match (self.probe(file, cached().is_some()), cached()) {
            // Only the hub tells a file that is withheld from one that does not exist.
            (Ok(Presence::Forbidden), _) if matches!(self.origin, Origin::Hub(_)) => {
                bail!("access was refused; it may not exist, or it needs a token in HF_TOKEN")
            }
            (Ok(Presence::Forbidden), _) if is_required => {
                bail!("access was refused; it may not exist, or the credentials do not cover it")
            }
            (Ok(Presence::Missing | Presence::Forbidden), _) => Some(MISSING.into()),
            (Ok(Presence::Present(version)), _) => version,
            (Err(error), None) => return Err(error),
            (Err(error), Some(_)) if !is_in_step => {
                return Err(error.context("its cached copy may be of an earlier model than the other files"));
            }
            (Err(error), Some(version)) => {
                tracing::warn!("using the cached copy of {}: {error:#}", self.name);
                self.trusts_cache = true;
                return Ok(found(&version));
            }
        };
        let is_stale = || version.is_none() || version != cached();
        if is_stale() {
            let _lock = self.lock()?;
            // Another process may have fetched it while this one waited.
            if is_stale() {
                if cached().is_some() {
                    self.in_step.doubt_the_rest()?;
                }
                if version.as_deref() != Some(MISSING) {
                    tracing::info!("downloading {}", self.describe(file));
                    self.download(file, version.as_deref(), &path)?;
                }
                write_atomically(&version_path, version.as_deref().unwrap_or_default().as_bytes())?;
            }
        }
        self.in_step.confirm(file)?;
        Ok(found(version.as_deref().unwrap_or_default()))
    }

    /// Makes processes that share the cache take turns, so that each file is downloaded once.
    fn lock(&self) -> Result<File> {
        let lock = || {
            std::fs::create_dir_all(&self.cache)?;
            let file = File::create(self.cache.join("lock"))?;
            file.lock().map(|()| file)
        };
        lock().with_context(|| format!("cannot lock the cache {}", self.cache.display()))
    }

    fn probe(&self, file: &str, is_cached: bool) -> Result<Presence> {
        match &self.origin {
            Origin::Web(site) | Origin::Hub(site) => site.probe(file),
            Origin::Store(store) => {
                let entry = if is_cached { store.without_waiting().stat(file) } else { store.stat(file) };
                Ok(entry?.map_or(Presence::Missing, |entry| Presence::Present(Some(entry.version))))
            }
        }
    }

    fn download(&self, file: &str, version: Option<&str>, path: &Path) -> Result<()> {
        let partial = self.cache.join(format!("partial-{}", short_digest(&format!("{file} {version:?}"))));
        match &self.origin {
            Origin::Web(site) | Origin::Hub(site) => site.download(file, version, &partial)?,
            Origin::Store(store) => {
                let entry = store.stat(file)?.filter(|entry| Some(entry.version.as_str()) == version);
                download(store, &entry.context("it has just been changed or deleted")?, &partial)?;
            }
        }
        std::fs::create_dir_all(path.parent().unwrap_or(&self.cache))?;
        Ok(std::fs::rename(partial, path)?)
    }
}

fn cache_of(name: &str, access: Access, cache: &Path) -> PathBuf {
    cache.join(short_digest(&format!("{name} {:?}", access.endpoint)))
}

fn short_digest(text: &str) -> String {
    hex(&Sha256::digest(text)[..12])
}
