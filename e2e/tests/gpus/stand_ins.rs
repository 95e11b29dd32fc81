//! GPU nodes with no machine behind them. A thread does a kubelet's part: their pods are ready at the address of the
//! lab's model hub.

use std::time::Duration;

use anyhow::Result;
use gleaner_e2e::cluster::{self, SYSTEM, kubectl, text};
use serde_json::{Value, json};

const HOST: &str = "10.77.0.1";
/// Each node has a name, and one GPU of this type.
const NODES: [(&str, &str); 3] = [("fast", "Fast"), ("slow-1", "Slow"), ("slow-2", "Slow")];

pub struct StandIns;

impl StandIns {
    pub fn start() -> Result<Self> {
        let stand_ins = Self;
        for (name, product) in NODES {
            let resources = "{nvidia.com/gpu: 1, pods: 10}";
            SYSTEM.apply(&format!(
                "{{apiVersion: v1, kind: Node, status: {{capacity: {resources}, allocatable: {resources}}},
                  metadata: {{name: {name}, labels: {{pool: stand-ins, nvidia.com/gpu.product: {product}}}}}}}"
            ))?;
            set_status(&format!("node {name}"), &json!({"conditions": [{"type": "Ready", "status": "True"}]}))?;
        }
        Ok(stand_ins)
    }

    pub fn with_kubelets<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        // A write may race with a deletion, and the next round puts that right.
        gleaner_e2e::client::repeating(1, Duration::from_secs(1), || Ok(_ = do_the_kubelets_part()), body)
    }
}

impl Drop for StandIns {
    fn drop(&mut self) {
        _ = kubectl("delete gleanerconfig default --ignore-not-found");
        _ = kubectl("delete nodes --selector pool=stand-ins");
    }
}

fn do_the_kubelets_part() -> Result<()> {
    let pods = cluster::get("pods --all-namespaces --field-selector spec.nodeName!=lab-node,spec.nodeName!=")?;
    for pod in pods["items"].as_array().into_iter().flatten() {
        let name = format!("pod {} --namespace {}", text(pod, "/metadata/name"), text(pod, "/metadata/namespace"));
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            kubectl(&format!("delete {name} --force --wait=false"))?;
        } else if pod["status"]["phase"] == "Pending" {
            set_status(
                &name,
                &json!({"phase": "Running", "podIP": HOST, "conditions": [{"type": "Ready", "status": "True"}]}),
            )?;
        }
    }
    Ok(())
}

fn set_status(object: &str, status: &Value) -> Result<String> {
    kubectl(&format!("patch {object} --subresource status --patch {}", json!({"status": status})))
}
