//! Every arrangement in random order, again and again, each set against its round's window of training alone.

use std::{
    collections::BTreeMap,
    fs,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use gleaner_bench::{Figures, interval, mean, percentile};
use serde_json::json;

use crate::{
    Setup,
    gleaner::BUDGET,
    node::{
        Arrangement::{self, *},
        LATENCY_TARGET, LEAD_IN, Node, Window, texts,
    },
    sibling,
    trainers::{CYCLE, Trainer},
};

const ARRANGEMENTS: [Arrangement; 6] = [Alone, Control, Equal, BestEffort, Fixed, Gleaner];
/// The share of one core's capacity at which requests arrive. The agent sizes replicas for the same.
const ONLINE_LOAD: f64 = 0.7;

type Windows = BTreeMap<Arrangement, Vec<Window>>;
/// When it was due, when it was answered, and the status.
type Request = (f64, f64, u16);

pub fn offline(setup: &Setup, trainer: Trainer, figures: &mut Figures) -> Result<()> {
    let mut node = Node::create(setup, false)?;
    node.start_offline()?;
    node.start_trainer(trainer)?;
    settle(&mut node, Duration::ZERO)?;
    let length = if trainer == Trainer::Phased { CYCLE } else { CYCLE / 2 };
    let windows = run(&mut node, &order(setup), length)?;

    let name = trainer.name();
    let idle_cpus = node.topology.cpus().len() as f64 - mean(windows[&Alone].iter().map(|it| it.trainer_cpus));
    let lent = |arrangement| mean(windows[&arrangement].iter().map(|it| it.inference_cpus)) / idle_cpus;
    tabulate(&name, &windows, "idle_lent", lent, figures);
    figures.set(format!("{name}_idle_cpus"), idle_cpus);
    let share = |arrangement, of: fn(&Window) -> f64| mean(windows[&arrangement].iter().map(of)) / idle_cpus;
    let engine = share(Gleaner, |it| it.own_cpus);
    let trainer_more = share(Gleaner, |it| it.trainer_cpus) - share(Alone, |it| it.trainer_cpus);
    println!("of the idle time, the engine took {engine:.3}, and the trainer {trainer_more:.3} more than alone");
    figures.set(format!("{name}_engine_share"), engine);
    match trainer {
        Trainer::Loader | Trainer::Phased => figures.keep(f64::min, "idle_lent", lent(Gleaner)),
        Trainer::LaunchBound => figures.set("idle_lent_launch_bound", lent(Gleaner)),
        Trainer::CacheBound => {}
    }

    let (slowdown, margin) = slowdown(&windows, Gleaner);
    figures.keep(f64::max, "slowdown_pct", slowdown * 100.0);
    figures.keep(f64::max, "slowdown_upper_pct", (slowdown + margin) * 100.0);
    figures.set(format!("{name}_guard_level"), (node.gleaner.regime().level_in_force() as u8).into());
    println!("{}", describe_guard(&node));
    if let Some(guard) = node.gleaner.estimate() {
        figures.set(format!("{name}_guard_slowdown_pct"), guard.slowdown * 100.0);
        figures.set(format!("{name}_guard_margin_pct"), guard.margin * 100.0);
        figures.keep(f64::min, "guard_overlaps", ((guard.slowdown - slowdown).abs() <= guard.margin + margin).into());
    }
    Ok(())
}

/// An online service and offline work together, beside the phased trainer.
pub fn online(setup: &Setup, figures: &mut Figures) -> Result<()> {
    let mut node = Node::create(setup, true)?;
    node.start_offline()?;
    let body = |text| json!({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": [text]}]});
    fs::write(node.path("bodies"), texts().into_iter().map(|text| format!("{}\n", body(text))).collect::<String>())?;
    let url = format!("http://{}/v2/models/m/infer", node.start_online()?);
    let load = |node: &Node, seconds: f64, mode: &str| {
        let mut command = Command::new(sibling("load")?);
        command.arg(&url).arg(node.path("bodies")).args([&format!("--seconds={seconds}"), mode]);
        anyhow::Ok(command.stdout(Stdio::piped()).spawn()?)
    };
    let saturated = requests(load(&node, 4.0, "--clients=2")?)?;
    let rate = ONLINE_LOAD * saturated.iter().filter(|(.., status)| *status == 200).count() as f64 / 4.0;
    node.start_trainer(Trainer::Phased)?;
    // For enough jumps to have a 99th percentile.
    settle(&mut node, CYCLE * setup.options.pairs)?;

    let order: Vec<_> = order(setup).into_iter().filter(|arrangement| *arrangement != Control).collect();
    fs::write(node.path("schedule"), arrivals(&order, rate, setup.options.seed))?;
    let seconds = (LEAD_IN + CYCLE).as_secs_f64() * order.len() as f64;
    let generator = load(&node, seconds, &format!("--schedule={}", node.path("schedule").display()))?;
    let windows = run(&mut node, &order, CYCLE)?;
    let sent = requests(generator)?;

    let on_time = |arrangement| {
        let is_within =
            |due: f64| windows[&arrangement].iter().any(|it| (0.0..CYCLE.as_secs_f64()).contains(&(due - it.start)));
        let own = sent.iter().filter(|(due, ..)| is_within(*due) && arrangement != Alone);
        mean(own.map(|(due, done, status)| (*status == 200 && done - due <= LATENCY_TARGET.as_secs_f64()).into()))
    };
    tabulate("online", &windows, "on_time", on_time, figures);
    println!("{}", describe_guard(&node));
    let rivals = [Equal, BestEffort, Fixed].into_iter().filter(|rival| slowdown(&windows, *rival).0 <= BUDGET);
    figures.set("online_requests_per_second", rate);
    figures.set("on_time_vs_fixed", on_time(Gleaner) / on_time(Fixed));
    if let Some(best) = rivals.map(on_time).reduce(f64::max) {
        figures.set("on_time_vs_best_within_budget", on_time(Gleaner) / best);
    }

    let reclaims = &node.gleaner.reclaim_seconds;
    ensure!(!reclaims.is_empty(), "no online core was ever lent");
    figures.set("reclaims", reclaims.len() as f64);
    figures.set("reclaim_median_ms", percentile(reclaims.clone(), 0.5) * 1e3);
    figures.set("reclaim_ms", percentile(reclaims.clone(), 0.99) * 1e3);
    Ok(())
}

fn settle(node: &mut Node, at_least: Duration) -> Result<()> {
    let time = node.settle(at_least)?;
    println!("peak demand {:.2} CPUs; after {} s, {}", node.peak_cpus, time.as_secs(), describe_guard(node));
    Ok(())
}

fn describe_guard(node: &Node) -> String {
    let regime = node.gleaner.regime();
    let estimate = node.gleaner.estimate().map_or("no estimate".into(), |it| {
        format!("{:.2}% ± {:.2} from {} trials", it.slowdown * 100.0, it.margin * 100.0, it.trials)
    });
    format!("the guard is {:?} {:?}, with {estimate}", regime.phase, regime.level_in_force())
}

fn order(setup: &Setup) -> Vec<Arrangement> {
    let mut random = Rng::with_seed(setup.options.seed);
    let round = |_| {
        let mut round = ARRANGEMENTS;
        random.shuffle(&mut round);
        round
    };
    (0..setup.options.pairs).flat_map(round).collect()
}

/// To a fixed timetable, which the load generator shares.
fn run(node: &mut Node, order: &[Arrangement], length: Duration) -> Result<Windows> {
    let (start, mut windows) = (Instant::now(), Windows::new());
    for (number, &arrangement) in (0..).zip(order) {
        let window = node.window(arrangement, start + (LEAD_IN + length) * number + LEAD_IN, length)?;
        windows.entry(arrangement).or_default().push(window);
    }
    Ok(windows)
}

/// Poisson arrivals in each window that lends, ending in time to be answered within it.
fn arrivals(order: &[Arrangement], rate: f64, seed: u64) -> String {
    let (mut random, mut time) = (Rng::with_seed(seed), 0.0);
    let (period, margin) = ((LEAD_IN + CYCLE).as_secs_f64(), LATENCY_TARGET.as_secs_f64());
    let times = std::iter::from_fn(|| {
        time -= (1.0 - random.f64()).ln() / rate;
        Some((time, *order.get((time / period) as usize)?))
    });
    let sent = times.filter(|(time, arrangement)| *arrangement != Alone && time % period < period - margin);
    sent.map(|(time, _)| format!("{time}\n")).collect()
}

fn requests(generator: Child) -> Result<Vec<Request>> {
    let outcomes: Vec<(usize, f64, f64, u16)> = serde_json::from_slice(&generator.wait_with_output()?.stdout)?;
    Ok(outcomes.into_iter().map(|(_, due, done, status)| (due, done, status)).collect())
}

/// The share by which steps are longer than alone, and its margin.
fn slowdown(windows: &Windows, arrangement: Arrangement) -> (f64, f64) {
    let alone = mean(windows[&Alone].iter().map(|it| it.step_seconds));
    let pairs = windows[&arrangement].iter().zip(&windows[&Alone]);
    interval(&pairs.map(|(ours, theirs)| (ours.step_seconds - theirs.step_seconds) / alone).collect::<Vec<_>>())
}

fn tabulate(name: &str, windows: &Windows, gain: &str, gain_of: impl Fn(Arrangement) -> f64, figures: &mut Figures) {
    println!("{:<12} {:>16} {gain:>10}", "", "slowdown, %");
    for &arrangement in windows.keys().filter(|arrangement| **arrangement != Alone) {
        let (label, (slowdown, margin)) = (format!("{arrangement:?}"), slowdown(windows, arrangement));
        println!("{label:<12} {:>8.2} ± {:>5.2} {:>10.3}", slowdown * 100.0, margin * 100.0, gain_of(arrangement));
        let key = format!("{name}_{}", label.to_lowercase());
        figures.set(format!("{key}_slowdown_pct"), slowdown * 100.0);
        figures.set(format!("{key}_margin_pct"), margin * 100.0);
        figures.set(format!("{key}_{gain}"), gain_of(arrangement));
    }
}
