use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{Namespace, kubectl, text},
    eventually,
    node::Container,
};
use serde_json::Value;

use crate::in_namespace;

const GROUP: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata: {name: pair}
spec:
  workers: 2
  maxRestarts: 1
  template:
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: lab-node}
      containers: [{name: trainer, image: 'docker.io/library/busybox:1.37', command: [sleep, '100000']}]
";

/// Kubeflow Trainer runs a TrainJob as a JobSet of the same name. Its first version had labels of its own.
const FOREIGN_LABELS: [(&str, &str); 2] = [
    ("llama", "jobset.sigs.k8s.io/jobset-name: llama, jobset.sigs.k8s.io/replicatedjob-name: node"),
    ("bert", "training.kubeflow.org/job-name: bert, training.kubeflow.org/replica-type: master"),
];
const LENDERS: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: GleanerConfig
metadata: {name: default}
spec:
  lenders:
    - {groupBy: jobset.sigs.k8s.io/jobset-name, warmup: 1s}
    - {groupBy: training.kubeflow.org/job-name, warmup: 1s}
";

fn fresh_workers(namespace: Namespace, old: &[Value]) -> Result<Vec<Value>> {
    eventually("two new workers run", || {
        let pods = namespace.pods("gleaner.dev/training-job=pair")?;
        let is_new = |pod: &Value| old.iter().all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]);
        ensure!(pods.len() == 2 && pods.iter().all(|pod| is_new(pod) && pod["status"]["phase"] == "Running"));
        Ok(pods)
    })
}

#[test]
fn workers_restart_together_until_the_limit() -> Result<()> {
    in_namespace("group", |namespace| {
        namespace.apply(GROUP)?;
        let first = fresh_workers(namespace, &[])?;
        Container::of(&first[1])?.signal("KILL")?;
        let second = fresh_workers(namespace, &first)?;
        Container::of(&second[0])?.signal("KILL")?;
        let job = namespace.wait_for("trainingjob pair", "Failed=True/WorkerFailed")?;
        assert_eq!(job["status"]["restarts"], 1);
        assert!(job["status"]["conditions"].to_string().contains("exit code 137"), "{job}");
        Ok(())
    })
}

#[test]
fn kubeflows_and_jobsets_pods_are_adopted_and_left_as_they_were() -> Result<()> {
    in_namespace("adoption", |namespace| {
        for (name, labels) in FOREIGN_LABELS {
            namespace.apply(&format!(
                "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, labels: {{{labels}}}}},
                  spec: {{terminationGracePeriodSeconds: 1, tolerations: [{{operator: Exists}}],
                    nodeSelector: {{kubernetes.io/hostname: lab-node}},
                    containers: [{{name: c, image: 'docker.io/library/busybox:1.37', command: [sleep, '100000']}}]}}}}"
            ))?;
        }
        namespace.kubectl("wait pod/llama pod/bert --for condition=Ready --timeout 300s")?;
        let pods = || ["pod llama", "pod bert"].map(|pod| namespace.get(pod).ok().map(|it| it["metadata"].clone()));
        let before = pods();

        namespace.apply(LENDERS)?;
        let adopted = eventually("both runs lend", || {
            let jobs = namespace.get("trainingjobs")?;
            let lends = |index: usize| text(&jobs["items"][index], "/status/conditions/0/status") == "True";
            ensure!(lends(0) && lends(1), "{jobs}");
            Ok(())
        });
        kubectl("delete gleanerconfig default")?;
        adopted?;
        eventually("their TrainingJobs have gone", || {
            ensure!(namespace.kubectl("get trainingjobs -o name")?.is_empty());
            Ok(())
        })?;
        assert_eq!(pods(), before);
        Ok(())
    })
}
