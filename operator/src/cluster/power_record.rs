//! Where a node is in its power cycle, kept in an annotation so that it changes together with the taint
//! that keeps pods off the node. That is no cordon, since a person's cordon could not be told from it.

use std::time::Duration;

use gleaner_crds::{NodePower, names};
use gleaner_policy::fleet::power::{MOST_COMMANDS, Phase, recent_cycles};
use k8s_openapi::api::core::v1::{Node, PodSpec, Taint};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{Snapshot, nodes};

/// Version 1 cordoned the node, and did not count its commands.
const VERSION: u32 = 2;
/// Supermicro's BMCs lock an account at the third failure. The second try is for a BMC that was only restarting.
const MOST_REFUSED_LOGINS: u32 = 2;
const LOGIN_PAUSE: Duration = Duration::from_mins(5);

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
    pub commands: u32,
    commanded_at: u64,
    /// The last attempt to use the BMC failed with this message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refused_logins: Option<RefusedLogins>,
}

/// These are stored, so that restarts of the operator do not add up to a locked account.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct RefusedLogins {
    /// This is a digest of the address and the Secret's version, and says nothing of the password.
    login: String,
    count: u32,
    at: u64,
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
    /// Reads the node's record. If it cannot be read, the node counts as on.
    pub fn of(node: &Node) -> Self {
        let stored = node.annotations().get(names::POWER_ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
        stored.filter(|record: &Self| record.version <= VERSION).unwrap_or_default()
    }

    /// Returns true if the node's cordon is Gleaner's own.
    pub fn owns_cordon(&self) -> bool {
        self.version < 2 && self.phase != Phase::On
    }

    /// Returns the record at the present version. Commands that were not counted are taken to have been sent.
    pub fn migrated(self) -> Self {
        let commands = match (self.version, self.phase) {
            (..2, Phase::Stopping) => 1,
            (..2, Phase::Failed) => MOST_COMMANDS,
            _ => self.commands,
        };
        Self { version: VERSION, commands, ..self }
    }

    pub fn entering(&self, phase: Phase, snapshot: &Snapshot, node: &Node) -> Self {
        let now = snapshot.unix_time();
        let cycles = self.cycles_today(now).into_iter().map(|at| at.as_secs()).collect();
        let commands = if (self.phase, phase) == (Phase::Waking, Phase::Failed) { self.commands } else { 0 };
        let mut next = Self { version: VERSION, phase, since: now.as_secs(), cycles, commands, ..self.clone() };
        next.error.take_if(|_| phase == Phase::On && self.has_returned(snapshot, node));
        if phase == Phase::Draining {
            next.cycles.push(now.as_secs());
            next.taints = taints(node).iter().map(|it| it.key.clone()).collect();
            (next.gpus, next.boot_id) = (snapshot.gpus_offered(node, names::NVIDIA_GPU), boot_id(node).into());
        }
        next
    }

    pub fn commanding(&self, now: Duration) -> Self {
        Self { commands: self.commands + 1, commanded_at: now.as_secs(), ..self.clone() }
    }

    pub fn time_since_command(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_secs(self.commanded_at))
    }

    pub fn may_log_in(&self, login: &str, now: Duration) -> bool {
        let refused = self.refused_logins.as_ref().filter(|it| it.login == login);
        refused.is_none_or(|it| it.count < MOST_REFUSED_LOGINS && now.saturating_sub(LOGIN_PAUSE).as_secs() >= it.at)
    }

    pub fn note_login(&mut self) {
        self.refused_logins = None;
    }

    pub fn note_refusal(&mut self, login: &str, now: Duration) {
        let earlier = self.refused_logins.as_ref().filter(|it| it.login == login).map_or(0, |it| it.count);
        self.refused_logins = Some(RefusedLogins { login: login.into(), count: earlier + 1, at: now.as_secs() });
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
    pub fn gpus_of(&self, snapshot: &Snapshot, node: &Node) -> u32 {
        if self.is_asleep() { self.gpus } else { snapshot.gpus_offered(node, names::NVIDIA_GPU) }
    }

    /// Returns true if the pod could run on the node once it is awake. Many programs taint a node that is down, so
    /// taints that were added after it went to sleep are ignored.
    pub fn admits_once_awake(&self, node: &Node, pod: &PodSpec) -> bool {
        let will_wake = self.is_asleep() && !self.is_held(node);
        let is_out = !will_wake && self.phase != Phase::On;
        !is_out && nodes::admits_despite(node, pod, |taint| will_wake && !self.taints.contains(&taint.key))
    }

    /// Returns true if a person has cordoned the node, or marked it hands off.
    pub fn is_held(&self, node: &Node) -> bool {
        let is_cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        (is_cordoned && !self.owns_cordon()) || Self::is_hands_off(node)
    }

    /// A misspelt value counts as true, since someone may be working on the machine.
    pub fn is_hands_off(node: &Node) -> bool {
        node.annotations().get(NodePower::HANDS_OFF_ANNOTATION).is_some_and(|value| value != "false")
    }

    /// Returns the node's taints as they should be. Pods must keep off until it has booted, and no longer, since the
    /// DaemonSets that bring its GPUs back may need new pods.
    pub fn wanted_taints(&self, node: &Node) -> Vec<Taint> {
        let mut taints = taints(node).to_vec();
        taints.retain(|taint| !is_own(taint));
        if self.phase == Phase::Draining || (self.phase != Phase::On && !self.has_rebooted(node)) {
            taints.push(Taint { key: NodePower::TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() });
        }
        taints
    }

    /// Returns true if the node's taint and cordon are as this record calls for.
    pub fn is_shown_on(&self, node: &Node) -> bool {
        !self.owns_cordon() && taints(node).iter().any(is_own) == self.wanted_taints(node).iter().any(is_own)
    }

    fn has_rebooted(&self, node: &Node) -> bool {
        nodes::is_ready(node) && boot_id(node) != self.boot_id
    }

    /// Returns true if the node is ready, has rebooted and has its GPUs back. Readiness alone is not enough, since a
    /// node that has just gone off still looks ready.
    pub fn has_returned(&self, snapshot: &Snapshot, node: &Node) -> bool {
        let has_gpus = self.gpus == 0 || snapshot.gpus_offered(node, names::NVIDIA_GPU) > 0;
        self.has_rebooted(node) && has_gpus
    }
}

/// Ranks a phase by how soon a node in it can take pods. The lowest rank is the soonest.
pub fn readiness(phase: Phase) -> usize {
    [Phase::On, Phase::Draining, Phase::Waking, Phase::Off, Phase::Stopping]
        .into_iter()
        .position(|it| it == phase)
        .unwrap_or(5)
}

fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

fn is_own(taint: &Taint) -> bool {
    taint.key == NodePower::TAINT && taint.effect == "NoSchedule"
}

fn boot_id(node: &Node) -> &str {
    node.status.as_ref().and_then(|status| status.node_info.as_ref()).map_or("", |info| &info.boot_id)
}

#[test]
fn a_refused_login_is_tried_once_more_and_then_only_after_an_edit() {
    let mut record = PowerRecord::default();
    let mut tries = Vec::new();
    for minute in 10..1000 {
        let now = Duration::from_mins(minute);
        if record.may_log_in("wrong", now) {
            record.note_refusal("wrong", now);
            tries.push(minute);
        }
    }
    assert_eq!(tries, [10, 15]);
    assert!(record.may_log_in("edited", Duration::from_mins(15)));
}
