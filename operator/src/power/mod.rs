//! Powers the nodes of `GleanerConfig`'s `nodePower` off while nothing needs them, and on when something does.

mod address;
mod node;
mod pinning;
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

use gleaner_crds::{Mode, NodePower};
use gleaner_policy::fleet::{
    power::{Facts, Phase},
    power_eligibility::{self, Limits, Verdict},
};
use k8s_openapi::api::core::v1::Node;
use kube::{Client, ResourceExt};

use self::{address::Address, node::NodeTask};
use crate::{
    cluster::{
        PowerRecord, Snapshot,
        draining::{DrainClass, drain_class},
        live_shared, nodes, readiness,
    },
    pass::Pass,
    writer,
};

const VERB: &str = "manage the power of";
/// Calls to one BMC are at least `LOOK_PAUSE` apart, or `RETRY_PAUSE` after a failure.
const LOOK_PAUSE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Losing this state in a restart only delays powering a node off.
pub struct Power {
    client: Client,
    unneeded_since: HashMap<String, Duration>,
    /// Each node's BMC is not to be called before this uptime.
    next_look: Rc<RefCell<HashMap<String, Duration>>>,
}

/// A case holds what one pass knows about one node.
struct Case {
    node: Arc<Node>,
    /// The address is `None` if the node has left the list.
    address: Option<Address>,
    facts: Facts,
}

impl Power {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), unneeded_since: HashMap::new(), next_look: Rc::default() }
    }

    /// Reconciles the power of the managed nodes. `planned` has the nodes that the energy plan needs.
    pub async fn reconcile(&mut self, pass: &mut Pass<'_>, planned: &HashSet<String>) {
        let snapshot = pass.snapshot.clone();
        // Without a readable config, the managed nodes are unknown, and none must be forgotten while it is off.
        if snapshot.all.has_undecodable_config() {
            return;
        }
        self.next_look.borrow_mut().retain(|_, at| *at > snapshot.uptime);
        for case in cases(&snapshot, planned, &mut self.unneeded_since) {
            if !self.next_look.borrow().contains_key(nodes::name(&case.node)) {
                self.start(pass, case).await;
            }
        }
    }

    async fn start(&self, pass: &mut Pass<'_>, Case { node, address, facts }: Case) {
        let client = self.client.clone();
        let next_look = self.next_look.clone();
        pass.start(VERB, node, async move |writer, snapshot, node| {
            let outcome = NodeTask::new(&client, writer, snapshot, node).reconcile(address, facts).await;
            let pause = if outcome.is_ok() { LOOK_PAUSE } else { RETRY_PAUSE };
            next_look.borrow_mut().insert(node.name_any(), snapshot.uptime + pause);
            outcome.map_err(failure)
        })
        .await;
    }

    /// Lets go of every node that is not on, without waiting for its power.
    pub async fn abandon(&self, pass: &mut Pass<'_>) {
        let snapshot = pass.snapshot.clone();
        for node in live_shared(&snapshot.all.nodes).filter(|node| PowerRecord::of(node).phase != Phase::On) {
            let client = self.client.clone();
            pass.start("let go of", node.clone(), async move |writer, snapshot, node| {
                let why = "Gleaner is being removed; if it is off, power it on by hand";
                NodeTask::new(&client, writer, snapshot, node).enter(Phase::On, why).await.map_err(failure)
            })
            .await;
        }
    }
}

fn failure(error: anyhow::Error) -> writer::Error {
    writer::Error::Refused(format!("{error:#}"))
}

/// Returns the nodes that are not on, that may stop, or that have a stray taint.
fn cases(snapshot: &Snapshot, planned: &HashSet<String>, unneeded_since: &mut HashMap<String, Duration>) -> Vec<Case> {
    let before = std::mem::take(unneeded_since);
    let settings = snapshot.config.node_power.as_ref();
    let listed: HashMap<_, _> = settings.iter().flat_map(|it| &it.nodes).map(|it| (it.name.as_str(), it)).collect();
    let verdicts = settings.map(|settings| judge(snapshot, settings, planned, &before)).unwrap_or_default();
    unneeded_since.extend(verdicts.iter().filter_map(|(name, it)| Some(((*name).to_owned(), it.idle_since?))));
    let now = snapshot.unix_time();
    let case = |node: &Arc<Node>| {
        let record = PowerRecord::of(node).migrated();
        let verdict = verdicts.get(nodes::name(node));
        let may_stop = verdict.is_some_and(|it| it.may_stop);
        (record.phase != Phase::On || may_stop || !record.is_shown_on(node)).then(|| Case {
            node: node.clone(),
            address: settings.zip(listed.get(nodes::name(node))).map(|(all, own)| Address::new(all, own)),
            facts: Facts {
                time_in_phase: record.time_in_phase(now),
                is_wanted: verdict.is_none_or(|it| it.is_wanted),
                is_released: verdict.is_none() || snapshot.mode_on(node) != Mode::Enforce,
                is_hands_off: PowerRecord::is_hands_off(node),
                commands: record.commands,
                time_since_command: record.time_since_command(now),
                may_stop,
                has_pods_to_evict: snapshot.pods_for(node).any(|it| drain_class(snapshot, it) == DrainClass::Evictable),
                is_powered: None,
                has_returned: record.has_returned(snapshot, node),
                is_ready: nodes::is_ready(node),
            },
        })
    };
    live_shared(&snapshot.all.nodes).filter_map(case).collect()
}

/// Returns a verdict for each listed node, keyed by its name.
fn judge<'a>(
    snapshot: &'a Snapshot,
    settings: &NodePower,
    planned: &HashSet<String>,
    unneeded_since: &HashMap<String, Duration>,
) -> HashMap<&'a str, Verdict> {
    let mut listed: Vec<_> = settings.nodes.iter().filter_map(|it| snapshot.node(&it.name)).collect();
    listed.sort_by_cached_key(|node| readiness(PowerRecord::of(node).phase));
    let awaited = work::wanted_by_pending_pods(snapshot, &listed);
    let candidate = |node: &&Node| {
        let (name, record) = (nodes::name(node), PowerRecord::of(node));
        let is_held = record.is_held(node);
        let is_cordoned = node.spec.as_ref().is_some_and(|it| it.unschedulable == Some(true));
        power_eligibility::Node {
            phase: record.phase,
            is_in_service: record.phase == Phase::On && nodes::is_ready(node) && !is_cordoned,
            is_held,
            is_needed: snapshot.mode_on(node) != Mode::Enforce
                || planned.contains(name)
                || awaited.contains(name)
                || work::has_work(snapshot, node)
                // Whoever cordons a running node may be about to work on it.
                || (is_held && matches!(record.phase, Phase::Draining | Phase::Stopping)),
            has_gpus: record.gpus_of(snapshot, node) > 0,
            cycles_today: record.cycles_today(snapshot.unix_time()).len(),
            idle_since: unneeded_since.get(name).copied(),
        }
    };
    let limits = Limits {
        min_nodes_on: settings.min_nodes_on.max(0) as u32,
        idle_for: settings.idle_for.0,
        max_cycles_per_day: settings.max_cycles_per_day as usize,
    };
    let verdicts = power_eligibility::judge(snapshot.uptime, limits, &Vec::from_iter(listed.iter().map(candidate)));
    listed.into_iter().map(nodes::name).zip(verdicts).collect()
}
