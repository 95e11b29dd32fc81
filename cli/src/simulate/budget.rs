//! A scenario's power limits, as the policy sees them.

use std::{collections::BTreeMap, time::Duration};

use gleaner_crds::PowerBudget;
use gleaner_policy::fleet::energy::{
    Counts, Fleet,
    budget::{Budget, Claim, Draw, Limit, Place, Replicas, allot},
};
use k8s_openapi::jiff::Timestamp;

use super::scenario::{Scenario, Service, Tuning};

pub(super) struct Limits<'a> {
    scenario: &'a Scenario,
    budget: &'a PowerBudget,
    start: Timestamp,
    /// Each kind of server, and then the lent cores, has the limits that it counts against.
    of_pools: Vec<Vec<usize>>,
}

impl<'a> Limits<'a> {
    pub fn of(scenario: &'a Scenario) -> Option<Self> {
        let budget = scenario.power_budget.as_ref()?;
        let start = scenario.start_time.or(budget.some_midnight()).unwrap_or_default();
        let none = BTreeMap::new();
        let of_servers =
            (0..scenario.servers.len()).map(|kind| budget.limits_of(scenario.labels.get(kind).unwrap_or(&none)));
        Some(Self { scenario, budget, start, of_pools: of_servers.chain([vec![0]]).collect() })
    }

    /// Returns true if any limit is exceeded, when each pool draws these watts.
    pub fn are_exceeded(&self, now: f64, pool_watts: &[f64]) -> bool {
        let drawn = self.drawn(pool_watts);
        self.watts(now, Duration::ZERO).zip(drawn).any(|(limit, drawn)| drawn > limit * (1.0 + 1e-9))
    }

    /// Cuts the plan's next step down to what the limits allow.
    pub fn allow(&self, now: f64, fleet: &Fleet, wanted: &Counts) -> Counts {
        let host = self.scenario.host;
        let while_off: Vec<_> =
            self.scenario.servers.iter().map(|(_, count)| f64::from(*count) * host.off_watts).collect();
        let limits = self.watts(now, Duration::from_secs_f64(host.boot_seconds)).zip(self.drawn(&while_off));
        let places = fleet.pools.iter().zip(&self.of_pools);
        let services = fleet.services.iter().zip(&self.scenario.services).zip(wanted);
        let services = services.map(|((planned, service), wanted)| {
            let offers = planned.offers.iter().zip(wanted).enumerate();
            let replicas = offers.map(|(index, (offer, wanted))| {
                let (capacity, draw) = self.replica(service, index);
                Replicas::of(offer, *wanted, capacity, draw)
            });
            Claim {
                priority: planned.priority,
                rate: planned.rate,
                fewest: 0,
                most: u32::MAX,
                replicas: replicas.collect(),
            }
        });
        let budget = Budget {
            limits: limits.map(|(watts, fixed_watts)| Limit { watts, fixed_watts }).collect(),
            places: places.map(|(pool, limits)| Place { pool: *pool, limits: limits.clone() }).collect(),
            services: services.collect(),
            extras: Vec::new(),
        };
        allot(&budget).counts
    }

    /// Returns the capacity and the draw of a server of one of the service's placings, or beyond them, of a lent core.
    fn replica(&self, service: &Service, index: usize) -> (f64, Draw) {
        match service.placings.get(index) {
            Some(it) => {
                let watts = |load| it.watts(self.scenario.host, Tuning::ClocksAndGpus, load * it.capacity);
                (it.capacity, Draw::new(watts))
            }
            None => (1.0 / service.core_seconds.unwrap_or(1.0), Draw::new(|load| load * self.scenario.watts_per_core)),
        }
    }

    fn watts(&self, now: f64, ahead: Duration) -> impl Iterator<Item = f64> {
        let now = self.start.saturating_add(Duration::from_secs_f64(now.max(0.0))).unwrap_or(self.start);
        self.budget.limits().map(move |limit| limit.lowest_watts(now, ahead))
    }

    /// Returns the draw under each limit, with training's.
    fn drawn(&self, pool_watts: &[f64]) -> Vec<f64> {
        let mut drawn = vec![0.0; self.budget.limits().count()];
        drawn[0] = self.scenario.training_watts;
        for (limits, watts) in self.of_pools.iter().zip(pool_watts) {
            limits.iter().for_each(|limit| drawn[*limit] += watts);
        }
        drawn
    }
}
