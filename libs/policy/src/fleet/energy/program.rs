//! The plan as an integer program. Services get devices by comparative advantage, not by absolute advantage.

use std::time::Duration;

use microlp::{ComparisonOp, OptimizationDirection, Problem, Solution, SolveOptions, Variable};

use super::{Counts, Effort, Fleet, Offer, Service, greedy};

const ANY: (f64, f64) = (0.0, f64::INFINITY);

struct Program<'a> {
    fleet: &'a Fleet,
    problem: Problem,
    is_whole: bool,
}

/// Returns a plan, and a lower bound on the cost of any plan. With no hint to branch from, fractions are allowed, and
/// then rounded.
pub(super) fn solve(fleet: &Fleet, penalties: &[f64], effort: Effort, hint: Option<&Counts>) -> Option<(Counts, f64)> {
    let mut program = Program::new(fleet, hint.is_some());
    let nodes: Vec<_> =
        fleet.pools.iter().map(|it| program.add_count(it.devices_per_node > 1, it.node_watts, it.nodes)).collect();
    let replicas: Vec<_> =
        fleet.services.iter().zip(penalties).map(|(it, penalty)| program.add_service(it, *penalty, |_| 0.0)).collect();
    for (index, (pool, nodes)) in fleet.pools.iter().zip(&nodes).enumerate() {
        let counts = fleet.services.iter().zip(&replicas).flat_map(|(service, own)| service.offers.iter().zip(own));
        let used = counts.filter(|(offer, _)| offer.pool == index).map(|(offer, count)| (*count, offer.devices.into()));
        let terms: Vec<_> = [(*nodes, -f64::from(pool.devices_per_node))].into_iter().chain(used).collect();
        program.problem.add_constraint(terms, ComparisonOp::Le, pool.spare_devices.into());
    }
    let start = hint.map(|counts| {
        let on = fleet.pools.iter().zip(fleet.devices_used(counts)).map(|(pool, used)| pool.nodes_on(used));
        let variables = replicas.iter().flatten().chain(&nodes).copied();
        variables.zip(counts.iter().flatten().copied().chain(on).map(f64::from)).collect()
    });
    let (solution, bound) = program.solve(effort, start)?;
    let down = |variable: &Variable| (solution.var_value(*variable) + 1e-4) as u32;
    let mut counts = replicas.iter().map(|own| own.iter().map(down).collect()).collect();
    greedy::complete(fleet, &mut counts);
    greedy::trim(fleet, &mut counts);
    Some((counts, bound))
}

/// Returns the Lagrangian bound: each service buys whole replicas by itself, at these prices for each pool's devices,
/// and the pools' profits are taken off. It holds at any prices, and is tight at those that clear the pools.
pub(super) fn bound_at(fleet: &Fleet, penalties: &[f64], effort: Effort, prices: &[f64], hint: &Counts) -> Option<f64> {
    let time = effort.time / fleet.services.len().max(1) as u32;
    let effort = Effort { time: time.max(Duration::from_millis(1)), ..effort };
    let costs = fleet.services.iter().zip(penalties).zip(hint).map(|((service, penalty), counts)| {
        let mut program = Program::new(fleet, true);
        let own = program.add_service(service, *penalty, |offer| prices[offer.pool] * f64::from(offer.devices));
        Some(program.solve(effort, Some(own.into_iter().zip(counts.iter().copied().map(f64::from)).collect()))?.1)
    });
    let profits = fleet.pools.iter().zip(prices).map(|(pool, price)| {
        let of_a_node = price * f64::from(pool.devices_per_node) - pool.node_watts;
        price * f64::from(pool.spare_devices) + of_a_node.max(0.0) * f64::from(pool.nodes)
    });
    Some(costs.sum::<Option<f64>>()? - profits.sum::<f64>())
}

impl<'a> Program<'a> {
    fn new(fleet: &'a Fleet, is_whole: bool) -> Self {
        Self { fleet, problem: Problem::new(OptimizationDirection::Minimize), is_whole }
    }

    fn add_count(&mut self, is_indivisible: bool, watts: f64, most: u32) -> Variable {
        match self.is_whole && is_indivisible {
            true => self.problem.add_integer_var(watts, (0.0, most.into())),
            false => self.problem.add_var(watts, (0.0, most.into())),
        }
    }

    /// Returns the count of each offer's replicas.
    fn add_service(&mut self, service: &Service, penalty: f64, price: impl Fn(&Offer) -> f64) -> Vec<Variable> {
        let fleet = self.fleet;
        let unit = service.unit();
        let mut own = Vec::new();
        let mut bounded = Vec::new();
        let mut served = vec![(self.problem.add_var(penalty, ANY), 1.0)];
        for offer in &service.offers {
            let most = offer.most.min(fleet.pools[offer.pool].devices() / offer.devices.max(1));
            let count = self.add_count(!offer.is_core, price(offer), most);
            // Replicas are spread over the curve's points, which for a convex curve is an even load.
            let mut spread = vec![(count, -1.0)];
            for &(rate, watts) in offer.curve.points() {
                let share = self.problem.add_var(watts, ANY);
                spread.push((share, 1.0));
                served.extend((rate > 0.0).then_some((share, rate / unit)));
            }
            self.problem.add_constraint(spread, ComparisonOp::Eq, 0.0);
            if fleet.start_watts(offer) > 0.0 {
                let started = self.problem.add_var(fleet.start_watts(offer), ANY);
                self.problem.add_constraint([(count, 1.0), (started, -1.0)], ComparisonOp::Le, offer.running.into());
            }
            bounded.extend((!offer.is_core).then_some((count, 1.0)));
            own.push(count);
        }
        self.problem.add_constraint(served, ComparisonOp::Ge, service.rate / unit);
        if service.most < u32::MAX {
            self.problem.add_constraint(bounded.clone(), ComparisonOp::Le, service.most.into());
        }
        if service.fewest > 0 {
            bounded.push((self.problem.add_var(penalty, ANY), 1.0));
            self.problem.add_constraint(bounded, ComparisonOp::Ge, service.fewest.into());
        }
        own
    }

    /// Returns the solution, with the solver's bound.
    fn solve(&self, effort: Effort, start: Option<Vec<(Variable, f64)>>) -> Option<(Solution, f64)> {
        let mut options = SolveOptions::default();
        (options.time_limit, options.node_limit, options.mip_gap) = (Some(effort.time), Some(effort.nodes), effort.gap);
        options.warm_start = start;
        let solution = self.problem.solve_with(options).ok()?.into_solution().ok()?;
        let bound = solution.stats().best_bound.or((!self.is_whole).then(|| solution.objective()));
        Some((solution, bound.unwrap_or(f64::NEG_INFINITY)))
    }
}
