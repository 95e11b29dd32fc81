//! The real operator, as a process of ours.

use std::{
    collections::BTreeMap,
    fs,
    net::{SocketAddr, TcpListener},
    process::{Child, Command},
    sync::{Arc, OnceLock, atomic::Ordering::SeqCst},
};

use anyhow::{Context, Result};
use gleaner_e2e::{client, cluster::SYSTEM, process::programs};
use kube::{Client, Config};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::task::JoinHandle;

use crate::{
    Fleet,
    gateway::{Faults, Gateway},
};

/// The operator's process is killed when this is dropped.
pub struct Operator {
    process: Child,
    gateway: Arc<Gateway>,
    server: JoinHandle<()>,
    metrics: SocketAddr,
    _kubeconfig: NamedTempFile,
}

impl Operator {
    /// Starts an operator. One that has the identity of the Lease's holder need not wait for the Lease to lapse.
    pub fn start(fleet: &Fleet, identity: &str, faults: Faults) -> Result<Self> {
        let (gateway, address, server) =
            fleet.runtime.block_on(async { Gateway::start(as_the_operator().await?, faults).await })?;
        let kubeconfig = NamedTempFile::new()?;
        let settings = json!({
            "current-context": "fleet",
            "contexts": [{"name": "fleet", "context": {"cluster": "fleet", "namespace": SYSTEM.0}}],
            "clusters": [{"name": "fleet", "cluster": {"server": format!("http://{address}")}}],
        });
        fs::write(&kubeconfig, settings.to_string())?;
        let metrics = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let process = Command::new(programs()?.join("gleaner-operator"))
            .args(["--image=gleaner", "--identity", identity, "--metrics-listen", &metrics.to_string()])
            .env("KUBECONFIG", kubeconfig.path())
            .env("RUST_LOG", std::env::var("RUST_LOG").unwrap_or("warn".into()))
            .spawn()?;
        Ok(Self { process, gateway, server, metrics, _kubeconfig: kubeconfig })
    }

    /// Returns the number of writes that the operator has made, except to Leases.
    pub fn writes(&self) -> usize {
        self.gateway.writes().values().sum()
    }

    pub fn writes_by_resource(&self) -> BTreeMap<String, usize> {
        self.gateway.writes().clone()
    }

    pub fn has_made_its_one_write(&self) -> bool {
        self.gateway.is_spent.load(SeqCst)
    }

    pub fn metric(&self, series: &str) -> Result<f64> {
        client::metric_at(&self.metrics.to_string(), series)
    }

    pub fn is_ready(&self) -> bool {
        client::get(&format!("http://{}/readyz", self.metrics)).is_ok()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.process.try_wait()?.is_some())
    }

    pub fn peak_mebibytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(peak.context("no VmHWM")?.parse::<f64>()? / 1024.0)
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        _ = (self.process.kill(), self.process.wait());
        self.server.abort();
    }
}

async fn as_the_operator() -> Result<Client> {
    static TOKEN: OnceLock<String> = OnceLock::new();
    if TOKEN.get().is_none() {
        _ = TOKEN.set(SYSTEM.kubectl("create token gleaner-operator --duration 12h")?);
    }
    let mut config = Config::infer().await?;
    (config.auth_info.token, config.default_retry) = (TOKEN.get().cloned().map(Into::into), false);
    Ok(config.try_into()?)
}
