//! The measurements of one GPU.

use gleaner_bench::{Figures, mean};
use gleaner_policy::clocks::profile::Target;

use crate::{card::Card, in_parallel, replay::Replay, targets, traces::Trace};

/// Each pair is a target for first tokens and one for gaps, in milliseconds. The last lies between vLLM's buckets.
const FOR_CHAT: [(u64, u64); 4] = [(1000, 100), (2500, 100), (2500, 150), (1500, 90)];
const FOR_CODE: [(u64, u64); 4] = [(2500, 100), (5000, 100), (5000, 150), (3000, 90)];
const HOUR: f64 = 3600.0;

pub struct Bench<'a> {
    pub card: &'a Card,
    pub budget: u32,
}

/// One GPU takes one request in `one_in` of a trace.
struct Case<'a> {
    name: &'a str,
    trace: &'a Trace,
    one_in: usize,
    millis: [(u64, u64); 4],
}

fn cases(traces: &[(String, Trace)]) -> Vec<Case<'_>> {
    let mut cases = Vec::new();
    for (name, trace) in traces {
        // Code completion has long prompts that come in bursts, so a GPU takes less of it, and less promptly.
        let (thinnings, millis) =
            if name.contains("code") { (&[16][..], FOR_CODE) } else { (&[16, 8, 4][..], FOR_CHAT) };
        cases.extend(thinnings.iter().map(|&one_in| Case { name, trace, one_in, millis }));
    }
    cases
}

impl Bench<'_> {
    fn replay<'a>(&'a self, trace: &'a Trace, targets: &'a [Target]) -> Replay<'a> {
        Replay { card: self.card, trace, targets, budget: self.budget }
    }

    pub fn gaps(&self, traces: &[(String, Trace)], figures: &mut Figures) {
        let cases = cases(traces);
        let runs: Vec<_> = cases.iter().flat_map(|case| (0..4).map(move |pair| (case, pair))).collect();
        let scores = in_parallel(&runs, |(case, pair)| {
            let (trace, targets) = (case.trace.thinned(case.one_in, 0), targets(case.millis[*pair]));
            let replay = self.replay(&trace, &targets);
            let stock = Some(replay.stock()).filter(|stock| stock.keeps_targets())?;
            Some((stock, replay.best_fixed()?, replay.governed()))
        });
        println!("\ntrace, one in     targets, ms  stock kJ   best fixed   Gleaner   late first, gaps  switches/s");
        let (mut on_bounds, mut between) = (Vec::new(), Vec::new());
        for ((Case { name, one_in, millis, .. }, pair), scores) in runs.iter().zip(&scores) {
            let (first_token, gap) = millis[*pair];
            print!("{name:<13} {one_in:>2} {first_token:>7} {gap:>4} ");
            let Some((stock, (mhz, fixed), ours)) = scores else {
                println!("skipped, since the stock clock misses a target");
                continue;
            };
            let [fixed_saving, saving] = [fixed, ours].map(|score| score.saving_pct(stock));
            let late: Vec<_> = ours.late_shares().map(|share| format!("{:>8.2}%", 100.0 * share)).collect();
            let (kj, switches) = (stock.joules / 1e3, ours.switches_per_second);
            println!("{kj:>9.0} {mhz:>6} {fixed_saving:>4.1}% {saving:>8.1}% {} {switches:>11.2}", late.concat());
            let key = format!("{name}_{one_in}_{first_token}_{gap}");
            figures.set(format!("stock_kj_{name}_{one_in}"), kj);
            figures.set(format!("best_fixed_{key}"), fixed_saving);
            figures.set(format!("saving_{key}"), saving);
            figures.keep(f64::max, "switches_per_s", switches);
            if *pair == 3 { &mut between } else { &mut on_bounds }.push(fixed_saving - saving);
        }
        figures.set("skipped_cases", scores.iter().filter(|scores| scores.is_none()).count() as f64);
        figures.set("gap_worst", on_bounds.iter().copied().fold(f64::NAN, f64::max));
        figures.set("gap_mean", mean(on_bounds));
        figures.set("gap_between_buckets", mean(between));
    }

    /// The load swings tenfold over a day, up to what one GPU can take with a fifth to spare.
    pub fn day(&self, trace: &Trace, figures: &mut Figures) {
        let targets = targets(FOR_CHAT[1]);
        let peak = 0.8 * self.true_capacity(trace, &targets);
        let swing = |time: f64| 0.55 - 0.45 * (time / (24.0 * HOUR) * std::f64::consts::TAU).cos();
        let day = trace.poisson(1, 24.0 * HOUR, |time| peak * swing(time));
        let replay = self.replay(&day, &targets);
        let Some((mhz, fixed)) = (peak > 0.0).then(|| replay.best_fixed()).flatten() else { return };
        let (stock, ours) = (replay.stock(), replay.governed());
        let [fixed_saving, saving] = [&fixed, &ours].map(|score| score.saving_pct(&stock));
        println!(
            "\nOver a day that peaks at {peak:.2} requests a second, the best fixed clock ({mhz} MHz) saves \
             {fixed_saving:.1}%, and Gleaner {saving:.1}% with {:.4} on time.",
            ours.on_time()
        );
        figures.set("day_best_fixed", fixed_saving);
        figures.set("day_saving", saving);
        figures.set("day_on_time", ours.on_time());
        // A saving that misses a target counts for nothing.
        figures.set("day_vs_best_fixed", if ours.keeps_targets() { saving } else { 0.0 } - fixed_saving);
    }

    pub fn misses(&self, traces: &[(String, Trace)], figures: &mut Figures) {
        println!("\ntrace, one in    targets, ms    runs  stock misses  only Gleaner misses  most late  mean saving");
        let (mut all, mut missed, mut skipped) = (0, 0, 0);
        for Case { name, trace, one_in, millis } in cases(traces) {
            let pairs = millis.map(targets);
            let mut sets: Vec<&[Target]> = pairs.iter().map(|pair| &pair[..]).collect();
            for alone in pairs.iter().flat_map(|pair| pair.chunks(1)) {
                sets.extend(Some(alone).filter(|alone| !sets.contains(alone)));
            }
            for targets in sets {
                let scores = in_parallel(&Vec::from_iter(0..one_in), |first| {
                    let trace = trace.thinned(one_in, *first);
                    let replay = self.replay(&trace, targets);
                    Some(replay.stock()).filter(|stock| stock.keeps_targets()).map(|stock| (stock, replay.governed()))
                });
                let kept: Vec<_> = scores.into_iter().flatten().collect();
                let misses = kept.iter().filter(|(_, ours)| !ours.keeps_targets()).count();
                let most_late = 100.0 * kept.iter().map(|(_, ours)| 1.0 - ours.on_time()).fold(0.0, f64::max);
                let saving = mean(kept.iter().map(|(stock, ours)| ours.saving_pct(stock)));
                let millis: Vec<_> = targets.iter().map(|it| it.latency.as_millis().to_string()).collect();
                let (millis, by_stock) = (millis.join(" and "), one_in - kept.len());
                println!(
                    "{name:<13} {one_in:>2} {millis:<14} {one_in:>4} {by_stock:>13} {misses:>20} {most_late:>9.2}% {saving:>11.1}%"
                );
                (all, missed, skipped) = (all + kept.len(), missed + misses, skipped + by_stock);
            }
        }
        figures.set("judged_runs", all as f64);
        figures.set("skipped_runs", skipped as f64);
        figures.set("missed_share", missed as f64 / all as f64);
    }

    /// Returns the highest Poisson rate at which the stock clock keeps the targets for 50,000 requests.
    pub fn true_capacity(&self, trace: &Trace, targets: &[Target]) -> f64 {
        let keeps = |rate: f64| self.replay(&trace.poisson(2, 5e4 / rate, |_| rate), targets).stock().keeps_targets();
        let mut too_high = 1.0;
        while too_high < 1e3 && keeps(too_high) {
            too_high *= 2.0;
        }
        let mut highest = 0.0;
        for _ in 0..7 {
            let rate = (highest + too_high) / 2.0;
            *if keeps(rate) { &mut highest } else { &mut too_high } = rate;
        }
        highest
    }

    /// Each run offers a share of the true capacity for an hour, and then a tenth of it for another.
    pub fn capacity(&self, trace: &Trace, figures: &mut Figures) {
        const OFFERED: [f64; 6] = [0.1, 0.25, 0.5, 0.75, 1.0, 1.25];
        println!(
            "\ntargets, ms  true capacity   learned over true, after an hour and after a quiet one, by the share offered"
        );
        println!("{:26}{}", "", OFFERED.map(|share| format!("{share:>12}")).concat());
        let rows = in_parallel(&FOR_CHAT, |millis| {
            let targets = targets(*millis);
            let truth = Some(self.true_capacity(trace, &targets)).filter(|truth| *truth > 0.0)?;
            let learned = OFFERED.map(|share| {
                let load = trace.poisson(3, 2.0 * HOUR, |time| truth * if time < HOUR { share } else { 0.1 });
                let mut ratios = [0.0; 2];
                self.replay(&load, &targets).governed_and(|now, profile| {
                    ratios[usize::from(now > HOUR)] = profile.highest_rate(&targets).unwrap_or(0.0) / truth;
                });
                ratios
            });
            Some((truth, learned))
        });
        for ((first_token, gap), (truth, learned)) in FOR_CHAT.iter().zip(rows).filter_map(|(a, b)| Some((a, b?))) {
            let cells = learned.map(|[busy, quiet]| format!("{busy:>7.2}{quiet:>5.2}"));
            println!("{first_token:>6} {gap:>4} {truth:>14.2}{}", cells.concat());
            figures.set(format!("true_capacity_{first_token}_{gap}"), truth);
            for (share, ratio) in OFFERED.iter().zip(learned).flat_map(|(share, both)| both.map(|it| (*share, it))) {
                figures.keep(f64::max, "capacity_high", ratio);
                if share >= 0.5 {
                    figures.keep(f64::min, "capacity_low", ratio);
                }
            }
        }
    }
}
