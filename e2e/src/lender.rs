//! A training job that does nothing but lend.

use anyhow::Result;

use crate::cluster::Namespace;

const LENDER: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata: {name: lender}
spec:
  warmup: 1s
  template:
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: lab-node}
      containers: [{name: trainer, image: 'docker.io/library/busybox:1.37', command: [sleep, '100000']}]
";

/// Starts the job and waits until it lends. It keeps one of the node's four cores, and the node's own daemons may need
/// another.
pub fn start(namespace: Namespace) -> Result<()> {
    namespace.apply(LENDER)?;
    namespace.wait_for("trainingjob lender", "Lending=True").map(drop)
}

/// Makes the job keep this many cores, as a burst would, but without spending the lab's few real CPUs.
pub fn set_cores_kept(namespace: Namespace, cores: u32) -> Result<()> {
    namespace.patch("trainingjob lender", &format!("{{minCoresPerPod: {cores}}}"))
}
