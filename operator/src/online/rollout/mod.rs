//! Follows each edit that replaces a service's replicas, until it has finished or failed.
//!
//! The rest of `online` knows nothing of this. It is given the spec that is *in force*, and replaces replicas as it would
//! after any edit. That is the last good revision's spec after a failure, and while an edit's commit is being resolved.

mod progress;
mod report;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use gleaner_crds::{GoodRevision, OnlineInference, OnlineInferenceSpec, OnlineInferenceStatus, Rollout, Span};
use k8s_openapi::api::core::v1::Pod;

use self::progress::Observation;
use super::{Context, Role, assignment::Assignment, pools::Actions, replica::UNRESOLVED};
use crate::cluster::pods;

/// One revision is kept to fall back on, and the one before it so that a finished rollout can be undone.
const GOOD_REVISIONS: usize = 2;

/// A course says which revision a service's spec asks for, and how far it has come.
pub(super) struct Course {
    revision: String,
    /// This is `None` once the revision has rolled out, and while the service is scaled to zero.
    rollout: Option<Rollout>,
    /// The rollout changes the replicas of these roles. It is empty if there is no good revision to go back to.
    changed: Vec<Role>,
    /// The rollout can go on only by deleting the last replica that serves, and the text says which that is.
    blocked: Option<String>,
}

impl Course {
    /// Reads the course from the stored status. `own` has the service as it is stored, here and below.
    pub fn of(own: &Context) -> Self {
        let revision = own.revision_name().to_owned();
        let stored = own.service.status.as_ref().filter(|it| it.update_revision.as_ref() == Some(&revision));
        let rollout = match stored {
            _ if own.service.spec.replicas == Some(0) => None,
            Some(OnlineInferenceStatus { rollout: Some(rollout), .. }) => {
                Some(progress::resume(rollout.clone(), own.snapshot.now))
            }
            Some(status) if status.current_revision == status.update_revision => None,
            _ => Some(Rollout::default()),
        };
        let mut course = Self { revision, rollout, changed: Vec::new(), blocked: None };
        if course.rollout.is_some()
            && let Some(good) = own.service.status.as_ref().and_then(|status| status.good_revisions.first())
            && course.last_good_spec(own.service).is_some()
        {
            course.changed = own.roles_changed_since(&good.revision);
        }
        course
    }

    fn is_rolled_back(&self) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| rollout.retry_time.is_some())
    }

    /// Returns true while the spec is not to run, since it has failed or its model's commit is not known yet.
    pub fn is_set_aside(&self) -> bool {
        self.is_rolled_back() || self.revision == UNRESOLVED
    }

    /// Returns the service with the spec that its replicas are to follow now.
    pub fn in_force(&self, service: &Arc<OnlineInference>) -> Arc<OnlineInference> {
        let mut in_force = service.clone();
        let stand_in = self.is_set_aside().then(|| self.last_good_spec(service)).flatten();
        let is_on_trial = self.rollout.is_some() && stand_in.is_none();
        if let Some(spec) = stand_in {
            Arc::make_mut(&mut in_force).spec = spec;
        }
        if let Some(replicas) = in_force.spec.replicas {
            fix_size(&mut Arc::make_mut(&mut in_force).spec, replicas);
        }
        if is_on_trial {
            self.wake(&mut Arc::make_mut(&mut in_force).spec);
        }
        in_force
    }

    /// Wakes a sleeping service, and each side that the edit changes. Only a replica that runs can show that it works.
    fn wake(&self, OnlineInferenceSpec { cpu, gpu, .. }: &mut OnlineInferenceSpec) {
        let may_have_no_gpu = gpu.as_ref().is_none_or(|gpu| gpu.min_replicas == 0);
        if let Some(cpu) = cpu.as_mut().filter(|_| may_have_no_gpu || self.changed.contains(&Role::Surplus)) {
            cpu.min_replicas = cpu.min_replicas.max(1);
        }
        if let Some(gpu) = gpu.as_mut().filter(|_| self.changed.contains(&Role::Gpu)) {
            gpu.min_replicas = gpu.min_replicas.max(1);
        }
    }

    /// Moves the course on by what this pass sees, and is about to do.
    pub fn advance(&mut self, own: &Context, actions: &Actions, assignment: Option<&Assignment>) {
        if self.is_set_aside() {
            return;
        }
        let Some(rollout) = self.rollout.take() else { return };
        let replicas = Replicas::of(own, actions);
        let awaits_gpu = self.awaits_gpu(own, &replicas, assignment);
        if own.only_governs_clocks() || (replicas.have_rolled_out(own, actions) && !awaits_gpu) {
            return;
        }
        let shortfall = actions.shortfall.as_ref();
        let has_none = replicas.updated.is_empty() && actions.create.is_empty();
        let is_blocked = has_none && shortfall.is_some_and(|(reason, _)| *reason == "RolloutBlocked");
        self.blocked = shortfall.filter(|_| is_blocked && replicas.leaving == 0).map(|(_, message)| message.clone());
        let is_switched_off =
            has_none && shortfall.is_some_and(|(reason, _)| ["NotEnforcing", "PowerLimit"].contains(reason));
        let lacks_power = awaits_gpu
            && replicas.updated.iter().all(|pod| Role::of(pod) != Some(Role::Gpu))
            && assignment.is_some_and(|it| it.condition.reason == "PowerLimit");
        let seen = Observation {
            placed: replicas.updated.iter().filter(|pod| pods::is_placed(pod)).count(),
            ready: replicas.updated.iter().filter(|pod| pods::is_ready(pod)).count(),
            is_waiting: is_blocked || is_switched_off || lacks_power || replicas.leaving > 0,
            needs_successor: replicas.outdated.iter().any(|pod| own.is_displaced(pod)),
            crash: replicas.crash(own, assignment),
            obstacle: replicas.obstacle(own, actions),
            can_roll_back: self.last_good_spec(own.service).is_some(),
        };
        let deadline = own.service.spec.progress_deadline();
        self.rollout = Some(progress::advance(rollout, &seen, deadline, own.snapshot.now));
    }

    /// Returns true until a changed GPU replica is ready, however well the CPU replicas do. An edit to `spec.gpu` waits
    /// even while the plan has no GPU for it, since it may be the reason for that.
    fn awaits_gpu(&self, own: &Context, replicas: &Replicas, assignment: Option<&Assignment>) -> bool {
        let is_ready = replicas.updated.iter().any(|pod| Role::of(pod) == Some(Role::Gpu) && pods::is_ready(pod));
        let is_planned = assignment.is_some_and(|it| it.gpus.iter().any(|(_, count)| *count > 0));
        let is_edited = || self.last_good_spec(own.service).is_some_and(|good| good.gpu != own.service.spec.gpu);
        self.changed.contains(&Role::Gpu) && !is_ready && (is_planned || is_edited())
    }

    /// Returns `None` if going back would change nothing, as when a new release of Gleaner began the rollout.
    fn last_good_spec(&self, service: &OnlineInference) -> Option<OnlineInferenceSpec> {
        let good = service.status.as_ref()?.good_revisions.first().filter(|good| good.revision != self.revision)?;
        service.spec.rolled_back_to(good).filter(|spec| *spec != service.spec)
    }

    /// Returns the good revisions, with this one first if it has rolled out.
    fn good_revisions(&self, service: &OnlineInference) -> Vec<GoodRevision> {
        let stored = service.status.as_ref();
        let mut good = stored.map(|status| status.good_revisions.clone()).unwrap_or_default();
        // An edit that replaces no replica, such as a GPU service's new target, is worth going back to as well.
        let is_recorded = stored.is_some_and(|it| {
            it.rollout.is_none()
                && Some(it.observed_generation) == service.metadata.generation
                && it.current_revision.as_ref() == Some(&self.revision)
        });
        if self.rollout.is_none() && service.spec.replicas != Some(0) && !is_recorded {
            let spec = serde_json::json!(service.spec).to_string();
            good.retain(|older| older.revision != self.revision && older.spec != spec);
            good.insert(0, GoodRevision { revision: self.revision.clone(), spec });
            good.truncate(GOOD_REVISIONS);
        }
        good
    }
}

/// Applies `spec.replicas`, which counts GPU replicas where there are any. With none, the whole service stops.
fn fix_size(spec: &mut OnlineInferenceSpec, replicas: i32) {
    if let Some(gpu) = &mut spec.gpu {
        gpu.min_replicas = replicas;
        gpu.max_replicas = replicas;
    }
    if let Some(cpu) = spec.cpu.as_mut().filter(|_| spec.gpu.is_none() || replicas == 0) {
        cpu.min_replicas = replicas;
        cpu.max_replicas = replicas;
    }
    if replicas == 0 {
        // No replica will come, so a request is refused at once.
        spec.scaling.hold_for = Span(std::time::Duration::ZERO);
    }
}

/// A service's replicas, by their part in a rollout.
#[derive(Default)]
struct Replicas<'a> {
    updated: Vec<&'a Pod>,
    /// These are of another revision, and stay for now.
    outdated: Vec<&'a Pod>,
    /// This many more of another revision are draining or stopping.
    leaving: usize,
}

impl<'a> Replicas<'a> {
    fn of(own: &Context<'a>, actions: &Actions) -> Self {
        let mut replicas = Self::default();
        for pod in own.replicas().filter(|pod| !pods::has_finished(pod) && !own.snapshot.is_stranded(pod)) {
            let is_to_go = actions.delete.iter().any(|gone| gone.metadata.uid == pod.metadata.uid);
            match own.is_updated(pod) {
                true if pods::is_terminating(pod) => {}
                true => replicas.updated.push(pod),
                false if is_to_go || pods::is_terminating(pod) => replicas.leaving += 1,
                false => replicas.outdated.push(pod),
            }
        }
        replicas
    }

    /// Returns true once only new replicas get traffic, and all that there is room for are ready. Lent cores come and go,
    /// so a rollout does not wait for room that no old replica holds.
    fn have_rolled_out(&self, own: &Context, actions: &Actions) -> bool {
        let is_settled = |pod: &&Pod| pods::is_ready(pod) || pods::unschedulable(pod).is_some();
        let awaits_more = actions.shortfall.as_ref().is_some_and(|(it, _)| self.leaving > 0 || *it == "ReplicaFailed");
        self.outdated.is_empty()
            && actions.create.is_empty()
            && !awaits_more
            && self.updated.iter().all(is_settled)
            && self.updated.iter().any(|pod| own.can_serve(pod))
    }

    /// Returns the last words of a new replica that cannot start, unless the fault may lie with its node or its GPU type.
    fn crash(&self, own: &Context, assignment: Option<&Assignment>) -> Option<String> {
        let is_conclusive = |pod: &Pod| {
            let role = Role::of(pod);
            let has_ready_sibling = self.updated.iter().any(|it| Role::of(it) == role && pods::is_ready(it));
            !has_ready_sibling && (role != Some(Role::Gpu) || assignment.is_none_or(|it| it.has_failed_everywhere))
        };
        let pod = self.updated.iter().find(|pod| own.cannot_start(pod) && is_conclusive(pod))?;
        Some(own.trouble(pod).unwrap_or_else(|| "a new replica cannot start".into()))
    }

    fn obstacle(&self, own: &Context, actions: &Actions) -> String {
        let unready = self.updated.iter().find(|pod| !pods::is_ready(pod));
        let of_pod = unready.and_then(|pod| own.trouble(pod).or_else(|| Some(pods::unschedulable(pod)?.1.to_owned())));
        let of_pools = || actions.shortfall.as_ref().map(|(_, message)| message.clone());
        of_pod.or_else(of_pools).unwrap_or_else(|| "a new replica is not ready".into())
    }
}
