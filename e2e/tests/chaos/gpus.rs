use anyhow::{Result, ensure};
use gleaner_e2e::{
    chaos::report,
    client,
    cluster::{self, has_condition, text},
    eventually,
    node::{self, Container},
    stage::{self, CPU_REPLICA, GPU_REPLICA, NAMESPACE},
};

use crate::{no_clock_is_locked, on_stage, recovers, shell, with_gpu_load, with_load};

const SERVICE: &str = "onlineinference ranker";
/// This pod needs both GPUs, and its first act is to look at their clocks.
const HEIR: &str = "
apiVersion: v1
kind: Pod
metadata: {name: heir}
spec:
  restartPolicy: Never
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  containers:
    - name: trainer
      image: docker.io/library/busybox:1.37
      command: [cat, /run/nvidia/driver/locks.json]
      resources: {limits: {nvidia.com/gpu: 2}}
";

fn is_released_for(reason: &str) -> Result<()> {
    has_condition(&NAMESPACE.get(SERVICE)?, &format!("ClocksGoverned=False/{reason}"))?;
    no_clock_is_locked()
}

fn is_governed() -> Result<()> {
    has_condition(&NAMESPACE.get(SERVICE)?, "ClocksGoverned=True")?;
    ensure!(!node::clock_locks()?.is_empty(), "no clock is locked");
    Ok(())
}

/// The operator is paused, so the plan still says that the GPU is the old replica's.
#[test]
fn one_that_passes_to_training_is_reset_first() -> Result<()> {
    on_stage(|_| {
        let operator = Container::of(&cluster::component("operator")?)?;
        NAMESPACE.apply(HEIR)?;
        operator.signal("STOP")?;
        let start = std::time::Instant::now();
        NAMESPACE.kubectl(&format!("delete pod --wait=false --selector {GPU_REPLICA}"))?;
        let released = eventually("the clock is released", no_clock_is_locked).map(|()| start.elapsed());
        let seen = eventually("the heir has run", || {
            ensure!(NAMESPACE.get("pod heir")?["status"]["phase"] == "Succeeded");
            NAMESPACE.kubectl("logs heir")
        });
        // This fails if the kubelet has already given up on the operator.
        _ = operator.signal("CONT");
        NAMESPACE.kubectl("delete pod heir")?;
        assert_eq!(seen?, "{}");
        report("a governed GPU passes to a training pod", released?);
        Ok(())
    })
}

#[test]
fn bad_metrics_and_a_jump_of_the_wall_clock_release_clocks_and_move_no_replica() -> Result<()> {
    on_stage(|_| {
        let replicas = || {
            [CPU_REPLICA, GPU_REPLICA].map(|it| {
                NAMESPACE
                    .pods(it)
                    .ok()
                    .map(|pods| pods.iter().map(|pod| pod["metadata"]["uid"].clone()).collect::<Vec<_>>())
            })
        };
        let before = replicas();
        let server = NAMESPACE.ready_pod(GPU_REPLICA)?;
        let set_fault =
            |name| client::get(&format!("http://{}:8000/fault/{name}", text(&server, "/status/podIP"))).map(drop);
        with_load(|| {
            let try_fault = |fault: &'static str, reason: &str| {
                eventually("the GPU is governed", is_governed)?;
                recovers(
                    &format!("a GPU server's metrics are {fault}"),
                    || set_fault(fault),
                    || is_released_for(reason),
                )?;
                set_fault("none")
            };
            try_fault("missing", "NoMetrics")?;
            try_fault("renamed", "NoMetrics")?;
            try_fault("nonsense", "BadMetrics")?;
            // With one client the GPU is so seldom busy that the agent may find the figures implausible first.
            with_gpu_load(|| try_fault("stuck", "StuckMetrics"))?;
            eventually("the GPU is governed", is_governed)?;
            let resets = gleaner_e2e::driver::calls("reset")?;
            recovers(
                "a GPU server's counters are reset",
                || set_fault("reset"),
                || {
                    ensure!(gleaner_e2e::driver::calls("reset")? > resets, "the clock has not been released");
                    is_governed()
                },
            )?;
            for (way, jump) in [("forward", "+1 hour"), ("back", "-1 hour")] {
                let set = || shell(&format!("date --set '{jump}'"));
                recovers(&format!("the node's wall clock jumps {way}"), set, || is_released_for("ClockJumped"))?;
                eventually("the GPU is governed again", is_governed)?;
            }
            stage::in_force().map(drop)
        })?;
        assert_eq!(replicas(), before);
        Ok(())
    })
}
