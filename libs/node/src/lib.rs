//! A node's hardware, and the loops that drive it. Nothing here knows of the Kubernetes API.
//!
//! Every borrower and every clock lock is journaled first, so that another process can stop the one and
//! reset the other.

pub mod cores;
mod error;
pub mod gpus;
mod journal;
pub mod lease;
pub mod progress;
pub mod stored;

pub use error::{Error, Result};
pub use journal::has_changes;
