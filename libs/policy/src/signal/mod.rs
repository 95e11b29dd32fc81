//! Filters for measurements that are noisy, or that jump.

pub mod peak;
pub mod steady;
pub mod wall_clock;
