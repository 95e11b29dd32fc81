//! `gleaner-operator`: watches the cluster, asks the policy, applies the answer and reports.

mod cluster;
mod election;
mod gpu_power;
mod loops;
mod metrics;
mod offline;
mod online;
mod pass;
mod plans;
mod polls;
mod power;
mod rejected;
mod scheduled;
mod tasks;
mod training;
mod undecodable;
mod uninstall;
mod workload;
mod writer;

use std::{net::SocketAddr, process::ExitCode, sync::LazyLock};

use clap::{Parser, Subcommand};
use gleaner_telemetry::Component;
use kube::{Api, Client, Config};
use tokio::task::LocalSet;

use self::{cluster::Cluster, election::Election, workload::Defaults};

#[derive(Parser)]
#[command(name = "gleaner-operator", version, about = "Gleaner's operator")]
struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    defaults: Defaults,
    #[command(flatten)]
    election: election::Options,
    /// The address of /metrics, /healthz and /readyz
    #[arg(long, default_value = "[::]:9090")]
    metrics_listen: SocketAddr,
}

#[derive(Subcommand)]
enum Command {
    /// Stop the operator, drain the borrowers and restore every node
    Uninstall(uninstall::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    static OPTIONS: LazyLock<Options> = LazyLock::new(Options::parse);
    let options = &*OPTIONS;
    gleaner_telemetry::init_logging();
    gleaner_telemetry::exit_code(LocalSet::new().run_until(run(options)).await)
}

async fn run(options: &'static Options) -> anyhow::Result<()> {
    #[allow(deprecated, reason = "kube uses ring, and one workspace should not build two providers")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let component = Component::start()?;
    let mut config = Config::infer().await?;
    // kube would spend minutes on an eviction that a disruption budget refuses. Each write has its own backoff.
    config.default_retry = false;
    let client = Client::try_from(config.clone())?;
    let mut election = Election::new(Api::default_namespaced(client.clone()), &options.election);
    let work = async {
        match &options.command {
            Some(Command::Uninstall(uninstall)) => uninstall::run(client, uninstall, &options.defaults).await,
            None => stand_by_and_lead(config, options, &component, &mut election).await,
        }
    };
    let outcome = component.shutdown.run_until_cancelled(work).await.unwrap_or(Ok(()));
    election.resign().await;
    outcome
}

/// Waits to win the election, and then runs the loops. The caches are filled only after the election, so that they show
/// all that the last leader did.
async fn stand_by_and_lead(
    config: Config,
    options: &'static Options,
    component: &Component,
    election: &mut Election<'_>,
) -> anyhow::Result<()> {
    let client = election.leaders_client(config)?;
    let is_leader = component.plain_gauge("gleaner_operator_leader", "1 on the replica that acts.");
    component.serve_routes(options.metrics_listen).await?;
    component.set_ready(true);
    election.win().await;
    let lead = async {
        component.set_ready(false);
        let cluster = Cluster::watch(&client).await;
        component.set_ready(true);
        is_leader.set(1.0);
        loops::run(&client, &cluster, &options.defaults, component).await;
    };
    tokio::select! {
        biased;
        () = election.keep() => {}
        () = lead => {}
    }
    anyhow::bail!("the Lease could not be renewed, so another replica may be leading")
}
