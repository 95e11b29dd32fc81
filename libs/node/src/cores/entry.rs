//! What the journal keeps of one borrower.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    /// The pod's cgroup is at this path.
    pub group: PathBuf,
    /// These quotas and weights, keyed by file, are restored when the borrower may run again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub originals: BTreeMap<PathBuf, String>,
    /// The flag is set once the borrower has been put in a state that is safe without an agent.
    #[serde(default)]
    pub is_left: bool,
}

/// Maps each borrower's pod UID to its entry.
pub(super) type Entries = BTreeMap<String, Entry>;
