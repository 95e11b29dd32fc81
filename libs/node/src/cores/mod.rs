//! Measures training, and confines borrowers to the cores that it leaves. Nothing of training's is written.

mod borrowers;
mod caps;
mod cgroups;
mod confinement;
mod container;
mod counters;
mod engine;
mod entry;
mod guards;
mod host;
mod journal;
mod memory;
mod meter;
mod obstacle;
mod plan;
mod threads;
mod topology;
mod upgrade;

pub use cgroups::Cgroups;
pub use confinement::Confinement;
pub use engine::{Engine, PERIOD, Settings};
pub use host::Host;
pub use obstacle::Obstacle;
pub use plan::{BorrowerPlan, BorrowerReport, JobPlan, Plan, Progress, Rank, Reclaim, Report, TrainerPlan};
pub use topology::{read_isolated, read_topology};
