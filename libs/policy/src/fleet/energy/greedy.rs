//! A plan that is feasible, if not the best. It rounds the solver's fractions, and stands in when the solver fails.

use super::{Counts, Fleet};

/// Adds replicas until every service is met, by priority, as far as the pools allow.
pub(super) fn complete(fleet: &Fleet, counts: &mut Counts) {
    let used = fleet.devices_used(counts);
    let mut free: Vec<_> =
        fleet.pools.iter().zip(used).map(|(pool, used)| pool.devices().saturating_sub(used)).collect();
    for index in fleet.by_priority() {
        let service = &fleet.services[index];
        let counts = &mut counts[index];
        while !service.is_met(counts) {
            let missing = service.shortfall(counts);
            let replicas = service.replicas(counts);
            let open = service.offers.iter().enumerate().filter(|(index, offer)| {
                let is_wanted = if offer.is_core { missing > 0.0 } else { replicas < service.most };
                is_wanted && counts[*index] < offer.most && offer.devices <= free[offer.pool]
            });
            let costs = open.map(|(index, offer)| {
                let taken = missing.min(offer.curve.capacity());
                let start = if counts[index] < offer.running { 0.0 } else { fleet.start_watts(offer) };
                (
                    index,
                    (offer.curve.watts(taken) + fleet.host_watts(offer) + start)
                        / if taken > 0.0 { taken } else { 1.0 },
                )
            });
            let Some((chosen, _)) = costs.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            counts[chosen] += 1;
            free[service.offers[chosen].pool] -= service.offers[chosen].devices;
        }
    }
}

/// Removes the replicas that a service is met without, where that saves power.
pub(super) fn trim(fleet: &Fleet, counts: &mut Counts) {
    for (service, counts) in fleet.services.iter().zip(counts) {
        loop {
            let without = |index: usize| {
                let mut fewer = counts.clone();
                fewer[index] = fewer[index].checked_sub(1)?;
                let watts = service.is_met(&fewer).then(|| service.watts(&fewer))?;
                Some((index, watts - fleet.host_watts(&service.offers[index])))
            };
            let best = (0..counts.len()).filter_map(without).min_by(|a, b| a.1.total_cmp(&b.1));
            let Some((index, _)) = best.filter(|(_, watts)| *watts <= service.watts(counts) + 1e-9) else { break };
            counts[index] -= 1;
        }
    }
}
