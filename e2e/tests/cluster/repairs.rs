//! The kubelet and systemd overwrite cpusets, and the agent puts the borrowers' right.

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace},
    eventually,
    lending::Lending,
    node::{self, Container},
};

const EXCLUSIVE_POD: &str = "
apiVersion: v1
kind: Pod
metadata: {name: exclusive, labels: {app: exclusive}}
spec:
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: sleeper
      image: docker.io/library/busybox:1.37
      command: [sleep, '100000']
      resources: {requests: {cpu: 1, memory: 32Mi}, limits: {cpu: 1, memory: 32Mi}}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
";

/// Succeeds if cpusets are repaired after `cause`. The count of repairs shows that something was overwritten at all.
fn is_repaired_after(event: &str, lending: &Lending, cause: impl FnOnce() -> Result<String>) -> Result<()> {
    let repairs = || client::metric(&cluster::component("agent-cores")?, "gleaner_cgroup_repairs_total");
    let before = eventually("the partition is in force", || lending.is_in_force().and_then(|()| repairs()))?;
    cause()?;
    eventually(&format!("cpusets are repaired after {event}"), || {
        ensure!(repairs()? > before, "nothing has been repaired");
        lending.is_in_force()
    })
}

/// Some versions of systemd write every unit's cpuset again at a reload, and all do when a unit changes.
pub fn after_systemd_reloads(lending: &Lending) -> Result<()> {
    let script =
        format!("systemctl daemon-reload && systemctl set-property --runtime {} CPUWeight=2", lending.worker.unit());
    is_repaired_after("daemon-reload", lending, || node::shell(&script))
}

/// Under the static policy, a kubelet that starts writes every container's cpuset again.
pub fn after_the_kubelet_restarts(lending: &Lending) -> Result<()> {
    is_repaired_after("the kubelet's restart", lending, || node::shell("systemctl restart kubelet"))
}

/// The count of repairs is no witness here: a borrower that is parked just then needs none.
pub fn after_a_new_exclusive_pod(namespace: Namespace, lending: &Lending) -> Result<()> {
    let told_by_the_kubelet = || -> Result<Vec<String>> {
        let borrowers = [&lending.replica, &lending.worker].into_iter();
        borrowers
            .map(|it| node::shell(&format!("systemctl show --value --property AllowedCPUs {}", it.unit())))
            .collect()
    };
    let before = told_by_the_kubelet()?;
    namespace.apply(EXCLUSIVE_POD)?;
    let own = Container::of(&eventually("the exclusive pod runs", || namespace.ready_pod("app=exclusive"))?)?.cpus()?;
    eventually("the kubelet has overwritten the borrowers' cpusets", || {
        ensure!(told_by_the_kubelet()?.iter().all(|cpus| !before.contains(cpus)), "they are still {before:?}");
        Ok(())
    })?;
    eventually("nobody else is on the exclusive pod's CPU", || {
        let others = lending.trainer.container.cpus()? | lending.replica.cpus()? | lending.worker.cpus()?;
        ensure!(own.len() == 1 && !own.overlaps(&others), "it has {own}, and the others {others}");
        lending.is_in_force()
    })?;
    namespace.kubectl("delete pod exclusive").map(drop)
}
