//! `make bench-colocation`. docs/benchmarks.md gives the method.

mod bench;
mod decisions;
mod footprint;
mod gleaner;
mod node;
mod simulation;
mod trainers;
mod tree;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use clap::{Args, Parser, ValueEnum};
use gleaner_bench::{Figures, Target};
use gleaner_telemetry::Component;

use self::trainers::Trainer;

const TARGETS: [Target; 12] = [
    ("slowdown_pct", true, 2.0),
    ("slowdown_upper_pct", true, 3.0),
    ("idle_lent", false, 0.85),
    ("idle_lent_launch_bound", false, 0.7),
    ("on_time_vs_fixed", false, 1.0),
    ("on_time_vs_best_within_budget", false, 1.0),
    ("reclaim_ms", true, 50.0),
    ("guard_accuracy", false, 0.9),
    ("guard_overlaps", false, 1.0),
    ("agent_cpu_pct", true, 2.0),
    ("agent_mib", true, 30.0),
    ("decision_us", true, 100.0),
];

#[derive(Parser)]
enum Command {
    Run(Options),
    /// One of the trainers, in a process of its own
    Train {
        trainer: Trainer,
        step_log: PathBuf,
    },
    /// A pod of mostly idle threads
    Idle {
        threads: usize,
    },
}

#[derive(Args)]
struct Options {
    #[arg(long)]
    output: PathBuf,
    /// A Python that has PyTorch and torchvision
    #[arg(long)]
    python: PathBuf,
    /// The folder of an embedding model
    #[arg(long)]
    model: PathBuf,
    /// Windows of each arrangement
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(3..))]
    pairs: u32,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// By default, every part
    #[arg(long, num_args = 1..)]
    only: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Loader,
    LaunchBound,
    CacheBound,
    Phased,
    Online,
    Footprint,
    Simulated,
}

/// What every part needs.
struct Setup {
    options: Options,
    component: Component,
}

impl Setup {
    /// Fails after Ctrl-C, so that everything is dropped and cleaned up.
    fn sleep(&self, time: Duration) -> Result<()> {
        std::thread::sleep(time);
        ensure!(!self.component.shutdown.is_cancelled(), "interrupted");
        Ok(())
    }
}

fn main() -> ExitCode {
    gleaner_telemetry::exit_code(match Command::parse() {
        Command::Run(options) => run(options),
        Command::Train { trainer, step_log } => trainer.run(&step_log),
        Command::Idle { threads } => footprint::idle(threads),
    })
}

fn run(options: Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _entered = runtime.enter();
    let setup = Setup { options, component: Component::start()? };
    let (mut figures, only) = (Figures::default(), &setup.options.only);
    for part in Part::value_variants().iter().filter(|part| only.is_empty() || only.contains(part)) {
        println!("== {part:?}");
        let before = cpu_ticks()?;
        match part {
            Part::Loader => bench::offline(&setup, Trainer::Loader, &mut figures)?,
            Part::LaunchBound => bench::offline(&setup, Trainer::LaunchBound, &mut figures)?,
            Part::CacheBound => bench::offline(&setup, Trainer::CacheBound, &mut figures)?,
            Part::Phased => bench::offline(&setup, Trainer::Phased, &mut figures)?,
            Part::Online => bench::online(&setup, &mut figures)?,
            Part::Footprint => footprint::measure(&setup, &mut figures)?,
            Part::Simulated => {
                simulation::accuracy(setup.options.seed, &mut figures);
                decisions::time(setup.options.seed, &mut figures);
            }
        }
        let [all, stolen] = cpu_ticks()?;
        let share = 100.0 * (stolen - before[1]) / (all - before[0]);
        println!("a hypervisor took {share:.1}% of the CPUs' time");
        figures.keep(f64::max, "steal_pct", share);
    }
    figures.finish(&TARGETS, &setup.options.output)
}

/// In all, and stolen. Much stealing makes every figure noisy.
fn cpu_ticks() -> Result<[f64; 2]> {
    let text = std::fs::read_to_string("/proc/stat")?;
    let ticks = text.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    Ok([ticks.iter().sum(), ticks[7]])
}

/// In seconds. It is the clock that the trainers, the load generator and this program share.
fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A program that is built beside this one.
fn sibling(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}
