//! The operator under faults, on three stand-in nodes. `make test-faults` runs these one at a time.

mod autoscalers;
mod bmcs;
mod budget;
mod commits;
mod dra;
mod edits;
mod evictions;
mod kueue;
mod objects;
mod power;
mod released;
mod restarts;
mod rollouts;
mod schedules;
mod tenants;
mod world;

use std::sync::LazyLock;

use anyhow::Result;
use gleaner_e2e::cluster::{Namespace, delete_namespaces, kubectl};
use gleaner_fleet::{Faults, Fleet, Operator, manifests};
use serde_json::{Value, json};

const NODES: usize = 3;

static FLEET: LazyLock<Fleet> = LazyLock::new(|| {
    let fleet = Fleet::start().unwrap();
    fleet.apply((0..NODES).map(manifests::node)).unwrap();
    fleet
});

/// Starts an operator. Every test uses the same identity, so that none waits for the last one's Lease.
fn operator(faults: Faults) -> Result<Operator> {
    Operator::start(&FLEET, "operator", faults)
}

/// Runs a test in a new namespace, with a job `adopted` that lends on every node. Everything is removed afterwards.
fn in_namespace<T>(name: &'static str, test: impl FnOnce(Namespace) -> Result<T>) -> Result<T> {
    manifests::namespace(name).into_iter().try_for_each(|object| FLEET.apply([object]))?;
    FLEET.apply((0..NODES).map(|node| manifests::trainer(name, &format!("adopted-{node}"), "adopted", node)))?;
    FLEET.apply([manifests::training_job(name, "adopted"), manifests::profile(name)])?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(Namespace(name))));
    kubectl("delete gleanerconfig default --ignore-not-found")?;
    // This also shows that nothing of ours holds up a namespace's deletion.
    delete_namespaces(&[name])?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs a test with these nodes besides the usual ones, in a namespace of its own.
fn with_nodes(name: &'static str, nodes: &[Value], test: impl FnOnce(Namespace) -> Result<()>) -> Result<()> {
    manifests::namespace(name).into_iter().try_for_each(|object| FLEET.apply([object]))?;
    FLEET.apply(nodes.iter().cloned().chain([manifests::profile(name)]))?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(Namespace(name))));
    kubectl("delete gleanerconfig default --ignore-not-found")?;
    delete_namespaces(&[name])?;
    let names = kubectl("get nodes --selector pool=extra --output jsonpath={.items[*].metadata.name}")?;
    kubectl(&format!("delete nodes,nodeplans --ignore-not-found {names}"))?;
    FLEET.state().agents.retain(|node, _| names.split(' ').all(|name| name != node));
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Returns a node in the pool `extra`, with one GPU of this type.
fn extra_node(name: &str, product: &str) -> Value {
    let mut node = manifests::node(0);
    let labels = &mut node["metadata"]["labels"];
    (labels["kubernetes.io/hostname"], labels["pool"]) = (name.into(), "extra".into());
    labels["nvidia.com/gpu.product"] = product.into();
    node["metadata"]["name"] = name.into();
    ["capacity", "allocatable"].into_iter().for_each(|field| node["status"][field]["nvidia.com/gpu"] = 1.into());
    node
}

fn config(spec: Value) -> Value {
    json!({"apiVersion": "gleaner.dev/v1alpha1", "kind": "GleanerConfig", "metadata": {"name": "default"}, "spec": spec})
}

/// Returns one of each kind of workload that the operator runs.
fn workloads(Namespace(name): Namespace) -> [Value; 4] {
    let template = json!({"spec": {"containers": [{"name": "main", "image": "main"}]}});
    let mut on_cores = manifests::cpu_service(name, "cpu");
    let mut on_gpus = manifests::gpu_service(name, "gpu");
    on_cores["spec"]["cpu"]["minReplicas"] = 2.into();
    on_cores["spec"]["scaling"] = json!({"downAfter": "1s"});
    (on_gpus["spec"]["gpu"]["minReplicas"], on_gpus["spec"]["gpu"]["maxReplicas"]) = (2.into(), 2.into());
    let batch = json!({"template": template, "input": {"uri": "s3://in"}, "output": {"uri": "s3://out"}, "maxWorkers": 2, "shards": 4});
    [
        manifests::object("TrainingJob", name, "run", json!({"template": template, "workers": 2, "warmup": "0s"})),
        manifests::object("OfflineInference", name, "batch", batch),
        on_cores,
        on_gpus,
    ]
}
