//! Every decision that Gleaner makes, as pure functions and small state machines.
//!
//! Nothing here does I/O or reads a clock. Time comes in as a [`Duration`](std::time::Duration)
//! since any fixed moment, so the cluster, the tests and the benchmarks all run the same code.

pub mod admission;
pub mod backoff;
pub mod balance;
pub mod clocks;
pub mod contention;
pub mod cpuset;
pub mod demand;
pub mod energy;
pub mod guard;
pub mod leadership;
pub mod memory;
pub mod offer;
pub mod partition;
pub mod peak;
pub mod placement;
pub mod profile;
pub mod replicas;
pub mod reporting;
pub mod resources;
pub mod scaling;
pub mod serving;
pub mod shards;
pub mod sizing;
pub mod steady;
pub mod topology;
pub mod wall_clock;
