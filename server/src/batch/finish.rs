//! Decides whether the output is whole. The worker that finds every shard finished compares the folder with what the
//! shards wrote, and goes again over any whose files have changed or gone.

use anyhow::{Result, ensure};
use tokio::sync::watch;

use super::{output::ShardRecord, pipeline::Pipeline};

const MAX_REPAIRS: usize = 3;

/// Returns every shard's record, or `None` if a shard has yet to finish. `own` describes `own_shard`.
pub fn all_records(pipeline: &Pipeline, own_shard: u32, own: ShardRecord) -> Result<Option<Vec<ShardRecord>>> {
    let Pipeline { options, output, .. } = pipeline;
    let mut records = Vec::new();
    // The last shards start last, so they are the likeliest to be missing.
    for shard in (0..options.shards).rev().filter(|shard| *shard != own_shard) {
        let Some(record) = output.shard_record(shard, options.shards)? else { return Ok(None) };
        records.push(record);
    }
    records.reverse();
    records.insert(own_shard as usize, own);

    for repairs in 0.. {
        let disturbed = output.disturbed_shards(&records)?;
        if disturbed.is_empty() {
            break;
        }
        ensure!(repairs < MAX_REPAIRS, "something else keeps changing the files in {}", output.store);
        for shard in disturbed {
            tracing::info!("checking shard {shard}, whose files are not as it left them");
            // These rows have been reported already.
            records[shard as usize] = pipeline.run(shard, watch::Sender::default())?;
        }
    }
    Ok(Some(records))
}
