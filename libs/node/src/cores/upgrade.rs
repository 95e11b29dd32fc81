//! Migrates version 1 of the journal, which listed each edited file, including trainers' narrowed cpusets.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    cgroups::{Cgroups, pod_uid, read, set},
    entry::{Entries, Entry},
};
use crate::Result;

#[derive(Deserialize)]
pub(super) struct Edit {
    original: String,
    ours: Vec<String>,
    /// Setting `cpu.idle` replaced the weight in this file, which had this value.
    #[serde(default)]
    weight: Option<(PathBuf, String)>,
}

/// Maps each edited file to its edit.
pub(super) type Edits = BTreeMap<PathBuf, Edit>;

/// Carries the borrowers over as they are, and undoes every other edit.
pub(super) fn migrate(cgroups: &Cgroups, edits: Edits, borrowers: &HashSet<String>) -> Result<Entries> {
    let groups = cgroups.pods();
    let mut entries = Entries::new();
    for (file, edit) in edits {
        let uid = file.iter().find_map(|name| pod_uid(name.to_str()?)).filter(|uid| borrowers.contains(uid));
        let Some((uid, group)) = uid.and_then(|uid| groups.get_key_value(&uid)) else {
            undo(cgroups.root(), &file, &edit)?;
            continue;
        };
        let entry = entries.entry(uid.clone()).or_insert_with(|| Entry { group: group.clone(), ..Entry::default() });
        entry.originals.extend(edit.weight);
        if edit.ours.iter().any(|value| value == cgroups.stops().throttled) {
            entry.originals.insert(file, edit.original);
        }
    }
    Ok(entries)
}

/// Restores a file's original value, unless another program has written to it since.
fn undo(root: &Path, file: &Path, edit: &Edit) -> Result<()> {
    let path = root.join(file);
    if read(&path).is_ok_and(|current| edit.ours.contains(&current)) {
        // The kernel will not empty a cpuset that has processes. Every CPU means the same.
        let original =
            if edit.original.is_empty() { read(&root.join("cpuset.cpus.effective"))? } else { edit.original.clone() };
        set(&path, &original)?;
        edit.weight.iter().try_for_each(|(file, weight)| set(&root.join(file), weight).map(drop))?;
    }
    Ok(())
}
