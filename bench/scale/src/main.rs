//! `make bench-scale`. docs/benchmarks.md gives the method.

mod population;
mod trials;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Parser;
use gleaner_bench::{Bound::*, Figures, Target};
use gleaner_fleet::{Faults, Fleet, Operator};

use self::population::Population;

const TARGETS: [Target; 8] = [
    ("steady_writes_per_s", AtMost(1.0)),
    ("beside_stuck_s", AtMost(2.0)),
    ("replan_s", AtMost(1.0)),
    ("operator_cores", AtMost(0.12)),
    ("converge_s", AtMost(60.0)),
    ("operator_mib", AtMost(300.0)),
    ("memory_growth", AtMost(10.0)),
    ("cpu_growth", AtMost(10.0)),
];

/// Runs the operator against a real control plane, with a tenth of the nodes and then with them all.
#[derive(Parser)]
struct Options {
    /// Each comes with two training jobs and half a service
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// How long writes are counted for, after as long a wait
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    window: Duration,
    /// How many times a replica's cores are taken, and a job is edited
    #[arg(long, default_value_t = 100)]
    reclaims: usize,
    #[arg(long, default_value = "target/bench/scale.json")]
    output: PathBuf,
}

fn main() -> ExitCode {
    gleaner_telemetry::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let fleet = Fleet::start()?;
    let mut population = Population::default();
    fleet.state().is_noisy = true;
    let mut operator = Operator::start(&fleet, "first", Faults::default())?;
    let mut columns = Vec::new();
    for nodes in [options.nodes / 10, options.nodes] {
        // The control plane shares this machine, and would spend minutes on the reports of a thousand new nodes.
        fleet.state().are_surpluses_noisy = false;
        population.grow(&fleet, nodes)?;
        fleet.state().are_surpluses_noisy = true;
        let mut figures = trials::steady(&fleet, &operator, options.window)?;
        figures.extend(trials::replans(&fleet, &population, options.reclaims)?);
        figures.extend(trials::beside_stuck(&fleet, &population, options.reclaims)?);
        let peak = operator.peak_mebibytes()?;
        let seconds = trials::restart(&fleet, &population, &mut operator)?;
        figures.extend([("converge_s", seconds), ("operator_mib", peak.max(operator.peak_mebibytes()?))]);
        eprintln!("  {figures:.3?}");
        columns.push(figures);
    }

    let mut figures = Figures::default();
    println!(
        "\nNodes, agents and routers are stand-ins.\n{:<32} {:>9} {:>9}",
        "nodes",
        options.nodes / 10,
        options.nodes
    );
    for (&(key, tenth), &(_, whole)) in columns[0].iter().zip(&columns[1]) {
        println!("{key:<32} {tenth:>9.3} {whole:>9.3}");
        figures.set(format!("tenth_{key}"), tenth);
        figures.set(key, whole);
        match key {
            "operator_mib" => figures.set("memory_growth", whole / tenth),
            "operator_cores" => figures.set("cpu_growth", whole / tenth),
            _ => {}
        }
    }
    figures.finish(&TARGETS, &options.output)
}
