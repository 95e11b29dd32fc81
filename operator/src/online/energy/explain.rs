//! A service's part of the plan, in words.

use std::collections::BTreeMap;

use gleaner_crds::ConditionUpdate;
use gleaner_policy::fleet::energy::{Fleet, Service};

use super::sites::Site;

/// Returns the `Planned` condition. It has no figure that moves with the load, so that the status changes only when the
/// plan does.
pub(super) fn condition(
    fleet: &Fleet,
    service: &Service,
    plan: &[u32],
    sites: &[Site],
    is_held: bool,
) -> ConditionUpdate {
    let (mut types, mut uses_cores) = (BTreeMap::<_, (u32, f64)>::new(), false);
    for (offer, count) in service.offers.iter().zip(plan) {
        match sites.get(offer.pool) {
            Some(site) => {
                types
                    .entry(site.product)
                    .or_insert((0, offer.curve.watts(offer.curve.capacity()) / offer.curve.capacity()))
                    .0 += count;
            }
            None => uses_cores |= *count > 0,
        }
    }
    let used =
        types.iter().filter(|(_, (count, _))| *count > 0).map(|(product, (count, _))| format!("{count} on {product}"));
    let used: Vec<_> = used.chain(uses_cores.then(|| "lent cores".into())).collect();
    let what = if used.is_empty() { "no GPU".into() } else { used.join(" and ") };

    let missing = service.shortfall(plan);
    let replicas = service.replicas(plan);
    let limit = match replicas >= service.most {
        true => "replicas or gpu.maxReplicas allows no more",
        false if fleet.services.iter().any(|other| other.priority > service.priority) => {
            "no suitable GPU is left after other pods and services of higher priority"
        }
        false => "no suitable GPU is left",
    };
    let short = |of: String| ConditionUpdate::new("Planned", false, "Short", format!("{what}, which is {of}: {limit}"));
    let costs: Vec<_> =
        types.iter().map(|(product, (_, joules))| format!("{} J on {product}", rounded(*joules, 2))).collect();
    match () {
        () if replicas < service.fewest => {
            short(format!("short by {} of {} replicas", service.fewest - replicas, service.fewest))
        }
        () if missing > 0.0 => short("too few for the load".into()),
        () if is_held => ConditionUpdate::new(
            "Planned",
            None,
            "Held",
            format!("{what}, until the mode is Enforce and the load and a profile are known"),
        ),
        () => {
            let message =
                format!("{what}, for the least power over all services; a request takes {}", costs.join(", "));
            ConditionUpdate::new("Planned", true, "LeastPower", message.trim_end_matches("; a request takes "))
        }
    }
}

pub(super) fn unknown_claims() -> ConditionUpdate {
    let message = "the template's resourceClaims ask for no NVIDIA GPU that can be counted; check that each claim and \
                   its DeviceClass exist and that the cluster serves resource.k8s.io/v1, or ask for nvidia.com/gpu too";
    ConditionUpdate::new("Planned", false, "UnknownClaims", message)
}

pub(super) fn rounded(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}
