//! Shares out what power limits leave for inference.
//!
//! [`allot`] gives the watts away in the opposite order to that in which work yields: first the replicas that the load
//! needs, by priority; then standbys and other spare capacity; and last the extras, such as clocks and offline work. It
//! starts from nothing each time, so a service of higher priority takes the place of a lower one that already runs.

use std::{cmp::Reverse, collections::BinaryHeap};

use super::{Counts, Offer, Pool, interpolate};
use crate::fleet::routing;

/// What starts must leave this share of a limit free. Otherwise the next wobble of the draw would stop it again.
const RESERVE: f64 = 0.01;
/// A service takes a running replica's place from another of its priority only if it is worse served by this share.
const UNFAIRNESS_BORNE: f64 = 0.1;
/// A sampled power curve has this many steps.
const STEPS: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub watts: f64,
    /// This much is drawn by what never yields: training, other pods, and the hosts that are on anyway.
    pub fixed_watts: f64,
}

/// A place holds devices that count against the same limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub pool: Pool,
    pub limits: Vec<usize>,
}

/// A draw gives a replica's watts by its load, as a share of its capacity. It never falls as the load rises, so it also
/// holds if less load comes than was forecast.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw(Vec<(f64, f64)>);

/// Describes one service's replicas in one place.
#[derive(Clone, Debug, PartialEq)]
pub struct Replicas {
    pub place: usize,
    pub devices: u32,
    /// Lent cores get requests before GPUs do, and do not count towards the service's bounds.
    pub is_core: bool,
    /// One replica takes at most `capacity` requests a second, of which the energy plan counts on `planned`.
    pub capacity: f64,
    pub planned: f64,
    pub draw: Draw,
    pub ready: u32,
    pub running: u32,
    /// This many would run if there were no limit.
    pub wanted: u32,
    pub most: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub priority: i32,
    pub rate: f64,
    pub fewest: u32,
    pub most: u32,
    pub replicas: Vec<Replicas>,
}

/// An extra is given whole or not at all, and only under limits that hold back nothing before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extra {
    /// Each entry has a limit, and the watts that the extra adds to it.
    pub watts: Vec<(usize, f64)>,
    pub is_running: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budget {
    pub limits: Vec<Limit>,
    pub places: Vec<Place>,
    pub services: Vec<Claim>,
    /// The last is the first to yield.
    pub extras: Vec<Extra>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allotment {
    pub counts: Counts,
    /// Each service that gets less than it wants has an entry.
    pub cuts: Vec<Option<Cut>>,
    /// Each extra that is refused has the limit that it does not fit.
    pub refusals: Vec<Option<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cut {
    pub limit: usize,
    pub replicas: u32,
    /// The replicas that are left cannot take this rate. It is zero if only spare capacity is cut.
    pub rate: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Round {
    Load,
    Spare,
}

/// The ledger holds what has been given out so far.
struct Ledger<'a> {
    budget: &'a Budget,
    counts: Counts,
    /// Each limit has the watts that count against it.
    watts: Vec<f64>,
    /// Each place has its devices that have been given out, and those that also count as taken since they are in use.
    given: Vec<u32>,
    taken: Vec<u32>,
    /// Each service has the limit that last refused it a replica.
    refused_by: Vec<Option<usize>>,
}

pub fn allot(budget: &Budget) -> Allotment {
    let mut ledger = Ledger::new(budget);
    if !ledger.give_all_that_is_wanted() {
        ledger = Ledger::new(budget);
        let mut order = Vec::from_iter(0..budget.services.len());
        order.sort_by_key(|index| Reverse(budget.services[*index].priority));
        for round in [Round::Load, Round::Spare] {
            for peers in order.chunk_by(|a, b| budget.services[*a].priority == budget.services[*b].priority) {
                ledger.share_among(peers, round);
            }
        }
    }
    let services = budget.services.iter().zip(&ledger.counts).zip(&ledger.refused_by);
    let cuts: Vec<_> = services.map(|((service, counts), limit)| service.cut(counts, (*limit)?)).collect();
    let refusals = ledger.give_extras(cuts.iter().flatten().map(|cut| cut.limit).collect());
    Allotment { counts: ledger.counts, cuts, refusals }
}

impl Draw {
    pub fn new(watts_at_load: impl Fn(f64) -> f64) -> Self {
        let loads = (0..=STEPS).map(|step| f64::from(step) / f64::from(STEPS));
        let points = loads.scan(0.0, |highest: &mut f64, load| {
            *highest = highest.max(watts_at_load(load));
            Some((load, *highest))
        });
        Self(points.collect())
    }

    /// Returns a draw that is the same at any load.
    pub fn flat(watts: f64) -> Self {
        Self(vec![(0.0, watts.max(0.0))])
    }

    pub fn watts(&self, load: f64) -> f64 {
        interpolate(&self.0, load)
    }
}

impl Replicas {
    /// Describes an offer of the energy plan, whose next step is to run `wanted` of it.
    pub fn of(offer: &Offer, wanted: u32, capacity: f64, draw: Draw) -> Self {
        let &Offer { pool: place, devices, is_core, ready, running, most, .. } = offer;
        Self { place, devices, is_core, capacity, planned: offer.curve.capacity(), draw, ready, running, wanted, most }
    }

    /// Ranks the replica after the first `count`, so that what runs is kept before anything is started.
    fn rank(&self, count: u32) -> Option<usize> {
        let bounds = [self.ready.min(self.wanted), self.running.min(self.wanted), self.running, self.wanted, self.most];
        bounds.into_iter().position(|bound| count < bound)
    }
}

impl Claim {
    /// Returns the watts of each entry's replicas, when so many of them share `rate` as the routers would.
    pub fn watts(&self, counts: &[u32], rate: f64) -> Vec<f64> {
        let entries = || self.replicas.iter().zip(counts.iter().copied().map(f64::from));
        let groups =
            entries().map(|(it, count)| routing::Group { capacity: it.planned * count, tier: (!it.is_core).into() });
        let rates = routing::split(&Vec::from_iter(groups), rate);
        entries()
            .zip(rates)
            .map(|((it, count), rate)| count * it.draw.watts(rate / (it.capacity * count.max(1.0))))
            .collect()
    }

    /// Returns the most that each entry's replicas draw, before or after those that are starting take their share.
    fn most_watts(&self, counts: &[u32]) -> Vec<f64> {
        let ready: Vec<_> = self.replicas.iter().zip(counts).map(|(it, count)| it.ready.min(*count)).collect();
        let mut watts = self.watts(counts, self.rate);
        for (index, meanwhile) in self.watts(&ready, self.rate).into_iter().enumerate() {
            let starting = f64::from(counts[index] - ready[index]) * self.replicas[index].draw.watts(0.0);
            watts[index] = watts[index].max(meanwhile + starting);
        }
        watts
    }

    fn wanted(&self) -> Vec<u32> {
        self.replicas.iter().map(|it| it.wanted).collect()
    }

    fn count(&self, counts: &[u32]) -> u32 {
        self.replicas.iter().zip(counts).filter(|(it, _)| !it.is_core).map(|(_, count)| count).sum()
    }

    fn capacity(&self, counts: &[u32], round: Round) -> f64 {
        let each = |it: &Replicas| if round == Round::Load { it.capacity } else { it.planned };
        self.replicas.iter().zip(counts).map(|(it, count)| each(it) * f64::from(*count)).sum()
    }

    /// Returns the share of the round's needs that these replicas meet. No service needs more than it wants.
    fn share_met(&self, counts: &[u32], round: Round) -> f64 {
        let wanted = self.wanted();
        let share = |has: f64, needs: f64| if has >= needs * (1.0 - 1e-9) { 1.0 } else { has / needs };
        let fewest = self.count(&wanted).min(if round == Round::Load { self.fewest.min(1) } else { self.fewest });
        let of_rate = share(self.capacity(counts, round), self.rate.min(self.capacity(&wanted, round)));
        of_rate.min(share(self.count(counts).into(), fewest.into()))
    }

    fn cut(&self, counts: &[u32], limit: usize) -> Option<Cut> {
        let wanted = self.wanted();
        let rate = self.rate.min(self.capacity(&wanted, Round::Load)) - self.capacity(counts, Round::Load);
        let replicas = self.count(&wanted).saturating_sub(self.count(counts));
        (self.share_met(counts, Round::Spare) < 1.0).then_some(Cut { limit, replicas, rate: rate.max(0.0) })
    }
}

impl<'a> Ledger<'a> {
    fn new(budget: &'a Budget) -> Self {
        let mut taken = vec![0; budget.places.len()];
        for it in budget.services.iter().flat_map(|service| &service.replicas) {
            taken[it.place] += it.devices * it.running.min(it.wanted);
        }
        Self {
            budget,
            counts: budget.services.iter().map(|service| vec![0; service.replicas.len()]).collect(),
            watts: budget.limits.iter().map(|limit| limit.fixed_watts).collect(),
            given: vec![0; budget.places.len()],
            taken,
            refused_by: vec![None; budget.services.len()],
        }
    }

    /// Returns true if every service could be given all that it wants.
    fn give_all_that_is_wanted(&mut self) -> bool {
        let budget = self.budget;
        let mut give = |(index, service): (usize, &Claim)| self.give(index, service.wanted()).is_ok();
        budget.services.iter().enumerate().all(&mut give)
    }

    /// Gives one replica at a time to whichever of these services is worst served, until none needs or fits another.
    fn share_among(&mut self, peers: &[usize], round: Round) {
        let services = &self.budget.services;
        let mut refused: Vec<_> = peers.iter().map(|index| vec![false; services[*index].replicas.len()]).collect();
        // Floats that are not negative sort as their bits do.
        let queued = |peer: usize, (share, entry): (f64, usize)| Reverse((share.to_bits(), peer, entry));
        let mut bids = BinaryHeap::<Reverse<(u64, usize, usize)>>::new();
        for (peer, index) in peers.iter().enumerate() {
            bids.extend(self.bid(*index, round, &refused[peer]).map(|bid| queued(peer, bid)));
        }
        while let Some(Reverse((_, peer, entry))) = bids.pop() {
            let index = peers[peer];
            refused[peer][entry] = !self.give_one(index, entry);
            bids.extend(self.bid(index, round, &refused[peer]).map(|bid| queued(peer, bid)));
        }
    }

    /// Returns how well the service is served, and the entry of which it would like one more replica.
    fn bid(&self, index: usize, round: Round, refused: &[bool]) -> Option<(f64, usize)> {
        let service = &self.budget.services[index];
        let counts = &self.counts[index];
        let share = service.share_met(counts, round);
        let may_grow = service.count(counts) < service.most;
        let ranked = service.replicas.iter().enumerate().filter_map(|(entry, it)| {
            let is_needed = share < 1.0 && (may_grow || it.is_core);
            let is_planned = round == Round::Spare && counts[entry] < it.wanted;
            let joules = (it.draw.watts(1.0)
                + self.budget.places[it.place].pool.watts_per_device() * f64::from(it.devices))
                / it.capacity;
            Some((it.rank(counts[entry])?, joules, entry)).filter(|_| (is_needed || is_planned) && !refused[entry])
        });
        let (.., entry) = ranked.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
        let is_new = counts[entry] >= service.replicas[entry].running;
        Some((share + if is_new { UNFAIRNESS_BORNE } else { 0.0 }, entry))
    }

    /// Gives the service one more replica of this entry. Returns false if there is no device or no power for it.
    fn give_one(&mut self, index: usize, entry: usize) -> bool {
        let it = &self.budget.services[index].replicas[entry];
        let mut counts = self.counts[index].clone();
        let devices = if counts[entry] < it.running.min(it.wanted) { 0 } else { it.devices };
        if devices > 0 && self.taken[it.place] + devices > self.budget.places[it.place].pool.devices() {
            return false;
        }
        counts[entry] += 1;
        match self.give(index, counts) {
            Ok(()) => self.taken[it.place] += devices,
            Err(limit) => {
                self.refused_by[index] = Some(limit);
                return false;
            }
        }
        true
    }

    /// Raises the service's replicas to `counts`, or returns a limit that this would break.
    fn give(&mut self, index: usize, counts: Vec<u32>) -> Result<(), usize> {
        let service = &self.budget.services[index];
        let before = service.most_watts(&self.counts[index]);
        let after = service.most_watts(&counts);
        let mut given = self.given.clone();
        let mut added = vec![0.0; self.watts.len()];
        let mut is_new = false;
        for (entry, it) in service.replicas.iter().enumerate().filter(|(entry, _)| counts[*entry] > 0) {
            let Place { pool, limits } = &self.budget.places[it.place];
            let more = counts[entry] - self.counts[index][entry];
            let nodes_before = pool.nodes_on(given[it.place]);
            given[it.place] += more * it.devices;
            let hosts = pool.node_watts * f64::from(pool.nodes_on(given[it.place]) - nodes_before);
            limits.iter().for_each(|limit| added[*limit] += after[entry] - before[entry] + hosts);
            is_new |= more > 0 && counts[entry] > it.running;
        }
        let added: Vec<_> = added.into_iter().enumerate().filter(|(_, watts)| *watts != 0.0).collect();
        self.charge(&added, is_new)?;
        (self.counts[index], self.given) = (counts, given);
        Ok(())
    }

    /// Counts these watts against their limits, or returns a limit that they would break.
    fn charge(&mut self, added: &[(usize, f64)], is_new: bool) -> Result<(), usize> {
        let usable = if is_new { 1.0 - RESERVE } else { 1.0 };
        let breaks = |&&(limit, watts): &&(usize, f64)| {
            watts >= 0.0 && self.watts[limit] + watts > self.budget.limits[limit].watts * usable
        };
        if let Some((limit, _)) = added.iter().find(breaks) {
            return Err(*limit);
        }
        added.iter().for_each(|(limit, watts)| self.watts[*limit] += watts);
        Ok(())
    }

    /// Returns each extra's refusal. The `closed` limits have held something back already.
    fn give_extras(&mut self, mut closed: Vec<usize>) -> Vec<Option<usize>> {
        let budget = self.budget;
        let refusal = |extra: &Extra| {
            let shut = extra.watts.iter().map(|(limit, _)| *limit).find(|limit| closed.contains(limit));
            shut.or_else(|| self.charge(&extra.watts, !extra.is_running).err().inspect(|limit| closed.push(*limit)))
        };
        budget.extras.iter().map(refusal).collect()
    }
}
