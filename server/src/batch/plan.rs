//! `--plan`: what is done once for a job that has many shards, without loading the model.

use anyhow::Result;
use gleaner_telemetry::reports::BatchPlan;

use super::{Options, input::Input, manifest::Listing, output, pipeline};
use crate::storage::Store;

/// Checks the input and the output, and fixes which files the job covers and which commit it runs.
pub fn plan(options: &Options, input: &Input, destination: &Store) -> Result<BatchPlan> {
    let first = pipeline::next_chunk(&mut input.rows(0)?, options)?;
    input.check_columns(0, &first)?;
    let total: u64 = (0..input.tables()).map(|table| input.table_bytes(table)).sum();
    let chunks = total.div_ceil(input.consumed().max(1)).max(input.tables() as u64);
    let commit = options.model.model.starts_with("hf://").then(|| options.model.commit());
    // Workers may still load the model from a cache, and the manifest keeps two commits from writing together.
    let commit = commit.and_then(|commit| commit.inspect_err(|error| tracing::warn!("{error:#}")).ok());
    output::keep_listing(destination, Listing::new(options, &input.files, input.fingerprint()?, commit))?;
    println!("{} files, in about {chunks} parts", input.files.len());
    Ok(BatchPlan { chunks })
}
