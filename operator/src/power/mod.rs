//! Powers the nodes of `GleanerConfig`'s `nodePower` off while nothing needs them, and on when something does.

mod redfish;
#[cfg(test)]
mod tests;
mod work;

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use gleaner_crds::{Mode, NodePower, PoweredNode, names};
use gleaner_policy::fleet::{
    power::{Facts, Phase, PowerStep, next_step},
    power_eligibility::{self, Limits, Verdict},
};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use self::redfish::System;
use crate::{
    cluster::{
        PowerRecord, Snapshot,
        draining::{DrainClass, drain_class},
        live_shared, nodes, readiness,
    },
    pass::Pass,
    writer::{self, Writer},
};

const VERB: &str = "manage the power of";
/// Calls to one BMC are at least `LOOK_PAUSE` apart, or `RETRY_PAUSE` after a power command or a failure.
const LOOK_PAUSE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Losing this state in a restart only delays powering a node off.
pub struct Power {
    secrets: Api<Secret>,
    unneeded_since: HashMap<String, Duration>,
    next_look: Rc<RefCell<HashMap<String, Duration>>>,
}

/// A case holds what one pass knows about one node.
struct Case {
    node: Arc<Node>,
    listed: PoweredNode,
    record: PowerRecord,
    facts: Facts,
}

impl Power {
    pub fn new(secrets: Api<Secret>) -> Self {
        Self { secrets, unneeded_since: HashMap::new(), next_look: Rc::default() }
    }

    /// Reconciles the power of the managed nodes. `planned` has the nodes that the energy plan needs.
    pub async fn reconcile(&mut self, pass: &mut Pass<'_>, planned: &HashSet<String>) {
        let snapshot = pass.snapshot.clone();
        let settings = snapshot.config.node_power.as_ref();
        // Without a readable config, the managed nodes are unknown, and none must be forgotten while it is off.
        if snapshot.all.has_undecodable_config() {
            return;
        }
        for node in live_shared(&snapshot.all.nodes).filter(|node| PowerRecord::of(node).phase != Phase::On) {
            if settings.is_none_or(|it| it.nodes.iter().all(|listed| listed.name != node.name_any())) {
                let why = "it is no longer managed; if it is off, it must be powered on by hand";
                pass.start(VERB, node.clone(), async move |writer, snapshot, node| {
                    enter(writer, node, Phase::On, why, snapshot.unix_time()).await.map_err(failure)
                })
                .await;
            }
        }
        let Some(settings) = settings else { return };
        self.next_look.borrow_mut().retain(|_, at| *at > snapshot.uptime);
        let mut cases = cases(&snapshot, settings, planned, &mut self.unneeded_since);
        cases.retain(|case| !self.next_look.borrow().contains_key(&case.listed.name));
        for case in cases {
            self.start(pass, case).await;
        }
    }

    async fn start(&self, pass: &mut Pass<'_>, case: Case) {
        let secrets = self.secrets.clone();
        let next_look = self.next_look.clone();
        pass.start(VERB, case.node.clone(), async move |writer, snapshot, node| {
            let Some(settings) = &snapshot.config.node_power else { return Ok(()) };
            let outcome = reconcile_node(writer, &secrets, snapshot, settings, &case).await.map_err(failure);
            let pause = *outcome.as_ref().unwrap_or(&RETRY_PAUSE);
            next_look.borrow_mut().insert(case.listed.name, snapshot.uptime + pause);
            if let Err(error) = &outcome {
                writer.announce(&node.object_ref(&()), true, "PowerFailed", error.to_string()).await;
            }
            outcome.map(drop)
        })
        .await;
    }
}

fn failure(error: anyhow::Error) -> writer::Error {
    writer::Error::Refused(format!("{error:#}"))
}

/// Returns the nodes that may need some action.
fn cases<'a>(
    snapshot: &'a Snapshot,
    settings: &'a NodePower,
    planned: &HashSet<String>,
    unneeded_since: &mut HashMap<String, Duration>,
) -> Vec<Case> {
    let now = snapshot.unix_time();
    let before = std::mem::take(unneeded_since);
    let mut listed: Vec<_> = settings.nodes.iter().filter_map(|it| Some((snapshot.node(&it.name)?, it))).collect();
    listed.sort_by_cached_key(|(node, _)| readiness(PowerRecord::of(node).phase));
    let awaited = work::wanted_by_pending_pods(snapshot, &listed.iter().map(|(node, _)| *node).collect::<Vec<_>>());
    let candidate = |(node, listed): &(&Node, &PoweredNode)| {
        let record = PowerRecord::of(node);
        power_eligibility::Node {
            phase: record.phase,
            is_in_service: nodes::is_ready(node) && node.spec.as_ref().is_none_or(|it| it.unschedulable != Some(true)),
            is_needed: snapshot.mode_on(node) != Mode::Enforce
                || planned.contains(&listed.name)
                || awaited.contains(&listed.name)
                || work::has_work(snapshot, node),
            has_gpus: record.gpus_of(node) > 0,
            cycles_today: record.cycles_today(now).len(),
            idle_since: before.get(&listed.name).copied(),
        }
    };
    let limits = Limits {
        min_nodes_on: settings.min_nodes_on.max(0) as u32,
        idle_for: settings.idle_for.0,
        max_cycles_per_day: settings.max_cycles_per_day as usize,
    };
    let verdicts = power_eligibility::judge(snapshot.uptime, limits, &Vec::from_iter(listed.iter().map(candidate)));

    let case = |((node, listed), verdict): ((&'a Node, &'a PoweredNode), Verdict)| {
        let Verdict { is_wanted, may_stop, idle_since } = verdict;
        let record = PowerRecord::of(node);
        unneeded_since.extend(idle_since.map(|since| (listed.name.clone(), since)));
        let facts = Facts {
            time_in_phase: record.time_in_phase(now),
            is_wanted,
            may_stop,
            has_pods_to_evict: snapshot.pods_for(node).any(|pod| drain_class(snapshot, pod) == DrainClass::Evictable),
            is_powered: None,
            has_returned: record.has_returned(node),
            is_ready: nodes::is_ready(node),
        };
        let is_at_rest = if record.phase == Phase::Off {
            !is_wanted && !facts.has_returned
        } else {
            record.phase == Phase::On && !may_stop
        };
        (!is_at_rest).then(|| Case { node: Arc::new(node.clone()), listed: listed.clone(), record, facts })
    };
    listed.into_iter().zip(verdicts).filter_map(case).collect()
}

/// Takes the node's next step, and returns how long to wait before reconciling it again.
async fn reconcile_node(
    writer: &Writer,
    secrets: &Api<Secret>,
    snapshot: &Snapshot,
    settings: &NodePower,
    Case { node, listed, record, facts }: &Case,
) -> anyhow::Result<Duration> {
    let system = System::read(secrets, settings, listed).await;
    let now = snapshot.unix_time();
    let is_powered = system.as_ref().ok().map(System::is_powered);
    let step = next_step(record.phase, Facts { is_powered, ..*facts }, settings.boot_timeout.0);
    match step {
        PowerStep::Enter(phase, why) => enter(writer, node, phase, why, now).await?,
        PowerStep::Evict => {
            let evictable = snapshot.pods_for(node).filter(|pod| drain_class(snapshot, pod) == DrainClass::Evictable);
            // A disruption budget's refusal is no failure. The drain just waits.
            for pod in evictable.filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
                _ = writer.evict(pod, "its node is to be powered off").await;
            }
        }
        PowerStep::ShutDown => system?.reset("GracefulShutdown").await?,
        PowerStep::PowerOn => system?.reset("On").await?,
        // An uninstall cannot wait for a boot, and must not leave the cordon behind.
        PowerStep::Wait
            if snapshot.mode_on(node) != Mode::Enforce
                && record.phase != Phase::Stopping
                && is_powered == Some(true) =>
        {
            enter(writer, node, Phase::On, "the mode is not Enforce", now).await?;
        }
        PowerStep::Wait => _ = system?,
    }
    Ok(if record.phase == Phase::Failed || matches!(step, PowerStep::ShutDown | PowerStep::PowerOn) {
        RETRY_PAUSE
    } else {
        LOOK_PAUSE
    })
}

async fn enter(writer: &Writer, node: &Node, phase: Phase, why: &str, now: Duration) -> anyhow::Result<()> {
    let record = serde_json::to_string(&PowerRecord::of(node).entering(phase, node, now))?;
    let patch = json!({
        "metadata": {"resourceVersion": node.resource_version(), "annotations": {names::POWER_ANNOTATION: record}},
        "spec": {"unschedulable": (phase != Phase::On).then_some(true)},
    });
    if writer.patch_node(node, patch).await? {
        tracing::info!(node = node.name_any(), ?phase, why, "the node's power changes");
        writer
            .announce(
                &node.object_ref(&()),
                phase == Phase::Failed,
                &format!("Power{phase:?}"),
                format!("The node is now {phase:?}: {why}"),
            )
            .await;
    }
    Ok(())
}
