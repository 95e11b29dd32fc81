//! A trainer and its two kinds of borrower, as the kernel has them.

use anyhow::{Result, ensure};
use gleaner_policy::cores::{cpuset::CpuSet, topology::Topology};

use crate::{
    cluster::Namespace,
    eventually,
    node::{Container, Pace},
};

pub struct Trainer {
    pub container: Container,
    /// The trainer could run on these CPUs before anything was lent.
    pub own_cpus: CpuSet,
}

impl Trainer {
    /// Succeeds if the trainer can still run on all of its own CPUs, as it must at all times.
    pub fn is_untouched(&self) -> Result<()> {
        let state = self.container.state()?;
        ensure!(state.cpus == self.own_cpus && state.pace == Pace::Running, "the trainer is {state}");
        Ok(())
    }
}

/// These are the containers of a node on which all three zones are in use.
pub struct Lending {
    pub trainer: Trainer,
    pub replica: Container,
    pub worker: Container,
}

/// The two borrowers had these CPUs at some moment.
#[derive(Clone, Copy)]
pub struct Grants {
    pub replica: CpuSet,
    pub worker: CpuSet,
}

impl Lending {
    /// Succeeds if the replica runs on a core of its own, and the worker on others that leave training a core.
    pub fn is_in_force(&self) -> Result<()> {
        self.grants_in_force().map(drop)
    }

    fn grants_in_force(&self) -> Result<Grants> {
        let replica = self.replica.state()?;
        let worker = self.worker.state()?;
        ensure!(replica.pace == Pace::Running && is_one_whole_core(replica.cpus), "the replica is {replica}");
        ensure!(
            worker.pace == Pace::Running && !worker.cpus.overlaps(&replica.cpus) && worker.cpus.len() <= 4,
            "the worker is {worker}"
        );
        self.trainer.is_untouched()?;
        Ok(Grants { replica: replica.cpus, worker: worker.cpus })
    }

    /// Sends SIGSTOP to the agents at a moment when both borrowers run. A live agent moves borrowers as the node's
    /// load changes, so only this tells what they had when it ended.
    pub fn suspend_agents(&self, agents: &[Container]) -> Result<Grants> {
        let signal = |name| agents.iter().try_for_each(|agent| agent.signal(name));
        eventually("the agents are suspended while both borrowers run", || {
            self.is_in_force()?;
            signal("STOP")?;
            self.grants_in_force().inspect_err(|_| _ = signal("CONT"))
        })
    }

    /// Succeeds if both borrowers are throttled on the CPUs that they had, as a watchdog leaves them.
    pub fn is_throttled_on(&self, grants: Grants) -> Result<()> {
        self.replica.is(Pace::Throttled, grants.replica)?;
        self.worker.is(Pace::Throttled, grants.worker)?;
        self.trainer.is_untouched()
    }
}

/// Starts a pod that has its name as its `app` label. It has no controller, so it is made again here if the surplus
/// dips before it is admitted.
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

/// Returns the CPUs of each of the node's physical cores.
pub fn cores() -> impl Iterator<Item = CpuSet> {
    Topology::regular(2, 2, 2).cores.into_iter().map(|core| core.cpus)
}

pub fn is_one_whole_core(cpus: CpuSet) -> bool {
    cores().any(|core| core == cpus)
}
