use anyhow::{Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, NODE, kubectl, text},
    eventually,
    lending::Lending,
    node::{self, Container, Pace},
    stage::{self, CPU_REPLICA, GPU_REPLICA, NAMESPACE, WORKER},
};

use crate::{is_held, on_stage, recovers};

/// This server is someone's own, so only its clock can yield.
const ADOPTED: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata: {name: adopted}
spec:
  slo: [{target: 1s}]
  gpu: {server: Triton, selector: {matchLabels: {app: adopted}}}
---
apiVersion: v1
kind: Pod
metadata: {name: adopted, labels: {app: adopted}}
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{operator: Exists}]
  nodeSelector: {kubernetes.io/hostname: lab-node}
  containers:
    - name: triton
      image: nvcr.io/nvidia/tritonserver:25.10-py3
      command: [tritonserver, --metrics-config, summary_latencies=true]
      resources: {limits: {nvidia.com/gpu: 1}}
";

#[test]
fn under_a_limit_that_training_alone_exceeds_all_inference_yields_and_then_returns() -> Result<()> {
    let outcome = on_stage(|lending| {
        NAMESPACE.apply(ADOPTED)?;
        let server = eventually("the adopted server runs", || NAMESPACE.ready_pod("app=adopted"))?;
        let url = format!("http://{}:8000", text(&server, "/status/podIP"));
        let gpu = Container::of(&server)?.variable("NVIDIA_VISIBLE_DEVICES")?;
        eventually("it answers", || client::infer(&url))?;
        client::under_load(&url, Load::High, || impose_and_lift(&lending, &gpu))
    });
    kubectl("delete gleanerconfig default --ignore-not-found")?;
    NAMESPACE.kubectl("delete --ignore-not-found pod/adopted onlineinference/adopted").and(outcome)?;
    Ok(())
}

/// The adopted server on `gpu` is overloaded, so nothing but the budget would lower its clock.
fn impose_and_lift(lending: &Lending, gpu: &str) -> Result<()> {
    let clock = || anyhow::Ok(node::clock_locks()?.get(gpu).copied().unwrap_or(node::DEFAULT_MHZ));
    let has_the_default_clock = || {
        ensure!(clock()? == node::DEFAULT_MHZ, "the busy GPU is locked");
        Ok(())
    };
    set_budget("Observe")?;
    eventually("the agent's readings are counted, and the status says who would yield", || {
        let status = cluster::get("gleanerconfig default")?["status"].take();
        let of_node = &status["powerLimits"][1];
        ensure!(of_node["unmeasuredGpus"] == 0 && of_node["measuredWatts"].as_u64() > Some(300), "{status}");
        ensure!(status["offlinePausedOn"][0] == NODE && status["enforced"].is_null(), "{status}");
        has_the_default_clock().and_then(|()| lending.is_in_force())
    })?;

    let has_yielded = || {
        // An earlier case may have left a replica on the stand-in, where no kubelet ends it.
        let replicas = [NAMESPACE.pods(CPU_REPLICA)?, NAMESPACE.pods(GPU_REPLICA)?].concat();
        ensure!(replicas.iter().all(|pod| text(pod, "/spec/nodeName") != NODE), "a replica is left");
        let mhz = clock()?;
        ensure!(mhz.abs_diff(node::DEFAULT_MHZ * 2 / 3) < 30, "the busy GPU is at {mhz} MHz");
        // A worker that stays paused is evicted.
        if let Ok(worker) = NAMESPACE.ready_pod(WORKER) {
            is_held(&Container::of(&worker)?, &[Pace::Frozen, Pace::Throttled])?;
        }
        lending.trainer.is_untouched()
    };
    recovers("a power limit falls below training's draw", || set_budget("Enforce"), has_yielded)?;
    cluster::has_condition(&cluster::get("gleanerconfig default")?, "WithinPowerBudget=False/TrainingOverLimit")?;

    let lift = || kubectl("delete gleanerconfig default").map(drop);
    recovers("that limit is lifted", lift, || has_the_default_clock().and_then(|()| stage::in_force().map(drop)))
}

/// The group only sets the real node's figures apart from those of the stand-in, which has no agent.
fn set_budget(mode: &str) -> Result<()> {
    let group =
        format!("{{name: real, watts: 100000, nodeSelector: {{matchLabels: {{kubernetes.io/hostname: {NODE}}}}}}}");
    cluster::configure(&format!("powerBudget: {{mode: {mode}, watts: 1, groups: [{group}]}}"))
}
