//! `make bench-clocks`. docs/benchmarks.md gives the method.

mod card;
mod data;
mod gpu;
mod replay;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use gleaner_bench::{Bound::*, Figures, Target, percentile};

use self::{
    card::Card,
    replay::{Clocks, Replay},
};

const TARGETS: [Target; 13] = [
    ("saving_1x", AtLeast(29.0)),
    ("saving_2x", AtLeast(27.0)),
    ("saving_3x", AtLeast(22.0)),
    ("switches_per_s", AtMost(3.0)),
    ("on_time", AtLeast(0.99)),
    ("on_time_wide", AtLeast(0.99)),
    ("wide_saving_16", AtLeast(28.0)),
    ("wide_saving_32", AtLeast(26.0)),
    ("wide_saving_48", AtLeast(18.0)),
    ("wide_saving_bursts", AtLeast(27.0)),
    ("unprofiled_loss", AtMost(3.0)),
    ("unprofiled_on_time", AtLeast(0.99)),
    ("four_gpus_vs_either_alone", AtMost(1.0)),
];
const SPEEDS: [u8; 3] = [1, 2, 3];

/// Replays real arrivals through the clock governor, against a measured GPU.
#[derive(Parser)]
struct Options {
    /// The folder of a100-clock-sweep.csv, a100-idle-power.csv and arrivals-conversation.csv
    #[arg(long)]
    data: PathBuf,
    #[arg(long)]
    output: PathBuf,
    /// The workload of all but the wide set
    #[arg(long, default_value = "bert-large-bf16-b32-s128")]
    workload: String,
    /// Leave out the wide set, which takes most of the time
    #[arg(long)]
    narrow: bool,
}

fn main() -> ExitCode {
    gleaner_telemetry::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let cards = data::cards(&options.data)?;
    let arrivals = data::arrivals(&options.data)?;
    let card = cards.iter().find(|card| card.workload == options.workload);
    let card = card.with_context(|| format!("the sweep has no workload {}", options.workload))?;
    let mut figures = Figures::default();
    println!("Replays of measurements. No GPU is used.");
    one_gpu(card, &arrivals, &mut figures);
    wrong_profiles(card, &arrivals, &mut figures);
    four_gpus(card, &arrivals, 25, "four_gpus", &mut figures);
    four_gpus(card, &arrivals, 5, "four_quiet_gpus", &mut figures);
    if !options.narrow {
        wide_set(&cards, &arrivals, &mut figures);
    }
    figures.finish(&TARGETS, &options.output)
}

fn reference<'a>(card: &'a Card, arrivals: &'a [f64]) -> Replay<'a> {
    Replay { target_seconds: 0.2, ..Replay::new(card, arrivals) }
}

fn one_gpu(card: &Card, arrivals: &[f64], figures: &mut Figures) {
    println!("\nspeed  stock kJ   best fixed kJ, MHz, saved   Gleaner kJ, saved, on time, switches/s");
    for speed in SPEEDS {
        let arrivals = data::sped_up(arrivals, speed.into());
        let replay = reference(card, &arrivals);
        let stock = replay.run(&Clocks::Stock);
        let ours = replay.run(&Clocks::Governed(Some(card.true_profile())));
        let (mhz, fixed) = replay.best_fixed().unwrap_or((card.top().locked_mhz, stock));
        let [stock_kj, fixed_kj, our_kj] = [stock, fixed, ours].map(|score| score.joules / 1e3);
        let [fixed_saving, saving] = [fixed, ours].map(|score| score.saving_pct(&stock));
        println!(
            "{speed:>4}x {stock_kj:>9.1} {fixed_kj:>15.1} {mhz:>5} {fixed_saving:>5.1}% {our_kj:>12.1} {saving:>5.1}% {:>8.4} {:>11.2}",
            ours.on_time, ours.switches_per_second
        );
        figures.set(format!("stock_kj_{speed}x"), stock_kj);
        figures.set(format!("best_fixed_kj_{speed}x"), fixed_kj);
        figures.set(format!("best_fixed_mhz_{speed}x"), mhz.into());
        figures.set(format!("saving_{speed}x"), saving);
        figures.keep(f64::min, "on_time", ours.on_time);
        figures.keep(f64::max, "switches_per_s", ours.switches_per_second);
    }
}

fn wrong_profiles(card: &Card, arrivals: &[f64], figures: &mut Figures) {
    let tilt = |from: f64, to: f64| move |place: f64| from + (to - from) * place;
    let profiles = [
        ("none", None),
        ("30% too fast", Some(card.profile(|_| (0.7, 1.3)))),
        ("30% too slow", Some(card.profile(|_| (1.3, 0.7)))),
        ("low clocks too fast", Some(card.profile(|place| (tilt(0.7, 1.0)(place), 1.0)))),
        ("low clocks too slow", Some(card.profile(|place| (tilt(1.3, 1.0)(place), 1.0)))),
    ];
    println!("\nprofile               points of saving lost after 15 minutes, and share on time, at each speed");
    for (name, profile) in profiles {
        print!("{name:<20}");
        for speed in SPEEDS {
            let arrivals = data::sped_up(arrivals, speed.into());
            let policies =
                [Clocks::Stock, Clocks::Governed(Some(card.true_profile())), Clocks::Governed(profile.clone())];
            let [stock, right, wrong] = policies.map(|policy| reference(card, &arrivals).run(&policy));
            let loss = right.saving_after_learning_pct(&stock) - wrong.saving_after_learning_pct(&stock);
            print!(" {loss:>8.2} {:.4}", wrong.on_time);
            figures.keep(f64::max, "unprofiled_loss", loss);
            figures.keep(f64::min, "unprofiled_on_time", wrong.on_time);
        }
        println!();
    }
}

fn four_gpus(card: &Card, arrivals: &[f64], percent: u8, key: &str, figures: &mut Figures) {
    let arrivals = data::at_load(arrivals, card, 4.0 * f64::from(percent) / 100.0);
    let governed = Clocks::Governed(Some(card.true_profile()));
    let arrangements = [
        ("stock", false, &Clocks::Stock),
        ("gpu_scaling", true, &Clocks::StockOrParked),
        ("clock_scaling", false, &governed),
        ("both", true, &governed),
    ];
    println!("\nfour GPUs at {percent:>2}%     kJ  on time");
    let [_, gpus, clocks, both] = arrangements.map(|(name, scales_gpus, policy)| {
        let score = Replay { gpus: 4, scales_gpus, ..reference(card, &arrivals) }.run(policy);
        println!("{name:<15} {:>7.2} {:>8.4}", score.joules / 1e3, score.on_time);
        figures.set(format!("{key}_{name}_kj"), score.joules / 1e3);
        figures.set(format!("{key}_{name}_on_time"), score.on_time);
        score.joules
    });
    figures.set(format!("{key}_vs_either_alone"), both / gpus.min(clocks));
}

fn wide_set(cards: &[Card], arrivals: &[f64], figures: &mut Figures) {
    println!("\nload    cases  median saved  least saved  least on time (stock there)");
    for (name, load) in [("16", 0.16), ("32", 0.32), ("48", 0.48), ("bursts", 0.1)] {
        let mut cases = Vec::new();
        for card in cards {
            let even = data::at_load(arrivals, card, load);
            let arrivals = if name == "bursts" { data::with_bursts(&even) } else { even };
            let stock = Replay::new(card, &arrivals).run(&Clocks::Stock);
            for switch_seconds in [0.01, 0.2] {
                let replay = Replay { switch_seconds, ..Replay::new(card, &arrivals) };
                let ours = replay.run(&Clocks::Governed(Some(card.true_profile())));
                cases.push((ours.saving_pct(&stock), ours.on_time, stock.on_time, &card.workload, switch_seconds));
            }
        }
        let savings: Vec<_> = cases.iter().map(|case| case.0).collect();
        let median = percentile(savings.clone(), 0.5);
        let least = percentile(savings, 0.0);
        let Some((_, on_time, stock, workload, switch)) = cases.iter().min_by(|a, b| a.1.total_cmp(&b.1)) else {
            return;
        };
        let count = cases.len();
        println!(
            "{name:<7} {count:>5} {median:>12.1}% {least:>11.1}% {on_time:>14.4} ({stock:.4}) {workload}, {switch} s switch"
        );
        figures.set(format!("wide_saving_{name}"), median);
        figures.keep(f64::min, "on_time_wide", *on_time);
    }
}
