//! `make bench-energy`. docs/benchmarks.md gives the method.

mod cap;
mod large;
mod variants;

use std::{path::PathBuf, process::ExitCode, time::Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use gleaner::simulate::{Outcome, Policy, Scenario, run_all, run_policy};
use gleaner_bench::{Bound::*, Figures, Target};

const TARGETS: [Target; 15] = [
    ("reference_error_pct", AtMost(2.0)),
    ("gleaner_kwh", AtMost(745.0)),
    ("vs_hierarchical", AtMost(1.0)),
    ("served_share", AtLeast(0.9999)),
    ("starts", AtMost(800.0)),
    ("overloaded_share", AtMost(0.05)),
    ("over_optimum_pct", AtMost(3.0)),
    ("variants_served_share", AtLeast(0.999)),
    ("cap_exceeded_share", AtMost(0.005)),
    ("cap_served_vs_optimum", AtLeast(0.97)),
    ("variants_cap_exceeded_share", AtMost(0.005)),
    ("variants_cap_served_vs_fair", AtLeast(0.97)),
    ("simulate_s", AtMost(30.0)),
    ("large_plan_s", AtMost(2.0)),
    ("large_plan_gap_pct", AtMost(2.0)),
];
/// These figures were computed separately for energy-day.yaml, with instant boots.
const REFERENCE_KWH: [(Policy, f64); 5] = [
    (Policy::Static, 1316.0),
    (Policy::Autoscale, 916.0),
    (Policy::Hierarchical, 739.0),
    (Policy::Optimum, 731.0),
    (Policy::Floor, 682.0),
];
/// These are torchvision's figures. On one core, VGG-19 and BERT would take longer than their 200 ms target.
const GIGAFLOPS: [(&str, f64); 3] = [("resnet50", 4.09), ("inception", 5.71), ("resnet152", 11.51)];

/// Simulates the energy planner beside its baselines.
#[derive(Parser)]
struct Options {
    /// The folder of energy-day.yaml
    #[arg(long)]
    data: PathBuf,
    #[arg(long)]
    output: PathBuf,
    /// As `make bench-server` measures it. The other models' are scaled from this by their arithmetic
    #[arg(long, default_value_t = 0.053)]
    resnet50_core_seconds: f64,
    /// By default, every part
    #[arg(long, num_args = 1..)]
    only: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Reference,
    Day,
    FewStarts,
    Variants,
    Cap,
    Cores,
    Speed,
}

fn main() -> ExitCode {
    gleaner_telemetry::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let day = Scenario::load(&options.data.join("energy-day.yaml"))?;
    let mut figures = Figures::of_parts(&options.only);
    println!("Simulations. Only the times are measurements.");
    for part in Part::value_variants().iter().filter(|part| options.only.is_empty() || options.only.contains(part)) {
        println!("\n== {part:?}");
        match part {
            Part::Reference => reference(&day, &mut figures),
            Part::Day => with_real_boots(&day, &mut figures),
            Part::FewStarts => with_few_starts(&day, &mut figures),
            Part::Variants => variants::compare(&day, &mut figures)?,
            Part::Cap => cap::compare(&day, &mut figures)?,
            Part::Cores => with_lent_cores(&day, options.resnet50_core_seconds, &mut figures),
            Part::Speed => speed(&day, &mut figures),
        }
    }
    figures.finish(&TARGETS, &options.output)
}

fn print(name: &str, it: &Outcome) {
    let served = 100.0 * it.served_share;
    let overloaded = 100.0 * it.overloaded_share;
    println!(
        "{name:<22} {:>7.1} kWh {served:>8.3}% served {:>5} starts {overloaded:>5.1}% overloaded",
        it.kwh, it.starts
    );
}

fn reference(day: &Scenario, figures: &mut Figures) {
    let mut instant = day.clone();
    instant.host.boot_seconds = 0.0;
    let outcomes = run_all(&instant, &REFERENCE_KWH.map(|(policy, _)| policy));
    for (policy, expected) in REFERENCE_KWH {
        print(&format!("{} ({expected})", policy.name()), &outcomes[&policy]);
        figures.set(format!("instant_{}_kwh", policy.name()), outcomes[&policy].kwh);
        figures.keep(f64::max, "reference_error_pct", 100.0 * (outcomes[&policy].kwh / expected - 1.0).abs());
    }
}

fn with_real_boots(day: &Scenario, figures: &mut Figures) {
    let outcomes = run_all(day, &[Policy::Autoscale, Policy::Hierarchical, Policy::Gleaner]);
    for (policy, outcome) in &outcomes {
        print(&policy.name(), outcome);
        figures.set(format!("{}_kwh", policy.name()), outcome.kwh);
    }
    let ours = &outcomes[&Policy::Gleaner];
    figures.set("vs_hierarchical", ours.kwh / outcomes[&Policy::Hierarchical].kwh);
    figures.set("served_share", ours.served_share);
    figures.set("starts", ours.starts.into());
    figures.set("overloaded_share", ours.overloaded_share);
}

/// Lengthens the hold until the day has at most 250 starts, and records the energy at that hold.
fn with_few_starts(day: &Scenario, figures: &mut Figures) {
    let held = |minutes: u32| {
        (minutes, run_policy(&Scenario { hold_seconds: Some(f64::from(minutes * 60)), ..day.clone() }, Policy::Gleaner))
    };
    if let Some((minutes, outcome)) = (1..=12).map(|step| held(step * 5)).find(|(_, outcome)| outcome.starts <= 250) {
        print(&format!("hold of {minutes} min"), &outcome);
        figures.set("kwh_at_250_starts", outcome.kwh);
        figures.set("hold_minutes_at_250_starts", minutes.into());
    }
}

fn with_lent_cores(day: &Scenario, resnet50_core_seconds: f64, figures: &mut Figures) {
    let mut scenario = day.clone();
    let baseline = run_policy(day, Policy::Autoscale).kwh;
    for service in &mut scenario.services {
        let arithmetic = GIGAFLOPS.iter().find(|(name, _)| *name == service.name);
        service.core_seconds = arithmetic.map(|(_, gigaflops)| resnet50_core_seconds * gigaflops / GIGAFLOPS[0].1);
    }
    println!("percent saved against autoscale, at 3, 5 and 10 W for a busy core");
    for cores in [0, 250, 500, 1000, 2000] {
        print!("{cores:>5} cores");
        for watts in [3, 5, 10] {
            (scenario.lent_cores, scenario.watts_per_core) = (cores, watts.into());
            let outcome = run_policy(&scenario, Policy::Gleaner);
            let saving = 100.0 * (1.0 - outcome.kwh / baseline);
            print!(" {saving:>6.1}");
            figures.set(format!("saving_pct_{cores}_cores_{watts}w"), saving);
            figures.keep(f64::min, "served_share_with_cores", outcome.served_share);
        }
        println!();
    }
}

fn speed(day: &Scenario, figures: &mut Figures) {
    let start = Instant::now();
    run_all(&Scenario { score_from: 0.0, ..day.clone() }, Policy::COMPARED);
    figures.set("simulate_s", start.elapsed().as_secs_f64());
    large::plan(figures);
}
