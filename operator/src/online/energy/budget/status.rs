//! What `GleanerConfig`'s status says of the budget.

use gleaner_crds::{ConditionUpdate, GleanerConfigStatus, HeldBack, PowerBudget, PowerLimitStatus, conditions};
use kube::{Resource, ResourceExt};

use super::meter::Drawn;
use crate::cluster::Snapshot;

const WITHIN: &str = "WithinPowerBudget";

pub(super) fn entry<K: Resource<DynamicType = ()>>(object: &K, limit: &str) -> HeldBack {
    HeldBack {
        kind: K::kind(&()).into(),
        namespace: object.namespace().unwrap_or_default(),
        name: object.name_any(),
        limit: limit.into(),
        ..HeldBack::default()
    }
}

/// `watts` and `drawn` have an entry for each limit.
pub(super) fn status(
    snapshot: &Snapshot,
    budget: &PowerBudget,
    watts: &[f64],
    drawn: &[Drawn],
    mut held_back: Vec<HeldBack>,
    offline_paused_on: Vec<String>,
) -> GleanerConfigStatus {
    held_back.sort_by_cached_key(|it| (it.kind.clone(), it.namespace.clone(), it.name.clone()));
    let limits = budget.limits().zip(watts).zip(drawn).map(|((limit, watts), drawn)| PowerLimitStatus {
        name: limit.name.into(),
        nodes: drawn.nodes,
        watts: watts.is_finite().then_some(*watts as u32),
        drawn_watts: drawn.total.round() as u32,
        measured_watts: drawn.measured.round() as u32,
        fixed_watts: drawn.fixed.round() as u32,
        unmeasured_gpus: drawn.unmeasured_gpus,
    });
    let power_limits: Vec<_> = limits.collect();
    let enforced = snapshot.enforces_power_budget();
    let mut within = within(&power_limits, !held_back.is_empty(), enforced);
    if budget.zone().is_none() {
        within.message += &format!("; the time zone {} is unknown, so the day's lowest limits hold", budget.time_zone);
    }
    let generation = snapshot.all.configs.first().and_then(|config| config.metadata.generation).unwrap_or(0);
    let previous = snapshot.config_status().map_or(&[][..], |status| &status.conditions);
    let conditions = conditions(vec![within, measured(&power_limits)], previous, generation, snapshot.now);
    GleanerConfigStatus { enforced, power_limits, held_back, offline_paused_on, conditions }
}

fn within(limits: &[PowerLimitStatus], is_any_held: bool, is_enforced: bool) -> ConditionUpdate {
    let first_over = |drawn: fn(&PowerLimitStatus) -> u32| {
        limits.iter().find_map(|it| Some((&it.name, drawn(it), it.watts.filter(|watts| drawn(it) > *watts)?)))
    };
    let yielding = match (is_any_held, is_enforced) {
        (false, _) => "no inference is held back",
        (_, true) => "status.heldBack lists the inference that is held back",
        (_, false) => "status.heldBack lists the inference that mode Enforce would hold back",
    };
    if let Some((name, fixed, limit)) = first_over(|it| it.fixed_watts) {
        let message = format!(
            "training, other pods and the hosts alone draw {fixed} W of the {limit} W that the limit {name} allows, and \
             they never yield; raise the limit, or run less there"
        );
        return ConditionUpdate::new(WITHIN, false, "TrainingOverLimit", message);
    }
    if let Some((name, drawn, limit)) = first_over(|it| it.drawn_watts) {
        let message = format!("{drawn} W is drawn of the {limit} W that the limit {name} allows; {yielding}");
        return ConditionUpdate::new(WITHIN, false, "OverLimit", message);
    }
    let reason = if is_any_held && is_enforced { "HoldingBack" } else { "WithinLimits" };
    ConditionUpdate::new(WITHIN, true, reason, format!("every limit is kept; {yielding}"))
}

fn measured(limits: &[PowerLimitStatus]) -> ConditionUpdate {
    let update = |holds, reason, message: String| ConditionUpdate::new("PowerMeasured", holds, reason, message);
    match (limits[0].unmeasured_gpus, limits[1..].iter().find(|group| group.nodes == 0)) {
        (0, None) => update(
            true,
            "GpusMeasured",
            "every GPU reports its draw; spec.energy declares that of hosts and cores".into(),
        ),
        (0, Some(group)) => {
            update(false, "EmptyGroup", format!("the nodeSelector of the group {} matches no node", group.name))
        }
        (count, _) => {
            let message = format!(
                "there is no reading from {count} of the GPUs, so each counts like others of its type, or not at all if \
                 there are none; check that the GPUs agent runs on every GPU node"
            );
            update(false, "GpusUnmeasured", message)
        }
    }
}
