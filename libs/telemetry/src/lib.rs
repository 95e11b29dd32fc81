//! What every component shares: logs, metrics, health, shutdown, and reading others' metrics.

mod component;
mod listen;
pub mod reports;
pub mod scrape;

pub use component::{Component, exit_code, init_logging};
pub use listen::listen;
