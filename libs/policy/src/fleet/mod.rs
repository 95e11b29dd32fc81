//! Decisions about a cluster: how many replicas there are, where they run, and which nodes are on.

pub mod admission;
pub mod balance;
#[cfg(feature = "solver")]
pub mod energy;
pub mod eviction;
pub mod lateness;
pub mod margins;
pub mod placement;
pub mod power;
pub mod power_eligibility;
pub mod rollout;
pub mod routing;
pub mod scaling;
pub mod shards;
pub mod sizing;
