//! Servers that boot, serve and draw power, one step at a time.

use std::{collections::VecDeque, time::Duration};

use gleaner_policy::fleet::{
    energy::{self, Counts, Curve, Fleet, Offer, Pool},
    margins, routing,
};

use super::{
    budget::Limits,
    policies::{Controller, Policy},
    scenario::{Scenario, Service},
};

/// Before the scored time, rates are observed from the start, but servers are run only for this many steps.
const WARM_UP_STEPS: f64 = 60.0;

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub kwh: f64,
    /// The worst-served service had this share of its requests served.
    pub served_share: f64,
    /// Both boots and changes of model count as starts.
    pub starts: u32,
    /// On average, a service spent this share of the time with more load than `maxUtilization` allows.
    pub overloaded_share: f64,
    /// Some power limit was exceeded for this share of the time.
    pub exceeded_share: f64,
    pub steps: Vec<Sample>,
}

#[derive(Clone, Debug)]
pub struct Sample {
    pub time: f64,
    pub watts: f64,
    /// All services together were served at this rate.
    pub served: f64,
    /// The list has a count for each kind of server.
    pub servers_on: Vec<u32>,
}

struct World<'a> {
    scenario: &'a Scenario,
    policy: Policy,
    /// Each service's offers are its `placings`, and then perhaps lent cores.
    fleet: Fleet,
    /// For each service and offer, the queue holds the times at which starting replicas will be ready, in order.
    starting: Vec<Vec<VecDeque<f64>>>,
}

impl Outcome {
    pub fn peak_watts(&self) -> f64 {
        self.steps.iter().map(|step| step.watts).fold(0.0, f64::max)
    }
}

pub fn run(scenario: &Scenario, policy: Policy) -> Outcome {
    let mut world = World::new(scenario, policy);
    let mut controller = Controller::new(scenario, policy, &world.fleet);
    let limits = Limits::of(scenario);
    let mut random = fastrand::Rng::with_seed(1);
    let Scenario { step_seconds, score_from, score_until, .. } = *scenario;
    let mut outcome = Outcome::default();
    let mut has_begun = false;
    let mut requests = vec![(0.0, 0.0); scenario.services.len()];
    let times = (-(score_from / step_seconds) as i64..).map(|step| score_from + step as f64 * step_seconds);
    for now in times.take_while(|now| *now < score_until) {
        let rates: Vec<_> = scenario.services.iter().map(|service| service.rate(now)).collect();
        for (service, rate) in world.fleet.services.iter_mut().zip(&rates) {
            service.rate =
                rate * if policy.is_bound() { 1.0 } else { (1.0 + scenario.noise * normal(&mut random)).max(0.0) };
        }
        controller.observe(Duration::from_secs_f64(now.max(0.0)), &mut world.fleet);
        if now < score_from - WARM_UP_STEPS * step_seconds {
            continue;
        }
        world.finish_boots(now);
        // The fleet starts warm.
        let boot_seconds = if policy.is_bound() || !has_begun { 0.0 } else { scenario.host.boot_seconds };
        let mut starts = 0;
        // A server that boots at once lets the one that it replaces stop at once too.
        for _ in 0..if boot_seconds == 0.0 && !policy.is_bound() { 2 } else { 1 } {
            let mut counts = controller.decide(&world.fleet);
            if let Some(limits) = limits.as_ref().filter(|_| policy == Policy::Gleaner) {
                counts = limits.allow(now, &world.fleet, &counts);
            }
            starts += world.apply(&counts, now + boot_seconds);
            world.finish_boots(now);
        }
        let starts = if std::mem::replace(&mut has_begun, true) { starts } else { 0 };
        if now < score_from {
            continue;
        }
        let seconds = step_seconds.min(score_until - now);
        let mut pool_watts = world.watts_with_no_load();
        let mut all_taken = 0.0;
        for (index, (rate, (served, offered))) in rates.iter().zip(&mut requests).enumerate() {
            let (taken, is_overloaded) = world.serve(index, *rate, &mut pool_watts);
            *served += taken * seconds;
            *offered += rate * seconds;
            all_taken += taken;
            outcome.overloaded_share +=
                f64::from(is_overloaded) * seconds / (score_until - score_from) / rates.len() as f64;
        }
        let watts: f64 = pool_watts.iter().sum();
        let is_exceeded = limits.as_ref().is_some_and(|limits| limits.are_exceeded(now, &pool_watts));
        outcome.exceeded_share += f64::from(is_exceeded) * seconds / (score_until - score_from);
        outcome.kwh += watts * seconds / 3.6e6;
        outcome.starts += starts;
        outcome.steps.push(Sample { time: now, watts, served: all_taken, servers_on: world.servers_on() });
    }
    let shares = requests.iter().filter(|(_, offered)| *offered > 0.0).map(|(served, offered)| served / offered);
    Outcome { served_share: (shares.fold(1.0, f64::min) * 1e9).round() / 1e9, ..outcome }
}

/// Draws from the standard normal distribution, by the Box-Muller transform.
fn normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario, policy: Policy) -> Self {
        let node_watts = scenario.host.idle_watts - scenario.host.off_watts;
        let pools = scenario.servers.iter().map(|(_, nodes)| Pool {
            spare_devices: 0,
            nodes: *nodes,
            devices_per_node: 1,
            node_watts,
        });
        let cores = Pool { spare_devices: margins::cores_relied_on(scenario.lent_cores), ..Pool::default() };
        let utilisation = Self::utilisation(scenario, policy);
        let service = |service: &Service| {
            let on_servers = service.placings.iter().map(|it| {
                let curve =
                    Curve::new(it.capacity * utilisation, |rate| it.watts(scenario.host, policy.tuning(), rate));
                Offer::new(it.servers, curve.expect("a scenario's figures have been checked"))
            });
            let on_cores = service
                .core_seconds
                .filter(|_| policy == Policy::Gleaner && scenario.lent_cores > 0)
                .and_then(|seconds| {
                    let curve = Curve::new(utilisation / seconds, |rate| rate * seconds * scenario.watts_per_core)?;
                    Some(Offer { is_core: true, ..Offer::new(scenario.servers.len(), curve) })
                });
            energy::Service {
                priority: service.priority,
                most: u32::MAX,
                offers: on_servers.chain(on_cores).collect(),
                ..Default::default()
            }
        };
        let fleet = Fleet {
            pools: pools.chain([cores]).collect(),
            services: scenario.services.iter().map(service).collect(),
            start_cost: Duration::from_secs_f64(scenario.host.boot_seconds),
        };
        let starting = fleet.services.iter().map(|service| vec![VecDeque::new(); service.offers.len()]).collect();
        Self { scenario, policy, fleet, starting }
    }

    fn utilisation(scenario: &Scenario, policy: Policy) -> f64 {
        match policy {
            Policy::Floor => 1.0,
            Policy::Gleaner | Policy::WithoutCores => scenario.max_utilisation.min(margins::UTILISATION),
            _ => scenario.max_utilisation,
        }
    }

    fn groups(&mut self) -> impl Iterator<Item = (&mut Offer, &mut VecDeque<f64>)> {
        self.fleet.services.iter_mut().flat_map(|service| &mut service.offers).zip(self.starting.iter_mut().flatten())
    }

    fn finish_boots(&mut self, now: f64) {
        for (offer, starting) in self.groups() {
            starting.retain(|ready_at| *ready_at > now + 1e-6);
            offer.ready = offer.running - starting.len() as u32;
        }
    }

    /// Starts and stops servers to match `counts`, and returns the number started. Those that are still starting are
    /// the first to be stopped.
    fn apply(&mut self, counts: &Counts, ready_at: f64) -> u32 {
        let mut starts = 0;
        for ((offer, starting), &count) in self.groups().zip(counts.iter().flatten()) {
            starts += if offer.is_core { 0 } else { count.saturating_sub(offer.running) };
            starting.resize(count.saturating_sub(offer.ready) as usize, ready_at);
            offer.running = count;
        }
        starts
    }

    fn servers_on(&self) -> Vec<u32> {
        self.fleet.devices_used(&self.fleet.counts(|offer| offer.running))[..self.scenario.servers.len()].into()
    }

    /// Returns the power of each pool's hosts with no load. A server that is starting draws only this.
    fn watts_with_no_load(&self) -> Vec<f64> {
        let host = self.scenario.host;
        let kinds = self.servers_on().into_iter().zip(&self.scenario.servers);
        let watts = kinds.map(|(on, (_, all))| f64::from(on) * host.idle_watts + f64::from(all - on) * host.off_watts);
        watts.chain([0.0]).collect()
    }

    /// Returns the rate that is served, and whether the service is overloaded. The power of its ready replicas is added
    /// to that of their pools.
    fn serve(&self, index: usize, rate: f64, pool_watts: &mut [f64]) -> (f64, bool) {
        let service = &self.scenario.services[index];
        let planned = &self.fleet.services[index];
        let ready: Vec<_> = planned.offers.iter().map(|offer| offer.ready).collect();
        let allowed = planned.capacity(&ready);
        let full = allowed / Self::utilisation(self.scenario, self.policy);
        let served = rate.min(full);
        let bound = if self.policy == Policy::Floor { full } else { full * self.scenario.max_utilisation };
        let is_overloaded = rate > bound * (1.0 + 1e-6);
        let shares = if self.policy.routes_for_power() && !is_overloaded {
            planned.split(&ready, served)
        } else {
            let group = |offer: &Offer| routing::Group {
                capacity: f64::from(offer.ready) * offer.curve.capacity(),
                tier: (!offer.is_core).into(),
            };
            routing::split(&Vec::from_iter(planned.offers.iter().map(group)), served)
        };
        let groups = shares.into_iter().zip(ready).enumerate().filter(|(_, (_, count))| *count > 0);
        for (index, (rate, count)) in groups {
            let count = f64::from(count);
            pool_watts[planned.offers[index].pool] += match service.placings.get(index) {
                Some(placing) => count * placing.watts(self.scenario.host, self.policy.tuning(), rate / count),
                None => rate * service.core_seconds.unwrap_or(0.0) * self.scenario.watts_per_core,
            };
        }
        (served, is_overloaded)
    }
}
