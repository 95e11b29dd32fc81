//! A node that does everything at once: it trains, lends to a service and a worker, and governs a GPU.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    client,
    cluster::{self, Namespace},
    eventually,
    lending::{Lending, Trainer},
    node::{self, Container},
    repository,
};

pub const NAMESPACE: Namespace = Namespace("stage");
pub const TRAINER: &str = "job=llama";
pub const WORKER: &str = "app=worker";
pub const CPU_REPLICA: &str = "gleaner.dev/role=surplus";
pub const GPU_REPLICA: &str = "gleaner.dev/role=gpu";

const OBJECTS: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata: {name: llama}
spec: {selector: {matchLabels: {job: llama}}, warmup: 1s, minCoresPerPod: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  selector: {matchLabels: {app: worker}}
  template:
    metadata: {labels: {app: worker}}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - {name: worker, image: 'docker.io/library/busybox:1.37', resources: {limits: {gleaner.dev/offline-slots: 1}}}
";

/// Returns the manifest of the example's trainer, as a pod of its own.
pub fn bare_trainer() -> Result<String> {
    let example = std::fs::read_to_string(repository().join("examples/training-job.yaml"))?;
    let (_, spec) = example.split_once("\n  template:\n    spec:\n").context("the example has no template")?;
    let head = "apiVersion: v1\nkind: Pod\nmetadata: {name: llama, labels: {job: llama}}";
    Ok(format!("{head}\nspec:\n      tolerations: [{{operator: Exists}}]\n{spec}"))
}

/// Makes whatever is missing. `service` is the manifest of an `OnlineInference` with one replica of one core.
pub fn set_up(service: &str) -> Result<Lending> {
    if cluster::SYSTEM.get("deployment gleaner-operator").is_err() {
        cluster::install()?;
    }
    if NAMESPACE.get("serviceaccount default").is_err() {
        Namespace::create(NAMESPACE.0)?;
    }
    NAMESPACE.apply(&[&bare_trainer()?, OBJECTS, service].join("\n---\n"))?;
    NAMESPACE.apply_example("gpu-service")?;
    in_force()
}

pub fn in_force() -> Result<Lending> {
    eventually("cores are lent and a clock is locked", || {
        let container = |selector| Container::of(&NAMESPACE.ready_pod(selector)?);
        let trainer = Trainer { container: container(TRAINER)?, own_cpus: (0..8).collect() };
        let lending = Lending { trainer, replica: container(CPU_REPLICA)?, worker: container(WORKER)? };
        lending.is_in_force()?;
        client::infer(&NAMESPACE.service_url("ranker")?)?;
        ensure!(!node::clock_locks()?.is_empty(), "no clock is locked");
        Ok(lending)
    })
}

/// Makes the trainer busy, and returns once the borrowers are frozen, so that training has every core to itself.
pub fn make_training_busy(lending: &Lending) -> Result<()> {
    lending.trainer.container.set_busy(true)?;
    eventually("the busy trainer has every core back, and borrowers are frozen", || {
        ensure!(lending.replica.is_frozen()? && lending.worker.is_frozen()?);
        lending.trainer.is_untouched()
    })
}

/// Returns the container of this name from each of the two agents' pods.
pub fn of_both_agents(container: &str) -> Result<Vec<Container>> {
    let find = |name| Container::named(&cluster::component(name)?, container)?.alive();
    eventually(&format!("each {container} runs"), || ["agent-cores", "agent-gpus"].into_iter().map(find).collect())
}

/// Returns a pod of each component, with each container's name and the port of its endpoints.
pub fn components(namespace: Namespace) -> Result<Vec<(Value, &'static str, u16)>> {
    let cores = cluster::component("agent-cores")?;
    let gpus = cluster::component("agent-gpus")?;
    Ok(vec![
        (cluster::component("operator")?, "operator", 9090),
        (cores.clone(), "agent", 9090),
        (cores.clone(), "watchdog", 9091),
        (cores, "device-plugin", 9092),
        (gpus.clone(), "agent", 9090),
        (gpus, "watchdog", 9091),
        (namespace.ready_pod("gleaner.dev/role=router,gleaner.dev/online-inference=minilm")?, "router", 9090),
        (namespace.ready_pod(CPU_REPLICA)?, "server", 8000),
    ])
}
