//! `gleaner-agent gpus`: reads each planned server's load, and sets its GPUs' clocks.

mod accounts;
mod ensembles;
mod follower;
pub mod holdings;
mod load;
mod reporting;
mod servers;

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use gleaner_node::gpus::{GpuTotals, Hardware};
use gleaner_policy::clocks;
use gleaner_telemetry::Component;
use kube::{Api, Client};
use tokio::time::MissedTickBehavior;

use self::{accounts::Accounts, follower::Dependencies, holdings::Directory, reporting::Reporter, servers::Servers};
use crate::{NodeOptions, feeds, status::StatusWriter, unix_time};

/// The plan is checked and a report is made at this interval.
const TICK: Duration = Duration::from_millis(250);
const RESTORE_WITHIN: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    node: NodeOptions,
    /// Where to look for NVIDIA's driver, in order
    #[arg(long, default_values = ["/run/nvidia/driver", "/"])]
    driver_root: Vec<PathBuf>,

    /// The shortest time between readings of a server
    #[arg(long, default_value_t = clocks::PERIOD.into())]
    period: humantime::Duration,
    /// How long a lower clock must have been enough before it is set
    #[arg(long, default_value_t = clocks::LOWER_AFTER.into())]
    lower_after: humantime::Duration,
}

pub async fn run(options: Options, component: Component) -> anyhow::Result<()> {
    let node = &options.node;
    component.serve_routes(node.metrics_listen).await?;
    let Some(lease) = node.acquire_lease(&component).await? else { return Ok(()) };
    let api = Api::all(Client::try_default().await?);
    let plans = feeds::plans(api.clone(), &node.node_name, &node.state);
    let allocations = feeds::allocations(&node.kubelet_root)?;

    let hardware =
        Hardware::start(options.driver_root, &node.state, *options.period, plans.borrow().spec.releases_driver);

    let mut reporter = Reporter::start(StatusWriter::new(api, &node.node_name, "gleaner-agent-gpus"), &component);
    let period = Duration::from_millis(1).max(*options.period);
    let lower_after = *options.lower_after;
    let mut servers = Servers::new(Dependencies::new(hardware.clone(), Accounts::new(&component), period, lower_after));
    let mut totals = GpuTotals::default();
    component.set_ready(true);

    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while component.shutdown.run_until_cancelled(ticks.tick()).await.is_some() && !component.shutdown.is_cancelled() {
        let planned = plans.borrow().clone();
        let held = allocations.borrow().clone().unwrap_or_default();
        hardware.set_released(planned.spec.releases_driver);
        let gpus = hardware.gpus();
        totals.advance(unix_time(), gpus.as_deref().unwrap_or_default());
        _ = totals.write(&node.state).inspect_err(|error| tracing::debug!(%error, "cannot share the GPUs' totals"));
        let directory = Directory { claimed: &planned.spec.claimed_gpus, totals: &totals };
        let mut states = servers.follow(&planned.spec.gpu_servers, &held.pods, directory);
        let trainers = planned.spec.cores.trainers.iter();
        states.extend(trainers.map(|trainer| reporting::of_trainer(&trainer.pod, &held.pods, directory)));
        reporter.report(Arc::clone(&planned), gpus, &states);
        lease.beat()?;
    }
    let locked = hardware.restore(RESTORE_WITHIN);
    anyhow::ensure!(locked.is_empty(), "cannot reset the clocks of {}", locked.join(", "));
    Ok(())
}
