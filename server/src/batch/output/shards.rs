//! What each shard has written, and whether the folder still holds exactly that.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{Chunks, Output, PART, REJECTED, SHARDS, SUCCESS, Stamps, Tallies, Tally, stamp};

/// Describes a finished pass over a shard. A job with several shards stores it as the shard's marker.
#[derive(Serialize, Deserialize)]
pub struct ShardRecord {
    job: String,
    #[serde(flatten)]
    pub tally: Tally,
    /// Version 1 did not list a shard's files.
    files: Option<Stamps>,
    /// Only incremental runs need these, and every one of those has them.
    #[serde(default)]
    pub chunks: Tallies,
}

fn marker(shard: u32, shards: u32) -> String {
    format!("{SHARDS}/{shard}-of-{shards}.json")
}

impl Output<'_> {
    /// Records that a shard is finished.
    pub fn record_shard(&self, shard: u32, shards: u32, tally: Tally, chunks: Chunks) -> Result<ShardRecord> {
        let (files, chunks) = chunks.finish();
        if tally.rows > 0 {
            self.claim.hold()?;
        }
        let record = ShardRecord { job: self.job.clone(), tally, files: Some(files), chunks };
        if shards > 1 {
            self.store.write(&marker(shard, shards), serde_json::to_vec(&record)?.into())?;
        }
        Ok(record)
    }

    /// Returns a shard's record, if it has finished. A damaged marker gives a record that must be checked.
    pub fn shard_record(&self, shard: u32, shards: u32) -> Result<Option<ShardRecord>> {
        let Some(entry) = self.store.stat(&marker(shard, shards))? else { return Ok(None) };
        let unknown =
            || ShardRecord { job: String::new(), tally: Tally::default(), files: None, chunks: Tallies::new() };
        let record = serde_json::from_slice(&self.store.read(&entry)?).unwrap_or_else(|_| unknown());
        Ok((record.job == self.job || record.files.is_none()).then_some(record))
    }

    /// Returns the shards whose files are not as they recorded them. If there is none, a file that looks like a result
    /// and is no shard's is an error.
    pub fn disturbed_shards(&self, records: &[ShardRecord]) -> Result<Vec<u32>> {
        let results =
            self.store.list()?.into_iter().filter(|it| it.name.starts_with(PART) || it.name.starts_with(REJECTED));
        let mut present: Stamps = results.map(|file| (file.name.clone(), stamp(&file))).collect();
        let mut is_intact =
            |files: &Stamps| files.iter().all(|(name, stamp)| present.remove(name).as_ref() == Some(stamp));
        let disturbed = (0..).zip(records).filter(|(_, record)| !record.files.as_ref().is_some_and(&mut is_intact));
        let disturbed: Vec<_> = disturbed.map(|(shard, _)| shard).collect();
        if let Some(stray) = present.keys().next().filter(|_| disturbed.is_empty()) {
            self.claim.hold()?;
            self.store.remove(SUCCESS)?;
            bail!(
                "{} files, such as {}, look like results but are not this job's; remove them, and run the same command",
                present.len(),
                self.store.describe(stray)
            );
        }
        Ok(disturbed)
    }
}
