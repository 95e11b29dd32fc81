//! Filters for measurements that are noisy, or that jump.

pub mod peak;
pub mod steady;
pub mod wall_clock;

/// A load may rise by this factor through noise alone.
pub(crate) const NOISE_ALLOWANCE: f64 = 1.15;
