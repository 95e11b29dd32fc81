//! The objects of a made-up fleet.

use serde_json::{Value, json};

use crate::agents::CORES;

const API: &str = "gleaner.dev/v1alpha1";
/// Each GPU type has a name, and its watts at full load.
const GPU_TYPES: [(&str, u32); 3] = [("Lean", 150), ("Usual", 250), ("Hungry", 400)];

pub fn node_name(number: usize) -> String {
    format!("node-{number:04}")
}

pub fn node(number: usize) -> Value {
    let resources = json!({"cpu": CORES * 2, "memory": "1Ti", "pods": 110, "nvidia.com/gpu": 8});
    let labels = json!({
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/hostname": node_name(number),
        "kubernetes.io/os": "linux",
        "nvidia.com/gpu.present": "true",
        "nvidia.com/gpu.product": GPU_TYPES[number % GPU_TYPES.len()].0,
    });
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": node_name(number), "labels": labels},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// Returns a namespace and the service account that its pods need, so that nothing waits for a controller.
pub fn namespace(name: &str) -> [Value; 2] {
    [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}),
    ]
}

pub fn object(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": API, "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec})
}

pub fn trainer(namespace: &str, name: &str, job: &str, node: usize) -> Value {
    let container =
        json!({"name": "trainer", "image": "trainer", "resources": {"limits": {"cpu": 48, "nvidia.com/gpu": 3}}});
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": namespace, "labels": {"job": job}},
        "spec": {"nodeName": node_name(node), "containers": [container]},
    })
}

pub fn training_job(namespace: &str, name: &str) -> Value {
    let progress = json!({"prometheus": {"port": 9400, "metric": "steps_total"}});
    object(
        "TrainingJob",
        namespace,
        name,
        json!({"selector": {"matchLabels": {"job": name}}, "warmup": "0s", "progress": progress}),
    )
}

pub fn cpu_service(namespace: &str, name: &str) -> Value {
    object(
        "OnlineInference",
        namespace,
        name,
        json!({"model": {"uri": "hf://a/b"}, "slo": [{"target": "200ms"}], "cpu": {}}),
    )
}

/// Returns a GPU service. Its name must start with `gpu`, by which its routers know where its load goes.
pub fn gpu_service(namespace: &str, name: &str) -> Value {
    let template = json!({"spec": {"containers": [{"name": "triton", "image": "triton"}]}});
    let gpu = json!({"server": "Triton", "template": template});
    object("OnlineInference", namespace, name, json!({"profile": "model", "slo": [{"target": "200ms"}], "gpu": gpu}))
}

pub fn profile(namespace: &str) -> Value {
    let gpus = GPU_TYPES.map(|(product, watts)| {
        let points = [(700, 110, "9ms", watts * 2 / 5), (1400, 200, "5ms", watts)].map(|(mhz, rate, latency, watts)| {
            json!({"clockMHz": mhz, "requestsPerSecond": rate, "latency": latency, "watts": watts})
        });
        json!({"product": product, "idleWatts": watts / 5, "points": points})
    });
    object("ModelProfile", namespace, "model", json!({"gpus": gpus}))
}
