//! Drives the lab as a user would, with kubectl and helm, and looks at the node behind its back.
//! Everything here runs inside `e2e/lab/lab exec`.

pub mod chaos;
pub mod client;
pub mod cluster;
pub mod driver;
pub mod guide;
pub mod lender;
pub mod lending;
pub mod node;
pub mod process;
pub mod prometheus;
pub mod ranks;
pub mod stage;
mod wait;

pub use process::repository;
pub use wait::eventually;
