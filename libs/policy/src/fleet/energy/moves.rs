//! One step from what runs towards a plan. New replicas start before old ones stop.

use super::{Counts, Fleet, Service, greedy};

/// When nothing else can move, a replica may stop if the rest can take the rate at this multiple of their planned
/// capacity.
const SQUEEZE: f64 = 1.15;

pub fn next_counts(fleet: &Fleet, plan: &Counts) -> Counts {
    let mut counts = fleet.counts(|offer| offer.running);
    for ((service, counts), plan) in fleet.services.iter().zip(&mut counts).zip(plan) {
        while stop_one(service, counts, plan, |ready| service.is_met(ready) || is_within(ready, plan)) {}
    }
    start(fleet, &mut counts, plan);
    if is_deadlocked(fleet, &counts, plan) {
        make_way(fleet, &mut counts, plan);
        start(fleet, &mut counts, plan);
    }
    // A service does not wait for devices that another has yet to leave, if any others are free.
    greedy::complete(fleet, &mut counts);
    counts
}

/// Returns true if some services differ from the plan, and none of those is starting or stopping a replica.
fn is_deadlocked(fleet: &Fleet, counts: &Counts, plan: &Counts) -> bool {
    let is_moving = |((service, counts), plan): ((&Service, &Vec<u32>), &Vec<u32>)| {
        let groups = || service.offers.iter().zip(counts.iter().zip(plan)).filter(|(offer, _)| !offer.is_core);
        let is_misplaced = groups().any(|(_, (count, planned))| count != planned);
        is_misplaced.then(|| groups().any(|(offer, (count, _))| *count != offer.running || *count != offer.ready))
    };
    fleet.services.iter().zip(counts).zip(plan).filter_map(is_moving).max() == Some(false)
}

/// Returns true if all that the plan gives the service is ready, even if that is too little.
fn is_within(ready: &[u32], plan: &[u32]) -> bool {
    ready.iter().zip(plan).all(|(ready, planned)| ready >= planned)
}

/// Stops one replica beyond the plan, and returns true if it could. `suffice` is asked about the ready replicas that
/// would be left. Within an offer, a replica that is not ready goes first, and without that check.
fn stop_one(service: &Service, counts: &mut [u32], plan: &[u32], suffice: impl Fn(&[u32]) -> bool) -> bool {
    let may_stop = |index: &usize| {
        let mut ready: Vec<_> =
            service.offers.iter().zip(&*counts).map(|(offer, count)| offer.ready.min(*count)).collect();
        counts[*index] > ready[*index] || {
            ready[*index] -= 1;
            suffice(&ready)
        }
    };
    let stopped = (0..counts.len()).filter(|index| counts[*index] > plan[*index]).find(may_stop);
    stopped.inspect(|index| counts[*index] -= 1).is_some()
}

fn start(fleet: &Fleet, counts: &mut Counts, plan: &Counts) {
    let mut used = fleet.devices_used(counts);
    let mut order = fleet.by_priority();
    order.sort_by_key(|index| fleet.services[*index].is_met(&counts[*index]));
    for index in order {
        for ((offer, count), planned) in fleet.services[index].offers.iter().zip(&mut counts[index]).zip(&plan[index]) {
            let room = fleet.pools[offer.pool].devices().saturating_sub(used[offer.pool]) / offer.devices.max(1);
            let started = planned.saturating_sub(*count).min(room);
            *count += started;
            used[offer.pool] += started * offer.devices;
        }
    }
}

/// Breaks a deadlock in which two services each wait for the other's devices. One gives up a replica that it can spare
/// for a while, or that a service of higher priority cannot do without.
fn make_way(fleet: &Fleet, counts: &mut Counts, plan: &Counts) {
    let unmet = fleet.services.iter().zip(&*counts).filter(|(service, counts)| !service.is_met(counts));
    let neediest = unmet.map(|(service, _)| service.priority).max();
    for index in fleet.by_priority().into_iter().rev() {
        let service = &fleet.services[index];
        let can_spare =
            |ready: &[u32]| service.capacity(ready) * SQUEEZE >= service.rate && ready.iter().any(|it| *it > 0);
        if stop_one(service, &mut counts[index], &plan[index], |ready| {
            Some(service.priority) < neediest || can_spare(ready)
        }) {
            return;
        }
    }
}
