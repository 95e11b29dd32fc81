//! The planner under a power limit, against two ideal plans that know the load.

use anyhow::{Result, anyhow};
use gleaner::simulate::{Policy, Scenario, Tuning, run_policy};
use gleaner_bench::Figures;
use gleaner_crds::PowerBudget;
use microlp::{ComparisonOp, OptimizationDirection, Problem};

/// The limit is this share of the most that the planner draws with none.
const SHARE_OF_PEAK: f64 = 0.8;

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    /// No plan serves more requests. It starves whichever service's requests cost the most.
    Optimum,
    /// Every service loses the same share of its load, as the planner intends.
    Fair,
}

struct Scores {
    exceeded_share: f64,
    vs_optimum: f64,
    vs_fair: f64,
}

pub fn compare(day: &Scenario, figures: &mut Figures) -> Result<()> {
    println!("{:<22} limit  exceeded  of optimum  while short  of fair  worst service  starts", "");
    let scores = under_a_limit("the day", day)?;
    figures.set("cap_exceeded_share", scores.exceeded_share);
    figures.set("cap_served_vs_optimum", scores.vs_optimum);
    for (name, scenario) in crate::variants::all(day)? {
        let scores = under_a_limit(name, &scenario)?;
        figures.keep(f64::max, "variants_cap_exceeded_share", scores.exceeded_share);
        figures.keep(f64::min, "variants_cap_served_vs_optimum", scores.vs_optimum);
        figures.keep(f64::min, "variants_cap_served_vs_fair", scores.vs_fair);
    }
    Ok(())
}

fn under_a_limit(name: &str, scenario: &Scenario) -> Result<Scores> {
    let limit = (run_policy(scenario, Policy::Gleaner).peak_watts() * SHARE_OF_PEAK) as u32;
    let limited = Scenario { power_budget: Some(PowerBudget::of_watts(limit)), ..scenario.clone() };
    let ours = run_policy(&limited, Policy::Gleaner);
    let offered = |time| scenario.services.iter().map(|service| service.rate(time)).sum::<f64>();
    let (short, whole): (Vec<_>, Vec<_>) =
        ours.steps.iter().partition(|it| it.served < offered(it.time) * (1.0 - 1e-6));
    // Where the planner serves every request within the limit, so do both rivals.
    let served_whole: f64 = whole.iter().map(|step| step.served).sum();
    let served_short: f64 = short.iter().map(|step| step.served).sum();
    let of =
        |rival| short.iter().map(|step| most_served(scenario, step.time, limit.into(), rival)).sum::<Result<f64>>();
    let optimum = of(Rival::Optimum)?;
    let against = |rival: f64| (served_whole + served_short) / (served_whole + rival);
    let scores = Scores {
        exceeded_share: ours.exceeded_share,
        vs_optimum: against(optimum),
        vs_fair: against(of(Rival::Fair)?),
    };
    println!(
        "{name:<18} {:>6.1} kW {:>8.2}% {:>11.4} {:>12.4} {:>8.4} {:>13.2}% {:>7}",
        f64::from(limit) / 1e3,
        100.0 * scores.exceeded_share,
        scores.vs_optimum,
        served_short / optimum,
        scores.vs_fair,
        100.0 * ours.served_share,
        ours.starts
    );
    Ok(scores)
}

/// Returns the rate that the rival serves within the limit. It is a linear program, which starts servers at once and
/// uses fractions of them, at any point of their curves.
fn most_served(scenario: &Scenario, time: f64, limit: f64, rival: Rival) -> Result<f64> {
    let host = scenario.host;
    let mut problem = Problem::new(OptimizationDirection::Maximize);
    let mut power = Vec::new();
    let mut servers = vec![Vec::new(); scenario.servers.len()];
    let common_share = problem.add_var(0.0, (0.0, 1.0));
    for service in &scenario.services {
        let share = problem.add_var(service.rate(time), (0.0, 1.0));
        if rival == Rival::Fair {
            problem.add_constraint([(common_share, -1.0), (share, 1.0)], ComparisonOp::Eq, 0.0);
        }
        let mut served = vec![(share, -service.rate(time))];
        for placing in &service.placings {
            let corners = placing.curves[Tuning::ClocksAndGpus as usize].iter().map(|(rate, _)| *rate);
            for rate in corners.filter(|rate| *rate < placing.capacity).chain([placing.capacity]) {
                let count = problem.add_var(0.0, (0.0, f64::INFINITY));
                let watts = host.idle_watts - host.off_watts + placing.watts(host, Tuning::ClocksAndGpus, rate);
                served.push((count, rate));
                power.push((count, watts));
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
    let solution = problem.solve()?.into_solution().map_err(|_| anyhow!("the rival at {time} s was not solved"))?;
    Ok(solution.objective())
}
