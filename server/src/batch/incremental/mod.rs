//! `--incremental`: processes only new and changed files, and publishes all the results at once.
//!
//! A bucket can change only one object at a time. So each run is an ordinary job in a folder of its own, and ends by
//! creating a snapshot: one file that lists its results, and those of earlier runs that still hold.
//!
//! Run N starts from snapshot N - 1. Only one plan and one snapshot can be created under each number, so a worker that
//! wakes late can undo nothing.

mod plan;
mod runs;
mod snapshot;
mod sources;
mod types;

use anyhow::{Context, Result, bail, ensure};
use gleaner_telemetry::{Component, reports::ShardProgress};
use tokio::sync::watch;

pub use self::plan::{Plan, plan};
use self::snapshot::{Origin, Snapshot};
use super::{
    Options,
    input::Input,
    manifest::Manifest,
    output::{MANIFEST, Tallies, Tally, chunk_of},
    worker,
};
use crate::storage::{Entry, Store};

/// Fails if the folder holds the other kind of output, beside which a reader could not tell what counts.
pub fn check_layout(options: &Options, output: &Store) -> Result<()> {
    let (is_other_kind, kind) = match options.incremental {
        true => (output.stat(MANIFEST)?.is_some(), "without"),
        false => (Plan::read(output, 1)?.is_some() || Snapshot::latest(output)?.0 > 0, "with"),
    };
    ensure!(!is_other_kind, "{output} was made {kind} --incremental; empty it, or choose another --output");
    Ok(())
}

/// Does this worker's share of the planned run, and publishes the run if that completes it.
pub fn work(
    options: &Options,
    source: Store,
    output: Store,
    component: &Component,
    reports: &watch::Sender<ShardProgress>,
) -> Result<ShardProgress> {
    if options.shards == 1 && options.run.is_none() {
        plan(options, &Input::list(source.clone(), &output, None, options)?, &output)?;
    }
    let (number, latest) = Snapshot::latest(&output)?;
    let Some(plan) = Plan::read(&output, number + 1)? else {
        // Another worker has published the run, or this one did before it was killed.
        ensure!(number > 0 && latest.run == number, "no run has been planned in {output}; start with --plan");
        check_input(options, &output, &latest.origin)?;
        let input = Input::list(source, &output, None, options)?;
        check_settings(options, &input, &latest.origin)?;
        check_nothing_is_left(options, &input, &output, &latest)?;
        println!("run {number} has been published, and --plan starts the next");
        return Ok(last_report(&latest));
    };
    drop(latest);
    check_input(options, &output, &plan.origin)?;
    let mut tallies = Tallies::new();
    if plan.pending.is_empty() {
        check_settings(options, &Input::list(source, &output, None, options)?, &plan.origin)?;
    } else {
        let (report, whole) = worker::work(options, source, output.clone(), Some(&plan), component, reports)?;
        let Some(whole) = whole else { return Ok(report) };
        tallies = whole;
    }
    options.run.iter().try_for_each(|id| runs::join(&output, plan.run, id))?;
    let published = publish(options, &output, plan, &tallies)?;
    let Tally { rows, rejected } = published.tally;
    println!("snapshot {} of {output} has {} rows, {rejected} rejected", published.run, rows - rejected);
    // The results stand, and the next run removes what is left.
    runs::collect_garbage(&output, &published).unwrap_or_else(|error| tracing::warn!("{error:#}"));
    Ok(last_report(&published))
}

/// Fails if another job has planned or published the run, since this one must not report that run as its own.
fn check_input(options: &Options, output: &Store, Origin { input, .. }: &Origin) -> Result<()> {
    let is_same = input.trim_end_matches('/') == options.input.trim_end_matches('/');
    ensure!(is_same, "another job, over {input}, has taken {output}; if the input has moved, start with --plan");
    Ok(())
}

/// Does the same for the model and the settings, where this worker has no rows on which it would find out.
fn check_settings(options: &Options, input: &Input, origin: &Origin) -> Result<()> {
    let model_sha256 = plan::model_sha256(options, origin.commit.as_deref())?;
    let settings = Manifest::new(options, input.format, model_sha256, String::new()).settings_digest();
    ensure!(settings == origin.settings, "{} holds the results of another model or other settings", options.output);
    Ok(())
}

/// Fails if this worker was started for a next run that nobody has planned, since its success would hide that the
/// results are stale. Only a worker whose ID took part in the published run may leave later changes to the next.
fn check_nothing_is_left(options: &Options, input: &Input, output: &Store, published: &Snapshot) -> Result<()> {
    if let Some(id) = &options.run
        && runs::has_joined(output, published.run, id)?
    {
        return Ok(());
    }
    ensure!(
        sources::are_current(&published.sources, &sources::describe(input)?),
        "{} has changed since run {} was planned, and no later run has been planned in {output}; start with --plan",
        options.input,
        published.run
    );
    Ok(())
}

fn publish(options: &Options, output: &Store, plan: Plan, tallies: &Tallies) -> Result<Snapshot> {
    let Plan { run, origin, kept, mut pending, .. } = plan;
    let stored = runs::files(output)?;
    if let Some(path) = kept.iter().flat_map(|it| it.results.keys()).find(|path| !stored.contains_key(*path)) {
        bail!("{} was removed while the job ran; run the same command", output.describe(path));
    }
    let folder = format!("{}/", runs::path(run));
    for (path, file) in &stored {
        let key = path.strip_prefix(&folder).and_then(chunk_of).map(|chunk| sources::key_of(&pending, chunk));
        if let Some(source) = key.and_then(|key| pending.get_mut(key)) {
            source.results.insert(path.clone(), file.size);
        }
    }
    for (chunk, tally) in tallies {
        let source = pending.get_mut(sources::key_of(&pending, chunk)).context("a chunk is not in the plan")?;
        source.tally = [source.tally, *tally].into_iter().sum();
    }
    let processed = tallies.values().copied().sum();
    let snapshot = Snapshot::new(run, origin, processed, kept.into_iter().chain(pending.into_values()).collect());
    ensure!(snapshot.tally.rows > 0, "{} has no rows", options.input);
    let count = |has_file: fn(&Tally) -> bool| tallies.values().filter(|tally| has_file(tally)).count();
    let written = count(|it| it.rows > it.rejected) + count(|it| it.rejected > 0);
    let listed = snapshot.results().filter(|path| path.starts_with(&folder)).count();
    ensure!(listed == written, "something else keeps changing the files in {output}");
    snapshot.offer(output, run)?;
    let (number, latest) = Snapshot::latest(output)?;
    ensure!((number, latest.run) == (run, run), "another job has taken {output}, so this run was not published");
    Ok(latest)
}

fn last_report(published: &Snapshot) -> ShardProgress {
    let Tally { rows, rejected } = published.processed;
    let reused = (published.tally.rows - published.tally.rejected) - (rows - rejected);
    ShardProgress { rows, rejected, reused: Some(reused), is_whole: true, ..ShardProgress::default() }
}

/// Returns the files of the latest snapshot, with names for one flat folder, or `None` if no run has been published.
pub fn results(output: &Store) -> Result<Option<Vec<(String, Entry)>>> {
    let (_, latest) = Snapshot::latest(output)?;
    (latest.run > 0).then(|| latest.flattened(output, &runs::files(output)?)).transpose()
}
