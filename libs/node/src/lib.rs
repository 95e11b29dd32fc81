//! A node's hardware, and the loops that drive it. Nothing here knows of the Kubernetes API.
//!
//! Every change to a cgroup or a clock is journaled before it is made, so that another process
//! can undo it.

pub mod cores;
mod error;
pub mod gpus;
mod journal;
pub mod lease;
pub mod progress;
pub mod stored;

pub use error::{Error, Result};
pub use journal::has_changes;
