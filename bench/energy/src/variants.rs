//! Other loads and fleets, all with the planner's one tuning.

use anyhow::Result;
use gleaner::simulate::{Policy, Scenario, run_all};
use gleaner_bench::Figures;

pub fn all(day: &Scenario) -> Result<[(&'static str, Scenario); 7]> {
    let edited = |edit: &dyn Fn(&mut Scenario)| {
        let mut scenario = day.clone();
        edit(&mut scenario);
        scenario
    };
    Ok([
        ("day_one", edited(&|it| (it.score_from, it.score_until) = (0.0, day.score_from))),
        (
            "fifth_of_the_load",
            edited(&|it| it.services.iter_mut().flat_map(|it| &mut it.trace).for_each(|(_, rate)| *rate /= 5.0)),
        ),
        ("noise", edited(&|it| it.noise = 0.03)),
        ("other_traces", edited(&pass_traces_on)),
        (
            "other_fleet",
            edited(&|it| it.servers.iter_mut().zip([10, 25, 70]).for_each(|((_, count), new)| *count = new)),
        ),
        ("other_ranking", edited(&reverse_the_ranking)),
        ("example", Scenario { lent_cores: 0, ..Scenario::example()? }),
    ])
}

pub fn compare(day: &Scenario, figures: &mut Figures) -> Result<()> {
    for (name, scenario) in all(day)? {
        let outcomes = run_all(&scenario, &[Policy::Gleaner, Policy::Optimum]);
        let ours = &outcomes[&Policy::Gleaner];
        let optimum = &outcomes[&Policy::Optimum];
        let excess = 100.0 * (ours.kwh / optimum.kwh - 1.0);
        print!("{excess:>+5.2}% over optimum  ");
        crate::print(name, ours);
        figures.set(format!("{name}_over_optimum_pct"), excess);
        figures.keep(f64::max, "over_optimum_pct", excess);
        figures.keep(f64::min, "variants_served_share", ours.served_share);
    }
    Ok(())
}

/// Gives each service the shape of another's load, scaled to its own peak.
fn pass_traces_on(scenario: &mut Scenario) {
    let donors = scenario.services.clone();
    for (service, donor) in scenario.services.iter_mut().zip(donors.iter().cycle().skip(2)) {
        let scale = service.peak() / donor.peak();
        service.trace = donor.trace.iter().map(|(time, rate)| (*time, rate * scale)).collect();
    }
}

/// Scales the power curves so that the first kind of GPU draws twice its power, and the last half.
fn reverse_the_ranking(scenario: &mut Scenario) {
    let last = scenario.servers.len().saturating_sub(1).max(1) as f64;
    for placing in scenario.services.iter_mut().flat_map(|service| &mut service.placings) {
        let factor = 2.0 / 4f64.powf(placing.servers as f64 / last);
        placing.curves.iter_mut().flatten().for_each(|(_, watts)| *watts *= factor);
    }
}
