//! Test doubles for the lab: GPUs, a model server on them, and a model hub.

pub mod gpu;
pub mod pod_resources;

/// NVIDIA's driver container puts the driver here.
pub const DRIVER_ROOT: &str = "/run/nvidia/driver";
