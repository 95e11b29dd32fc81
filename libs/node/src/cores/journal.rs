//! The borrowers that have been confined, kept on disk so that whoever outlives the agent can stop them.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    cgroups::{Cgroups, Knob, read},
    entry::{Entries, Entry},
    upgrade,
};
use crate::{Result, stored};

const VERSION: u32 = 2;

pub(super) struct Journal {
    path: PathBuf,
    pub entries: Entries,
    /// The file holds these entries, if its content is known.
    saved: Option<Entries>,
}

impl Journal {
    pub fn open(cgroups: &Cgroups, state_folder: &Path) -> Result<Self> {
        let path = state_folder.join("journal.json");
        let contents = stored::read_up_to(&path, VERSION).and_then(|envelope| match envelope {
            None => Ok(Contents::Current(Entries::new())),
            Some(envelope) if envelope.version == 1 => stored::decode(&path, envelope.data).map(Contents::First),
            Some(envelope) => stored::decode(&path, envelope.data).map(Contents::Current),
        });
        let (entries, saved) = match contents {
            Ok(Contents::Current(entries)) => (entries.clone(), Some(entries)),
            Ok(Contents::First(edits)) => (upgrade::migrate(cgroups, edits, &planned_borrowers(state_folder))?, None),
            Err(error) => {
                tracing::error!(%error, "the journal is damaged; looking for borrowers in the plan and the cgroups");
                (suspects(cgroups, &planned_borrowers(state_folder)), None)
            }
        };
        Ok(Self { path, entries, saved })
    }

    /// Writes the entries if they have changed. With none left it removes the file, which works on a full disk.
    pub fn save(&mut self) -> Result<()> {
        if self.saved.as_ref() != Some(&self.entries) {
            match self.entries.is_empty() {
                true => stored::remove(&self.path),
                false => stored::write_version(&self.path, VERSION, &self.entries)?,
            }
            self.saved = Some(self.entries.clone());
        }
        Ok(())
    }
}

enum Contents {
    First(upgrade::Edits),
    Current(Entries),
}

/// Returns the UIDs of the borrowers in the last plan that the agent stored.
fn planned_borrowers(state_folder: &Path) -> HashSet<String> {
    let plan: Value = stored::read(&state_folder.join("plan.json")).ok().flatten().unwrap_or_default();
    let borrowers = plan["spec"]["cores"]["borrowers"].as_array().into_iter().flatten();
    borrowers.filter_map(|borrower| borrower["pod"]["uid"].as_str()).map(Into::into).collect()
}

/// Finds the borrowers without a journal. One that has left the plan is recognised by its throttled
/// quota, which no CPU limit gives.
fn suspects(cgroups: &Cgroups, planned: &HashSet<String>) -> Entries {
    let is_throttled = |group: &PathBuf| {
        let throttled =
            |it: &&PathBuf| read(&cgroups.path(it, Knob::QUOTA)).is_ok_and(|it| it == cgroups.stops().throttled);
        cgroups.pod_group(group).is_some_and(|pod| cgroups.outermost(&pod).iter().any(throttled))
    };
    let pods = cgroups.pods().into_iter().filter(|(uid, group)| planned.contains(uid) || is_throttled(group));
    pods.map(|(uid, group)| (uid, Entry { group, ..Entry::default() })).collect()
}
