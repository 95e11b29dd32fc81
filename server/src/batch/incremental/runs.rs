//! The runs' folders: what is taken over from a run that was given up, and what is removed.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::{plan::Plan, snapshot::Snapshot, sources};
use crate::{
    batch::output::{MANIFEST, SHARDS, chunk_of},
    storage::{Entry, Store},
};

const RUNS: &str = "_runs";

pub fn path(run: u64) -> String {
    format!("{RUNS}/{run:010}")
}

fn run_of(path: &str) -> Option<u64> {
    path.split('/').nth(1)?.parse().ok()
}

/// Returns the folder in which the workers that share a `--run` ID keep their tickets for a run.
fn tickets(output: &Store, run: u64, id: &str) -> Result<Store> {
    output.folder(&format!("{}/{SHARDS}/{id}", path(run)))
}

/// Records that workers with this ID took part in a run. One with a single shard, or with nothing to process, has no
/// tickets to show it.
pub fn join(output: &Store, run: u64, id: &str) -> Result<()> {
    tickets(output, run, id)?.create("joined", Default::default())
}

pub fn has_joined(output: &Store, run: u64, id: &str) -> Result<bool> {
    Ok(!tickets(output, run, id)?.list()?.is_empty())
}

/// Returns every run's files, by their paths from the output folder.
pub fn files(output: &Store) -> Result<HashMap<String, Entry>> {
    let files = output.folder(RUNS)?.list()?.into_iter().map(|it| Entry { name: format!("{RUNS}/{}", it.name), ..it });
    Ok(files.map(|file| (file.name.clone(), file)).collect())
}

/// Takes over the parts that runs since `last_published` made for the plan's files, and then removes those runs.
/// Workers check each part that they find, as after any restart.
pub fn salvage(output: &Store, plan: &Plan, last_published: u64) -> Result<()> {
    let folder = plan.folder(output)?;
    let by_first_name: HashMap<_, _> = plan.pending.iter().map(|it| (it.1.first_name(), it)).collect();
    for run in last_published + 1..plan.run {
        let old_folder = output.folder(&path(run))?;
        let files = old_folder.list()?;
        if let Some(old) = Plan::read(output, run)?.filter(|old| old.makes_same_parts(plan)) {
            // Workers refuse a folder that has parts and no manifest.
            folder.create(MANIFEST, serde_json::to_vec_pretty(&plan.manifest)?.into())?;
            let new_name = |name: &str| {
                let old_key = sources::key_of(&old.pending, chunk_of(name)?);
                let old_source = old.pending.get(old_key)?;
                let (key, source) = by_first_name.get(old_source.first_name())?;
                source.has_same_files(old_source).then(|| name.replacen(old_key, key, 1))
            };
            for (file, name) in files.iter().filter_map(|file| Some((file, new_name(&file.name)?))) {
                folder.create(&name, old_folder.read(file)?.into())?;
                old_folder.remove(&file.name)?;
            }
        }
        remove_whole(&old_folder)?;
    }
    Ok(())
}

/// Removes what earlier runs made and neither `latest` nor the snapshot before it lists. That one is kept for readers
/// who have begun on it. No later snapshot can list these files, so this is safe however late it happens.
pub fn collect_garbage(output: &Store, latest: &Snapshot) -> Result<()> {
    let Some(previous) = Snapshot::read(output, latest.run - 1)? else { return Ok(()) };
    Snapshot::remove_before(output, latest.run - 1)?;
    let live: HashSet<_> = latest.results().chain(previous.results()).collect();
    let live_runs: HashSet<_> = live.iter().filter_map(|path| run_of(path)).collect();
    let mut dead_runs = BTreeSet::new();
    for file in files(output)?.into_keys() {
        match run_of(&file).filter(|run| *run < latest.run) {
            Some(run) if !live_runs.contains(&run) => _ = dead_runs.insert(run),
            // A worker that wakes from a freeze and finds no manifest removes the part that it was writing.
            Some(_) if !live.contains(file.as_str()) && !file.ends_with(MANIFEST) => output.remove(&file)?,
            _ => {}
        }
    }
    dead_runs.into_iter().try_for_each(|run| remove_whole(&output.folder(&path(run))?))
}

fn remove_whole(folder: &Store) -> Result<()> {
    folder.list()?.iter().try_for_each(|file| folder.remove(&file.name))?;
    // A worker that has yet to notice may still write there, and a later run removes that.
    folder.local_path("").into_iter().for_each(|path| _ = std::fs::remove_dir_all(path));
    Ok(())
}
