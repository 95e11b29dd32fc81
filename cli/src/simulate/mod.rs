//! `gleaner simulate`: the planner beside simpler rules and two bounds, with no cluster.

mod budget;
mod numbers;
mod policies;
mod report;
mod scenario;
mod table;
mod traces;
mod world;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use gleaner_crds::PowerBudget;
use serde_json::json;

pub use self::{
    policies::Policy,
    scenario::{Scenario, Tuning},
    world::{Outcome, run as run_policy},
};
use crate::output::{self, Format};

#[derive(Args)]
pub struct Options {
    /// By default, a built-in example
    scenario: Option<PathBuf>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    /// Also write a page of plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// The standard deviation of each measured rate, such as 3% or 0.03, in place of the scenario's
    #[arg(long, value_parser = parse_share)]
    noise: Option<f64>,
    /// A limit for the whole cluster, in place of the scenario's powerBudget
    #[arg(long, value_name = "WATTS", value_parser = clap::value_parser!(u32).range(1..))]
    power_limit: Option<u32>,
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    let share =
        text.strip_suffix('%').map_or_else(|| text.parse(), |percent| percent.parse().map(|it: f64| it / 100.0));
    share.ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("it must be from 0% to 100%, such as 3%")
}

pub fn run(options: &Options) -> Result<()> {
    let mut scenario = options.scenario.as_deref().map_or_else(Scenario::example, Scenario::load)?;
    scenario.noise = options.noise.unwrap_or(scenario.noise);
    scenario.power_budget = options.power_limit.map(PowerBudget::of_watts).or(scenario.power_budget);
    let has_limit = scenario.power_budget.is_some();
    let outcomes = run_all(&scenario, if options.report.is_some() { &Policy::ALL } else { Policy::COMPARED });
    if let Some(path) = &options.report {
        std::fs::write(path, report::page(&scenario, &outcomes))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let compared = Policy::COMPARED.iter().map(|policy| (policy.name(), &outcomes[policy]));
    if options.output == Format::Json {
        let entry = |it: &Outcome| {
            json!({
                "kwh": it.kwh,
                "servedShare": it.served_share,
                "starts": it.starts,
                "overloadedShare": it.overloaded_share,
                "peakWatts": it.peak_watts() + scenario.training_watts,
                "exceededShare": it.exceeded_share,
            })
        };
        let policies: BTreeMap<_, _> = compared.map(|(name, it)| (name, entry(it))).collect();
        return output::write(&format!("{:#}\n", json!({"policies": policies})));
    }
    let mut text = format!("{}, simulated over {:.1} hours\n", scenario.name, scenario.scored_hours());
    text += "policy              kWh  against autoscale    served  starts";
    text += if has_limit { "  over a limit\n" } else { "\n" };
    for (name, it) in compared {
        let change = 100.0 * (it.kwh / outcomes[&Policy::Autoscale].kwh - 1.0);
        let served = 100.0 * it.served_share;
        let over = if has_limit { format!(" {:>12.2}%", 100.0 * it.exceeded_share) } else { String::new() };
        text += &format!("{name:<14} {:>8.1} {change:>+17.1}% {served:>8.3}% {:>7}{over}\n", it.kwh, it.starts);
    }
    output::write(&text)
}

pub fn run_all(scenario: &Scenario, policies: &[Policy]) -> BTreeMap<Policy, Outcome> {
    std::thread::scope(|scope| {
        let runs: Vec<_> =
            policies.iter().map(|&policy| scope.spawn(move || (policy, world::run(scenario, policy)))).collect();
        runs.into_iter().map(|run| run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
