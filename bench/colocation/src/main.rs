//! `make bench-colocation`. docs/benchmarks.md gives the method.

mod agent;
mod bench;
mod ddp;
mod decisions;
mod footprint;
mod gleaner;
mod node;
mod simulation;
mod torchrun;
mod trainers;
mod tree;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use clap::{Args, Parser, ValueEnum};
use gleaner_bench::{Bound::*, Figures, Target};
use gleaner_telemetry::Component;

use self::trainers::Trainer;

const TARGETS: [Target; 10] = [
    ("slowdown_pct", AtMost(2.0)),
    ("lent_vs_best_effort", AtLeast(0.9)),
    ("on_time_vs_best_effort", AtLeast(1.35)),
    ("signal_error_pct", AtMost(1.5)),
    ("reclaim_ms", AtMost(50.0)),
    ("first_hour_loss_pct", AtMost(3.0)),
    ("day_loss_pct", AtMost(2.0)),
    ("harmless_lent", AtLeast(0.85)),
    ("agent_cpu_pct", AtMost(2.0)),
    ("agent_mib", AtMost(30.0)),
];

#[derive(Parser)]
enum Command {
    Run(Options),
    /// Lend a real torchrun job's cores through the real agent and operator, on the lab's control plane
    Torchrun(Options),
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
    /// Slots of each arrangement
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(8..))]
    pairs: u32,
    /// How long the guard learns before anything is compared
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    learn_for: Duration,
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
    Ddp,
    ForkJoin,
    Online,
    Reclaim,
    Signals,
    Footprint,
    Simulated,
}

/// Every part of the benchmark shares this setup.
struct Setup {
    options: Options,
    component: Component,
}

impl Setup {
    /// Sleeps, and then fails if Ctrl-C was pressed, so that everything is dropped and cleaned up.
    fn sleep(&self, time: Duration) -> Result<()> {
        std::thread::sleep(time);
        ensure!(!self.component.shutdown.is_cancelled(), "interrupted");
        Ok(())
    }
}

fn main() -> ExitCode {
    gleaner_telemetry::exit_code(match Command::parse() {
        Command::Run(options) => with_setup(options, run),
        Command::Torchrun(options) => with_setup(options, torchrun::run),
        Command::Train { trainer, step_log } => trainer.run(&step_log),
        Command::Idle { threads } => footprint::idle(threads),
    })
}

fn with_setup(options: Options, work: fn(&Setup) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _entered = runtime.enter();
    work(&Setup { options, component: Component::start()? })
}

fn run(setup: &Setup) -> Result<()> {
    let only = &setup.options.only;
    let mut figures = Figures::of_parts(only);
    for part in Part::value_variants().iter().filter(|part| only.is_empty() || only.contains(part)) {
        println!("== {part:?}");
        let before = cpu_ticks()?;
        match part {
            Part::Loader => bench::offline(setup, Trainer::Loader, &mut figures)?,
            Part::LaunchBound => bench::offline(setup, Trainer::LaunchBound, &mut figures)?,
            Part::CacheBound => bench::offline(setup, Trainer::CacheBound, &mut figures)?,
            Part::Phased => bench::offline(setup, Trainer::Phased, &mut figures)?,
            Part::Ddp => bench::offline(setup, Trainer::Ddp, &mut figures)?,
            Part::ForkJoin => bench::offline(setup, Trainer::ForkJoin, &mut figures)?,
            Part::Reclaim => bench::reclaim(setup, &mut figures)?,
            Part::Signals => ddp::signal_error(setup, &mut figures)?,
            Part::Online => bench::online(setup, &mut figures)?,
            Part::Footprint => footprint::measure(setup, &mut figures)?,
            Part::Simulated => {
                simulation::measure(setup.options.seed, &mut figures);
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

/// Returns the machine's total and stolen CPU ticks. Much stealing makes every figure noisy.
fn cpu_ticks() -> Result<[f64; 2]> {
    let text = std::fs::read_to_string("/proc/stat")?;
    let ticks = text.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    Ok([ticks.iter().sum(), ticks[7]])
}

/// Returns the Unix time in seconds. The trainers, the load generator and this program share this clock.
fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Returns the path of a program that is built beside this one.
fn sibling(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}
