//! The decisions that Gleaner's programs share, as pure functions and small state machines.
//!
//! Nothing here does I/O, and only the solver's time limit reads a clock. Time comes in as a
//! [`Duration`](std::time::Duration) since any fixed moment, so the cluster, the tests and the benchmarks all run the
//! same code.

pub mod clocks;
pub mod cores;
pub mod fleet;
pub mod signal;
