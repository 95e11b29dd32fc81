//! Fifty objects that the operator cannot finish with, in three namespaces of their own.

use std::{net::TcpListener, time::Duration};

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::{Namespace, delete_namespaces, kubectl};
use serde_json::{Value, json};

use crate::{Fleet, manifests, until};

/// Borrowers in this namespace have outlived their trainer, and a disruption budget forbids their eviction.
pub const BUDGETED: Namespace = Namespace("budgeted");
/// In this namespace, a webhook that never answers must admit the services' children.
pub const HUNG: Namespace = Namespace("hung");
/// Routers in this namespace accept a poll, and never answer it.
pub const DEAD: Namespace = Namespace("dead");

pub const BORROWERS: usize = 17;
const HUNG_SERVICES: usize = 17;
const DEAD_SERVICES: usize = 16;
/// The borrowers' node is tainted, so that nothing else is placed on it.
const NODE: usize = 9999;

pub struct Stuck<'a> {
    fleet: &'a Fleet,
    _webhook: TcpListener,
}

impl<'a> Stuck<'a> {
    /// Creates the stuck objects. An operator must be running.
    pub fn create(fleet: &'a Fleet) -> Result<Self> {
        for object in [BUDGETED, HUNG, DEAD].into_iter().flat_map(|namespace| manifests::namespace(namespace.0)) {
            fleet.apply([object])?;
        }
        let listener = TcpListener::bind("127.0.0.1:0")?;
        fleet.apply([webhook(listener.local_addr()?.port())])?;
        fleet.apply((0..DEAD_SERVICES).map(|number| manifests::cpu_service(DEAD.0, &format!("dead-{number}"))))?;
        strand_borrowers(fleet)?;
        fleet.apply((0..HUNG_SERVICES).map(|number| manifests::cpu_service(HUNG.0, &format!("hung-{number}"))))?;
        Ok(Self { fleet, _webhook: listener })
    }

    pub fn remove(self) -> Result<()> {
        kubectl("delete validatingwebhookconfiguration hung")?;
        delete_namespaces(&[BUDGETED.0, HUNG.0, DEAD.0])?;
        let node = manifests::node_name(NODE);
        kubectl(&format!("delete --ignore-not-found node/{node} nodeplan/{node}"))?;
        self.fleet.state().agents.remove(&node);
        Ok(())
    }
}

/// Leaves borrowers without a trainer. A pod that has not started is evicted whatever its budget, so the trainer ends
/// only once they all run.
fn strand_borrowers(fleet: &Fleet) -> Result<()> {
    let name = manifests::node_name(NODE);
    let mut node = manifests::node(NODE);
    node["spec"] = json!({"taints": [{"key": "stuck", "effect": "NoSchedule"}]});
    fleet.apply([node])?;
    fleet.apply([
        manifests::trainer(BUDGETED.0, "trainer", "ends", NODE),
        manifests::training_job(BUDGETED.0, "ends"),
    ])?;
    BUDGETED.wait_for("trainingjob ends", "Lending=True")?;
    let borrower = |number| {
        let container =
            json!({"name": "main", "image": "main", "resources": {"limits": {"gleaner.dev/offline-slots": 1}}});
        json!({
            "apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": name, "containers": [container]},
            "metadata": {"name": format!("borrower-{number}"), "namespace": BUDGETED.0, "labels": {"app": "borrower"}},
        })
    };
    fleet.apply((0..BORROWERS).map(borrower))?;
    BUDGETED.kubectl(&format!("create pdb all --selector app=borrower --min-available {BORROWERS}"))?;
    until("the budget counts every borrower", Duration::from_millis(200), || {
        ensure!(BUDGETED.get("pdb all")?["status"]["currentHealthy"] == BORROWERS);
        Ok(())
    })?;
    BUDGETED.kubectl("delete pod trainer").map(drop)
}

fn webhook(port: u16) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "hung"},
        "webhooks": [{
            "name": "hung.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
            "clientConfig": {"url": format!("https://127.0.0.1:{port}")},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": HUNG.0}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps", "pods"]}],
        }],
    })
}
