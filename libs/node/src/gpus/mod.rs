//! Reads GPUs and locks their clocks, through NVML.

mod counters;
mod device_files;
mod driver;
mod fault;
mod gpu;
mod hardware;
mod library;
mod locks;
mod shared;
mod totals;
mod worker;

pub use driver::Driver;
pub use fault::Fault;
pub use gpu::{Counters, Gpu, Readings, Total, numa_node};
pub use hardware::Hardware;
pub use locks::ClockLocks;
pub use shared::Order;
pub use totals::{GpuCounter, GpuTotals};
