//! `--plan`: what is done once for a job that has many shards, without loading the model.

use anyhow::Result;
use gleaner_telemetry::reports::BatchPlan;

use super::{Options, input::Input, manifest::Listing, output, pipeline};
use crate::storage::Store;

/// Checks the input and the output, and fixes which files the job covers and which commit it runs.
pub fn plan(options: &Options, input: &Input, destination: &Store) -> Result<BatchPlan> {
    let chunks = count_chunks(options, input)?;
    output::keep_listing(destination, Listing::new(options, &input.files, input.fingerprint()?, hub_commit(options)))?;
    println!("{} files, in about {chunks} parts", input.files.len());
    Ok(BatchPlan { chunks })
}

/// Checks the first chunk's columns, and estimates from its size how many chunks there are.
pub fn count_chunks(options: &Options, input: &Input) -> Result<u64> {
    let first = pipeline::next_chunk(&mut input.rows(0)?, options)?;
    input.check_columns(0, &first)?;
    let total: u64 = (0..input.tables()).map(|table| input.table_bytes(table)).sum();
    Ok(total.div_ceil(input.consumed().max(1)).max(input.tables() as u64))
}

pub fn hub_commit(options: &Options) -> Option<String> {
    let commit = options.model.model.starts_with("hf://").then(|| options.model.commit())?;
    // Workers may still load the model from a cache, and the manifest keeps two commits from writing together.
    commit.inspect_err(|error| tracing::warn!("{error:#}")).ok()
}
