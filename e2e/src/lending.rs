//! A trainer and its two kinds of borrower, as the kernel has them.

use anyhow::{Result, ensure};
use gleaner_policy::{cpuset::CpuSet, topology::Topology};

use crate::{
    cluster::Namespace,
    eventually,
    node::{self, Container},
};

pub struct Trainer {
    pub container: Container,
    /// Where it could run before anything was lent.
    pub own_cpus: CpuSet,
}

/// A node on which all three zones are in use.
pub struct Lending {
    pub trainer: Trainer,
    pub replica: Container,
    pub worker: Container,
}

impl Lending {
    pub fn is_in_force(&self) -> Result<()> {
        let (trainer, replica, worker) = (self.trainer.container.cpus()?, self.replica.cpus()?, self.worker.cpus()?);
        ensure!(is_one_whole_core(replica), "the replica has {replica}");
        ensure!(
            trainer == self.trainer.own_cpus - replica && trainer != self.trainer.own_cpus,
            "the trainer has {trainer}"
        );
        ensure!(!worker.overlaps(&replica) && worker.len() < 6 && !self.worker.is_frozen()?, "the worker has {worker}");
        Ok(())
    }

    pub fn is_undone(&self) -> Result<()> {
        let trainer = self.trainer.container.cpus()?;
        ensure!(trainer == self.trainer.own_cpus, "the trainer has {trainer}");
        // What the kubelet gives any pod that has no CPUs of its own.
        let all: CpuSet = (0..8).collect();
        let shared_pool = if trainer == all { all } else { all - trainer };
        for borrower in [&self.replica, &self.worker] {
            ensure!(borrower.cpus()? == shared_pool && !borrower.is_frozen()?, "a borrower has {}", borrower.cpus()?);
        }
        Ok(())
    }

    /// And no clock is locked.
    pub fn is_restored(&self) -> Result<()> {
        ensure!(node::clock_locks()?.is_empty(), "a clock is still locked");
        self.is_undone()
    }
}

/// A pod with its name as its `app` label. It has no controller to try again, should the surplus dip before it is admitted.
pub fn start_bare_borrower(namespace: Namespace, name: &str, manifest: &str) -> Result<Container> {
    namespace.apply(manifest)?;
    Container::of(&eventually(&format!("the borrower {name} runs"), || {
        if namespace.get(&format!("pod {name}"))?["status"]["phase"] == "Failed" {
            namespace.kubectl(&format!("delete pod {name}"))?;
            namespace.apply(manifest)?;
        }
        namespace.ready_pod(&format!("app={name}"))
    })?)
}

pub fn is_one_whole_core(cpus: CpuSet) -> bool {
    Topology::regular(2, 2, 2).cores.iter().any(|core| core.cpus == cpus)
}
