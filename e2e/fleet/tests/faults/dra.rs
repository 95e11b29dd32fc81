//! GPUs from DRA, which the real scheduler allocates. The objects follow NVIDIA/k8s-dra-driver-gpu: its chart's
//! `deviceclass-gpu.yaml`, and `cmd/gpu-kubelet-plugin/deviceinfo.go`.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::{self, Namespace, kubectl, text};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::{Value, json};

use crate::{FLEET, in_namespace, operator};

const API: &str = "resource.k8s.io/v1";
const PAUSE: Duration = Duration::from_millis(100);

/// Returns a class, and a slice of two GPUs on one node.
fn driver(node: &str) -> [Value; 2] {
    let expression = "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'";
    let devices = [("gpu-0", "GPU-a"), ("gpu-1", "GPU-b")].map(|(name, uuid)| {
        let attributes =
            json!({"type": {"string": "gpu"}, "uuid": {"string": uuid}, "productName": {"string": "NVIDIA L4"}});
        json!({"name": name, "attributes": attributes, "capacity": {"memory": {"value": "23034Mi"}}})
    });
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    [
        json!({
            "apiVersion": API, "kind": "DeviceClass", "metadata": {"name": "gpu.nvidia.com"},
            "spec": {"selectors": [{"cel": {"expression": expression}}]},
        }),
        json!({
            "apiVersion": API, "kind": "ResourceSlice", "metadata": {"name": "gpus"},
            "spec": {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": devices},
        }),
    ]
}

fn claim_template(Namespace(namespace): Namespace, name: &str, mut request: Value) -> Value {
    request["deviceClassName"] = "gpu.nvidia.com".into();
    json!({
        "apiVersion": API, "kind": "ResourceClaimTemplate", "metadata": {"name": name, "namespace": namespace},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}},
    })
}

fn claiming(template: &str) -> Value {
    json!({
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}],
        "containers": [{"name": "main", "image": "main", "resources": {"claims": [{"name": "gpu"}]}}],
    })
}

fn service(Namespace(namespace): Namespace) -> Value {
    let mut service = manifests::gpu_service(namespace, "gpu-claimed");
    let gpu = &mut service["spec"]["gpu"];
    gpu["template"]["spec"] = claiming("one-gpu");
    gpu["minReplicas"] = 2.into();
    gpu["maxReplicas"] = 2.into();
    gpu["memory"] = "24Gi".into();
    service
}

/// Starts a pod that has every GPU for admin access, as the GPU operator's DCGM exporter does.
fn start_monitor(namespace: Namespace) -> Result<()> {
    kubectl(&format!("label namespace {} resource.kubernetes.io/admin-access=true", namespace.0))?;
    let metadata = json!({"name": "monitor", "namespace": namespace.0, "labels": {"app": "monitor"}});
    FLEET.apply([
        claim_template(namespace, "admin", json!({"allocationMode": "All", "adminAccess": true})),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": claiming("admin")}),
    ])?;
    until("the monitor runs", PAUSE, || namespace.ready_pod("app=monitor")).map(drop)
}

#[test]
fn replicas_with_claims_go_where_the_driver_has_gpus_and_the_plan_names_them() -> Result<()> {
    // This node's type is the worst, so only its slice can draw the replicas.
    let node = manifests::node_name(2);
    FLEET.apply(driver(&node))?;
    let outcome = in_namespace("claims", |namespace| {
        let _operator = operator(Faults::default())?;
        start_monitor(namespace)?;
        FLEET.apply([claim_template(namespace, "one-gpu", json!({}))])?;
        FLEET.apply([service(namespace)])?;
        let plan = until("both replicas are governed", PAUSE, || {
            let plan = cluster::get(&format!("nodeplan {node}"))?["spec"].take();
            ensure!(plan["gpuServers"].as_array().is_some_and(|servers| servers.len() == 2), "{plan}");
            Ok(plan)
        })?;
        let mut claimed: Vec<_> = plan["claimedGpus"].as_array().into_iter().flatten().collect();
        claimed.sort_by_key(|gpu| text(gpu, "/device"));
        ensure!(claimed.iter().map(|gpu| text(gpu, "/uuid")).eq(["GPU-a", "GPU-b"]), "{claimed:?}");
        ensure!(plan["gpuType"] == json!({"product": "NVIDIA-L4", "memoryMiB": 23034, "dra": true}), "{plan}");
        for replica in namespace.pods("gleaner.dev/role=gpu")? {
            let claim = &replica["status"]["resourceClaimStatuses"][0]["resourceClaimName"];
            ensure!(claimed.iter().any(|gpu| gpu["claim"] == *claim), "{replica}");
            ensure!(replica["spec"]["containers"][0]["resources"] == json!({"claims": [{"name": "gpu"}]}), "{replica}");
            ensure!(replica["metadata"]["annotations"]["gleaner.dev/planned-node"] == node, "{replica}");
        }
        Ok(())
    });
    kubectl("delete deviceclass/gpu.nvidia.com resourceslice/gpus")?;
    // A plan keeps its node's last GPU type, which later tests do not expect.
    kubectl(&format!(r#"patch nodeplan {node} --type merge --patch {{"spec":{{"gpuType":null}}}}"#))?;
    outcome
}

#[test]
fn a_cluster_with_no_dra_api_is_served_and_a_claim_there_is_explained() -> Result<()> {
    in_namespace("no-dra", |namespace| {
        let _operator = operator(Faults { lacks_dra: true, ..Faults::default() })?;
        FLEET.apply([manifests::gpu_service(namespace.0, "gpu"), service(namespace)])?;
        namespace.wait_for("onlineinference gpu", "Ready=True/Serving")?;
        namespace.wait_for("onlineinference gpu-claimed", "Planned=False/UnknownClaims").map(drop)
    })
}
