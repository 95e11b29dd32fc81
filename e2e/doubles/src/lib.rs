//! Test doubles for the lab: GPUs, a model server on them, and a model hub.

pub mod gpu;

/// Where NVIDIA's driver container puts the driver.
pub const DRIVER_ROOT: &str = "/run/nvidia/driver";
