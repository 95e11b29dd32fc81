//! One worker's share of a job, from opening the input to `_SUCCESS`.

use anyhow::{Result, ensure};
use gleaner_telemetry::{Component, reports::ShardProgress};
use tokio::sync::watch;

use super::{
    Options, finish,
    incremental::Plan,
    input::Input,
    manifest::Manifest,
    output::{self, Output, ShardRecord, Tallies, Tally},
    pipeline::Pipeline,
    tickets::{Ticket, Tickets},
};
use crate::{engine::Engine, storage::Store};

/// Does this worker's shards. Returns its last report and, if it found the job whole, every chunk's tally.
/// With the plan of an incremental run, the job is that run.
pub fn work(
    options: &Options,
    source: Store,
    destination: Store,
    plan: Option<&Plan>,
    component: &Component,
    reports: &watch::Sender<ShardProgress>,
) -> Result<(ShardProgress, Option<Tallies>)> {
    let folder = plan.map_or(Ok(destination.clone()), |plan| plan.folder(&destination))?;
    let open = |run: &String| Tickets::open(&folder, run, options.shard, options.shards);
    let mut tickets = options.run.as_ref().filter(|_| options.shards > 1).map(open).transpose()?;
    let own = Ticket { shard: options.shard, is_inherited: false };
    reports.send_modify(|report| report.finished_shards = Some(0));
    let Some(first) = tickets.as_mut().map_or(Ok(Some(own)), Tickets::next)? else {
        println!("other workers have taken every shard");
        return Ok((*reports.borrow(), None));
    };

    let stored = plan.map_or_else(|| output::listing(&folder), |_| Ok(None))?;
    let listing = plan.map(|plan| &plan.listing).or(stored.as_ref());
    let mut input = Input::list(source, &destination, listing, options)?;
    plan.iter().try_for_each(|plan| plan.widen(&mut input))?;
    let fingerprint = input.fingerprint()?;
    listing.iter().try_for_each(|listing| listing.check_fingerprint(&fingerprint, &options.input))?;
    let commit = listing.and_then(|listing| listing.commit_of(&options.model.model));
    let engine = Engine::start(&options.model.at(commit), None, options.overrides, component)?;
    let manifest = Manifest::new(options, input.format, engine.model.fingerprint()?, fingerprint.clone());
    plan.iter().try_for_each(|plan| plan.check(&manifest))?;
    let output = Output::open(folder, manifest, listing, &input)?;
    component.set_ready(true);

    let counter =
        component.counter("gleaner_server_batch_rows_total", "Rows that this run has worked on.", &["outcome"]);
    let pipeline = Pipeline { options, engine: &engine, input: &input, output: &output, counter };
    let mut last = (first.shard, run_shard(&pipeline, first, reports)?);
    while let Some(ticket) = tickets.as_mut().map_or(Ok(None), Tickets::next)? {
        last = (ticket.shard, run_shard(&pipeline, ticket, reports)?);
    }
    let records = finish::all_records(&pipeline, last.0, last.1)?;
    let whole = records.as_ref().map(|records| records.iter().map(|record| record.tally).sum());
    let own = *reports.borrow();
    let Tally { rows, rejected } = whole.unwrap_or(Tally { rows: own.rows, rejected: own.rejected });
    let reasons = output.store.describe(&format!("{}*.jsonl", output::REJECTED));
    let rejections = format!("{rejected} of {rows} rows were rejected; the reasons are in {reasons}");
    if whole.is_some() {
        input.check_fingerprint(&fingerprint)?;
        ensure!(rows > 0 || plan.is_some(), "{} has no rows", options.input);
        let limit = options.max_rejected;
        ensure!(rejected as f64 <= rows as f64 * limit / 100.0, "{rejections}. That is over --max-rejected {limit}%");
        output.mark_success(Tally { rows, rejected })?;
    }
    if rejected > 0 {
        tracing::warn!("{rejections}");
    }
    let scope =
        if whole.is_some() { String::new() } else { format!(" by shard {} of {}", options.shard, options.shards) };
    println!("{} rows written to {}{scope}, {rejected} rejected", rows - rejected, options.output);
    let tallies = records.map(|records| records.into_iter().flat_map(|record| record.chunks).collect());
    Ok((ShardProgress { rows, rejected, rows_per_second: 0.0, is_whole: whole.is_some(), ..own }, tallies))
}

/// Finishes a shard, and adds it to the worker's report.
fn run_shard(pipeline: &Pipeline, ticket: Ticket, reports: &watch::Sender<ShardProgress>) -> Result<ShardRecord> {
    let before = *reports.borrow();
    let stored = ticket.is_inherited.then(|| pipeline.output.shard_record(ticket.shard, pipeline.options.shards));
    let record = match stored.transpose()?.flatten() {
        Some(record) => record,
        None => pipeline.run(ticket.shard, reports.clone())?,
    };
    reports.send_modify(|report| {
        report.rows = before.rows + record.tally.rows;
        report.rejected = before.rejected + record.tally.rejected;
        report.finished_shards = before.finished_shards.map(|count| count + 1);
        report.share = 0.0;
    });
    Ok(record)
}
