//! Keeps borrowers' memory and processes from harming training. None of this is undone when the agent goes,
//! since an uncapped borrower could starve training of either.

use std::path::Path;

use super::{
    Cgroups,
    cgroups::{Knob, PodGroup},
    edits::set_for_good,
};
use crate::{Result, error::read_text};

/// The kernel rounds down to pages, and the cap must read back as it was written.
const LARGEST_PAGE: u64 = 64 << 10;
/// Bounds the work that a borrower can cause by forking. Children inherit the score anyway.
const MOST_PROCESSES: usize = 256;

/// What is available, and the total.
pub(super) fn memory_of_node(procfs: &Path) -> Option<(u64, u64)> {
    let text = read_text(&procfs.join("meminfo")).ok()?;
    let kibibytes = |key| text.split_once(key)?.1.split_whitespace().next()?.parse().ok();
    kibibytes("MemAvailable:").zip(kibibytes("MemTotal:"))
}

pub(super) fn cap_memory(cgroups: &Cgroups, pod: &PodGroup, bytes: u64) -> Result<()> {
    set_for_good(&cgroups.path(&pod.path, Knob::MEMORY_MAX), &bytes.next_multiple_of(LARGEST_PAGE).to_string())
}

/// A lower limit of the kubelet's stays.
pub(super) fn cap_threads(cgroups: &Cgroups, pod: &PodGroup, most: u32) -> Result<()> {
    let path = cgroups.path(&pod.path, Knob::PIDS_MAX);
    let own = read_text(&path).ok().and_then(|text| text.parse().ok());
    set_for_good(&path, &most.min(own.unwrap_or(most)).to_string())
}

/// Gives a pod the score that the kubelet gives BestEffort ones, so that the kernel kills it first.
pub(super) fn make_first_victim(cgroups: &Cgroups, procfs: &Path, pod: &PodGroup) {
    let lists = pod.leaves().filter_map(|leaf| read_text(&cgroups.path(leaf, Knob::PROCESSES)).ok());
    for list in lists {
        for pid in list.lines().take(MOST_PROCESSES) {
            if let Err(error) = set_for_good(&procfs.join(pid).join("oom_score_adj"), "1000") {
                tracing::debug!(%error, "cannot raise a borrower's OOM score");
            }
        }
    }
}
