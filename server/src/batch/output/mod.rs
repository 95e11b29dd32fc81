//! The output folder: which chunks are done, and the files that say so.

mod jsonl;
mod parquet;

use std::{
    collections::HashMap,
    fmt,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    Options,
    manifest::{Format, Listing, Manifest, parse},
    row::{Fields, find_column},
};
use crate::storage::{Entry, Store};

const MANIFEST: &str = "_manifest.json";
const LISTING: &str = "_listing.json";
const SUCCESS: &str = "_SUCCESS";
const SHARDS: &str = "_shards";

/// Identifies a chunk. Part files are named after it, so that they sort in the input's order.
#[derive(Clone, Copy, Debug)]
pub struct ChunkId {
    pub table: usize,
    pub index: usize,
}

impl fmt::Display for ChunkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06}-{:08}", self.table, self.index)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub rows: u64,
    pub rejected: u64,
}

/// Holds the model's result, which is added to a row.
pub enum Prediction {
    Embedding(Vec<f32>),
    Label(String, f32),
    Score(f32),
}

impl Prediction {
    fn names(&self) -> &'static [&'static str] {
        match self {
            Self::Embedding(_) => &["embedding"],
            Self::Label(..) => &["label", "score"],
            Self::Score(_) => &["score"],
        }
    }
}

pub struct Answered {
    pub fields: Fields,
    pub typed: Option<arrow_array::RecordBatch>,
    pub prediction: Prediction,
}

#[derive(Serialize)]
pub struct Rejection {
    pub file: String,
    /// An image has no line number.
    pub line: Option<u64>,
    pub reason: String,
}

pub struct Output<'a> {
    store: Store,
    options: &'a Options,
    /// The folder held these files when this run began.
    found: HashMap<String, Entry>,
    /// This shard has this many parts, whichever run wrote them.
    parts: AtomicUsize,
}

/// Marks a shard as finished, with enough detail to tell if that is no longer so.
#[derive(Serialize, Deserialize)]
struct ShardMarker {
    job: String,
    parts: usize,
    #[serde(flatten)]
    tally: Tally,
}

impl<'a> Output<'a> {
    pub fn open(store: Store, options: &'a Options) -> Result<Self> {
        ensure!(store.stat("")?.is_none(), "the output must be a folder, and {store} is a file");
        let found = store.list()?.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
        Ok(Self { store, options, found, parts: 0.into() })
    }

    pub fn describe(&self, name: &str) -> String {
        self.store.describe(name)
    }

    /// Claims the folder for this job. One with no results in it is free to take, so a run that failed
    /// at once can be corrected.
    pub fn claim(&self, manifest: &Manifest) -> Result<()> {
        if self.can_go_on(|stored| manifest.check_against(stored))? {
            return Ok(());
        }
        self.store.write(MANIFEST, serde_json::to_vec_pretty(manifest)?.into())
    }

    pub fn keep_listing(&self, listing: &Listing) -> Result<()> {
        self.can_go_on(|stored| listing.check_against(stored))?;
        self.store.write(LISTING, serde_json::to_vec(listing)?.into())
    }

    pub fn listing(&self) -> Result<Option<Listing>> {
        let read = |entry| parse(&self.store.read(entry)?).with_context(|| self.describe(LISTING));
        self.found.get(LISTING).map(read).transpose()
    }

    /// Returns true if the stored manifest passes `check`. If it does not and there are results, that is an error.
    fn can_go_on(&self, check: impl FnOnce(&[u8]) -> Result<()>) -> Result<bool> {
        let stored = self.store.stat(MANIFEST)?.map(|entry| self.store.read(&entry)).transpose()?;
        let verdict = stored.context(format!("it holds results but no {MANIFEST}")).and_then(|stored| check(&stored));
        let has_results =
            self.found.keys().any(|name| ["part-", "rejected-", SUCCESS].iter().any(|start| name.starts_with(start)));
        if verdict.is_err() && !has_results {
            return Ok(false);
        }
        verdict
            .map(|()| true)
            .with_context(|| format!("cannot go on in {}; empty it, or choose another --output", self.store))
    }

    /// Returns the number of a chunk's rejected rows if an earlier run finished it, and otherwise `None`.
    pub fn done_before(&self, chunk: ChunkId, rows: usize) -> Result<Option<u64>> {
        let rejections =
            self.found.get(&rejected_name(chunk)).map(|entry| self.store.read(entry)).transpose()?.unwrap_or_default();
        let rejected = rejections.iter().filter(|byte| **byte == b'\n').count();
        let has_part = self.found.contains_key(&self.part_name(chunk));
        self.parts.fetch_add(has_part.into(), Relaxed);
        Ok((has_part || rejected == rows).then_some(rejected as u64))
    }

    /// Writes a chunk's rejections and results. The part file comes last, since it is what marks the chunk as done.
    pub fn write_chunk(&self, chunk: ChunkId, answered: &[Answered], rejections: &[Rejection]) -> Result<()> {
        if !rejections.is_empty() || self.found.contains_key(&rejected_name(chunk)) {
            self.store.write(&rejected_name(chunk), jsonl::rejections(rejections)?.into())?;
        }
        if answered.is_empty() {
            return Ok(());
        }
        let content = match self.options.format {
            Format::Jsonl => jsonl::part(answered, &self.options.keep),
            Format::Parquet => parquet::part(answered, &self.options.keep),
        };
        self.parts.fetch_add(1, Relaxed);
        self.store.write(&self.part_name(chunk), content?.into())
    }

    /// Marks this shard as finished, and returns the whole job's tally if every shard now is.
    pub fn finish_shard(&self, manifest: &Manifest, tally: Tally) -> Result<Option<Tally>> {
        let Options { shard, shards, .. } = *self.options;
        if shards == 1 {
            return Ok(Some(tally));
        }
        let marker = |shard: u32| format!("{SHARDS}/{shard}-of-{shards}.json");
        let own = ShardMarker { job: manifest.digest(), parts: self.parts.load(Relaxed), tally };
        self.store.write(&marker(shard), serde_json::to_vec(&own)?.into())?;
        let mut whole = Tally::default();
        let mut parts = 0;
        for shard in (0..shards).rev() {
            let Some(entry) = self.store.stat(&marker(shard))? else { return Ok(None) };
            let other: ShardMarker =
                serde_json::from_slice(&self.store.read(&entry)?).with_context(|| self.describe(&entry.name))?;
            if other.job != own.job {
                return Ok(None);
            }
            whole = Tally { rows: whole.rows + other.tally.rows, rejected: whole.rejected + other.tally.rejected };
            parts += other.parts;
        }
        let present = self.store.list()?.iter().filter(|entry| entry.name.starts_with("part-")).count();
        Ok((present >= parts).then_some(whole))
    }

    pub fn mark_success(&self, whole: Tally) -> Result<()> {
        // Two shards that end together both get here, and one may delete the other's temporary file.
        let write = || self.store.write(SUCCESS, format!("{}\n", serde_json::json!(whole)).into());
        write().or_else(|_| write())?;
        self.store.sweep("");
        Ok(())
    }

    fn part_name(&self, chunk: ChunkId) -> String {
        format!("part-{chunk}.{}", if self.options.format == Format::Jsonl { "jsonl" } else { "parquet" })
    }
}

fn rejected_name(chunk: ChunkId) -> String {
    format!("rejected-{chunk}.jsonl")
}

/// Returns the index and the output name of each field that is kept. One whose name a result needs, such as a true
/// `label`, is kept as `input_label`.
fn kept<'a>(names: impl Iterator<Item = &'a str> + Clone, keep: &[String], gained: &[&str]) -> Vec<(usize, String)> {
    let wanted: Vec<_> = keep.iter().filter_map(|column| find_column(names.clone(), column)).collect();
    let rename = |name: &str| {
        let mut name = name.to_owned();
        if gained.contains(&name.as_str()) {
            while names.clone().any(|taken| taken == name) {
                name.insert_str(0, "input_");
            }
        }
        name
    };
    names
        .clone()
        .enumerate()
        .filter(|(index, _)| keep.is_empty() || wanted.contains(index))
        .map(|(index, name)| (index, rename(name)))
        .collect()
}
