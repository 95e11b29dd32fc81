//! A double of a multi-GPU job: two ranks that bind themselves to a NUMA node each, and that have no counter.

use anyhow::{Result, ensure};
use gleaner_policy::cores::cpuset::CpuSet;
use serde_json::Value;

use crate::{
    cluster::Namespace,
    eventually,
    lending::start_bare_borrower,
    node::{Affinities, Container},
};

pub const JOB: &str = "trainingjob ranks";
const PODS: &str = "gleaner.dev/training-job=ranks";

/// The wide budget lets offline work run about half of the time from the start, which gives trials the soonest.
const MANIFEST: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: TrainingJob
metadata: {name: ranks}
spec:
  warmup: 1s
  maxSlowdown: 10%
  template:
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: lab-node}
      containers:
        - name: trainer
          image: localhost/gleaner-doubles:latest
          imagePullPolicy: Never
          command: [trainer-double, --rank, node0, --rank, node1]
          resources: {requests: {cpu: 200m}, limits: {nvidia.com/gpu: 2}}
";

/// The worker uses enough CPU for a trial to count. Its request keeps it off training's cores at every level of the
/// guard.
const WORKER: &str = "
apiVersion: v1
kind: Pod
metadata: {name: worker, labels: {app: worker}, annotations: {gleaner.dev/memory: 64Mi}}
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  containers:
    - name: worker
      image: localhost/gleaner-doubles:latest
      imagePullPolicy: Never
      command: [trainer-double, --busy]
      resources: {requests: {cpu: 10m}, limits: {gleaner.dev/offline-slots: 1}}
";

/// Returns the CPUs that each rank binds itself to.
pub fn masks() -> [CpuSet; 2] {
    [(0..4).collect(), (4..8).collect()]
}

pub struct Ranks {
    namespace: Namespace,
    pub container: Container,
    /// The job's threads had these masks before any borrower ran.
    pub affinities: Affinities,
}

impl Ranks {
    /// Starts the job, and returns once its ranks are bound and it offers cores.
    pub fn start(namespace: Namespace) -> Result<Self> {
        namespace.apply(MANIFEST)?;
        let container = Container::of(&eventually("the trainer runs", || namespace.ready_pod(PODS))?)?;
        let affinities = eventually("each rank and its helper thread are bound to a NUMA node", || {
            let affinities = container.affinities()?;
            let threads_on = |mask| affinities.values().filter(|cpus| **cpus == mask).count();
            ensure!(masks().map(threads_on) == [2, 2], "{affinities:?}");
            Ok(affinities)
        })?;
        namespace.wait_for(JOB, "Lending=True")?;
        Ok(Self { namespace, container, affinities })
    }

    /// Succeeds if the same threads run, each with the mask that it had.
    pub fn have_their_affinities(&self) -> Result<()> {
        let now = self.container.affinities()?;
        ensure!(now == self.affinities, "the trainer's threads had {:?}, and now have {now:?}", self.affinities);
        Ok(())
    }

    /// Starts the offline pod `worker`, whose cost the guard can measure.
    pub fn start_worker(&self) -> Result<Container> {
        start_bare_borrower(self.namespace, "worker", WORKER)
    }

    /// Deletes the job, and returns once its pod has gone.
    pub fn end(self) -> Result<()> {
        self.namespace.kubectl(&format!("delete {JOB}"))?;
        eventually("the trainer has ended", || {
            ensure!(self.namespace.pods(PODS)?.is_empty());
            Ok(())
        })
    }
}

/// Returns a job's `status.guard` once it has a slowdown by this signal.
pub fn measured_slowdown(namespace: Namespace, job: &str, signal: &str) -> Result<Value> {
    let guard_with = |trials: u64| {
        eventually(&format!("the status counts {trials} of 3 trials by the signal {signal}"), || {
            let guard = namespace.get(job)?["status"]["guard"].take();
            ensure!(guard["signal"] == signal && guard["trials"].as_u64() >= Some(trials), "{guard}");
            Ok(guard)
        })
    };
    // Each trial has a wait of its own, since the lab's noise spoils some.
    guard_with(1)?;
    guard_with(2)?;
    let guard = guard_with(3)?;
    ensure!(guard["slowdownPercent"].is_number() && guard["marginPercent"].is_number(), "no slowdown is in {guard}");
    Ok(guard)
}
