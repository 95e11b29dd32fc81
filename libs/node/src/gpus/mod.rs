//! Reads GPUs and locks their clocks, through NVML.

mod counters;
mod driver;
mod fault;
mod hardware;
mod keeper;
mod locks;
mod totals;

pub use counters::{Counters, Total};
pub use driver::{Driver, Readings};
pub use fault::Fault;
pub use hardware::{Gpu, Hardware, Order};
pub use locks::ClockLocks;
pub use totals::{GpuCounter, GpuTotals};
