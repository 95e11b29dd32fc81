//! Every arrangement in random order, again and again, each set against its round's slot of training alone.

use std::{
    collections::BTreeMap,
    fs,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gleaner_bench::{Figures, interval, mean, percentile};
use serde_json::json;

use crate::{
    Setup,
    gleaner::{BUDGET, Source},
    node::{
        Arrangement::{self, *},
        LATENCY_TARGET, Node, Slot, texts,
    },
    sibling,
    trainers::{CYCLE, Trainer},
};

/// Requests arrive at this share of one core's capacity. The agent sizes replicas for the same share.
const ONLINE_LOAD: f64 = 0.7;

/// The machine's speed drifts, so slots are as short as they can be. Each follows a lead-in that is not measured,
/// in which queues and thread pools adjust.
#[derive(Clone, Copy)]
struct Timetable {
    lead_in: Duration,
    slot: Duration,
}

const OFFLINE: Timetable = Timetable { lead_in: Duration::from_millis(60), slot: Duration::from_millis(256) };
const ONLINE: Timetable = Timetable { lead_in: Duration::from_millis(120), slot: CYCLE };

/// The results hold each arrangement's slots, with the trainer's steps a second in each.
struct Results(BTreeMap<Arrangement, Vec<(Slot, f64)>>);

struct Request {
    due: f64,
    is_answered: bool,
    is_on_time: bool,
}

pub fn offline(setup: &Setup, trainer: Trainer, figures: &mut Figures) -> Result<()> {
    let mut node = Node::create(setup, false)?;
    node.start_offline()?;
    node.start_trainer(trainer)?;
    let learning = learn(setup, &mut node)?;
    let results = run(&mut node, &order(setup, &[Alone, Static, BestEffort, Gleaner], setup.options.pairs), OFFLINE)?;

    let name = trainer.name();
    let idle_cpus = node.topology.cpus().len() as f64 - results.mean(Alone, |slot| slot.trainer_cpus);
    let lent = |arrangement| results.mean(arrangement, |slot| slot.inference_cpus) / idle_cpus;
    results.tabulate(&name, "idle_lent", lent, figures);
    // The rival is a BestEffort pod that is run for just the share of the time that would spend the budget.
    let time_lost = |slowdown: f64| slowdown / (1.0 + slowdown);
    let rival = lent(BestEffort) * time_lost(BUDGET) / time_lost(results.slowdown(BestEffort).0.max(BUDGET));
    println!("lent {:.2} times what BestEffort could within the budget", lent(Gleaner) / rival);
    println!("lent {:.3} while it learned", learning.inference_cpus / idle_cpus);
    figures.set(format!("{name}_lent_vs_best_effort"), lent(Gleaner) / rival);
    figures.set(format!("{name}_idle_lent_while_learning"), learning.inference_cpus / idle_cpus);
    figures.keep(f64::min, "lent_vs_best_effort", lent(Gleaner) / rival);
    note_guard(&name, &node, figures);
    Ok(())
}

/// Measures an online service and offline work together, beside the phased trainer.
pub fn online(setup: &Setup, figures: &mut Figures) -> Result<()> {
    let (mut node, service) = OnlineService::start(setup)?;
    let learning = service.send(&node, poisson(service.rate, setup.options.seed), setup.options.learn_for)?;
    learn(setup, &mut node)?;
    requests(learning)?;

    let order = order(setup, &[Alone, Quota, BestEffort, Gleaner], setup.options.pairs * 2 / 5);
    let period = ONLINE.lead_in + ONLINE.slot;
    // Requests end in time to be answered within their slot.
    let is_sent = |time: &f64| {
        let number = (time / period.as_secs_f64()) as usize;
        let within = time % period.as_secs_f64();
        order.get(number) != Some(&Alone) && within < (period - LATENCY_TARGET).as_secs_f64()
    };
    let arrivals = poisson(service.rate, setup.options.seed + 1).filter(is_sent);
    let generator = service.send(&node, arrivals, period * order.len() as u32)?;
    let results = run(&mut node, &order, ONLINE)?;
    let sent = requests(generator)?;

    let on_time = |arrangement| {
        let is_within = |due| results.0[&arrangement].iter().any(|(slot, _)| (slot.start..slot.end).contains(due));
        mean(sent.iter().filter(|request| is_within(&request.due)).map(|request| request.is_on_time.into()))
    };
    results.tabulate("online", "on_time", on_time, figures);
    figures.set("online_requests_per_second", service.rate);
    figures.set("on_time_vs_best_effort", on_time(Gleaner) / on_time(BestEffort));
    figures.set("on_time_vs_quota", on_time(Gleaner) / on_time(Quota));
    note_guard("online", &node, figures);
    Ok(())
}

/// Measures how long reclaiming a core takes. A busy replica holds the second core, until a sleeping thread of the
/// trainer wakes and needs it. The guard has no signal here, so the replica is then frozen.
pub fn reclaim(setup: &Setup, figures: &mut Figures) -> Result<()> {
    let (mut node, service) = OnlineService::start(setup)?;
    node.gleaner.source = Source::Nothing;
    let length = CYCLE * setup.options.pairs;
    let generator = service.load(&node, length, "--clients=2")?;
    node.slot(Gleaner, Instant::now(), length)?;
    let reclaims = node.gleaner.reclaim_seconds.clone();
    drop(node);
    requests(generator)?;
    ensure!(!reclaims.is_empty(), "no online core was ever lent");
    let [median, high] = [0.5, 0.99].map(|share| percentile(reclaims.clone(), share) * 1e3);
    println!("{} reclaims took {median:.0} ms at the median, and {high:.0} ms at p99", reclaims.len());
    figures.set("reclaims", reclaims.len() as f64);
    figures.set("reclaim_median_ms", median);
    figures.set("reclaim_ms", high);
    Ok(())
}

struct OnlineService {
    url: String,
    /// The rate is in requests a second.
    rate: f64,
}

impl OnlineService {
    /// Starts the service, and also the offline worker and the phased trainer.
    fn start(setup: &Setup) -> Result<(Node<'_>, Self)> {
        let mut node = Node::create(setup, true)?;
        let body = |text| json!({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": [text]}]});
        fs::write(
            node.path("bodies"),
            texts().into_iter().map(|text| format!("{}\n", body(text))).collect::<String>(),
        )?;
        let mut service = Self { url: format!("http://{}/v2/models/m/infer", node.start_online()?), rate: 0.0 };
        let saturated = requests(service.load(&node, Duration::from_secs(4), "--clients=2")?)?;
        service.rate = ONLINE_LOAD * saturated.iter().filter(|request| request.is_answered).count() as f64 / 4.0;
        node.start_offline()?;
        node.start_trainer(Trainer::Phased)?;
        Ok((node, service))
    }

    fn send(&self, node: &Node, times: impl Iterator<Item = f64>, length: Duration) -> Result<Child> {
        let lines = times.take_while(|time| *time < length.as_secs_f64()).map(|time| format!("{time}\n"));
        fs::write(node.path("schedule"), lines.collect::<String>())?;
        self.load(node, length, &format!("--schedule={}", node.path("schedule").display()))
    }

    fn load(&self, node: &Node, length: Duration, mode: &str) -> Result<Child> {
        let mut command = Command::new(sibling("load")?);
        command.arg(&self.url).arg(node.path("bodies")).args([&format!("--seconds={}", length.as_secs_f64()), mode]);
        Ok(command.stdout(Stdio::piped()).spawn()?)
    }
}

/// Lets the guard learn from nothing, with no other arrangement taking turns on the node.
fn learn(setup: &Setup, node: &mut Node) -> Result<Slot> {
    let length = CYCLE * setup.options.learn_for.div_duration_f64(CYCLE).ceil() as u32;
    let slot = node.slot(Gleaner, Instant::now() + Duration::from_secs(1), length)?;
    println!("the trainer peaks at {:.2} CPUs; after learning, {}", node.peak_cpus, node.gleaner.describe());
    Ok(slot)
}

fn note_guard(name: &str, node: &Node, figures: &mut Figures) {
    println!("at the end, {}", node.gleaner.describe());
    figures.set(format!("{name}_guard_duty"), node.gleaner.regime().dose.duty);
    if let Some(estimate) = node.gleaner.estimate() {
        figures.set(format!("{name}_guard_slowdown_pct"), estimate.mean * 100.0);
        figures.set(format!("{name}_guard_margin_pct"), estimate.margin() * 100.0);
    }
}

fn order(setup: &Setup, arrangements: &[Arrangement], rounds: u32) -> Vec<Arrangement> {
    let mut random = Rng::with_seed(setup.options.seed);
    let round = |_| {
        let mut round = arrangements.to_vec();
        random.shuffle(&mut round);
        round
    };
    (0..rounds).flat_map(round).collect()
}

/// Runs the arrangements in order on a fixed timetable, which the load generator shares.
fn run(node: &mut Node, order: &[Arrangement], timetable: Timetable) -> Result<Results> {
    let start = Instant::now();
    let Timetable { lead_in, slot } = timetable;
    let slots = (0..).zip(order).map(|(number, it)| node.slot(*it, start + (lead_in + slot) * number + lead_in, slot));
    let slots = slots.collect::<Result<Vec<_>>>()?;
    std::thread::sleep(slot);
    node.log.catch_up()?;
    let mut results = BTreeMap::<_, Vec<_>>::new();
    for (arrangement, slot) in order.iter().zip(slots) {
        let (first, last) =
            node.log.done_at(slot.start).zip(node.log.done_at(slot.end)).context("the trainer stalled")?;
        let rate = (last - first) / (slot.end - slot.start);
        results.entry(*arrangement).or_default().push((slot, rate));
    }
    Ok(Results(results))
}

/// Returns the times of Poisson arrivals at this rate, in seconds.
fn poisson(rate: f64, seed: u64) -> impl Iterator<Item = f64> {
    let mut random = Rng::with_seed(seed);
    std::iter::successors(Some(0.0), move |time| Some(time - (1.0 - random.f64()).ln() / rate))
}

fn requests(generator: Child) -> Result<Vec<Request>> {
    let outcomes: Vec<(usize, f64, f64, u16)> = serde_json::from_slice(&generator.wait_with_output()?.stdout)?;
    let request = |(_, due, done, status): (usize, f64, f64, u16)| Request {
        due,
        is_answered: status == 200,
        is_on_time: status == 200 && done - due <= LATENCY_TARGET.as_secs_f64(),
    };
    Ok(outcomes.into_iter().map(request).collect())
}

impl Results {
    fn mean(&self, arrangement: Arrangement, of: impl Fn(&Slot) -> f64) -> f64 {
        mean(self.0[&arrangement].iter().map(|(slot, _)| of(slot)))
    }

    /// Returns the share by which steps are longer than when training runs alone, and its margin.
    fn slowdown(&self, arrangement: Arrangement) -> (f64, f64) {
        let rates = |arrangement| self.0[&arrangement].iter().map(|(_, rate)| *rate);
        let own = mean(rates(arrangement));
        interval(
            &rates(Alone).zip(rates(arrangement)).map(|(alone, beside)| (alone - beside) / own).collect::<Vec<_>>(),
        )
    }

    fn tabulate(&self, name: &str, gain: &str, gain_of: impl Fn(Arrangement) -> f64, figures: &mut Figures) {
        println!("{:<12} {:>16} {gain:>10}", "", "slowdown, %");
        for &arrangement in self.0.keys().filter(|arrangement| **arrangement != Alone) {
            let label = format!("{arrangement:?}");
            let (slowdown, margin) = self.slowdown(arrangement);
            println!("{label:<12} {:>8.2} ± {:>5.2} {:>10.3}", slowdown * 100.0, margin * 100.0, gain_of(arrangement));
            let key = format!("{name}_{}", label.to_lowercase());
            figures.set(format!("{key}_slowdown_pct"), slowdown * 100.0);
            figures.set(format!("{key}_margin_pct"), margin * 100.0);
            figures.set(format!("{key}_{gain}"), gain_of(arrangement));
        }
        let (slowdown, margin) = self.slowdown(Gleaner);
        for (key, side) in [("slowdown_lower_pct", -1.0), ("slowdown_pct", 0.0), ("slowdown_upper_pct", 1.0)] {
            figures.keep(f64::max, key, (slowdown + side * margin) * 100.0);
        }
    }
}
