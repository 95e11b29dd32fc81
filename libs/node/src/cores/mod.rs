//! Measures training, and confines borrowers to the cores that it leaves.

mod caps;
mod cgroups;
mod counters;
mod edits;
mod enforcement;
mod engine;
mod guards;
mod meter;
mod obstacle;
mod plan;
mod suspects;
mod topology;

pub use cgroups::Cgroups;
pub use edits::Edits;
pub use engine::{Engine, Host, PERIOD, Settings};
pub use obstacle::Obstacle;
pub use plan::{BorrowerPlan, BorrowerReport, JobPlan, Plan, Progress, Report, TrainerPlan};
pub use topology::read_topology;
