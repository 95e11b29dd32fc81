//! A page of plots that needs no script and no other file.

use std::collections::BTreeMap;

use super::{Outcome, Policy, Scenario};

/// Colour-blind readers can tell these colours, Okabe and Ito's, apart.
const COLOURS: [&str; 7] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"];
const MOST_POINTS: usize = 720;
const SIZE: (f64, f64) = (860.0, 220.0);

/// Holds a line's name, and its values against hours.
type Series = (String, Vec<(f64, f64)>);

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
    let row = |policy: &Policy| {
        let Outcome { kwh, served_share, starts, .. } = outcomes[policy];
        let change = 100.0 * (kwh / outcomes[&Policy::Autoscale].kwh - 1.0);
        let name = policy.name();
        format!("<tr class={name}><th>{name}<td>{kwh:.1}<td>{change:+.1}%<td>{:.3}%<td>{starts}", 100.0 * served_share)
    };
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>
<title>Gleaner: {name}</title><style>{style}</style>
<h1>{name}</h1><p>A simulation of {hours:.1} hours, not a measurement. <i>optimum</i> and <i>floor</i> are bounds for GPUs alone:
they know the rate and boot at once.
<table><tr><th>Policy<th>kWh<th>Against autoscale<th>Served<th>Starts{rows}</table>
<h2>Each level's share of the saving against static</h2>{levels}
<h2>Load, in requests a second</h2>{load}<h2>Power, in kW</h2>{power}<h2>Servers on under Gleaner, by type</h2>{servers}</html>\n",
        name = escape(&scenario.name),
        style = include_str!("report.css"),
        hours = scenario.scored_hours(),
        rows = Policy::COMPARED.iter().map(row).collect::<String>(),
        levels = levels(outcomes),
        load = plot(&load.collect::<Vec<_>>()),
        power = plot(&power),
        servers = plot(&servers.collect::<Vec<_>>()),
    )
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

fn plot(series: &[Series]) -> String {
    let points = || series.iter().flat_map(|(_, points)| points);
    let x_ticks = ticks(points().map(|it| it.0), 8.0);
    let y_ticks = ticks(points().map(|it| it.1), 4.0);
    let x_end = points().map(|it| it.0).fold(1e-9, f64::max);
    let y_end = y_ticks[y_ticks.len() - 1];
    let (x, y) = (|value: f64| SIZE.0 * value / x_end, |value: f64| SIZE.1 * (1.0 - value / y_end));
    let mut parts = Vec::new();
    for tick in y_ticks {
        parts.push(format!(
            "<path class=grid d='M0 {0:.1}H{1}'/><text class=y x=-8 y={0:.1}>{tick}</text>",
            y(tick),
            SIZE.0
        ));
    }
    for tick in x_ticks.into_iter().filter(|tick| *tick <= x_end) {
        parts.push(format!("<text class=x x={:.1} y={}>{tick} h</text>", x(tick), SIZE.1 + 20.0));
    }
    let coloured = || series.iter().zip(COLOURS.into_iter().cycle());
    for ((name, points), colour) in coloured().collect::<Vec<_>>().into_iter().rev() {
        let line: String = points.iter().map(|point| format!("{:.1},{:.1} ", x(point.0), y(point.1))).collect();
        parts.push(format!("<polyline stroke='{colour}' points='{line}'><title>{}</title></polyline>", escape(name)));
    }
    let legend: String =
        coloured().map(|((name, _), colour)| format!("<li style='border-color:{colour}'>{}", escape(name))).collect();
    format!(
        "<ul>{legend}</ul><svg role=img viewBox='-60 -10 {} {}'>{}</svg>",
        SIZE.0 + 80.0,
        SIZE.1 + 40.0,
        parts.concat()
    )
}

/// Returns about `count` round numbers, from zero to the highest value or beyond.
fn ticks(values: impl Iterator<Item = f64>, count: f64) -> Vec<f64> {
    let highest = values.fold(1e-3, f64::max);
    let decade = 10f64.powf((highest / count).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|it| it * decade * count >= highest).unwrap_or(10.0) * decade;
    (0..=(highest / step).ceil() as u32).map(|index| (f64::from(index) * step * 1e6).round() / 1e6).collect()
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&#39;").replace('"', "&quot;")
}
