//! Which of a service's pods to create and delete.

use std::{collections::BTreeSet, time::Duration};

use gleaner_crds::{Fallback, Mode, names, quantity_value};
use gleaner_policy::fleet::rollout::{self, Health, Replica, Room};
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, Pod, PodTemplateSpec};
use kube::ResourceExt;

use super::{Context, Failure, Role, assignment::Assignment, backoff, placement::Placer, replica::Revision};
use crate::{
    cluster::{beside, pods},
    workload::{Template, kueue},
    writer::digest,
};

/// The scheduler may refuse a replica's planned node for this long before another node is tried.
const UNSCHEDULABLE_FOR: Duration = Duration::from_secs(30);
/// A replica is lost once its node has not been ready for this long, which is enough for a kubelet to restart.
const NODE_DOWN_FOR: Duration = Duration::from_secs(60);

/// This annotation holds the digest of the rules that a pending GPU replica was made with.
const SCALE_UP_ANNOTATION: &str = "gleaner.dev/scale-up";

/// A reason and a message say why the service has fewer replicas than it should.
pub(super) type Shortfall = (&'static str, String);

#[derive(Default)]
pub(super) struct Actions<'a> {
    pub create: Vec<(Role, Pod)>,
    pub delete: Vec<&'a Pod>,
    pub shortfall: Option<Shortfall>,
}

pub(super) fn actions<'a>(
    context: &Context<'a>,
    on_cpus: usize,
    assignment: Option<&Assignment>,
    placer: &mut Placer,
    failures: &mut Vec<Failure>,
) -> Actions<'a> {
    let (allowed, refusal) = allowance(context, on_cpus);
    let refusal = refusal.or_else(|| {
        let held = context.snapshot.held_back(context.service).filter(|it| it.pods > 0)?;
        Some(("PowerLimit", held.to_string()))
    });
    let powered = placer.cpu_allowance(context);
    let on_cpus = powered.as_ref().map_or(on_cpus, |it| it.replicas.min(on_cpus));
    let has_power = |node: &str| powered.as_ref().is_none_or(|it| it.nodes.contains(node));

    let mut pools = Pools { context, placer, failures, actions: Actions { shortfall: refusal, ..Actions::default() } };
    pools.fill_gpus(assignment);
    let is_stuck =
        pools.fill(Group { allowed, is_open: Some(&has_power), ..pools.group(Role::Surplus, on_cpus.min(allowed)) });
    let falls_back = context.service.spec.cpu.as_ref().is_some_and(|cpu| cpu.fallback == Fallback::Reserved);
    // A reserved replica of the new revision lets the last old one make way.
    let reserved = if falls_back { pools.fallbacks_needed(on_cpus).max(is_stuck.into()) } else { 0 };
    pools.fill(Group { is_open: None, ..pools.group(Role::Reserved, reserved) });
    pools.actions
}

/// Returns how many replicas may borrow, with the reason if that is fewer than `wanted`.
pub(super) fn allowance(context: &Context, wanted: usize) -> (usize, Option<Shortfall>) {
    let Context { snapshot, service, .. } = *context;
    let limited = |count: usize, reason, message: &str| (count, (count < wanted).then(|| (reason, message.to_owned())));
    if context.mode() != Mode::Enforce {
        return limited(0, "NotEnforcing", "cores are borrowed only in mode Enforce");
    }
    let Some(rule) = snapshot.borrower_rule(&service.namespace().unwrap_or_default()) else {
        return limited(0, "NotAllowed", "GleanerConfig's borrowers do not include this namespace");
    };
    let Some(cpu) = &service.spec.cpu else { return (usize::MAX, None) };
    // Older borrowers come first, so that two services do not each wait for the other.
    let oldest = context.replicas().map(|own| &own.metadata.creation_timestamp).min();
    let older = beside(&snapshot.all.pods, service)
        .filter(|pod| pods::is_placed(pod) && oldest.is_none_or(|oldest| pod.metadata.creation_timestamp < *oldest));
    // Offline work gives way to replicas.
    let held =
        older.map(|pod| (pods::requested(pod, names::SURPLUS_CORES) as u32, pod)).filter(|(cores, _)| *cores > 0);
    let held = held.map(|(cores, pod)| (cores, pods::memory_cap(pod)));
    let memory_bytes = quantity_value(&cpu.memory).unwrap_or(0.0) as u64;
    limited(
        rule.allowance().room_for(cpu.cores_per_replica.min.unsigned_abs(), memory_bytes, held),
        "NotAllowed",
        "this namespace holds all the cores or all the memory that GleanerConfig allows it",
    )
}

/// A group holds the replicas of one role that are counted together.
struct Group<'a, 'b> {
    role: Role,
    /// The last members are the first to be deleted.
    members: Vec<&'a Pod>,
    wanted: usize,
    /// At most this many pods may exist at once, old ones included.
    allowed: usize,
    /// The predicate tells which nodes the replicas may be on. Without one, the scheduler alone places them.
    is_open: Option<&'b dyn Fn(&str) -> bool>,
    /// These nodes keep the replicas that they have, and get no new one.
    avoided: Option<&'b BTreeSet<String>>,
}

struct Pools<'a, 'b> {
    context: &'b Context<'a>,
    placer: &'b mut Placer,
    failures: &'b mut Vec<Failure>,
    actions: Actions<'a>,
}

impl<'a> Pools<'a, '_> {
    fn members(&self, role: Role) -> Vec<&'a Pod> {
        self.context.replicas().filter(|pod| Role::of(pod) == Some(role)).collect()
    }

    fn group(&self, role: Role, wanted: usize) -> Group<'a, 'static> {
        let mut members = self.members(role);
        // A longer name has a higher slot.
        members.sort_by_key(|pod| pod.name_any().len());
        Group { role, members, wanted, allowed: usize::MAX, is_open: Some(&|_| true), avoided: None }
    }

    fn fill_gpus(&mut self, assignment: Option<&Assignment>) {
        let snapshot = self.context.snapshot;
        let mut rest = self.group(Role::Gpu, 0).members;
        let neighbours = |pod: &Pod| {
            snapshot
                .node_of(pod)
                .map(|node| snapshot.pods_for(node).map(|pod| snapshot.gpus_held(pod, names::NVIDIA_GPU)).sum::<u32>())
        };
        rest.sort_by_cached_key(|pod| std::cmp::Reverse(neighbours(pod)));
        for (nodes, count) in assignment.iter().flat_map(|it| &it.gpus) {
            let members = rest.extract_if(.., |pod| pods::intended_node(pod).is_some_and(|node| nodes.contains(node)));
            let is_open = |node: &str| nodes.contains(node) && assignment.is_some_and(|it| !it.emptying.contains(node));
            self.fill(Group {
                members: members.collect(),
                avoided: assignment.map(|it| &it.avoided),
                is_open: Some(&is_open),
                ..self.group(Role::Gpu, *count as usize)
            });
        }
        self.fill_scale_up(rest, assignment.and_then(|it| it.scale_up.as_deref()));
        if let Some(short) = assignment.filter(|it| it.condition.holds == Some(false)) {
            self.actions.shortfall.get_or_insert(("NoGpu", short.condition.message.clone()));
        }
    }

    /// Keeps one pod pending if there are `rules` for it. Its affinity cannot be edited, so it is replaced when they change.
    fn fill_scale_up(&mut self, mut members: Vec<&'a Pod>, rules: Option<&[NodeSelectorRequirement]>) {
        let wanted = digest(&rules);
        let is_outdated = |pod: &mut &Pod| {
            let is_waiting = pods::intended_node(pod).is_none() && !pods::is_terminating(pod);
            is_waiting && pod.annotations().get(SCALE_UP_ANNOTATION) != Some(&wanted)
        };
        self.actions.delete.extend(members.extract_if(.., is_outdated));
        let pinned = self.actions.create.len();
        self.fill(Group { members, is_open: None, ..self.group(Role::Gpu, rules.is_some().into()) });
        for (_, pod) in &mut self.actions.create[pinned..] {
            let mut template =
                Template::from(&PodTemplateSpec { metadata: Some(pod.metadata.clone()), spec: pod.spec.take() });
            template.require(rules.unwrap_or_default());
            template.annotate(SCALE_UP_ANNOTATION, &wanted);
            *pod = template.into_pod(pod.metadata.clone());
        }
    }

    /// Adds the actions that bring the group to its wanted size. Returns true if a rollout is waiting for room.
    fn fill(&mut self, Group { role, members, wanted, allowed, is_open, avoided }: Group<'a, '_>) -> bool {
        let context = self.context;
        if members.is_empty() && wanted == 0 {
            return false;
        }
        let Some(revision) = context.revision(role) else {
            self.actions.delete.extend(members.into_iter().filter(|pod| !pods::is_terminating(pod)));
            return false;
        };
        let state = |(place, pod): (usize, &&Pod)| {
            let must_move = is_open.zip(pods::intended_node(pod)).is_some_and(|(is_open, node)| !is_open(node));
            let health = self.health(role, pod);
            let health = if must_move && health == Health::Ready { Health::Displaced } else { health };
            Replica { slot: revision.slot_of(pod).map(|_| place), health }
        };
        let states: Vec<_> = members.iter().enumerate().map(state).collect();
        let takes_new = |node: &str| is_open.is_some_and(|it| it(node)) && avoided.is_none_or(|it| !it.contains(node));
        let is_open = is_open.map(|_| &takes_new as &dyn Fn(&str) -> bool);
        let outdated: Vec<_> = members.iter().filter(|pod| revision.slot_of(pod).is_none()).collect();
        // Where a new replica could not start, giving up an old one would gain nothing.
        let is_avoided = |pod: &Pod| avoided.zip(pods::node(pod)).is_some_and(|(nodes, node)| nodes.contains(node));
        let group = rollout::Group {
            replicas: &states,
            wanted,
            allowed,
            serving: context.replicas().filter(|pod| context.can_serve(pod)).count(),
            does_outdated_serve: outdated.iter().any(|pod| context.can_serve(pod)),
        };
        let steps = rollout::plan(group, || match is_open {
            None => Room::Unknown,
            Some(is_open) if self.placer.best_node(context, revision, self.failures, is_open).is_some() => {
                Room::OnSomeNode
            }
            _ if outdated
                .iter()
                .all(|pod| !is_avoided(pod) && self.placer.fits_in_place_of(context, revision, pod)) =>
            {
                Room::InPlaceOfOutdated
            }
            _ => Room::Nowhere,
        });
        self.actions.delete.extend(steps.delete.iter().map(|index| members[*index]));
        self.create(revision, steps.create, is_open);
        if steps.is_blocked {
            let why = "the edit has no room beside the last replica, which still serves; free some, or delete";
            self.actions.shortfall = Some(("RolloutBlocked", format!("{why} {}", outdated[0].name_any())));
        }
        steps.is_blocked
    }

    fn create(&mut self, revision: &Revision, count: usize, is_open: Option<&dyn Fn(&str) -> bool>) {
        let context = self.context;
        let role = revision.role;
        let failures = || self.failures.iter().filter(|failure| failure.role == role);
        if count > 0 && !backoff::may_retry(context.now(), failures().map(|failure| failure.at)) {
            self.actions.shortfall = failures().next_back().map(|failure| ("ReplicaFailed", failure.message.clone()));
            return;
        }
        let pods = self.members(role).into_iter().chain(self.actions.create.iter().map(|(_, pod)| pod));
        let taken: Vec<_> = pods.filter_map(|pod| revision.slot_of(pod)).collect();
        for slot in (0..).filter(|slot| !taken.contains(slot)).take(count) {
            let node = is_open.map(|is_open| self.placer.best_node(context, revision, self.failures, is_open));
            if node == Some(None) {
                self.actions.shortfall = Some(match role {
                    Role::Gpu => ("NoGpu", "the planned GPUs are not free yet, or their node is waking".into()),
                    _ => ("NoSurplus", "no node that the replica may run on has enough surplus cores".into()),
                });
                return;
            }
            let node = node.flatten();
            node.iter().for_each(|node| self.placer.take(context, revision, node));
            self.actions.create.push((role, revision.pod(context, slot, node.as_deref(), count)));
        }
    }

    /// Returns the replica's health, and records a lost replica as a failure, once.
    fn health(&mut self, role: Role, pod: &Pod) -> Health {
        if pods::is_terminating(pod) {
            return if self.context.snapshot.is_stranded(pod) { Health::Stranded } else { Health::Terminating };
        }
        let Some(why) = why_lost(self.context, pod) else {
            return match () {
                () if self.context.is_displaced(pod) => Health::Displaced,
                () if pods::is_ready(pod) => Health::Ready,
                () => Health::Starting,
            };
        };
        if self.failures.iter().all(|failure| failure.pod_uid != pod.metadata.uid) {
            self.failures.push(self.context.failure(role, Some(pod), format!("{}: {why}", pod.name_any())));
        }
        Health::Lost
    }

    fn fallbacks_needed(&self, wanted: usize) -> usize {
        let staying = |role| {
            let is_leaving = |pod: &Pod| {
                pods::is_terminating(pod) || self.actions.delete.iter().any(|deleted| deleted.uid() == pod.uid())
            };
            self.members(role).into_iter().filter(|pod| !is_leaving(pod)).collect::<Vec<_>>()
        };
        let surplus = staying(Role::Surplus);
        let just_created = self.actions.create.iter().filter(|(role, _)| *role == Role::Surplus).count();
        let is_stuck_in_queue = |pod: &Pod| {
            let age = pod.metadata.creation_timestamp.as_ref().map(|at| self.context.snapshot.age(at));
            kueue::held_pod(pod).is_some() && age >= Some(UNSCHEDULABLE_FOR)
        };
        let has_cores = |pod: &Pod| !self.context.is_displaced(pod) && !is_stuck_in_queue(pod);
        let with_cores = surplus.iter().filter(|pod| has_cores(pod)).count() + just_created;
        let serving = surplus.iter().filter(|pod| pods::is_ready(pod) && !self.context.is_displaced(pod)).count();
        rollout::fallback_count(wanted, with_cores, serving, staying(Role::Reserved).len())
    }
}

fn why_lost(context: &Context, pod: &Pod) -> Option<String> {
    if pods::has_finished(pod) {
        return Some(
            pod.status.as_ref().and_then(|status| status.message.clone()).unwrap_or_else(|| "it stopped".into()),
        );
    }
    if context.cannot_start(pod) {
        let trouble = context.trouble(pod).and_then(|it| Some(it.split_once(": ")?.1.to_owned()));
        return Some(trouble.unwrap_or_else(|| "it cannot start".into()));
    }
    if context.snapshot.node_down_for(pod).is_some_and(|time| time >= NODE_DOWN_FOR) {
        return Some("its node is not ready".into());
    }
    // A replica that has no planned node stays pending, so that an autoscaler may add a node for it.
    let (since, why) = pods::unschedulable(pod).filter(|_| pods::intended_node(pod).is_some())?;
    (context.snapshot.age(since) >= UNSCHEDULABLE_FOR).then(|| why.into())
}
