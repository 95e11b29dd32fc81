//! `gleaner-agent`: the only component that changes a node.

mod cores;
mod feeds;
mod gpus;
mod status;
mod watchdog;

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use clap::{Args, Parser};
use gleaner_node::lease::Lease;
use gleaner_telemetry::Component;

#[derive(Parser)]
#[command(name = "gleaner-agent", version, about = "Gleaner's node agent")]
enum Command {
    /// Measure training, and confine borrowers to the cores that it leaves
    Cores(cores::Options),
    /// Govern the clocks of the GPUs that opted in
    Gpus(gpus::Options),
    /// Kill an agent that hangs, and stop the borrowers or reset the clocks of one that died
    Watchdog(watchdog::Options),
}

#[derive(Args)]
struct NodeOptions {
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// Where the journal, the lease and the last plan are kept
    #[arg(long)]
    state: PathBuf,
    #[arg(long, default_value = "/var/lib/kubelet")]
    kubelet_root: PathBuf,
    /// The address of /metrics, /healthz and /readyz
    #[arg(long, default_value = "[::]:9090")]
    metrics_listen: SocketAddr,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = Command::parse();
    gleaner_telemetry::init_logging();
    gleaner_telemetry::exit_code(run(command).await)
}

async fn run(command: Command) -> anyhow::Result<()> {
    let component = Component::start()?;
    match command {
        Command::Cores(options) => cores::run(options, component).await,
        Command::Gpus(options) => gpus::run(options, component).await,
        Command::Watchdog(options) => watchdog::run(options, component).await,
    }
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl NodeOptions {
    /// Waits for any earlier agent to release the lease. Returns `None` if shutdown comes first.
    async fn acquire_lease(&self, component: &Component) -> anyhow::Result<Option<Lease>> {
        let lease = Lease::open(&self.state)?;
        while !lease.try_acquire()? {
            if component.shutdown.run_until_cancelled(tokio::time::sleep(Duration::from_millis(100))).await.is_none() {
                return Ok(None);
            }
        }
        lease.beat()?;
        Ok(Some(lease))
    }
}
