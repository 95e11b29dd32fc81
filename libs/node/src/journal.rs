//! The changes that are in force, kept on disk.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, stored};

pub(crate) struct Journal<T> {
    path: PathBuf,
    entries: BTreeMap<String, T>,
    damage: Option<Error>,
}

impl<T: Serialize + DeserializeOwned> Journal<T> {
    pub fn open(state_folder: &Path) -> Self {
        let path = state_folder.join("journal.json");
        match stored::read(&path) {
            Ok(entries) => Self { entries: entries.unwrap_or_default(), path, damage: None },
            Err(error) => Self { entries: BTreeMap::new(), path, damage: Some(error) },
        }
    }

    pub fn entries(&self) -> &BTreeMap<String, T> {
        &self.entries
    }

    pub fn has_changes(&self) -> bool {
        self.damage.is_some() || !self.entries.is_empty()
    }

    /// Assumes, if the file could not be read, that every change in `suspects` was made. The file stays as it is until
    /// the next write, so a process that dies first leaves the next one the same task.
    pub fn recover(&mut self, suspects: impl FnOnce() -> BTreeMap<String, T>) {
        if let Some(error) = self.damage.take() {
            tracing::error!(%error, "the journal is damaged; undoing everything that could be ours");
            self.entries = suspects();
            if self.entries.is_empty() {
                stored::remove(&self.path);
            }
        }
    }

    /// Records a change before it is made. If this fails, the change must not be made.
    pub fn record(&mut self, key: &str, entry: T) -> Result<()> {
        let previous = self.entries.insert(key.into(), entry);
        stored::write(&self.path, &self.entries).inspect_err(|_| match previous {
            Some(previous) => _ = self.entries.insert(key.into(), previous),
            None => _ = self.entries.remove(key),
        })
    }

    /// Removes an entry. This works on a full disk: undoing a change twice does no harm, and removing
    /// the last entry deletes the file.
    pub fn forget(&mut self, key: &str) {
        self.entries.remove(key);
        if self.entries.is_empty() {
            stored::remove(&self.path);
        } else if let Err(error) = stored::write(&self.path, &self.entries) {
            tracing::debug!(%error, "the journal still lists a change that has been undone");
        }
    }
}

/// Returns true if the journal in this folder lists anything, since an empty one is removed.
pub fn has_changes(state_folder: &Path) -> bool {
    state_folder.join("journal.json").exists()
}
