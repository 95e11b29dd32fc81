//! The policies that decide which servers are on. All but the two bounds see only the rates measured so far.

use std::time::Duration;

use gleaner_policy::fleet::{
    energy::{Counts, Effort, Fleet, Forecast, Service, next_counts, solve},
    margins::HOLD,
};

use super::scenario::{Scenario, Tuning};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Policy {
    Static,
    Autoscale,
    Hierarchical,
    Optimum,
    Floor,
    Gleaner,
    /// This policy and the next two are the steps from `Autoscale` to `Gleaner`, which show each
    /// level's share of the saving.
    WithClocks,
    WithGpuScaling,
    WithoutCores,
}

impl Policy {
    pub const ALL: [Self; 9] = {
        use Policy::*;
        [Static, Autoscale, Hierarchical, Optimum, Floor, Gleaner, WithClocks, WithGpuScaling, WithoutCores]
    };
    pub const COMPARED: &[Self] = Self::ALL.split_at(6).0;

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) fn tuning(self) -> Tuning {
        match self {
            Self::Static | Self::Autoscale => Tuning::Stock,
            Self::WithClocks => Tuning::Clocks,
            _ => Tuning::ClocksAndGpus,
        }
    }

    /// Returns true if the policy is an ideal bound, which knows the true rate and whose servers boot at once.
    pub(super) fn is_bound(self) -> bool {
        matches!(self, Self::Optimum | Self::Floor)
    }

    /// Returns true if load is split for the least power. Otherwise it is split as Gleaner's routers do it.
    pub(super) fn routes_for_power(self) -> bool {
        matches!(self, Self::Hierarchical | Self::Optimum | Self::Floor)
    }
}

pub(super) struct Controller {
    policy: Policy,
    /// Each service has these servers to itself, under the policies that fix an allocation.
    allocation: Counts,
    forecasts: Vec<Forecast>,
    hold: Duration,
}

/// A problem that is solved only once gets this much effort.
const EXACT: Effort = Effort { time: Duration::MAX, nodes: 5000, gap: 0.0 };

/// Solves with no time limit, so that a scenario gives the same result on any machine.
fn plan(fleet: &Fleet) -> Counts {
    solve(fleet, Effort { time: Duration::MAX, ..Effort::default() }).counts
}

impl Controller {
    pub fn new(scenario: &Scenario, policy: Policy, fleet: &Fleet) -> Self {
        let mut at_peak = Fleet { start_cost: Duration::ZERO, ..fleet.clone() };
        at_peak
            .services
            .iter_mut()
            .zip(&scenario.services)
            .for_each(|(planned, service)| planned.rate = service.peak());
        let allocation =
            if policy == Policy::Hierarchical { solve(&at_peak, EXACT).counts } else { first_come(&at_peak) };
        let lead_steps = (scenario.host.boot_seconds / scenario.step_seconds).ceil() as usize;
        let hold = scenario.hold_seconds.map_or(HOLD, Duration::from_secs_f64);
        Self { policy, allocation, forecasts: vec![Forecast::new(lead_steps); fleet.services.len()], hold }
    }

    /// Puts the rates to plan for in place of the measured ones.
    pub fn observe(&mut self, now: Duration, fleet: &mut Fleet) {
        if matches!(self.policy, Policy::Gleaner | Policy::WithoutCores) {
            for (service, forecast) in fleet.services.iter_mut().zip(&mut self.forecasts) {
                service.rate = forecast.observe(now, service.rate, self.hold);
            }
        }
    }

    pub fn decide(&self, fleet: &Fleet) -> Counts {
        let allocated = fleet.services.iter().zip(&self.allocation);
        match self.policy {
            Policy::Static => self.allocation.clone(),
            Policy::Autoscale | Policy::WithClocks | Policy::WithGpuScaling => {
                allocated.map(|(service, most)| in_listed_order(service, |index| most[index])).collect()
            }
            Policy::Hierarchical => {
                let within = |(service, most): (&Service, &Vec<u32>)| {
                    let mut alone =
                        Fleet { pools: fleet.pools.clone(), services: vec![service.clone()], ..Fleet::default() };
                    alone.services[0].offers.iter_mut().zip(most).for_each(|(offer, most)| offer.most = *most);
                    // Stopping a server while its successor boots would save energy only by missing requests.
                    next_counts(&alone, &plan(&alone)).remove(0)
                };
                allocated.map(within).collect()
            }
            Policy::Optimum | Policy::Floor => plan(&Fleet { start_cost: Duration::ZERO, ..fleet.clone() }),
            Policy::Gleaner | Policy::WithoutCores => {
                let fleet = Fleet { start_cost: fleet.start_cost + self.hold, ..fleet.clone() };
                next_counts(&fleet, &plan(&fleet))
            }
        }
    }
}

/// Allocates servers to services, highest peak first. Each takes servers in the listed order until its peak fits.
fn first_come(at_peak: &Fleet) -> Counts {
    let mut counts = at_peak.counts(|_| 0);
    let mut order = Vec::from_iter(at_peak.services.iter().enumerate());
    order.sort_by(|a, b| b.1.rate.total_cmp(&a.1.rate));
    for (index, service) in order {
        let used = at_peak.devices_used(&counts);
        counts[index] = in_listed_order(service, |offer| {
            let pool = service.offers[offer].pool;
            at_peak.pools[pool].devices() - used[pool]
        });
    }
    counts
}

fn in_listed_order(service: &Service, most: impl Fn(usize) -> u32) -> Vec<u32> {
    let mut counts = vec![0; service.offers.len()];
    for (index, offer) in service.offers.iter().enumerate() {
        counts[index] = ((service.shortfall(&counts) / offer.curve.capacity()).ceil() as u32).min(most(index));
    }
    counts
}
