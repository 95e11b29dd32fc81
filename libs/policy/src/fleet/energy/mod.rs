//! One energy plan for a cluster: which devices serve which service, and so which nodes are on.
//!
//! A [`Forecast`] gives each service's rate. [`solve`] finds the replicas that serve those rates for the least
//! power, and [`next_counts`] takes one safe step towards them. Under a power limit, [`budget`] then cuts that step down
//! to what fits. The operator and the simulator share all four.

mod auction;
pub mod budget;
mod curve;
mod forecast;
mod greedy;
mod moves;
mod program;
mod solver;

use std::time::Duration;

pub use curve::{Curve, interpolate};
pub use forecast::Forecast;
pub use moves::next_counts;
pub use solver::{Plan, solve};

/// A move must pay for itself within this time.
const PAYBACK: Duration = Duration::from_secs(30 * 60);

/// The effort limits how hard the solver tries.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// Each of the solver's two stages gets this long.
    pub time: Duration,
    /// Branch and bound visits at most this many nodes. Unlike the time, this limit gives the same plan on any machine.
    pub nodes: u64,
    /// A plan within this share of the bound is good enough.
    pub gap: f64,
}

impl Default for Effort {
    fn default() -> Self {
        Self { time: Duration::from_millis(900), nodes: 200, gap: 0.002 }
    }
}

/// A pool holds devices that are alike: GPUs of one type, or lent cores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pool {
    /// These devices are on hosts that are on anyway.
    pub spare_devices: u32,
    /// This counts only the nodes that could be off.
    pub nodes: u32,
    pub devices_per_node: u32,
    /// Each node that could be off draws this much by being on.
    pub node_watts: f64,
}

/// An offer is one way to run a replica of a service.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub pool: usize,
    pub devices: u32,
    pub curve: Curve,
    /// A lent core is not a replica of its own, and so does not count towards the service's bounds.
    pub is_core: bool,
    /// `running` counts the replicas that exist, and `ready` those of them that are ready.
    pub running: u32,
    pub ready: u32,
    pub most: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub rate: f64,
    pub priority: i32,
    pub fewest: u32,
    pub most: u32,
    pub offers: Vec<Offer>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fleet {
    pub pools: Vec<Pool>,
    pub services: Vec<Service>,
    /// A start is counted as wasting a replica's idle power for this long.
    pub start_cost: Duration,
}

/// Replica counts are indexed by service, and then by offer.
pub type Counts = Vec<Vec<u32>>;

impl Pool {
    pub fn devices(&self) -> u32 {
        self.spare_devices + self.nodes * self.devices_per_node
    }

    /// Returns a device's share of its host's power.
    fn watts_per_device(&self) -> f64 {
        if self.nodes == 0 { 0.0 } else { self.node_watts / f64::from(self.devices_per_node.max(1)) }
    }

    pub fn nodes_on(&self, devices: u32) -> u32 {
        devices.saturating_sub(self.spare_devices).div_ceil(self.devices_per_node.max(1))
    }
}

impl Offer {
    pub fn new(pool: usize, curve: Curve) -> Self {
        Self { pool, devices: 1, curve, is_core: false, running: 0, ready: 0, most: u32::MAX }
    }
}

impl Service {
    pub fn capacity(&self, counts: &[u32]) -> f64 {
        self.offers.iter().zip(counts).map(|(offer, count)| offer.curve.capacity() * f64::from(*count)).sum()
    }

    /// Returns the rate that these replicas cannot take.
    pub fn shortfall(&self, counts: &[u32]) -> f64 {
        (self.rate * (1.0 - 1e-9) - self.capacity(counts)).max(0.0)
    }

    pub fn replicas(&self, counts: &[u32]) -> u32 {
        self.offers.iter().zip(counts).filter(|(offer, _)| !offer.is_core).map(|(_, count)| count).sum()
    }

    /// Returns the rate that each offer's replicas take between them, for the least power and within their capacity.
    pub fn split(&self, counts: &[u32], mut rate: f64) -> Vec<f64> {
        let offers = self.offers.iter().enumerate().filter(|(index, _)| counts[*index] > 0);
        let mut segments: Vec<_> =
            offers.flat_map(|(index, it)| it.curve.segments().map(move |part| (index, part))).collect();
        segments.sort_by(|a, b| a.1.joules.total_cmp(&b.1.joules));
        let mut rates = vec![0.0; counts.len()];
        for (index, segment) in segments {
            let taken = rate.min(segment.rate * f64::from(counts[index]));
            (rates[index], rate) = (rates[index] + taken, rate - taken);
        }
        rates
    }

    /// Returns the replicas' power, without that of their hosts.
    pub fn watts(&self, counts: &[u32]) -> f64 {
        let groups =
            self.offers.iter().zip(counts).zip(self.split(counts, self.rate)).filter(|((_, count), _)| **count > 0);
        groups.map(|((offer, &count), rate)| f64::from(count) * offer.curve.watts(rate / f64::from(count))).sum()
    }

    /// Returns the rate that counts as one replica.
    fn unit(&self) -> f64 {
        self.offers.iter().map(|offer| offer.curve.capacity()).reduce(f64::max).unwrap_or(1.0)
    }

    fn is_met(&self, counts: &[u32]) -> bool {
        self.shortfall(counts) == 0.0 && self.replicas(counts) >= self.fewest
    }
}

impl Fleet {
    pub fn counts(&self, of: impl Fn(&Offer) -> u32) -> Counts {
        self.services.iter().map(|service| service.offers.iter().map(&of).collect()).collect()
    }

    /// Returns the number of devices used in each pool.
    pub fn devices_used(&self, counts: &Counts) -> Vec<u32> {
        let mut used = vec![0; self.pools.len()];
        self.offers_with(counts).for_each(|(offer, count)| used[offer.pool] += offer.devices * count);
        used
    }

    pub fn watts(&self, counts: &Counts) -> f64 {
        let hosts = self
            .pools
            .iter()
            .zip(self.devices_used(counts))
            .map(|(it, used)| it.node_watts * f64::from(it.nodes_on(used)));
        hosts.chain(self.services.iter().zip(counts).map(|(service, counts)| service.watts(counts))).sum()
    }

    /// Returns a replica's share of its host's power.
    pub fn host_watts(&self, offer: &Offer) -> f64 {
        self.pools[offer.pool].watts_per_device() * f64::from(offer.devices)
    }

    /// Returns the energy of a request at full load, including the replica's share of its host.
    pub fn joules_per_request(&self, offer: &Offer) -> f64 {
        (offer.curve.watts(offer.curve.capacity()) + self.host_watts(offer)) / offer.curve.capacity()
    }

    /// Returns the power that starting a replica must save to be worth it.
    fn start_watts(&self, offer: &Offer) -> f64 {
        (offer.curve.watts(0.0) + self.host_watts(offer)) * self.start_cost.div_duration_f64(PAYBACK)
    }

    fn offers_with<'a>(&'a self, counts: &'a Counts) -> impl Iterator<Item = (&'a Offer, u32)> {
        self.services.iter().zip(counts).flat_map(|(service, counts)| service.offers.iter().zip(counts.iter().copied()))
    }

    /// Returns the services' indexes, highest priority first.
    fn by_priority(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.services.len()).collect();
        order.sort_by_key(|index| std::cmp::Reverse(self.services[*index].priority));
        order
    }
}
