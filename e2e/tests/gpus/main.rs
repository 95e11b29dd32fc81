//! GPU clocks and the energy plan, through the lab's doubles. `make test-gpus` runs these one at a time.

mod dra;
mod energy;
mod safety;
mod scaling;
mod stand_ins;

use anyhow::Result;
use gleaner_e2e::{client, cluster};

/// Reads one of the GPUs agent's counters for this service.
fn account(service: &str, what: &str) -> Result<f64> {
    client::metric(
        &cluster::component("agent-gpus")?,
        &format!("gleaner_service_gpu_{what}_total{{inference=\"{service}\""),
    )
}
