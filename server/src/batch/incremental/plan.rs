//! What a run is to keep of the last snapshot, and what it is to process.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use gleaner_telemetry::reports::BatchPlan;
use serde::{Deserialize, Serialize};

use super::{
    runs,
    snapshot::{self, Origin, Snapshot, VERSION},
    sources::{self, Pending, Source, SourceFiles},
    types,
};
use crate::{
    batch::{
        Options,
        input::{Input, Partitions},
        manifest::{Format, Listing, Manifest},
        plan::{count_chunks, hub_commit},
    },
    memory,
    model::Model,
    storage::Store,
};

const PLAN: &str = "_plan.json";
const MAX_ATTEMPTS: usize = 4;

/// A plan never changes once it is stored.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    version: u32,
    pub run: u64,
    pub origin: Origin,
    pub manifest: Manifest,
    pub listing: Listing,
    /// These two follow from the whole input, of which workers see only a part.
    format: Format,
    partitions: Partitions,
    pub kept: Vec<Source>,
    pub pending: Pending,
}

impl Plan {
    pub fn read(output: &Store, run: u64) -> Result<Option<Self>> {
        snapshot::read(&output.folder(&runs::path(run))?, PLAN)
    }

    pub fn folder(&self, output: &Store) -> Result<Store> {
        output.folder(&runs::path(self.run))
    }

    /// Returns true if a file's parts come out the same under both plans.
    pub fn makes_same_parts(&self, other: &Self) -> bool {
        self.origin.settings == other.origin.settings && self.manifest.rows_per_part == other.manifest.rows_per_part
    }

    /// Gives the pending files what they would have as a part of the whole input.
    pub fn widen(&self, input: &mut Input) -> Result<()> {
        input.format = self.format;
        input.partitions = self.partitions.clone();
        input.schema = self.origin.schema.as_deref().map(types::decode).transpose()?;
        Ok(())
    }

    pub fn check(&self, manifest: &Manifest) -> Result<()> {
        let why = "another job has taken the output, or the model has changed since; run the same command";
        ensure!(
            manifest.digest() == self.manifest.digest(),
            "the run was planned with another model or other settings: {why}"
        );
        Ok(())
    }
}

/// Plans the next run. An unfinished run goes on if it has the same plan, and is otherwise given up.
pub fn plan(options: &Options, input: &Input, output: &Store) -> Result<BatchPlan> {
    let (mut number, mut base) = Snapshot::latest(output)?;
    // A push to the hub must not cost all the results, nor part them from the vectors that users query with.
    let earlier = Plan::read(output, number + 1)?.map(|unfinished| unfinished.origin);
    let commit_of = |origin: &Origin| origin.commit.clone().filter(|_| origin.model == options.model.model);
    let commit = earlier.iter().chain([&base.origin]).find_map(commit_of).or_else(|| hub_commit(options));
    let model_sha256 = model_sha256(options, commit.as_deref())?;
    let planner = Planner { options, input, output, described: sources::describe(input)?, model_sha256, commit };

    for _ in 0..MAX_ATTEMPTS {
        let (plan, size) = planner.plan(number + 1, &base)?;
        let content = serde_json::to_vec(&plan)?;
        plan.folder(output)?.create(PLAN, content.clone().into())?;
        if Plan::read(output, plan.run)?.map(|stored| serde_json::to_vec(&stored)).transpose()? == Some(content) {
            runs::salvage(output, &plan, base.run)?;
            let count = plan.pending.values().map(|source| source.files.len()).sum::<usize>();
            println!("{count} of {} files are to be processed, in about {} parts", input.files.len(), size.chunks);
            return Ok(size);
        }
        // With its snapshot's number taken, the other run can never publish.
        base.offer(output, plan.run)?;
        (number, base) = Snapshot::latest(output)?;
    }
    bail!("another job keeps planning runs in {output}")
}

pub fn model_sha256(options: &Options, commit: Option<&str>) -> Result<String> {
    let model = options.model.at(commit);
    memory::within_cap(model.memory(), || Model::load(&model, 1))?.0.fingerprint()
}

struct Planner<'a> {
    options: &'a Options,
    input: &'a Input<'a>,
    output: &'a Store,
    described: SourceFiles,
    model_sha256: String,
    commit: Option<String>,
}

impl<'a> Planner<'a> {
    fn plan(&self, run: u64, base: &Snapshot) -> Result<(Plan, BatchPlan)> {
        let Self { options, input, .. } = *self;
        let manifest = |input_sha256| Manifest::new(options, input.format, self.model_sha256.clone(), input_sha256);
        let settings = manifest(String::new()).settings_digest();
        let is_alike = settings == base.origin.settings;
        let mut kept = if is_alike { self.unchanged(base)? } else { Vec::new() };
        let stored = base.origin.schema.as_deref().filter(|_| is_alike);
        let is_parquet = input.format == Format::Parquet;
        let schema = is_parquet.then(|| types::choose(stored, &self.without(&kept), input)).transpose()?;
        if !base.sources.is_empty() && (!is_alike || schema != base.origin.schema) {
            let cause = if is_alike { "the kept columns or their types have" } else { "the model or a setting has" };
            tracing::warn!("every file is processed again, since {cause} changed");
            kept.clear();
        }

        let changed = self.without(&kept);
        let chunks = if changed.files.is_empty() { 0 } else { count_chunks(options, &changed)? };
        let input_sha256 = changed.fingerprint()?;
        let job = manifest(input_sha256.clone());
        let plan = Plan {
            version: VERSION,
            run,
            origin: Origin {
                settings,
                input: options.input.clone(),
                model: job.model(),
                commit: self.commit.clone(),
                schema,
            },
            manifest: job,
            listing: Listing::new(options, &changed.files, input_sha256, self.commit.clone()),
            format: input.format,
            partitions: input.partitions.clone(),
            pending: sources::divide(options, &changed, &self.described)?,
            kept,
        };
        Ok((plan, BatchPlan { chunks }))
    }

    /// Returns the snapshot's sources whose files and results are both as they were.
    fn unchanged(&self, base: &Snapshot) -> Result<Vec<Source>> {
        let stored = runs::files(self.output)?;
        let is_stored = |(path, size): (&String, &u64)| stored.get(path).is_some_and(|file| file.size == *size);
        let intact = base.sources.iter().filter(|source| source.results.iter().all(is_stored));
        Ok(intact.filter_map(|source| source.if_unchanged(&self.described)).collect())
    }

    fn without(&self, kept: &[Source]) -> Input<'a> {
        let names: HashSet<_> = kept.iter().flat_map(|source| &source.files).map(|file| &file.name).collect();
        self.input.only(|file| !names.contains(&file.name))
    }
}
