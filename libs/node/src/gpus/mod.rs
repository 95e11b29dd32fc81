//! Reads GPUs and locks their clocks, through NVML.

mod busy;
mod driver;
mod fault;
mod hardware;
mod keeper;
mod locks;

pub use busy::BusyTimes;
pub use driver::{Driver, Readings};
pub use fault::Fault;
pub use hardware::{Gpu, Hardware, Order};
pub use locks::ClockLocks;
