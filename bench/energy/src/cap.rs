//! The planner under a power limit, against a bound on what any plan could serve under it.

use anyhow::{Result, anyhow};
use gleaner::simulate::{Policy, Scenario, Tuning, run_policy};
use gleaner_bench::Figures;
use gleaner_crds::PowerBudget;
use microlp::{ComparisonOp, OptimizationDirection, Problem};

/// The limit is this share of the most that the planner draws with none.
const SHARE_OF_PEAK: f64 = 0.8;

pub fn compare(day: &Scenario, figures: &mut Figures) -> Result<()> {
    println!("{:<22} limit  exceeded  of the bound  while short  worst service  starts", "");
    let (exceeded, served) = under_a_limit("the day", day)?;
    figures.set("cap_exceeded_share", exceeded);
    figures.set("cap_served_vs_optimum", served);
    for (name, scenario) in crate::variants::all(day)? {
        let (exceeded, served) = under_a_limit(name, &scenario)?;
        figures.keep(f64::max, "variants_cap_exceeded_share", exceeded);
        figures.keep(f64::min, "variants_cap_served_vs_optimum", served);
    }
    Ok(())
}

/// Returns the share of steps over the limit, and the requests served as a share of the bound.
fn under_a_limit(name: &str, scenario: &Scenario) -> Result<(f64, f64)> {
    let peak = run_policy(scenario, Policy::Gleaner).peak_watts();
    let limit = (peak * SHARE_OF_PEAK) as u32;
    let ours =
        run_policy(&Scenario { power_budget: Some(PowerBudget::of_watts(limit)), ..scenario.clone() }, Policy::Gleaner);
    let mut whole = (0.0, 0.0);
    let mut while_short = (0.0, 0.0);
    for step in &ours.steps {
        let bound = most_served(scenario, step.time, limit.into())?;
        let offered: f64 = scenario.services.iter().map(|service| service.rate(step.time)).sum();
        whole = (whole.0 + step.served, whole.1 + bound);
        if step.served < offered * (1.0 - 1e-6) {
            while_short = (while_short.0 + step.served, while_short.1 + bound);
        }
    }
    println!(
        "{name:<18} {:>6.1} kW {:>8.2}% {:>13.4} {:>12.4} {:>13.2}% {:>7}",
        f64::from(limit) / 1e3,
        100.0 * ours.exceeded_share,
        whole.0 / whole.1,
        while_short.0 / while_short.1,
        100.0 * ours.served_share,
        ours.starts
    );
    Ok((ours.exceeded_share, whole.0 / whole.1))
}

/// Returns a rate that no plan can beat within the limit. This linear program knows the load, starts servers at once,
/// uses fractions of them at any point of their curves, and starves whichever service's requests cost the most.
fn most_served(scenario: &Scenario, time: f64, limit: f64) -> Result<f64> {
    let host = scenario.host;
    let mut problem = Problem::new(OptimizationDirection::Maximize);
    let mut power = Vec::new();
    let mut servers = vec![Vec::new(); scenario.servers.len()];
    for service in &scenario.services {
        let mut served = vec![(problem.add_var(1.0, (0.0, service.rate(time))), -1.0)];
        for placing in &service.placings {
            let corners = placing.curves[Tuning::ClocksAndGpus as usize].iter().map(|(rate, _)| *rate);
            for rate in corners.filter(|rate| *rate < placing.capacity).chain([placing.capacity]) {
                let count = problem.add_var(0.0, (0.0, f64::INFINITY));
                served.push((count, rate));
                power
                    .push((count, host.idle_watts - host.off_watts + placing.watts(host, Tuning::ClocksAndGpus, rate)));
                servers[placing.servers].push((count, 1.0));
            }
        }
        problem.add_constraint(served, ComparisonOp::Ge, 0.0);
    }
    let all: u32 = scenario.servers.iter().map(|(_, count)| count).sum();
    problem.add_constraint(power, ComparisonOp::Le, limit - f64::from(all) * host.off_watts);
    for (used, (_, count)) in servers.into_iter().zip(&scenario.servers) {
        problem.add_constraint(used, ComparisonOp::Le, (*count).into());
    }
    let solution = problem.solve()?.into_solution().map_err(|_| anyhow!("the bound at {time} s was not found"))?;
    Ok(solution.objective())
}
