//! Tracks which of a folder's cached files are known to be of one version of its model.
//!
//! Files are updated one at a time. If the source goes away in between, the cache may have a new graph beside an old
//! tokenizer, which would load and give wrong answers.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::storage::write_atomically;

pub struct InStep {
    /// This file has a line for each file that is in step. Until one is replaced there is no list, and all are.
    list: PathBuf,
    /// This process has found these files to be as the source has them.
    confirmed: Vec<String>,
}

impl InStep {
    pub fn new(cache: &Path) -> Self {
        Self { list: cache.join("in-step"), confirmed: Vec::new() }
    }

    pub fn contains(&self, file: &str) -> bool {
        self.listed().is_none_or(|files| files.lines().any(|listed| listed == file))
    }

    /// Leaves in step only what this process has confirmed. Call it before a cached file is replaced.
    pub fn doubt_the_rest(&self) -> Result<()> {
        write_atomically(&self.list, self.confirmed.join("\n").as_bytes())
    }

    /// Records that the cached file is as the source has it.
    pub fn confirm(&mut self, file: &str) -> Result<()> {
        self.confirmed.push(file.into());
        if self.contains(file) {
            return Ok(());
        }
        write_atomically(&self.list, format!("{}\n{file}", self.listed().unwrap_or_default()).as_bytes())
    }

    fn listed(&self) -> Option<String> {
        std::fs::read_to_string(&self.list).ok()
    }
}
