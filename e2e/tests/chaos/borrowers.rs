use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{self, has_condition},
    eventually,
    lending::{Lending, start_bare_borrower},
    node::Container,
    stage::NAMESPACE,
};

use crate::{no_rejected_pod_is_left, on_stage, recovers, shell, with_load};

const JOB: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: OfflineInference
metadata: {name: late}
spec:
  input: {uri: 's3://in'}
  output: {uri: 's3://out'}
  shards: 1
  template:
    spec:
      containers: [{name: worker, image: 'docker.io/library/busybox:1.37', command: ['true']}]
";

/// Runs a case without the stage's worker, since a slow node's own daemons use the core that a second slot would need.
/// The next case makes the worker anew.
fn in_the_workers_place(case: impl FnOnce(Lending) -> Result<()>) -> Result<()> {
    let outcome = on_stage(|lending| {
        NAMESPACE.kubectl("delete deployment worker --cascade=foreground")?;
        case(lending)
    });
    let tidied = NAMESPACE.kubectl("delete --ignore-not-found --wait=false pod/rogue offlineinference/late");
    outcome.and(tidied.map(drop))
}

/// Starts a borrower that runs `script` once [`Container::set_busy`] tells it to.
fn start_rogue(script: &str) -> Result<Container> {
    let manifest = format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: rogue, labels: {{app: rogue}}, annotations: {{gleaner.dev/memory: 96Mi}}}},
          spec: {{restartPolicy: Never, terminationGracePeriodSeconds: 1, tolerations: [{{key: nvidia.com/gpu, operator: Exists}}],
            containers: [{{name: rogue, image: 'docker.io/library/busybox:1.37', resources: {{limits: {{gleaner.dev/offline-slots: 1}}}},
              command: [sh, -c, 'until [ -e /tmp/busy ]; do sleep 1; done; {script}']}}]}}}}"
    );
    start_bare_borrower(NAMESPACE, "rogue", &manifest)
}

#[test]
fn one_that_forks_or_leaks_without_end_is_stopped_alone() -> Result<()> {
    in_the_workers_place(|lending| {
        with_load(|| {
            let rogue = start_rogue("(while :; do sleep 9999 & done); exec sleep 9999")?;
            recovers(
                "a borrower forks without end",
                || rogue.set_busy(true),
                || {
                    ensure!(rogue.read("../pids.events")? != "max 0", "no fork has been refused");
                    Ok(())
                },
            )?;
            assert_eq!(rogue.read("../pids.peak")?, "128");
            NAMESPACE.kubectl("delete pod rogue")?;

            let rogue = start_rogue("exec tail /dev/zero")?;
            recovers(
                "a borrower leaks memory",
                || rogue.set_busy(true),
                || {
                    let status = NAMESPACE.get("pod rogue")?["status"].take();
                    ensure!(status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 137, "{status}");
                    Ok(())
                },
            )?;
            lending.replica.alive().and(lending.trainer.container.alive()).map(drop)
        })
    })
}

/// While the kubelet is stopped, the scheduler goes by the kubelet's last report.
#[test]
fn one_whose_surplus_vanishes_before_admission_is_retried_and_costs_its_job_nothing() -> Result<()> {
    in_the_workers_place(|_| {
        eventually("a slot is free", || {
            ensure!(cluster::allocatable("gleaner.dev/offline-slots")? >= 1);
            Ok(())
        })?;
        shell("systemctl stop kubelet")?;
        NAMESPACE.apply(JOB)?;
        NAMESPACE.kubectl("wait --for create job/late-batch")?;
        eventually("its pod is bound", || {
            has_condition(
                &NAMESPACE.get("pods --selector gleaner.dev/offline-inference=late")?["items"][0],
                "PodScheduled=True",
            )
        })?;
        NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 4}")?;
        NAMESPACE.wait_for("trainingjob llama", "Lending=False/NoSurplus")?;
        shell("sleep 8 && systemctl start kubelet")?;
        eventually("the kubelet has rejected it", || {
            ensure!(NAMESPACE.get("job late-batch")?["status"]["failed"].as_u64() >= Some(1));
            Ok(())
        })?;
        let give_back = || NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 1}");
        recovers("the surplus returns to a worker that was rejected", give_back, || {
            has_condition(&NAMESPACE.get("offlineinference late")?, "Complete=True")?;
            no_rejected_pod_is_left()
        })
    })
}
