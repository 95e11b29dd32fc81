//! `OnlineInference`: replica pods on planned nodes, behind routers.

mod active;
mod assignment;
mod backoff;
mod clocks;
mod commit;
mod drain;
mod energy;
mod events;
mod gpu_template;
mod idle_nodes;
mod learned;
mod placement;
#[cfg(test)]
mod platform_tests;
mod pools;
mod replica;
mod rollout;
mod router;
mod shortage;
mod sizing;
mod standbys;
mod status;
#[cfg(test)]
mod tests;

use std::{cell::RefCell, cmp::Reverse, collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use gleaner_crds::{Mode, OnlineInference, names};
use gleaner_policy::fleet::{scaling::ActiveReplicas, sizing::Sizer};
use gleaner_telemetry::reports::RouterLoad;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::ResourceExt;
use tokio::sync::Mutex;

use self::{
    assignment::Assignment, drain::Drains, energy::Planner, events::Events, placement::Placer, pools::Actions,
    replica::Revisions, rollout::Course, shortage::Shortage,
};
pub use self::{clocks::is_late, gpu_template::metrics_port};
use crate::{
    cluster::{ROUTER_ROLE, Role, Snapshot, live_shared, pods},
    pass::Pass,
    polls::Answers,
    workload::{Defaults, fields},
    writer::{self, Writer},
};

/// A replica whose image or Secret cannot be had is given up after this long.
const STUCK_FOR: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Memory {
    /// Services are keyed by UID. Losing this state in a restart only shortens a backoff, or lengthens a wait to
    /// shrink.
    services: HashMap<Option<String>, Rc<Mutex<Recent>>>,
    revisions: HashMap<Version, Rc<Revisions>>,
    pub planner: Planner,
}

/// A version stands for all that a service's replicas are built from.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Version {
    uid: Option<String>,
    generation: Option<i64>,
    commit: Option<String>,
    is_set_aside: bool,
}

/// A target holds a service as it is stored, and as it is in force. They differ after a failed rollout, for one.
struct Target {
    stored: Versioned,
    in_force: Versioned,
    course: Course,
}

struct Versioned {
    service: Arc<OnlineInference>,
    revisions: Rc<Revisions>,
}

impl Versioned {
    fn context<'a>(
        &'a self,
        snapshot: &'a Snapshot,
        defaults: &'a Defaults,
        loads: Option<&'a Answers<RouterLoad>>,
    ) -> Context<'a> {
        Context { snapshot, defaults, service: &self.service, revisions: &self.revisions, loads }
    }
}

#[derive(Default)]
struct Recent {
    failures: Vec<Failure>,
    sizer: Sizer,
    drains: Drains,
    active: ActiveReplicas,
    front_door: Option<router::FrontDoor>,
    was_set_aside: bool,
    shortage: Shortage,
    events: Events,
}

#[derive(Clone, Debug)]
struct Failure {
    at: Duration,
    /// A failure counts only against this generation of the service, so an edit is tried at once.
    generation: Option<i64>,
    role: Role,
    /// The UID is `None` if the pod could not even be created.
    pod_uid: Option<String>,
    node: Option<String>,
    message: String,
}

/// A context holds what one pass knows about one service.
#[derive(Clone, Copy)]
struct Context<'a> {
    snapshot: &'a Snapshot,
    defaults: &'a Defaults,
    service: &'a OnlineInference,
    revisions: &'a Revisions,
    loads: Option<&'a Answers<RouterLoad>>,
}

pub async fn reconcile(
    pass: &mut Pass<'_>,
    defaults: &'static Defaults,
    loads: Option<Arc<Answers<RouterLoad>>>,
    memory: &mut Memory,
) {
    let snapshot = pass.snapshot.clone();
    let mut targets = memory.targets(&snapshot, defaults);
    let mut contexts: Vec<_> =
        targets.iter().map(|it| it.in_force.context(&snapshot, defaults, loads.as_deref())).collect();
    contexts.sort_by_cached_key(|context| Reverse(context.priority()));
    let mut assignments = memory.planner.assign(&snapshot, &contexts).await;
    // A pass over a large cluster takes a while, and a service that has lost its cores cannot wait.
    targets.sort_by_cached_key(|target| {
        let it = target.in_force.context(&snapshot, defaults, None);
        Reverse((it.priority(), it.replicas().any(|pod| it.is_displaced(pod))))
    });

    let mut remembered = std::mem::take(&mut memory.services);
    let placer = Rc::new(RefCell::new(Placer::within(std::mem::take(&mut memory.planner.cpu_allowances))));
    for Target { stored, in_force, course } in targets {
        let uid = stored.service.uid();
        let recent = remembered.remove(&uid).unwrap_or_default();
        let assignment = assignments.remove(&uid);
        memory.services.insert(uid, recent.clone());
        let placer = placer.clone();
        let loads = loads.clone();
        pass.start("reconcile", stored.service.clone(), async move |writer, snapshot, _| {
            let own = stored.context(snapshot, defaults, None);
            let context = in_force.context(snapshot, defaults, loads.as_deref());
            reconcile_one(writer, &context, &own, course, assignment, &placer, &mut *recent.lock().await).await
        })
        .await;
    }
}

impl Memory {
    /// Returns a target for each service. Revisions are kept from the last pass, while their version is the same.
    fn targets(&mut self, snapshot: &Snapshot, defaults: &Defaults) -> Vec<Target> {
        let before = std::mem::take(&mut self.revisions);
        let mut versioned = |service: Arc<OnlineInference>, is_set_aside| {
            let commit = commit::pinned(&service).map(Into::into);
            let version = Version { uid: service.uid(), generation: service.metadata.generation, commit, is_set_aside };
            let kept =
                self.revisions.entry(version).or_insert_with_key(|it| before.get(it).cloned().unwrap_or_default());
            Versioned { service, revisions: kept.clone() }
        };
        let target = |service: &Arc<OnlineInference>| {
            let stored = versioned(service.clone(), false);
            let course = Course::of(&stored.context(snapshot, defaults, None));
            Target { in_force: versioned(course.in_force(service), course.is_set_aside()), stored, course }
        };
        live_shared(&snapshot.all.services).map(target).collect()
    }
}

/// `context` has the service as it is in force, and `own` has it as it is stored.
async fn reconcile_one(
    writer: &Writer,
    context: &Context<'_>,
    own: &Context<'_>,
    mut course: Course,
    mut assignment: Option<Assignment>,
    placer: &RefCell<Placer>,
    Recent { failures, sizer, drains, active, front_door, was_set_aside, shortage, events }: &mut Recent,
) -> writer::Result {
    let service = context.service;
    if std::mem::replace(was_set_aside, course.is_set_aside()) != course.is_set_aside() {
        // These are of the other spec, although the generation is the same.
        failures.clear();
        *front_door = None;
    }
    failures.retain(|it| it.generation == service.metadata.generation && context.now() - it.at < backoff::MEMORY);
    assignment.iter_mut().for_each(|it| shortage.prolong(context.now(), service.metadata.generation, it));
    let assignment = assignment.as_ref();
    let size = sizing::size(sizer, context, assignment);
    // An edit's commit is asked for while the last good revision is still in force.
    let resolving = if commit::is_awaited(own.service) { own } else { context };
    let mut resolution = commit::resolve(resolving);
    resolution.apply(writer, resolving.service).await?;
    let mut actions = if commit::is_awaited(service) {
        Actions::default()
    } else {
        pools::actions(context, size.replicas as usize, assignment, &mut placer.borrow_mut(), failures)
    };
    if commit::is_awaited(resolving.service) {
        actions.shortfall.get_or_insert_with(|| ("Resolving", "asking the hub for the model's commit".into()));
    }
    course.advance(own, &actions, assignment);
    let Actions { create, delete, mut shortfall } = actions;
    let standbys = standbys::choose(context, &delete, assignment.map_or(0, |it| it.fewest_active), active);
    let status =
        |shortfall| course.report(own, status::status(context, size, &standbys, assignment, &resolution, shortfall));
    // The size is written first, since the next leader starts from it and would remove any replica beyond it.
    let resized = (sizing::stored(service) != Some(size)).then(|| status(shortfall.clone()));
    if let Some(resized) = &resized {
        writer.write_status(service, None, resized).await?;
    }
    let backends = router::backends(context, &delete, |pod| standbys::tier(pod, &standbys, assignment));
    let routed = router::reconcile(writer, context, &backends, front_door).await;
    if let Err(error) = &routed {
        shortfall = Some(("CannotCreate", error.to_string()));
    }
    for (role, pod) in create {
        if let Err(error) = writer.create(&pod).await {
            tracing::warn!(%error, "cannot create the replica {}", pod.name_any());
            failures.push(context.failure(role, None, error.to_string()));
            shortfall = Some(("ReplicaFailed", error.to_string()));
            break;
        }
    }
    active::reconcile(writer, context, &backends).await;
    idle_nodes::reconcile(writer, context).await;
    for pod in drains.drained(context, &delete) {
        let gpu = service.spec.gpu.as_ref().filter(|_| Role::of(pod) == Some(Role::Gpu));
        writer.delete_within(pod, gpu.map(gpu_template::grace_once_drained)).await?;
    }
    let status = status(shortfall);
    writer.write_status(service, resized.as_ref().or(service.status.as_ref()), &status).await?;
    events.announce(writer, context, &status, assignment).await;
    if let Some(profile) = learned::update(context) {
        writer.apply(&profile).await?;
    }
    routed
}

/// Returns the unfinished pods whose GPUs this service wants governed.
pub fn gpu_pods<'a>(snapshot: &'a Snapshot, service: &'a OnlineInference) -> impl Iterator<Item = &'a Pod> {
    let pods = match service.spec.gpu.as_ref().and_then(|gpu| gpu.selector.as_ref()) {
        Some(selector) => snapshot.pods_selected(service, selector),
        None => snapshot.pods_of(service).filter(|pod| Role::of(pod) == Some(Role::Gpu)).collect(),
    };
    pods.into_iter().filter(|pod| pods::is_placed(pod))
}

impl<'a> Context<'a> {
    fn mode(&self) -> Mode {
        self.service.spec.mode.min(self.snapshot.config.mode)
    }

    /// Returns the service's priority, capped at what `GleanerConfig` allows its namespace.
    fn priority(&self) -> i32 {
        let rule = self.snapshot.borrower_rule(&self.service.namespace().unwrap_or_default());
        self.service.spec.priority.min(rule.map_or(0, |rule| rule.max_priority.unwrap_or(i32::MAX)))
    }

    fn now(&self) -> Duration {
        self.snapshot.uptime
    }

    fn only_governs_clocks(&self) -> bool {
        self.service.spec.gpu.as_ref().is_some_and(|gpu| gpu.selector.is_some())
    }

    fn replicas(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.snapshot.pods_of(self.service).filter(|pod| !commit::is_resolver(pod))
    }

    fn routers(&self) -> impl Iterator<Item = &'a Pod> {
        self.snapshot.pods_selected(self.service, &self.router_selector()).into_iter()
    }

    fn router_selector(&self) -> LabelSelector {
        LabelSelector { match_labels: Some(self.labels(ROUTER_ROLE).into()), match_expressions: None }
    }

    fn load_of(&self, router: &Pod) -> Option<&'a RouterLoad> {
        self.loads?.of(router).filter(|load| load.makes_sense())
    }

    /// Returns the ready routers' loads, or `None` unless there is a ready router and each has reported.
    fn router_loads(&self) -> Option<Vec<&'a RouterLoad>> {
        let reports = self.routers().filter(|router| pods::is_ready(router)).map(|router| self.load_of(router));
        reports.collect::<Option<Vec<_>>>().filter(|reports| !reports.is_empty())
    }

    /// Returns true if the pod is being profiled, or is about to be. Traffic would spoil that, and be slowed by it.
    fn is_being_swept(&self, pod: &Pod) -> bool {
        pods::sweep(pod)
            .and_then(|sweep| sweep.to_policy())
            .is_some_and(|sweep| self.snapshot.unix_time() < sweep.end())
    }

    /// Returns the minimum number of GPU replicas. One can take longer to start than a request can wait, so a service
    /// with no CPU side keeps at least one.
    fn fewest_gpu_replicas(&self) -> u32 {
        let spec = &self.service.spec;
        let gpu = spec.gpu.as_ref().filter(|gpu| gpu.template.is_some());
        gpu.map_or(0, |gpu| gpu.min_replicas.max(spec.cpu.is_none().into()) as u32)
    }

    /// Returns true for a running borrower whose agent says that training has taken its dedicated cores.
    fn is_displaced(&self, pod: &Pod) -> bool {
        pods::running_since(pod).is_some() && self.snapshot.grant(pod).is_some_and(|grant| grant.dedicated_cores == 0)
    }

    /// Returns true if the replica can take requests. A displaced replica can, as long as its grant still has some
    /// CPUs.
    fn can_serve(&self, pod: &Pod) -> bool {
        pods::is_ready(pod) && self.snapshot.grant(pod).is_none_or(|grant| !grant.cpus.is_empty())
    }

    /// Returns true for a replica that crash-loops or is stuck, and is to be replaced. Another GPU may suit a GPU replica,
    /// and a revision that has never worked must not sit on its cores.
    fn cannot_start(&self, pod: &Pod) -> bool {
        let is_stuck = || pods::unable_to_run_since(pod).is_some_and(|since| self.snapshot.age(since) >= STUCK_FOR);
        let is_rolling_out = self.service.status.as_ref().is_some_and(|status| status.rollout.is_some());
        (Role::of(pod) == Some(Role::Gpu) || is_rolling_out)
            && !pods::is_terminating(pod)
            && (pods::is_crash_looping(pod) || is_stuck())
    }

    /// Returns why a replica does not run, in terms of the spec.
    fn trouble(&self, pod: &Pod) -> Option<String> {
        let runs_our_server = self.service.spec.cpu.as_ref().is_some_and(|cpu| cpu.template.is_none())
            && Role::of(pod) != Some(Role::Gpu);
        pods::trouble(pod).map(|why| if runs_our_server { fields::in_place_of_flags(&why) } else { why })
    }

    fn failure(&self, role: Role, pod: Option<&Pod>, message: String) -> Failure {
        Failure {
            at: self.now(),
            generation: self.service.metadata.generation,
            role,
            pod_uid: pod.and_then(ResourceExt::uid),
            node: pod.and_then(pods::intended_node).map(Into::into),
            message,
        }
    }

    fn labels(&self, role: &str) -> [(String, String); 2] {
        [(names::ONLINE_INFERENCE_LABEL.into(), self.service.name_any()), (names::ROLE_LABEL.into(), role.into())]
    }
}
