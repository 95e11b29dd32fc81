//! A cluster of any size on one machine. The control plane, the chart and the operator are real. This process stands
//! for every kubelet, agent and router. It runs inside `e2e/lab/with-lab --no-node`.

mod agents;
mod api;
mod gateway;
mod kubelets;
pub mod manifests;
mod operator;
mod pages;
pub mod stuck;

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

pub use agents::Agent;
use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
pub use gateway::Faults;
use gleaner_e2e::cluster;
use kube::Client;
pub use operator::Operator;
pub use pages::GpuWatts;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;
use tokio::runtime::Runtime;

pub struct Fleet {
    runtime: Runtime,
    shared: Arc<Shared>,
}

struct Shared {
    client: Client,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Agents are keyed by node name.
    pub agents: BTreeMap<String, Agent>,
    /// Each namespace's ledger counts how many pods of each role have been `made` and are `gone`.
    pub ledgers: HashMap<String, BTreeMap<String, u32>>,
    /// While this is set, loads and trials vary at random.
    pub is_noisy: bool,
    pub are_surpluses_noisy: bool,
    pub gpu_watts: GpuWatts,
    /// This counts the agents' status writes, and the kubelets' writes that follow from them.
    pub writes: usize,
    residents: HashMap<IpAddr, kubelets::Resident>,
}

impl Fleet {
    /// Installs the chart. Its own operator has no node to run on, so that a test can run one in its place.
    pub fn start() -> Result<Self> {
        // Each router and agent is a connection.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
        cluster::helm(
            "helm",
            "install gleaner charts/gleaner --create-namespace --set operator.nodeSelector.pool=none",
        )?;
        cluster::kubectl("wait --for condition=Established --filename crds/")?;
        let runtime = Runtime::new()?;
        let shared = Arc::new(Shared { client: runtime.block_on(Client::try_default())?, state: Mutex::default() });
        runtime.block_on(pages::serve(shared.clone()))?;
        runtime.spawn(kubelets::run(shared.clone()));
        runtime.spawn(agents::run(shared.clone()));
        Ok(Self { runtime, shared })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state()
    }

    /// Applies the objects, far more quickly than kubectl would.
    pub fn apply(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let writes = objects.into_iter().map(async |object| api::apply(&self.shared.client, object).await);
        self.runtime.block_on(futures::stream::iter(writes).buffer_unordered(16).try_collect())
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Retries like `eventually`, for what takes a fraction of a second. It prints nothing, and waits `pause` between
/// attempts.
pub fn until<T>(what: &str, pause: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < Duration::from_secs(120).max(pause * 300) => std::thread::sleep(pause),
            outcome => return outcome.with_context(|| format!("gave up waiting until {what}")),
        }
    }
}
