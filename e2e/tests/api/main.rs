//! What needs only a real API server. `make test-api` runs these one at a time, with no guest.

mod chart;
mod crds;
mod docs;
mod report;

use anyhow::Result;
use gleaner_e2e::cluster::kubectl;

/// Runs a test with the CRDs installed. They are removed afterwards, so that the chart is free to install its own.
fn with_crds(test: fn() -> Result<()>) -> Result<()> {
    kubectl("apply --filename crds/")?;
    kubectl("wait --for condition=Established --timeout 60s --filename crds/")?;
    let outcome = std::panic::catch_unwind(test);
    kubectl("delete --filename crds/")?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
