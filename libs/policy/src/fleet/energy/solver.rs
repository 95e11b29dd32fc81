//! Finds a plan: a greedy one, then the program's fractions rounded, and then a better rounding.

use super::{Counts, Effort, Fleet, Offer, auction, greedy, program};

/// Being one replica short costs this many times the watts of the replica that draws the most.
const SHORTFALL_COST: f64 = 200.0;
/// A shortfall costs this many times more at a higher priority.
const PRIORITY_STEP: f64 = 20.0;
/// With more offers than this, branch and bound hardly improves on the rounded plan.
const MOST_OFFERS_TO_BRANCH_ON: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub counts: Counts,
    /// The plan's cost may be above the least by this share. It is `None` if the solver found no bound in time.
    pub gap: Option<f64>,
}

pub fn solve(fleet: &Fleet, effort: Effort) -> Plan {
    let mut fallback = fleet.counts(|_| 0);
    greedy::complete(fleet, &mut fallback);
    let penalties = penalties(fleet, &fallback);
    let cost = |counts: &Counts| cost(fleet, &penalties, counts);
    // With no bound, what runs is better than a greedy plan that would move it all.
    let mut kept = fleet.counts(|offer| offer.running.min(offer.most));
    let fits = fleet.pools.iter().zip(fleet.devices_used(&kept)).all(|(pool, used)| used <= pool.devices())
        && fleet.services.iter().zip(&kept).all(|(service, counts)| service.replicas(counts) <= service.most);
    greedy::complete(fleet, &mut kept);
    greedy::trim(fleet, &mut kept);
    let better = |a: Counts, b: Counts| if cost(&b) < cost(&a) - 1e-6 { b } else { a };
    let mut best = if fits { better(kept, fallback) } else { fallback };

    let gap = |counts: &Counts, bound: f64| (1.0 - bound / cost(counts).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
    let Some((rounded, mut bound)) = program::solve(fleet, &penalties, effort, None) else {
        return Plan { counts: best, gap: None };
    };
    best = better(best, rounded.clone());
    let is_large = fleet.services.iter().map(|service| service.offers.len()).sum::<usize>() > MOST_OFFERS_TO_BRANCH_ON;
    let refined = || match is_large {
        false => program::solve(fleet, &penalties, effort, Some(&best)),
        true => {
            let (counts, prices) = auction::rearrange(fleet, rounded);
            let tighter = program::bound_at(fleet, &penalties, effort, &prices, &counts);
            Some((counts, tighter.unwrap_or(bound)))
        }
    };
    if let Some((counts, tighter)) = (gap(&best, bound) > effort.gap).then(refined).flatten() {
        (best, bound) = (better(best, counts), bound.max(tighter));
    }
    Plan { gap: Some(gap(&best, bound)), counts: best }
}

/// Returns what it costs each service to be a replica short. Priorities are compared only with the highest one that the
/// greedy plan leaves short.
fn penalties(fleet: &Fleet, greedy: &Counts) -> Vec<f64> {
    let unmet = fleet.services.iter().zip(greedy).filter(|(service, counts)| !service.is_met(counts));
    let contested = unmet.map(|(service, _)| service.priority).max();
    let offers = fleet.services.iter().flat_map(|service| &service.offers);
    let watts = |offer: &Offer| offer.curve.watts(offer.curve.capacity()) + fleet.pools[offer.pool].node_watts;
    let base = SHORTFALL_COST * offers.map(watts).fold(1.0, f64::max);
    let steps = |priority: i32| contested.map_or(0, |contested| priority.cmp(&contested) as i32 + 1);
    fleet.services.iter().map(|service| base * PRIORITY_STEP.powi(steps(service.priority))).collect()
}

fn cost(fleet: &Fleet, penalties: &[f64], counts: &Counts) -> f64 {
    let starts = fleet
        .offers_with(counts)
        .map(|(offer, count)| fleet.start_watts(offer) * f64::from(count.saturating_sub(offer.running)));
    let shortfalls = fleet.services.iter().zip(counts).zip(penalties).map(|((service, counts), penalty)| {
        let replicas = service.fewest.saturating_sub(service.replicas(counts));
        penalty * (service.shortfall(counts) / service.unit() + f64::from(replicas))
    });
    fleet.watts(counts) + starts.chain(shortfalls).sum::<f64>()
}
