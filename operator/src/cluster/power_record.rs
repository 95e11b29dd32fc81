//! Where a node is in its power cycle, kept in an annotation so that it changes together with the cordon.

use std::time::Duration;

use gleaner_crds::names;
use gleaner_policy::fleet::power::{Phase, recent_cycles};
use k8s_openapi::api::core::v1::{Node, PodSpec};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::nodes;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PowerRecord {
    version: u32,
    #[serde(with = "PhaseName")]
    pub phase: Phase,
    /// The phase began at this time. It is in seconds since the Unix epoch, as are the starts in `cycles`.
    since: u64,
    cycles: Vec<u64>,
    /// The GPU count, the boot ID and the taints are recorded as they were while the node was on.
    pub gpus: u32,
    boot_id: String,
    taints: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Phase")]
enum PhaseName {
    On,
    Draining,
    Stopping,
    Off,
    Waking,
    Failed,
}

impl PowerRecord {
    /// Reads the node's record. If it cannot be read, the node counts as on, and so is left alone if it is cordoned.
    pub fn of(node: &Node) -> Self {
        let stored = node.annotations().get(names::POWER_ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
        stored.filter(|record: &Self| record.version <= VERSION).unwrap_or_default()
    }

    pub fn entering(&self, phase: Phase, node: &Node, now: Duration) -> Self {
        let cycles = self.cycles_today(now).into_iter().map(|at| at.as_secs()).collect();
        let mut next = Self { version: VERSION, phase, since: now.as_secs(), cycles, ..self.clone() };
        if phase == Phase::Draining {
            next.cycles.push(now.as_secs());
            next.taints =
                node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).map(|it| it.key.clone()).collect();
            (next.gpus, next.boot_id) = (nodes::allocatable(node, names::NVIDIA_GPU) as u32, boot_id(node).into());
        }
        next
    }

    pub fn time_in_phase(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_secs(self.since))
    }

    pub fn cycles_today(&self, now: Duration) -> Vec<Duration> {
        recent_cycles(now, &self.cycles.iter().copied().map(Duration::from_secs).collect::<Vec<_>>())
    }

    pub fn is_asleep(&self) -> bool {
        self.phase.is_asleep()
    }

    /// Returns the node's GPUs, or those that it had if it is asleep.
    pub fn gpus_of(&self, node: &Node) -> u32 {
        if self.is_asleep() { self.gpus } else { nodes::allocatable(node, names::NVIDIA_GPU) as u32 }
    }

    /// Returns true if the pod could run on the node once it is awake. Many programs taint a node that is down, so
    /// taints that were added after it went to sleep are ignored.
    pub fn admits_once_awake(&self, node: &Node, pod: &PodSpec) -> bool {
        nodes::admits_despite(node, pod, |taint| self.is_asleep() && !self.taints.contains(&taint.key))
    }

    /// Returns true if the node is ready, has rebooted and has its GPUs back. Readiness alone is not enough, since a
    /// node that has just gone off still looks ready.
    pub fn has_returned(&self, node: &Node) -> bool {
        let has_gpus = self.gpus == 0 || nodes::allocatable(node, names::NVIDIA_GPU) > 0.0;
        nodes::is_ready(node) && boot_id(node) != self.boot_id && has_gpus
    }
}

/// Ranks a phase by how soon a node in it can take pods. The lowest rank is the soonest.
pub fn readiness(phase: Phase) -> usize {
    [Phase::On, Phase::Draining, Phase::Waking, Phase::Off, Phase::Stopping]
        .into_iter()
        .position(|it| it == phase)
        .unwrap_or(5)
}

fn boot_id(node: &Node) -> &str {
    node.status.as_ref().and_then(|status| status.node_info.as_ref()).map_or("", |info| &info.boot_id)
}
