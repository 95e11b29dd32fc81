//! Tells a service's owner of its rollouts, its scaling, its plan and the cores that training takes back.

use gleaner_crds::OnlineInferenceStatus;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{Resource, ResourceExt};

use super::{Context, assignment::Assignment, replica::UNRESOLVED};
use crate::{cluster::pods, writer::Writer};

#[derive(Debug)]
struct Event {
    is_warning: bool,
    reason: String,
    message: String,
}

impl Event {
    fn normal(reason: &str, message: String) -> Self {
        Self { is_warning: false, reason: reason.into(), message }
    }

    fn warning(reason: &str, message: String) -> Self {
        Self { is_warning: true, reason: reason.into(), message }
    }
}

#[derive(Default)]
pub(super) struct Events {
    /// The replicas with these UIDs have been reported as reclaimed. Each is reported once, however often it happens.
    reclaimed: Vec<Option<String>>,
}

impl Events {
    /// Records an Event for each change from the stored status that is worth one.
    pub async fn announce(
        &mut self,
        writer: &Writer,
        context: &Context<'_>,
        new: &OnlineInferenceStatus,
        assignment: Option<&Assignment>,
    ) {
        let mut events = self.of_reclaims(context);
        if let Some(old) = context.service.status.as_ref().filter(|old| *old != new) {
            events.extend(of_rollout(old, new));
            events.extend(of_scaling(old, new));
            events.extend(assignment.and_then(|assignment| of_plan(old, assignment)));
        }
        for Event { is_warning, reason, message } in events {
            writer.announce(&context.service.object_ref(&()), is_warning, &reason, message).await;
        }
    }

    fn of_reclaims(&mut self, context: &Context) -> Vec<Event> {
        self.reclaimed.retain(|uid| context.replicas().any(|pod| pod.metadata.uid == *uid));
        let mut events = Vec::new();
        for pod in context.replicas().filter(|pod| context.is_displaced(pod) && !pods::is_terminating(pod)) {
            if !self.reclaimed.contains(&pod.metadata.uid) {
                self.reclaimed.push(pod.uid());
                let node = pods::node(pod).unwrap_or_default();
                let message = format!("Training on {node} has taken back the cores of {}.", pod.name_any());
                events.push(Event::normal("Reclaimed", message));
            }
        }
        events
    }
}

fn condition<'a>(status: &'a OnlineInferenceStatus, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.type_ == kind)
}

fn of_rollout(old: &OnlineInferenceStatus, new: &OnlineInferenceStatus) -> Option<Event> {
    let revision = new.update_revision.as_ref().filter(|revision| *revision != UNRESOLVED)?;
    let was_rolling = old.update_revision == new.update_revision && old.rollout.is_some();
    if let Some(stalled) = condition(new, "Stalled") {
        let is_known = was_rolling && condition(old, "Stalled").is_some_and(|it| it.reason == stalled.reason);
        let reason = if stalled.reason == "RolloutBlocked" { "RolloutBlocked" } else { "RolloutFailed" };
        return (!is_known).then(|| Event::warning(reason, format!("The rollout has stalled: {}.", stalled.message)));
    }
    if new.rollout.is_some() {
        return (!was_rolling).then(|| Event::normal("RolloutStarted", format!("Revision {revision} is rolling out.")));
    }
    let has_ended = was_rolling || old.update_revision != new.update_revision;
    (has_ended && new.current_revision == new.update_revision)
        .then(|| Event::normal("RolloutComplete", format!("Revision {revision} has rolled out.")))
}

/// Cores follow the load too closely to be worth Events, and GPU replicas are told of with their plan.
fn of_scaling(old: &OnlineInferenceStatus, new: &OnlineInferenceStatus) -> Option<Event> {
    let (from, to) = (old.wanted_replicas, new.wanted_replicas);
    let reason = if to > from { "ScaledUp" } else { "ScaledDown" };
    (old.is_observed() && from != to).then(|| Event::normal(reason, format!("CPU replicas go from {from} to {to}.")))
}

fn of_plan(old: &OnlineInferenceStatus, Assignment { condition: new, rate, .. }: &Assignment) -> Option<Event> {
    condition(old, new.kind).is_none_or(|old| old.message != new.message).then(|| {
        let load = rate.map(|rate| format!("For {rate:.1} requests a second: ")).unwrap_or_default();
        Event { is_warning: new.holds == Some(false), reason: new.reason.clone(), message: load + &new.message }
    })
}
