//! The guard's path from a job's own counter to its status and to Prometheus.

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace},
    eventually,
    lending::{Lending, start_bare_borrower},
    node::Pace,
    prometheus::Prometheus,
    ranks::measured_slowdown,
};

use crate::cores::start_own_borrower;

/// The job's pod is BestEffort. The wide budget gives trials the soonest.
const COUNTING_JOB: &str = r#"
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata: {name: counting}
spec:
  warmup: 1s
  maxSlowdown: 10%
  progress: {prometheus: {port: 9400, metric: steps_total}}
  template:
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: lab-node}
      containers:
        - {name: trainer, image: "localhost/gleaner-doubles:latest", imagePullPolicy: Never, command: [trainer-double]}
"#;

/// This borrower is killed the first time that its liveness probe goes unanswered.
const PROBED_BORROWER: &str = "
apiVersion: v1
kind: Pod
metadata: {name: probed, labels: {app: probed}}
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  containers:
    - name: worker
      image: localhost/gleaner-doubles:latest
      imagePullPolicy: Never
      command: [trainer-double, --busy]
      resources: {limits: {gleaner.dev/offline-slots: 1}}
      startupProbe: {httpGet: {port: 9400, path: /metrics}, periodSeconds: 2, failureThreshold: 60}
      livenessProbe: {httpGet: {port: 9400, path: /metrics}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 1}
";

pub fn measures_a_job_by_its_counter(
    namespace: Namespace,
    lending: &mut Lending,
    prometheus: &Prometheus,
) -> Result<()> {
    namespace.wait_for("trainingjob trainer", "WithinBudget=Unknown/NoSignal")?;
    let paused_seconds = || client::metric(&cluster::component("agent-cores")?, "gleaner_offline_paused_seconds_total");
    let paused_before = paused_seconds()?;
    assert_eq!(lending.replica.read("../cpu.idle")?, "0");
    // The workers take turns, since a slow node's own daemons use the core that a second slot would need.
    namespace.kubectl("delete pod own-borrower")?;
    // It starts before there are pauses, in which an emulated node could overrun its startup probe.
    let probed = start_bare_borrower(namespace, "probed", PROBED_BORROWER)?;
    namespace.apply(COUNTING_JOB)?;
    namespace.wait_for("trainingjob counting", "WithinBudget=Unknown/TooFewTrials")?;
    eventually("the replica yields to a BestEffort trainer", || {
        ensure!(lending.replica.read("../cpu.idle")? == "1");
        Ok(())
    })?;

    eventually("a pause throttles a worker that has probes, and spares the replica", || {
        let worker = probed.state()?;
        let replica = lending.replica.state()?;
        ensure!(worker.pace == Pace::Throttled && replica.pace == Pace::Running, "they are {worker} and {replica}");
        Ok(())
    })?;
    measured_slowdown(namespace, "trainingjob counting", "Counter")?;
    eventually("Prometheus has the slowdown", || {
        ensure!(!prometheus.query("count_over_time(gleaner_training_slowdown_ratio[1h]) > 1")?.is_empty());
        Ok(())
    })?;
    assert!(paused_seconds()? - paused_before >= 4.0);
    assert_eq!(namespace.get("pod probed")?["status"]["containerStatuses"][0]["restartCount"], 0);
    namespace.kubectl("delete trainingjob/counting pod/probed --timeout 120s")?;
    lending.worker = start_own_borrower(namespace)?;
    eventually("the replica has its weight back", || {
        ensure!(lending.replica.read("../cpu.idle")? == "0");
        Ok(())
    })
}
