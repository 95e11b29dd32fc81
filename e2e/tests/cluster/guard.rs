//! The guard's whole path: a job's counter, the agent's pauses, the operator's poll, and the status.

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace},
    eventually,
    lending::{Lending, start_bare_borrower},
    prometheus::Prometheus,
};

use crate::cores::start_own_borrower;

const COUNTING_JOB: &str = r#"
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata: {name: counting}
spec:
  warmup: 1s
  progress: {prometheus: {port: 9400, metric: steps_total}}
  template:
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: lab-node}
      containers:
        - {name: trainer, image: "localhost/gleaner-doubles:latest", imagePullPolicy: Never, command: [trainer-double]}
"#;

/// It is killed the first time that its probe goes unanswered.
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

pub fn pauses_offline_work_and_reports_the_slowdown(
    namespace: Namespace,
    lending: &mut Lending,
    prometheus: &Prometheus,
) -> Result<()> {
    namespace.wait_for("trainingjob trainer", "WithinBudget=Unknown/NoSignal")?;
    namespace.apply(COUNTING_JOB)?;
    namespace.wait_for("trainingjob counting", "WithinBudget=Unknown/TooFewTrials")?;
    eventually("a pause freezes the worker and spares the replica", || {
        ensure!(lending.worker.is_frozen()? && !lending.replica.is_frozen()?);
        Ok(())
    })?;

    // The workers take turns, since a slow node's own daemons use the core that a second slot would need.
    namespace.kubectl("delete pod own-borrower")?;
    let probed = start_bare_borrower(namespace, "probed", PROBED_BORROWER)?;
    eventually("a pause throttles a worker that has probes", || {
        ensure!(probed.read("../cpu.max")? == "5001 100000" && !probed.is_frozen()? && !lending.replica.is_frozen()?);
        Ok(())
    })?;
    // One at a time, since the lab's noise spoils some.
    for trials in 1..=3 {
        eventually(&format!("the job's status counts {trials} trials"), || {
            let guard = namespace.get("trainingjob counting")?["status"]["guard"].take();
            ensure!(guard["signal"] == "Counter" && guard["trials"].as_u64() >= Some(trials), "{guard}");
            Ok(())
        })?;
    }
    eventually("Prometheus has the slowdown", || {
        ensure!(!prometheus.query("count_over_time(gleaner_training_slowdown_ratio[1h]) > 1")?.is_empty());
        Ok(())
    })?;
    assert!(client::metric(&cluster::component("agent-cores")?, "gleaner_offline_paused_seconds_total")? >= 4.0);
    assert_eq!(namespace.get("pod probed")?["status"]["containerStatuses"][0]["restartCount"], 0);
    namespace.kubectl("delete trainingjob/counting pod/probed --timeout 120s")?;
    lending.worker = start_own_borrower(namespace)?;
    Ok(())
}
