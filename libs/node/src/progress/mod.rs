//! Reads totals that grow with a training job's work, with no change to the job.
//!
//! No text of a pod's log leaves this module, and only an unfinished line is kept between readings.

mod cri;
mod follower;
mod formats;
mod series;
mod steps;
mod tail;
mod traffic;

pub use follower::LogFollower;
pub use traffic::{network_bytes, rdma_bytes};
