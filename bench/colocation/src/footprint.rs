//! The CPU and memory of the real `gleaner-agent cores`, on a stored plan and with the API server away.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use gleaner_bench::Figures;
use gleaner_node::{cores::read_topology, stored};
use gleaner_telemetry::scrape::Page;
use serde_json::json;

use crate::{Setup, agent, tree::Tree, unix_time};

const PODS: usize = 8;
const THREADS: usize = 100;
const MEASURED_SECONDS: u32 = 20;

pub fn idle(threads: usize) -> Result<()> {
    let doze = || loop {
        thread::sleep(Duration::from_millis(100));
    };
    (1..threads).for_each(|_| _ = thread::spawn(doze));
    doze()
}

pub fn measure(setup: &Setup, figures: &mut Figures) -> Result<()> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let folder = folder.path();
    let program = std::env::current_exe()?;
    let tree = Tree::create(folder, &read_topology("/sys".as_ref())?)?;
    let pods = (0..PODS).map(|pod| format!("kubepods/podtrainer{pod}"));
    for pod in pods.chain(["kubepods/besteffort/podworker".into()]) {
        tree.command(&pod, &program)?.args(["idle", &THREADS.to_string()]).spawn()?;
    }
    store_plan(folder, serve_progress()?)?;
    let silent_api = TcpListener::bind("127.0.0.1:0")?;
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", silent_api.local_addr()?)}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    fs::write(folder.join("kubeconfig"), kubeconfig.to_string())?;

    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = agent::command(&tree, folder, "bench", address)?;
    let agent = command.env_clear().env("KUBECONFIG", folder.join("kubeconfig")).spawn()?;

    setup.sleep(Duration::from_secs(12))?;
    let start = Instant::now();
    let used = tree.cpu_seconds("agent")?;
    (0..MEASURED_SECONDS).try_for_each(|_| setup.sleep(Duration::from_secs(1)))?;
    figures.set("agent_cpu_pct", 100.0 * (tree.cpu_seconds("agent")? - used) / start.elapsed().as_secs_f64());

    let status = fs::read_to_string(format!("/proc/{}/status", agent.id()))?;
    let peak =
        status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next()).context("the agent died")?;
    figures.set("agent_mib", peak.parse::<f64>()? / 1024.0);
    let client = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let page = Page(client.get(format!("http://{address}/metrics")).call()?.body_mut().read_to_string()?);
    ensure!(page.sum("gleaner_training_demand_cpus")? > 0.0, "the agent was not measuring the trainers");
    Ok(())
}

/// Stores a plan in which each pod is a job of its own, with a counter to scrape, a log to look for and network bytes
/// to read.
fn store_plan(folder: &Path, progress: SocketAddr) -> Result<()> {
    let pod = |uid: &str| json!({"namespace": "bench", "name": uid, "uid": uid});
    let trainer = |index| json!({"pod": pod(&format!("trainer{index}")), "mode": "Enforce", "minCores": 1, "requestedMillicpus": 1000, "warmingUp": false});
    let job = |index: usize| {
        json!({
            "name": "bench/job", "uid": index.to_string(), "maxSlowdown": "2%", "addresses": [progress.ip()],
            "pods": [pod(&format!("trainer{index}"))],
            "counter": {"port": progress.port(), "metric": "steps_total"},
            "regime": {"level": "Soak", "phase": "Holding", "window": "16.384s", "measured": true, "dutyPercent": 97.5,
                "soakPercent": 97.5, "since": "2026-01-01T00:00:00Z", "setbacks": 0},
        })
    };
    let cores = json!({
        "mode": "Enforce",
        "trainers": Vec::from_iter((0..PODS).map(trainer)),
        "jobs": Vec::from_iter((0..PODS).map(job)),
        "borrowers": [{"pod": pod("worker"), "minCores": 0, "maxCores": 0, "offlineSlots": 1, "memoryBytes": 1 << 30, "freezable": true}],
    });
    Ok(stored::write(&folder.join("plan.json"), &json!({"uid": "bench", "generation": 1, "spec": {"cores": cores}}))?)
}

fn serve_progress() -> Result<SocketAddr> {
    let listener = tokio::runtime::Handle::current().block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    let page = axum::routing::get(async || format!("steps_total {:.0}\n", unix_time() * 4.0));
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/metrics", page)).into_future());
    Ok(address)
}
