//! A GPU from a claim, through the real scheduler, kubelet and containerd, and a double of NVIDIA's DRA driver.

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, NODE, Namespace, kubectl},
    driver::wait_for_reasons,
    eventually, node, repository,
    stage::GPU_REPLICA,
};

/// This GPU's device is `gpu-2`, which is the index of another.
const UUID: &str = "GPU-00000000-0000-0000-0000-000000000000";

#[test]
fn a_claimed_gpu_is_planned_and_governed() -> Result<()> {
    kubectl("apply --filename e2e/lab/dra-driver.yaml").context("this test needs Kubernetes 1.34 or later")?;
    let slice = format!("resourceslice {NODE}-gpu.nvidia.com");
    let outcome = eventually("the kubelet has registered the driver", || cluster::get(&slice))
        .and_then(|_| cluster::in_namespace("claims", serve_from_a_claim));
    if outcome.is_err() {
        _ = kubectl("logs --namespace kube-system dra-double").inspect(|log| println!("{log}"));
    }
    // The driver goes after the namespace, since the kubelet needs it to end a pod that has a claim.
    kubectl("delete --filename e2e/lab/dra-driver.yaml")?;
    kubectl(&format!("delete {slice} --ignore-not-found"))?;
    outcome
}

fn serve_from_a_claim(namespace: Namespace) -> Result<()> {
    namespace.apply(&manifests()?)?;
    let replica = eventually("the replica is ready", || namespace.ready_pod(GPU_REPLICA))?;
    let resources = &replica["spec"]["containers"][0]["resources"];
    ensure!(!resources.to_string().contains("nvidia.com/gpu"), "{resources}");
    ensure!(replica["metadata"]["annotations"]["gleaner.dev/planned-node"] == NODE, "{}", replica["metadata"]);

    wait_for_reasons(["Governed", "NotOptedIn", "NotOptedIn"])?;
    eventually("the replica answers, and its GPU alone is locked", || {
        client::infer(&namespace.service_url("ranker")?)?;
        let locks = node::clock_locks()?;
        ensure!(locks.keys().eq([UUID]), "{locks:?}");
        Ok(())
    })?;

    namespace.kubectl("delete onlineinference ranker")?;
    eventually("the clock is reset, and the claim has gone", || {
        ensure!(node::clock_locks()?.is_empty() && namespace.kubectl("get resourceclaims --output name")?.is_empty());
        Ok(())
    })
}

/// Returns the example's service, with a claim for one GPU by its UUID.
fn manifests() -> Result<String> {
    let example = std::fs::read_to_string(repository().join("examples/gpu-service.yaml"))?;
    let container = "        containers:\n          - name: triton\n";
    let (before, after) = example.split_once(container).context("the example has no container named triton")?;
    Ok(format!(
        "apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {{name: one-gpu}}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors: [{{cel: {{expression: \"device.attributes['gpu.nvidia.com'].uuid == '{UUID}'\"}}}}]
---
{before}        resourceClaims: [{{name: gpu, resourceClaimTemplateName: one-gpu}}]
{container}            resources: {{claims: [{{name: gpu}}]}}
{after}"
    ))
}
