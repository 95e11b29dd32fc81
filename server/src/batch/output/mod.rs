//! The output folder, and the files in it.

mod arrays;
mod chunks;
mod claim;
mod encoder;
pub mod parquet;
mod shards;

use std::{collections::BTreeMap, fmt, iter::Sum};

use anyhow::{Context, Result, ensure};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{chunks::Chunks, claim::MANIFEST, shards::ShardRecord};
use self::{
    claim::{Claim, OLD_REJECTED},
    encoder::Encoder,
};
use super::{
    input::Input,
    manifest::{Format, Listing, Manifest, parse},
    row::Row,
    schema,
};
use crate::storage::{Entry, Store};

/// Every other file's name starts with an underscore, so that pandas and Spark pass it over.
pub const PART: &str = "part-";
pub const REJECTED: &str = "_rejected-";
const LISTING: &str = "_listing.json";
const SCHEMA: &str = "_schema";
pub const SHARDS: &str = "_shards";
const SUCCESS: &str = "_SUCCESS";
/// The stored schema has the digest of its job under this key.
const JOB_KEY: &str = "gleaner:job";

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

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self { rows: a.rows + b.rows, rejected: a.rejected + b.rejected })
    }
}

/// Maps the names of chunks to their tallies.
pub type Tallies = BTreeMap<String, Tally>;

/// Returns the name of the chunk that a part or a file of rejections belongs to. Other files have none.
pub fn chunk_of(file: &str) -> Option<&str> {
    [PART, REJECTED, OLD_REJECTED].iter().find_map(|start| file.strip_prefix(start))?.split('.').next()
}

/// Holds the model's result, which is added to a row.
pub enum Prediction {
    Embedding(Vec<f32>),
    Label(String, f32),
    Score(f32),
    /// One of OpenAI's requests has a vector for each of its texts.
    Response {
        vectors: Vec<Vec<f32>>,
        tokens: usize,
    },
}

pub struct Answered {
    pub row: Row,
    pub prediction: Prediction,
}

#[derive(Serialize, Deserialize)]
pub struct Rejection {
    pub file: String,
    /// An image has no line number.
    pub line: Option<u64>,
    pub reason: String,
    #[serde(flatten, skip_deserializing)]
    pub openai: Option<serde_json::Value>,
}

/// Maps the names of files to their [`stamp`]s.
type Stamps = BTreeMap<String, String>;

/// Returns a text that changes when a file does. Not every S3 server quotes an ETag in all of its answers.
fn stamp(file: &Entry) -> String {
    format!("{} {}", file.size, file.version.trim_matches('"'))
}

pub struct Output<'a> {
    pub store: Store,
    claim: Claim,
    encoder: Encoder<'a>,
    /// This is the manifest's digest.
    job: String,
}

impl<'a> Output<'a> {
    /// Opens a folder that is free, or that holds results of the same job.
    pub fn open(store: Store, manifest: Manifest, listing: Option<&Listing>, input: &Input<'a>) -> Result<Self> {
        let owner = claim::owner(&store, |stored| {
            manifest.check_against(stored)?;
            if stored.is_version_1() { check_version_1(input) } else { Ok(()) }
        })?;
        let job = manifest.digest();
        let mut encoder =
            Encoder { format: input.format, columns: input.columns, schema: None, model: manifest.model() };
        let mut claim = Claim::new(store.clone(), manifest);
        if input.format == Format::Parquet {
            let (schema, file) = schema_of(&store, &job, input)?;
            encoder.schema = Some(schema);
            claim.companions.push((SCHEMA, file));
        }
        // A rival's plan may have replaced the listing since it was read.
        claim.companions.extend(listing.map(serde_json::to_vec).transpose()?.map(|it| (LISTING, it.into())));
        if owner.is_some_and(|stored| stored.is_version_1()) {
            claim.upgrade()?;
        }
        Ok(Self { store, claim, encoder, job })
    }

    pub fn mark_success(&self, whole: Tally) -> Result<()> {
        self.claim.hold()?;
        // Two shards that end together both get here, and one may delete the other's temporary file.
        let write = || self.store.write(SUCCESS, format!("{}\n", serde_json::json!(whole)).into());
        write().or_else(|_| write())?;
        self.store.sweep("");
        Ok(())
    }
}

/// Fails if version 1 gave wrong results that its parts do not show. Its other faults are found and mended part by part.
fn check_version_1(input: &Input) -> Result<()> {
    for table in 0..input.tables() {
        ensure!(
            !input.parquet(table)?.is_some_and(|file| file.has_text_as_bytes()),
            "an earlier release wrote it, which gave the model the hex digits of the text in {}, as that is stored as bytes",
            input.store.describe(&input.files[table].name)
        );
    }
    Ok(())
}

/// Returns the schema of the kept columns, and a file that stores it, so that the input is surveyed only once.
fn schema_of(store: &Store, job: &str, input: &Input) -> Result<(SchemaRef, Bytes)> {
    let read = |file: Bytes| {
        let mut schema = parquet::decode(file.clone()).ok()?.schema().as_ref().clone();
        (schema.metadata.remove(JOB_KEY)? == job).then(|| (schema.into(), file))
    };
    let stored = store.stat(SCHEMA)?.and_then(|file| read(store.read(&file).ok()?.into()));
    if let Some(stored) = stored {
        return Ok(stored);
    }
    let mut schema = input.schema.clone().map_or_else(|| schema::survey(input), Ok)?;
    schema.metadata.insert(JOB_KEY, job);
    read(parquet::encode(&RecordBatch::new_empty(schema.into()))?.into())
        .context("Parquet cannot hold the kept columns")
}

/// Returns the files that the job in a folder was planned to cover, if it was planned.
pub fn listing(store: &Store) -> Result<Option<Listing>> {
    let read = |entry| parse(&store.read(&entry)?).with_context(|| store.describe(LISTING));
    store.stat(LISTING)?.map(read).transpose()
}

/// Stores a listing. A job that goes on from earlier results keeps their commit, wherever the branch is by now.
pub fn keep_listing(store: &Store, mut new: Listing) -> Result<()> {
    if claim::owner(store, |stored| new.check_against(stored))?.is_some()
        && let Ok(Some(earlier)) = listing(store)
    {
        new.inherit_commit(&earlier);
    }
    store.write(LISTING, serde_json::to_vec(&new)?.into()).map(drop)
}

/// Returns the parts and the files of rejections by their names, or `None` unless the job in the folder has finished.
pub fn results(store: &Store) -> Result<Option<Vec<(String, Entry)>>> {
    let Some(success) = store.stat(SUCCESS)? else { return Ok(None) };
    let files = store.list()?;
    // A job that mends the folder first removes this mark.
    ensure!(store.stat(SUCCESS)? == Some(success), "a job is changing the files in {store}");
    Ok(Some(files.into_iter().filter(|it| chunk_of(&it.name).is_some()).map(|it| (it.name.clone(), it)).collect()))
}
