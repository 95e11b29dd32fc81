//! Which job an output folder belongs to.
//!
//! A job creates the manifest just before its first result, so that a run that fails at once leaves the folder free.
//! Only one job can create it, and it is checked around every later write.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::{REJECTED, SUCCESS, chunk_of};
use crate::{
    batch::manifest::{Manifest, parse},
    storage::{Entry, Store},
};

pub const MANIFEST: &str = "_manifest.json";
/// Version 1 named its files of rejections so, which made other programs take them for parts.
pub const OLD_REJECTED: &str = "rejected-";

pub struct Claim {
    store: Store,
    manifest: Manifest,
    /// These files are written along with the manifest.
    pub companions: Vec<(&'static str, Bytes)>,
    /// This version of the manifest's file is known to be this job's.
    held: Mutex<Option<Entry>>,
}

/// Returns the manifest of the job that has the folder, if one has, once it has passed `check`.
pub fn owner(store: &Store, check: impl FnOnce(&Manifest) -> Result<()>) -> Result<Option<Manifest>> {
    let is_result = |name: &str| chunk_of(name).is_some() || name.starts_with(SUCCESS);
    let has_results = store.list()?.iter().any(|file| is_result(&file.name));
    let Some(entry) = store.stat(MANIFEST)? else {
        ensure!(!has_results, "{}: it holds results but no {MANIFEST}", cannot_go_on(store));
        return Ok(None);
    };
    let stored: Manifest = parse(&store.read(&entry)?).context(MANIFEST).with_context(|| cannot_go_on(store))?;
    // Version 1 wrote its manifest before it had checked the input.
    if stored.is_version_1() && !has_results {
        return store.remove(MANIFEST).map(|()| None);
    }
    check(&stored).with_context(|| cannot_go_on(store))?;
    Ok(Some(stored))
}

fn cannot_go_on(store: &Store) -> String {
    format!("cannot go on in {store}; empty it, or choose another --output")
}

impl Claim {
    pub fn new(store: Store, manifest: Manifest) -> Self {
        Self { store, manifest, companions: Vec::new(), held: None.into() }
    }

    /// Brings a folder of version 1 up to date. The manifest comes last, so that a run that is killed does it again.
    pub fn upgrade(&self) -> Result<()> {
        for old in self.store.list()?.iter().filter(|file| file.name.starts_with(OLD_REJECTED)) {
            let name = old.name.replacen(OLD_REJECTED, REJECTED, 1);
            match self.store.read(old) {
                Ok(content) => self.store.write(&name, content.into())?,
                // Another shard may have just moved it.
                Err(error) => self.store.stat(&name)?.ok_or(error)?,
            };
            self.store.remove(&old.name).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        self.store.write(MANIFEST, serde_json::to_vec_pretty(&self.manifest)?.into()).map(drop)
    }

    /// Claims the folder, or checks that it is still this job's.
    pub fn hold(&self) -> Result<()> {
        self.try_hold()?.map_err(|reason| reason.context(cannot_go_on(&self.store)))
    }

    /// Does as [`Self::hold`], and tells a folder that cannot be reached, the outer error, from one that is lost.
    pub fn try_hold(&self) -> Result<Result<()>> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let is_first = held.is_none();
        if is_first && self.store.stat(MANIFEST)?.is_none() {
            self.store.create(MANIFEST, serde_json::to_vec_pretty(&self.manifest)?.into())?;
        }
        let entry = self.store.stat(MANIFEST)?;
        if entry.is_some() && entry == *held {
            return Ok(Ok(()));
        }
        let stored = entry.as_ref().map(|entry| self.store.read(entry)).transpose()?;
        if let Err(reason) = self.check(stored) {
            return Ok(Err(reason));
        }
        *held = entry;
        for (name, content) in self.companions.iter().filter(|_| is_first) {
            let stored = self.store.stat(name)?.and_then(|entry| self.store.read(&entry).ok());
            if stored.as_deref() != Some(content) {
                self.store.write(name, content.clone())?;
            }
        }
        Ok(Ok(()))
    }

    fn check(&self, stored: Option<Vec<u8>>) -> Result<()> {
        let Some(stored) = stored else { bail!("its {MANIFEST} was removed while the job ran") };
        self.manifest.check_against(&parse(&stored).context(MANIFEST)?).context("another job has taken it")
    }
}
