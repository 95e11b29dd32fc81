//! Mends the rounding of a fleet that is too large to branch on, where each service has only a few replicas.
//!
//! Each service in turn makes the small exchange that lowers its own cost most. It may take more of a pool than
//! is free, at a price that rises until the pool is no longer overdrawn: the method of multipliers.
//!
//! HiGHS is not used: from the same rounded plans it finds none better in 2 s, where this gains up to 4% in 0.2 s.

use super::{Counts, Fleet, Offer, Service, greedy};

const ROUNDS: i32 = 24;
/// Only this many offers are tried in pairs, since the number of pairs grows as its square.
const MOST_OFFERS_TO_PAIR: usize = 8;
/// Each overdrawn device adds this share of a mean replica's watts to the price, in the first round and in the last.
const STIFFNESS: [f64; 2] = [0.01, 0.5];

struct Market<'a> {
    fleet: &'a Fleet,
    /// `used` and `prices` have an entry for each pool.
    used: Vec<u32>,
    prices: Vec<f64>,
    stiffness: f64,
}

/// Returns a plan that is feasible, but need not be better, and the final price of a device in each pool.
pub(super) fn rearrange(fleet: &Fleet, mut counts: Counts) -> (Counts, Vec<f64>) {
    let mean_watts = fleet.watts(&counts) / f64::from(counts.iter().flatten().sum::<u32>().max(1));
    let mut market =
        Market { fleet, used: fleet.devices_used(&counts), prices: vec![0.0; fleet.pools.len()], stiffness: 0.0 };
    for round in 0..ROUNDS {
        let [first, last] = STIFFNESS;
        market.stiffness = mean_watts.max(1.0) * first * (last / first).powf(f64::from(round) / f64::from(ROUNDS - 1));
        fleet.services.iter().zip(&mut counts).for_each(|(service, counts)| market.trade(service, counts));
        market.prices = (0..fleet.pools.len()).map(|pool| market.price(pool, market.used[pool])).collect();
    }
    for index in fleet.by_priority().into_iter().rev() {
        for (offer, count) in fleet.services[index].offers.iter().zip(&mut counts[index]) {
            while *count > 0 && market.used[offer.pool] > fleet.pools[offer.pool].devices() {
                *count -= 1;
                market.used[offer.pool] -= offer.devices;
            }
        }
    }
    greedy::complete(fleet, &mut counts);
    greedy::trim(fleet, &mut counts);
    (counts, fleet.pools.iter().zip(market.prices).map(|(pool, price)| pool.watts_per_device() + price).collect())
}

impl Market<'_> {
    /// Returns the price of one more device, when `used` are taken.
    fn price(&self, pool: usize, used: u32) -> f64 {
        let overdrawn = f64::from(used) - f64::from(self.fleet.pools[pool].devices());
        (self.prices[pool] + self.stiffness * overdrawn).max(0.0)
    }

    /// Returns the energy of a request at full load, with the price counted as power.
    fn joules_per_request(&self, offer: &Offer) -> f64 {
        self.fleet.joules_per_request(offer)
            + self.prices[offer.pool] * f64::from(offer.devices) / offer.curve.capacity()
    }

    /// Makes the service's best exchange, in which it gives up at most two replicas and takes at most two.
    fn trade(&mut self, service: &Service, counts: &mut Vec<u32>) {
        service.offers.iter().zip(&*counts).for_each(|(offer, count)| self.used[offer.pool] -= offer.devices * count);
        let mut best = (self.cost(service, counts, f64::INFINITY), counts.clone());
        let mut trial = counts.clone();
        let gifts = at_most_two((0..counts.len()).filter(|index| counts[*index] > 0).collect());
        let mut offers: Vec<_> = (0..counts.len()).collect();
        offers.sort_by(|a, b| {
            self.joules_per_request(&service.offers[*a]).total_cmp(&self.joules_per_request(&service.offers[*b]))
        });
        let unlikely = offers.split_off(offers.len().min(MOST_OFFERS_TO_PAIR));
        let takings = [at_most_two(offers), unlikely.into_iter().map(|index| vec![index]).collect()].concat();
        for given in gifts.iter().filter(|given| !matches!(given[..], [a, b] if a == b && counts[a] < 2)) {
            for taken in takings.iter().filter(|taken| taken.iter().all(|index| !given.contains(index))) {
                trial.clone_from(counts);
                given.iter().for_each(|index| trial[*index] -= 1);
                taken.iter().for_each(|index| trial[*index] += 1);
                let cost = self.cost(service, &trial, best.0);
                if cost < best.0 {
                    best = (cost, trial.clone());
                }
            }
        }
        *counts = best.1;
        service.offers.iter().zip(&*counts).for_each(|(offer, count)| self.used[offer.pool] += offer.devices * count);
    }

    /// Returns the cost of these replicas, which is infinite if they do not meet the service's needs and bounds, or
    /// plainly cost more than `limit`.
    fn cost(&self, service: &Service, counts: &[u32], limit: f64) -> f64 {
        let held = || service.offers.iter().zip(counts.iter().copied()).filter(|(_, count)| *count > 0);
        let is_bounded = service.replicas(counts) <= service.most && held().all(|(offer, count)| count <= offer.most);
        if !is_bounded || !service.is_met(counts) {
            return f64::INFINITY;
        }
        let charges = held().map(|(offer, count)| {
            let others = self.used[offer.pool];
            let [before, after] = [others, others + offer.devices * count].map(|used| self.price(offer.pool, used));
            (after * after - before * before) / (2.0 * self.stiffness)
                + self.fleet.host_watts(offer) * f64::from(count)
                + self.fleet.start_watts(offer) * f64::from(count.saturating_sub(offer.running))
        });
        let charges: f64 = charges.sum();
        if charges >= limit { f64::INFINITY } else { charges + service.watts(counts) }
    }
}

/// Returns every choice of none, one or two items. The same item may be chosen twice.
fn at_most_two(items: Vec<usize>) -> Vec<Vec<usize>> {
    let pairs = items.iter().enumerate().flat_map(|(at, first)| items[at..].iter().map(|second| vec![*first, *second]));
    [Vec::new()].into_iter().chain(items.iter().map(|item| vec![*item])).chain(pairs).collect()
}
