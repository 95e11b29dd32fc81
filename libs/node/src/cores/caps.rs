//! Keeps borrowers' memory and processes from harming training. None of this is ever undone.

use std::path::Path;

use super::cgroups::{Cgroups, Knob, PodGroup, set, write};
use crate::{Result, error::read_text};

/// Caps are rounded up to this size, since the kernel rounds down to pages and a cap must read back as written.
const LARGEST_PAGE: u64 = 64 << 10;
/// This limit bounds the work that a borrower can cause by forking. Children inherit the OOM score anyway.
const MOST_PROCESSES: usize = 256;

pub(super) fn cap_memory(cgroups: &Cgroups, pod: &PodGroup, bytes: u64) -> Result<()> {
    set(&cgroups.path(&pod.path, Knob::MEMORY_MAX), &bytes.next_multiple_of(LARGEST_PAGE).to_string()).map(drop)
}

/// Limits the number of a pod's threads. If the kubelet has set a lower limit, that one stays.
pub(super) fn cap_threads(cgroups: &Cgroups, pod: &PodGroup, most: u32) -> Result<()> {
    let path = cgroups.path(&pod.path, Knob::PIDS_MAX);
    let own = read_text(&path).ok().and_then(|text| text.parse().ok());
    set(&path, &most.min(own.unwrap_or(most)).to_string()).map(drop)
}

/// Gives a pod the OOM score that the kubelet gives BestEffort pods, so that the kernel kills it first.
pub(super) fn make_first_victim(cgroups: &Cgroups, procfs: &Path, pod: &PodGroup) {
    let lists = pod.leaves().filter_map(|leaf| read_text(&cgroups.path(leaf, Knob::PROCESSES)).ok());
    for list in lists {
        for pid in list.lines().take(MOST_PROCESSES) {
            if let Err(error) = set(&procfs.join(pid).join("oom_score_adj"), "1000") {
                tracing::debug!(%error, "cannot raise a borrower's OOM score");
            }
        }
    }
}

/// Kills every process of a borrower. The OOM killer picks the largest of the processes with the highest score, and a
/// BestEffort trainer has that score too, so borrowers must be gone before it has to choose.
pub(super) fn kill(cgroups: &Cgroups, pod: &PodGroup) {
    if let Err(error) = write(&cgroups.path(&pod.path, Knob::KILL), "1") {
        tracing::debug!(%error, "cannot kill a borrower; it is left to its eviction");
    }
}
