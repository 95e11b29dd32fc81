//! What the journal keeps of one borrower.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    /// The pod's cgroup.
    pub group: PathBuf,
    /// By file, the quotas and weights to put back when it may run again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub originals: BTreeMap<PathBuf, String>,
    /// True once it has been put in a state that is safe without an agent.
    #[serde(default)]
    pub is_left: bool,
}

/// By pod UID.
pub(super) type Entries = BTreeMap<String, Entry>;
