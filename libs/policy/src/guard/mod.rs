//! Holds a job's slowdown to its budget. Cpusets do not isolate caches or memory bandwidth, so the
//! guard measures: now and then it pauses offline work, and compares progress with and without.
//!
//! Each node's [`Sampler`] turns those pauses into trials. The operator pools them, and moves the
//! job's [`Regime`] on. Times here are since the Unix epoch, which a job's nodes agree on.

mod evidence;
mod regime;
mod sampler;
mod schedule;

pub use evidence::{Estimate, Observations, Trial, student_t};
pub use regime::{Level, Phase, Regime};
pub use sampler::{Offline, Reading, Sampler};
pub use schedule::Schedule;

/// How many trials are kept, and the most that are spent on one question.
const TRIALS_KEPT: usize = 64;
