//! Lending on one node: what training needs, who gets the rest, and what that may cost.

pub mod contention;
pub mod cpuset;
pub mod demand;
pub mod guard;
pub mod memory;
pub mod offer;
pub mod partition;
pub mod reporting;
pub mod topology;
