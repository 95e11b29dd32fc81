//! The numbered snapshots, each of which lists a whole set of results. The one with the highest number counts.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::sources::Source;
use crate::{
    batch::output::{PART, Tally},
    storage::{Entry, Store},
};

/// The format version covers snapshots, plans and the names of their folders.
pub const VERSION: u32 = 1;
const SNAPSHOTS: &str = "_snapshots";

/// Says how results were made. Results of two different origins are never in one snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The digest covers the model's content and precision, and each flag that changes a result.
    pub settings: String,
    /// The run read its input here. It tells two jobs apart, and results still hold when their input moves.
    pub input: String,
    pub model: String,
    pub commit: Option<String>,
    /// For Parquet parts, this is the Base64 of a file that has the kept columns and no rows.
    pub schema: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    version: u32,
    /// This run made it. The snapshot's own number is higher if later runs were given up.
    pub run: u64,
    #[serde(flatten)]
    pub tally: Tally,
    /// That run processed these of the rows.
    pub processed: Tally,
    /// These two lists are for readers. Their paths start at the output folder, and follow the input's order.
    pub parts: Vec<String>,
    pub rejections: Vec<String>,
    pub origin: Origin,
    pub sources: Vec<Source>,
}

fn name(number: u64) -> String {
    format!("{number:010}.json")
}

impl Snapshot {
    pub fn new(run: u64, origin: Origin, processed: Tally, mut sources: Vec<Source>) -> Self {
        sources.sort_by(|a, b| a.first_name().cmp(b.first_name()));
        let results = sources.iter().flat_map(|source| source.results.keys().cloned());
        let (parts, rejections) = results.partition(|path| path.contains(&format!("/{PART}")));
        let tally = sources.iter().map(|source| source.tally).sum();
        Self { version: VERSION, run, tally, processed, parts, rejections, origin, sources }
    }

    pub fn results(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().chain(&self.rejections).map(String::as_str)
    }

    /// Returns the highest number and its snapshot. Before the first, they are 0 and an empty one.
    pub fn latest(output: &Store) -> Result<(u64, Self)> {
        let Some(number) = numbers(output)?.pop() else { return Ok((0, Self { version: VERSION, ..Self::default() })) };
        let snapshot = Self::read(output, number)?;
        Ok((number, snapshot.with_context(|| format!("something else keeps changing the files in {output}"))?))
    }

    pub fn read(output: &Store, number: u64) -> Result<Option<Self>> {
        read(&output.folder(SNAPSHOTS)?, &name(number))
    }

    /// Stores the snapshot under a number, unless one has that number already.
    pub fn offer(&self, output: &Store, number: u64) -> Result<()> {
        output.folder(SNAPSHOTS)?.create(&name(number), serde_json::to_vec(self)?.into())
    }

    pub fn remove_before(output: &Store, first_kept: u64) -> Result<()> {
        let folder = output.folder(SNAPSHOTS)?;
        numbers(output)?.into_iter().filter(|it| *it < first_kept).try_for_each(|it| folder.remove(&name(it)))
    }

    /// Returns the files of the results, each with a name that suits one flat folder.
    pub fn flattened(&self, output: &Store, stored: &HashMap<String, Entry>) -> Result<Vec<(String, Entry)>> {
        let numbered = self.parts.iter().enumerate().chain(self.rejections.iter().enumerate());
        let files = numbered.map(|(index, path)| {
            let file = stored.get(path);
            let file =
                file.with_context(|| format!("{} is missing; the next run remakes it", output.describe(path)))?;
            let name = path.rsplit('/').next().unwrap_or_default();
            let (kind, extension) = (name.split('-').next(), name.rsplit('.').next());
            Ok((format!("{}-{index:08}.{}", kind.unwrap_or_default(), extension.unwrap_or_default()), file.clone()))
        });
        files.collect()
    }
}

/// Returns the snapshots' numbers, in rising order.
fn numbers(output: &Store) -> Result<Vec<u64>> {
    let files = output.folder(SNAPSHOTS)?.list()?;
    Ok(files.iter().filter_map(|file| file.name.strip_suffix(".json")?.parse().ok()).collect())
}

/// Reads a snapshot or a plan, if it exists.
pub fn read<T: DeserializeOwned>(folder: &Store, name: &str) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let parse = |stored: Vec<u8>| {
        let Versioned { version } = serde_json::from_slice(&stored)?;
        ensure!(version <= VERSION, "it has format version {version}, and this release reads up to {VERSION}");
        Ok(serde_json::from_slice(&stored)?)
    };
    let Some(entry) = folder.stat(name)? else { return Ok(None) };
    parse(folder.read(&entry)?).with_context(|| format!("cannot read {}", folder.describe(name))).map(Some)
}
