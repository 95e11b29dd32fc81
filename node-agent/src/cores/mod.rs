//! `gleaner-agent cores`: the fast loop, on a thread of its own, and what talks to it.

mod accounts;
mod fast_loop;
mod lender;
mod metrics;
mod progress;
mod reporting;
mod samples;
mod translate;

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use gleaner_crds::GuardSamples;
use gleaner_node::cores::{Cgroups, Engine, Host, Obstacle, PERIOD, Report, Settings, read_isolated, read_topology};
use gleaner_policy::cores::topology::Topology;
use gleaner_telemetry::Component;
use kube::{Api, Client};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::watch;

use self::{fast_loop::FastLoop, progress::Sources, samples::Sampling};
use crate::{
    NodeOptions,
    feeds::{self, Planned},
    status::StatusWriter,
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    node: NodeOptions,
    /// The host's cgroup tree, mounted writable
    #[arg(long, default_value = "/sys/fs/cgroup")]
    cgroup_root: PathBuf,
    /// The GPUs agent's state folder, from which GPUs' counters are read as progress
    #[arg(long)]
    gpus_state: Option<PathBuf>,
    /// The kubelet's folder of pods' logs, from which step numbers are read as progress
    #[arg(long)]
    pod_logs: Option<PathBuf>,
    /// The time between looks at training
    #[arg(long, default_value_t = PERIOD.into())]
    period: humantime::Duration,
    /// The time between readings of a job's progress. The guard's windows are at least 20 times this
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    progress_period: Duration,
    /// How long demand must stay low before cores are lent
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    lend_after: Duration,
    /// How long a borrower may have no cores before it is evicted
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    evict_after: Duration,
    /// The most processes and threads that one borrower may have
    #[arg(long, default_value_t = 2048)]
    max_threads: u32,
}

/// Holds the outcome of a recent iteration of the fast loop.
#[derive(Default)]
struct State {
    /// The fast loop had run for this long when the iteration began.
    uptime: Duration,
    planned: Arc<Planned>,
    report: Report,
    samples: Arc<GuardSamples>,
    /// The map gives one process of each training pod, by the pod's UID.
    processes: Arc<HashMap<String, u32>>,
    repairs: u64,
    /// The guard has kept offline work paused for this long in all.
    paused: Duration,
    /// The cgroup version is given only if the node's cgroups can be used.
    cgroups: Option<&'static str>,
}

impl State {
    /// Returns the number of surplus cores. In Observe mode, it counts those that would be lent.
    fn surplus_cores(&self, topology: &Topology) -> usize {
        if self.report.obstacle.is_some() { 0 } else { topology.count_cores(self.report.partition.surplus()) }
    }
}

pub async fn run(options: Options, component: Component) -> anyhow::Result<()> {
    let node = &options.node;
    let (states, state) = watch::channel(State::default());
    let (routes, polls) = samples::routes(state.clone());
    component.serve_routes_and(routes, node.metrics_listen).await?;
    let Some(lease) = node.acquire_lease(&component).await? else { return Ok(()) };
    let topology = read_topology("/sys".as_ref())?;
    let settings = Settings {
        lend_after: options.lend_after,
        starve_after: options.evict_after,
        most_threads: options.max_threads,
    };
    // A file stays open for each of training's threads.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let isolated = read_isolated("/sys".as_ref());
    let host =
        |cgroups| Host { cgroups, topology: topology.clone(), isolated, procfs: "/proc".into(), sysfs: "/sys".into() };
    let engine = match Cgroups::open(&options.cgroup_root) {
        Ok(cgroups) => Ok(Engine::start(host(cgroups), &node.state, settings)?),
        Err(error) => Err(Obstacle::UnsupportedCgroups(error.to_string())),
    };

    let api = Api::all(Client::try_default().await?);
    let writer = StatusWriter::new(api.clone(), &node.node_name, "gleaner-agent-cores");
    let last_status = reporting::start(state.clone(), topology.clone(), writer, &component);
    lender::serve(&node.state.join("lender.sock"), state.clone(), last_status)?;
    let plans = feeds::plans(api, &node.node_name, &node.state);
    let allocations = feeds::allocations(&node.kubelet_root)?;
    let sources = Sources {
        plans: plans.clone(),
        allocations: allocations.clone(),
        state,
        gpus_state: options.gpus_state,
        pod_logs: options.pod_logs,
        period: options.progress_period,
    };
    let readings = sources.follow();
    let sampling = Sampling::new(&node.node_name, &component);
    let fast_loop = FastLoop { engine, topology, lease, plans, allocations, readings, polls, sampling, states };
    component.set_ready(true);
    tokio::task::spawn_blocking(move || fast_loop.run(*options.period, &component)).await?
}
