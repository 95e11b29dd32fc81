//! Someone's own Deployment, with two GPUs and no profile, while everything that can go wrong does.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, NODE, Namespace, SYSTEM, kubectl, text},
    driver::{self, set_faults, wait_for_reasons},
    eventually,
    node::{self, Container},
};

use crate::account;

const SERVICE: &str = "onlineinference adopted";
const OBJECTS: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata: {name: adopted}
spec:
  slo: [{target: 4s}]
  gpu: {server: Triton, selector: {matchLabels: {app: triton}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: triton}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton}
  maxReplicas: 1
  metrics: [{type: Pods, pods: {metric: {name: DCGM_FI_DEV_GPU_UTIL}, target: {type: AverageValue, averageValue: 70}}}]
";

/// Deploys the server, and returns its URL once it answers.
fn deploy(namespace: Namespace, arguments: &str, gpus: &str) -> Result<String> {
    let earlier = namespace.pods("app=triton")?;
    namespace.apply(&format!(
        "apiVersion: apps/v1
kind: Deployment
metadata: {{name: triton}}
spec:
  strategy: {{type: Recreate}}
  selector: {{matchLabels: {{app: triton}}}}
  template:
    metadata: {{labels: {{app: triton}}}}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations: [{{operator: Exists}}]
      nodeSelector: {{kubernetes.io/hostname: lab-node}}
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:25.10-py3
          command: [tritonserver, {arguments}]
          resources: {{limits: {{{gpus}}}}}"
    ))?;
    eventually("the new server answers", || {
        let pod = namespace.ready_pod("app=triton")?;
        ensure!(earlier.iter().all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]));
        let url = format!("http://{}:8000", text(&pod, "/status/podIP"));
        client::infer(&url).map(|()| url)
    })
}

#[test]
fn clocks_are_learned_and_are_given_back_whenever_there_is_doubt() -> Result<()> {
    cluster::in_namespace("safety", |namespace| {
        set_faults(&[])?;
        only_the_gpu_half_is_privileged()?;
        namespace.apply(OBJECTS)?;
        let locks = driver::calls("lock")?;
        deploy(namespace, "", "nvidia.com/gpu: 2")?;
        let service = namespace.wait_for(SERVICE, "ClocksGoverned=False/NoPercentiles")?;
        assert!(service.to_string().contains("summary_latencies=true") && driver::calls("lock")? == locks);
        namespace.wait_for(SERVICE, "AutoscalerConflict=True")?;

        let summaries = "--metrics-config, summary_latencies=true";
        let url = deploy(namespace, summaries, "nvidia.com/gpu: 2")?;
        client::repeating(3, Duration::from_millis(400), || client::infer(&url), || under_load(namespace, &url))?;

        deploy(namespace, summaries, "nvidia.com/gpu.shared: 1")?;
        wait_for_reasons(["NotOptedIn", "NotOptedIn", "Shared"])?;
        nothing_is_locked("the GPUs have lost their owner")
    })
}

fn under_load(namespace: Namespace, url: &str) -> Result<()> {
    both_are_locked_together()?;
    for (question, reply, reason) in [("processes 1", "ok 1", "Shared"), ("clock 1", "err 15", "GpuLost")] {
        set_faults(&[(question, reply)])?;
        wait_for_reasons([reason, reason, "NotOptedIn"])?;
        nothing_is_locked(reason)?;
        set_faults(&[])?;
        both_are_locked_together()?;
    }
    a_hung_call_holds_up_no_other_gpu(url)?;
    eventually("a profile has been learned", || namespace.get("modelprofile adopted-learned"))?;
    a_refused_lock_is_not_retried_and_saves_nothing(url)?;
    observing_writes_nothing(namespace)?;
    nvml_is_let_go_for_an_upgrade_and_may_come_back_late(namespace)?;
    a_new_agent_resets_what_an_earlier_one_left(url)
}

fn only_the_gpu_half_is_privileged() -> Result<()> {
    for name in ["daemonset gleaner-agent-gpus", "daemonset gleaner-agent-cores", "deployment gleaner-operator"] {
        let spec = SYSTEM.get(name)?["spec"].to_string();
        assert_eq!(spec.contains("privileged") || spec.contains("SYS_ADMIN"), name.ends_with("gpus"), "{name}");
    }
    Ok(())
}

fn both_are_locked_together() -> Result<()> {
    eventually("both GPUs have one lower clock", || {
        let clocks: Vec<_> = node::clock_locks()?.into_values().collect();
        ensure!(matches!(clocks[..], [a, b] if a == b && a < node::DEFAULT_MHZ), "{clocks:?}");
        Ok(())
    })
}

fn nothing_is_locked(why: &str) -> Result<()> {
    eventually(&format!("nothing is locked: {why}"), || {
        ensure!(node::clock_locks()?.is_empty());
        Ok(())
    })
}

fn set_silent(url: &str, is_silent: bool) -> Result<()> {
    client::get(&format!("{url}/silence/{is_silent}")).map(drop)
}

fn stale_metrics_release_the_clocks(url: &str, third_gpu: &str) -> Result<()> {
    set_silent(url, true)?;
    wait_for_reasons(["NoMetrics", "NoMetrics", third_gpu])?;
    nothing_is_locked("the metrics are stale")?;
    set_silent(url, false)?;
    both_are_locked_together()
}

fn a_hung_call_holds_up_no_other_gpu(url: &str) -> Result<()> {
    let restarts =
        || anyhow::Ok(cluster::component("agent-gpus")?["status"]["containerStatuses"][0]["restartCount"].take());
    let before = restarts()?;
    set_faults(&[("clock 3", "hang")])?;
    wait_for_reasons(["Governed", "Governed", "NvmlHung"])?;
    stale_metrics_release_the_clocks(url, "NvmlHung")?;
    assert_eq!(restarts()?, before);
    set_faults(&[])?;
    wait_for_reasons(["Governed", "Governed", "NotOptedIn"])
}

fn a_refused_lock_is_not_retried_and_saves_nothing(url: &str) -> Result<()> {
    set_silent(url, true)?;
    nothing_is_locked("before the refusals")?;
    set_faults(&[("lock 1", "err 4"), ("lock 2", "err 3")])?;
    let locks = driver::calls("lock")?;
    let saved = account("adopted", "modelled_saving_joules")?;
    set_silent(url, false)?;
    wait_for_reasons(["NoPermission", "NotSupported", "NotOptedIn"])?;
    let answered = account("adopted", "requests")?;
    eventually("more requests have been accounted for", || {
        ensure!(account("adopted", "requests")? > answered + 30.0);
        Ok(())
    })?;
    assert!(driver::calls("lock")? <= locks + 6 && account("adopted", "modelled_saving_joules")? == saved);
    set_faults(&[])?;
    both_are_locked_together()
}

fn observing_writes_nothing(namespace: Namespace) -> Result<()> {
    namespace.patch(SERVICE, "{mode: Observe}")?;
    wait_for_reasons(["Observing", "Observing", "NotOptedIn"])?;
    nothing_is_locked("the mode is Observe")?;
    let locks = driver::calls("lock")?;
    eventually("a clock would be locked", || {
        client::metric(&cluster::component("agent-gpus")?, "gleaner_gpu_wanted_clock_hertz")
    })?;
    assert_eq!(driver::calls("lock")?, locks);
    namespace.patch(SERVICE, "{mode: Enforce}")?;
    both_are_locked_together()
}

fn nvml_is_let_go_for_an_upgrade_and_may_come_back_late(namespace: Namespace) -> Result<()> {
    let shutdowns = driver::calls("shutdown")?;
    kubectl(&format!("label node {NODE} nvidia.com/gpu.deploy.dcgm=paused-for-driver-upgrade"))?;
    namespace.wait_for(SERVICE, "ClocksGoverned=False/DriverUpgrade")?;
    eventually("NVML has been shut down", || {
        ensure!(driver::calls("shutdown")? > shutdowns);
        Ok(())
    })?;
    assert_eq!(node::clock_locks()?, [].into());
    set_faults(&[("init", "err 9")])?;
    kubectl(&format!("label node {NODE} nvidia.com/gpu.deploy.dcgm-"))?;
    namespace.wait_for(SERVICE, "ClocksGoverned=False/NvmlUnavailable")?;
    set_faults(&[("mig 3", "ok 1")])?;
    wait_for_reasons(["Governed", "Governed", "Shared"])?;
    set_faults(&[])?;
    wait_for_reasons(["Governed", "Governed", "NotOptedIn"])?;
    both_are_locked_together()
}

/// The watchdog is stopped and the server is silent, so that only the new agent's start can be what resets the clocks.
fn a_new_agent_resets_what_an_earlier_one_left(url: &str) -> Result<()> {
    let pod = cluster::component("agent-gpus")?;
    let agent = Container::named(&pod, "agent")?;
    let watchdog = Container::named(&pod, "watchdog")?;
    watchdog.signal("STOP")?;
    eventually("the agent is stopped with clocks locked", || {
        agent.signal("STOP")?;
        if node::clock_locks()?.is_empty() {
            agent.signal("CONT")?;
            bail!("none was locked just then");
        }
        Ok(())
    })?;
    set_silent(url, true)?;
    agent.signal("KILL")?;
    nothing_is_locked("a new agent has started")?;
    watchdog.signal("CONT")?;
    set_silent(url, false)?;
    both_are_locked_together()
}
