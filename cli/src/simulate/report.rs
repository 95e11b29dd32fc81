//! A simulation's outcome, as a page of plots.

use std::collections::BTreeMap;

use super::{Outcome, Policy, Scenario};
use crate::page::{self, escape};

const MOST_POINTS: usize = 720;

pub fn page(scenario: &Scenario, outcomes: &BTreeMap<Policy, Outcome>) -> String {
    let ours = &outcomes[&Policy::Gleaner];
    let over_time = |outcome: &Outcome, value: &dyn Fn(&super::world::Sample) -> f64| -> Vec<_> {
        let steps = outcome.steps.iter().step_by(outcome.steps.len().div_ceil(MOST_POINTS).max(1));
        steps.map(|step| ((step.time - scenario.score_from) / 3600.0, value(step))).collect()
    };
    let load = scenario.services.iter().map(|it| (it.name.clone(), over_time(ours, &|step| it.rate(step.time))));
    let power = [Policy::Gleaner, Policy::Autoscale, Policy::Optimum, Policy::Hierarchical, Policy::Static]
        .map(|policy| (policy.name(), over_time(&outcomes[&policy], &|step| step.watts / 1e3)));
    let servers = scenario.servers.iter().enumerate();
    let servers =
        servers.map(|(index, (gpu, _))| (gpu.clone(), over_time(ours, &|step| step.servers_on[index].into())));
    let plot = |lines: &[page::Line]| page::plot(lines, f64::INFINITY, |hours| format!("{hours} h"));
    let if_limited = |cell: String| scenario.power_budget.as_ref().map_or(String::new(), |_| cell);
    let row = |policy: &Policy| {
        let Outcome { kwh, served_share, starts, exceeded_share, .. } = outcomes[policy];
        let change = 100.0 * (kwh / outcomes[&Policy::Autoscale].kwh - 1.0);
        let name = policy.name();
        let served = 100.0 * served_share;
        let over = if_limited(format!("<td>{:.2}%", 100.0 * exceeded_share));
        format!("<tr class={name}><th>{name}<td>{kwh:.1}<td>{change:+.1}%<td>{served:.3}%<td>{starts}{over}")
    };
    let body = format!(
        "<h1>{name}</h1><p>A simulation of {hours:.1} hours, not a measurement. <i>optimum</i> and <i>floor</i> are bounds for GPUs alone:
they know the rate and boot at once.
<table><tr><th>Policy<th>kWh<th>Against autoscale<th>Served<th>Starts{over}{rows}</table>
<h2>Each level's share of the saving against static</h2>{levels}
<h2>Load, in requests a second</h2>{load}<h2>Power, in kW</h2>{power}<h2>Servers on under Gleaner, by type</h2>{servers}",
        name = escape(&scenario.name),
        hours = scenario.scored_hours(),
        over = if_limited("<th>Over a limit".into()),
        rows = Policy::COMPARED.iter().map(row).collect::<String>(),
        levels = levels(outcomes),
        load = plot(&load.collect::<Vec<_>>()),
        power = plot(&power),
        servers = plot(&servers.collect::<Vec<_>>()),
    );
    page::document(&scenario.name, &body)
}

/// Tabulates each level's share of the saving. Each is added to those before it, so their order affects their shares.
fn levels(outcomes: &BTreeMap<Policy, Outcome>) -> String {
    let levels = [
        ("Node scaling", Policy::Static, Policy::Autoscale),
        ("Clock scaling", Policy::Autoscale, Policy::WithClocks),
        ("GPU scaling", Policy::WithClocks, Policy::WithGpuScaling),
        ("GPU types, less the cost of forecasting", Policy::WithGpuScaling, Policy::WithoutCores),
        ("Surplus cores", Policy::WithoutCores, Policy::Gleaner),
    ];
    let saving = |from: Policy, to: Policy| outcomes[&from].kwh - outcomes[&to].kwh;
    let rows = levels.map(|(name, from, to)| {
        let kwh = saving(from, to);
        let share = 100.0 * saving(from, to) / saving(Policy::Static, Policy::Gleaner).abs().max(1e-9);
        format!(
            "<tr><th>{name}<td>{kwh:.1} kWh<td>{share:.0}%<td class=bar><div style='width:{:.1}%'></div>",
            share.clamp(0.0, 100.0)
        )
    });
    format!("<table>{}</table>", rows.concat())
}
