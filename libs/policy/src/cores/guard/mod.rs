//! Holds a job's slowdown to its budget. Cpusets do not isolate caches or memory bandwidth, so the guard
//! measures. Time is cut into windows, offline work runs in a share of them, and progress is compared between
//! each window and the next.
//!
//! On each node a [`Sampler`] picks a progress [`Signal`] and records [`Window`]s. The operator adds those of
//! all the job's nodes to its [`Evidence`], from which its [`Regime`] follows. Times here are since the Unix
//! epoch, which a job's nodes agree on.

mod dose;
mod evidence;
mod regime;
mod sampler;
mod signal;
mod window;

pub use dose::{Dose, Reach};
pub use evidence::{Estimate, Evidence, TERMS};
pub use regime::{Level, OnlineLimit, Phase, Regime, Restraint, cautious_cores};
pub use sampler::{Borrowing, Sampler, rate};
pub use signal::{Reading, Signal};
pub use window::{Load, Observations, Window};
