//! Runs beside an agent, in its PID namespace, and needs neither the API server nor the kubelet.

use std::{
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::Args;
use gleaner_node::{
    cores::{Cgroups, Confinement},
    gpus::{ClockLocks, Driver},
    lease::Lease,
};
use gleaner_telemetry::Component;

const PERIOD: Duration = Duration::from_millis(200);
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Options {
    /// The agent's state folder
    #[arg(long)]
    state: PathBuf,
    /// Watch the cores agent, whose cgroup tree this is
    #[arg(long, required_unless_present = "driver_root", conflicts_with = "driver_root")]
    cgroup_root: Option<PathBuf>,
    /// Watch the GPUs agent, whose driver is under one of these
    #[arg(long)]
    driver_root: Vec<PathBuf>,
    /// How long the agent may go without a heartbeat
    #[arg(long, default_value = "4s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// The address of /metrics, /healthz and /readyz
    #[arg(long, default_value = "[::]:9091")]
    metrics_listen: SocketAddr,
}

pub async fn run(options: Options, component: Component) -> anyhow::Result<()> {
    let actions =
        component.counter("gleaner_watchdog_actions_total", "Hung agents killed, and nodes restored.", &["action"]);
    let [kills, restores] = ["kill", "restore"].map(|action| actions.with_label_values(&[action]));
    let stale = "1 while a dead agent's borrowers cannot be stopped, or its clocks cannot be reset.";
    let is_stale = component.plain_gauge("gleaner_watchdog_stale_journal", stale);
    let lease = Lease::open(&options.state)?;
    component.serve_routes(options.metrics_listen).await?;
    component.set_ready(true);

    let mut heartbeat = lease.heartbeat();
    let mut heard_at = Instant::now();
    loop {
        let is_free = lease.try_acquire()?;
        if is_free {
            let outcome = options.restore();
            lease.release()?;
            is_stale.set(outcome.is_err().into());
            // On SIGTERM the watchdog exits last, once the agent has gone.
            if component.shutdown.is_cancelled() {
                return Ok(outcome.map(drop)?);
            }
            match outcome {
                Ok(false) => {}
                Ok(true) => {
                    tracing::warn!("the agent died; restored the node");
                    restores.inc();
                }
                Err(error) => {
                    tracing::error!(%error, "the agent died, and the node cannot be restored");
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
        let has_beaten = std::mem::replace(&mut heartbeat, lease.heartbeat()) != heartbeat;
        if is_free {
            heard_at = Instant::now();
        } else if has_beaten {
            heard_at = Instant::now();
            is_stale.set(0.0);
        } else if heard_at.elapsed() > options.timeout && lease.kill_holder()? {
            tracing::error!("the agent hung; killed it");
            kills.inc();
            heard_at = Instant::now();
        }
        tokio::time::sleep(PERIOD).await;
    }
}

impl Options {
    /// Stops a dead agent's borrowers, or resets its clocks. Returns false if there was nothing to do.
    fn restore(&self) -> gleaner_node::Result<bool> {
        if !gleaner_node::has_changes(&self.state) {
            return Ok(false);
        }
        match &self.cgroup_root {
            Some(root) => Confinement::open(&Cgroups::open(root)?, &self.state)?.stop_abandoned(),
            None => ClockLocks::open(&self.state).reset_all(&Driver::load(&self.driver_root)?).map(|()| true),
        }
    }
}
