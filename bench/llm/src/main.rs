//! `make bench-llm`. docs/benchmarks.md gives the method.

mod card;
mod data;
mod engine;
mod fleet;
mod one_gpu;
mod replay;
#[cfg(test)]
mod tests;
mod traces;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use gleaner_bench::{Bound::*, Figures};
use gleaner_policy::clocks::profile::{Metric, Target};

const TARGETS: [gleaner_bench::Target; 9] = [
    ("gap_mean", AtMost(2.0)),
    ("gap_worst", AtMost(6.0)),
    ("gap_between_buckets", AtMost(6.0)),
    ("day_vs_best_fixed", AtLeast(1e-4)),
    ("missed_share", AtMost(0.02)),
    ("capacity_high", AtMost(1.1)),
    ("capacity_low", AtLeast(0.75)),
    ("fleet_saving", AtLeast(55.0)),
    ("fleet_on_time", AtLeast(0.99)),
];

/// Replays real requests step by step through the governor, the balancer and the standbys, against a measured GPU.
#[derive(Parser)]
struct Options {
    /// The folder of llm-iterations.csv, a100-idle-power.csv and arrivals-*.csv
    #[arg(long)]
    data: PathBuf,
    #[arg(long)]
    output: PathBuf,
    /// The first card whose name has this in it. By default, the first in the file
    #[arg(long, default_value = "")]
    card: String,
    /// The most tokens in a step, as vLLM's --max-num-batched-tokens
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(257..))]
    budget: u32,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Gaps,
    Day,
    Misses,
    Capacity,
    Fleet,
}

fn main() -> ExitCode {
    gleaner_telemetry::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let cards = data::cards(&options.data)?;
    let (name, card) = cards.iter().find(|(name, _)| name.contains(&options.card)).with_context(|| {
        format!("no card matches; there is {}", cards.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join("; "))
    })?;
    let load = |name: String| Ok((name.clone(), data::trace(&options.data, &name)?));
    let traces = data::trace_names(&options.data)?.into_iter().map(load).collect::<Result<Vec<_>>>()?;
    let conversation = traces.iter().find(|(name, _)| name == "conversation").or(traces.first());
    let (_, conversation) = conversation.context("the folder has no arrivals-*.csv")?;
    let bench = one_gpu::Bench { card, budget: options.budget };

    println!("Replays of measurements of {name}. No GPU is used.");
    let mut figures = Figures::of_parts(&options.only);
    let is_wanted = |part| options.only.is_empty() || options.only.contains(&part);
    if is_wanted(Part::Gaps) {
        bench.gaps(&traces, &mut figures);
    }
    if is_wanted(Part::Day) {
        bench.day(conversation, &mut figures);
    }
    if is_wanted(Part::Misses) {
        bench.misses(&traces, &mut figures);
    }
    if is_wanted(Part::Capacity) {
        bench.capacity(conversation, &mut figures);
    }
    if is_wanted(Part::Fleet) {
        let targets = &targets((2500, 100));
        fleet::measure(replay::Replay { card, trace: conversation, targets, budget: options.budget }, &mut figures);
    }
    figures.finish(&TARGETS, &options.output)
}

/// Returns targets for 99% of first tokens and of gaps, in milliseconds.
fn targets((first_token, gap): (u64, u64)) -> [Target; 2] {
    [(Metric::TimeToFirstToken, first_token), (Metric::InterTokenLatency, gap)].map(|(metric, millis)| Target {
        metric,
        percentile: 99.0,
        latency: Duration::from_millis(millis),
    })
}

/// Maps the items on every core, and keeps their order.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = std::thread::available_parallelism().map_or(1, Into::into);
    let share = |first| items.iter().enumerate().skip(first).step_by(threads).map(|(index, item)| (index, work(item)));
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let shares: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first).collect::<Vec<_>>())).collect();
        shares.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
