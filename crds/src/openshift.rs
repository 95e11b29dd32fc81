//! The IDs that OpenShift allots to each namespace, outside which `restricted-v2` refuses a pod.

use std::ops::RangeInclusive;

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

const USERS: &str = "openshift.io/sa.scc.uid-range";
const GROUPS: &str = "openshift.io/sa.scc.supplemental-groups";

/// Returns the users that the namespace's pods may run as, or `None` on other clusters.
pub fn users(namespace: &Namespace) -> Option<RangeInclusive<i64>> {
    first_block(namespace.annotations().get(USERS)?)
}

/// Returns the one `fsGroup` that the namespace's pods may have, or `None` on other clusters.
pub fn fs_group(namespace: &Namespace) -> Option<i64> {
    let annotations = namespace.annotations();
    Some(*first_block(annotations.get(GROUPS).or(annotations.get(USERS))?)?.start())
}

/// Parses the first of a list of blocks, each of which is `start/size` or `start-end`.
fn first_block(blocks: &str) -> Option<RangeInclusive<i64>> {
    let block = blocks.split(',').next()?;
    let (start, rest) = block.split_once(['/', '-'])?;
    let start = i64::from(start.parse::<u32>().ok()?);
    let rest = i64::from(rest.parse::<u32>().ok()?);
    Some(start..=if block.contains('/') { start + rest - 1 } else { rest })
}
