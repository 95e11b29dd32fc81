//! A trace on several replicas: the router's choice, each replica's governor, and the operator's standbys.

use std::time::Duration;

use gleaner_bench::Figures;
use gleaner_policy::{
    clocks::{
        Clock, Governor, Reports,
        profile::{Profile, Target},
    },
    fleet::{
        balance::{self, Outcome, Targets, Ticket},
        lateness::{Lateness, Sample, Timed},
        scaling::{ActiveReplicas, Rate},
    },
};

use crate::{
    engine::{Engine, Event},
    replay::{self, Replay, Score},
};

const REPLICAS: usize = 8;
/// English has about this many bytes to a token.
const BYTES_PER_TOKEN: usize = 4;

struct Replica<'a> {
    engine: Engine<'a>,
    seen: balance::Replica,
    governor: Governor,
    reports: Reports,
}

/// This is what the operator keeps of the service.
#[derive(Default)]
struct Operator {
    profile: Option<Profile>,
    standbys: ActiveReplicas,
    lateness: Lateness,
    totals: Vec<(f64, f64)>,
    active: usize,
}

impl Operator {
    /// Plans from the last second's figures.
    fn plan(&mut self, now: Duration, targets: &[Target], score: &Score, rate: f64, in_flight: u32) {
        let totals: Vec<_> = score.totals().collect();
        let before = std::mem::replace(&mut self.totals, totals.clone());
        let timed = before.into_iter().enumerate().map(|(index, (timed, late))| Timed {
            per_second: totals[index].0 - timed,
            late_per_second: totals[index].1 - late,
            target: targets[index],
        });
        let timed = timed.collect();
        self.lateness
            .observe(now, &Sample { rate, in_flight: in_flight.into(), replicas: self.active, targets: timed });
        let planned =
            self.profile.as_ref().map(|profile| self.standbys.count(now, &[profile; REPLICAS], targets, rate));
        self.active = planned.unwrap_or(REPLICAS).max(self.lateness.fewest_replicas()).min(REPLICAS);
    }
}

pub fn measure(replay: Replay, figures: &mut Figures) {
    let stock = in_turn(replay, REPLICAS, replay.card.top());
    let arrangements =
        (1..=REPLICAS).flat_map(|active| replay.card.clocks().rev().step_by(2).map(move |mhz| (active, mhz)));
    // More than one replica beyond the fewest that keep the targets only adds power.
    let fewest = (1..=REPLICAS).find(|active| in_turn(replay, *active, replay.card.top()).keeps_targets());
    let Some(fewest) = fewest else {
        return println!("\nThe fleet is skipped, since it misses a target at the stock clock.");
    };
    let tried: Vec<_> = arrangements.filter(|(active, _)| (fewest..=fewest + 1).contains(active)).collect();
    let scores = tried.iter().zip(crate::in_parallel(&tried, |(active, mhz)| in_turn(replay, *active, *mhz)));
    let best = scores.filter(|(_, score)| score.keeps_targets()).min_by(|a, b| a.1.joules.total_cmp(&b.1.joules));
    let (ours, mean_active) = governed(replay);

    println!("\neight replicas                            watts  saved  on time");
    let row = |name: &str, score: &Score| {
        let watts = score.joules / replay.trace.end;
        println!("{name:<40} {watts:>6.0} {:>5.1}% {:>8.4}", score.saving_pct(&stock), score.on_time());
    };
    row("all in turn, at the stock clock", &stock);
    if let Some(((active, mhz), fixed)) = &best {
        row(&format!("best fixed: {active} in turn at {mhz} MHz"), fixed);
        figures.set("fleet_best_fixed", fixed.saving_pct(&stock));
    }
    row(&format!("Gleaner, with {mean_active:.1} active on average"), &ours);
    figures.set("fleet_stock_watts", stock.joules / replay.trace.end);
    figures.set("fleet_saving", ours.saving_pct(&stock));
    figures.set("fleet_on_time", ours.on_time());
}

/// Gives the requests to so many replicas in turn, at a fixed clock. The rest are parked at the lowest.
fn in_turn(replay: Replay, active: usize, mhz: u32) -> Score {
    let mut score = Score::new(replay.targets);
    for first in 0..active {
        score.add(&Replay { trace: &replay.trace.thinned(active, first), ..replay }.fixed(mhz));
    }
    score.joules += (REPLICAS - active) as f64 * replay.card.at(0).idle_watts * replay.trace.end;
    score
}

/// Returns the score with no profile, and the mean number of active replicas.
fn governed(Replay { card, trace, targets, budget }: Replay) -> (Score, f64) {
    let time = Duration::from_secs_f64;
    let replica = |index: usize| Replica {
        engine: Engine::new(card, budget, card.top()),
        seen: balance::Replica::named(&index.to_string()),
        governor: replay::governor(card, targets),
        reports: Reports::default(),
    };
    let mut replicas: Vec<_> = (0..REPLICAS).map(replica).collect();
    let mut operator = Operator { active: REPLICAS, ..Operator::default() };
    let mut tickets: Vec<Ticket> = Vec::new();
    let mut score = Score::new(targets);
    let mut rate = Rate::default();
    let (routers_targets, period) = (Targets::of(targets), replay::period(targets));
    let mut arrivals = trace.requests.iter().peekable();
    let (mut next_reading, mut plans, mut active_seconds) = (0.0, 0.0, 0);

    while next_reading < trace.end || replicas.iter().any(|it| !it.engine.is_idle()) {
        let arrival = arrivals.next_if(|request| request.at < next_reading);
        let now = arrival.map_or(next_reading, |request| request.at);
        for Replica { engine, seen, .. } in &mut replicas {
            engine.run_until(now, &mut |event| {
                score.record(event);
                match event {
                    Event::FirstToken { at, request, .. } => seen.first_token(time(at), &mut tickets[request]),
                    Event::Gaps { at, count, seconds } => {
                        (0..count).for_each(|_| seen.gap(time(at), time(seconds), &routers_targets));
                    }
                    Event::Answer { at, request, .. } => seen.end(time(at), tickets[request], Outcome::Answered),
                }
            });
        }
        if let Some(arrival) = arrival {
            // The trace does not say which requests are of one conversation, so each has a prefix of its own.
            let prefix = balance::Key::of(tickets.len().to_string());
            let request = balance::Request::stream(arrival.prompt as usize * BYTES_PER_TOKEN, Some(prefix));
            let tiers = replicas
                .iter()
                .enumerate()
                .map(|(index, it)| (index, &it.seen, (index + 1).saturating_sub(operator.active) as u32));
            let chosen = balance::choose(time(now), &routers_targets, &request, tiers).expect("there is a replica");
            replicas[chosen].engine.accept(tickets.len(), *arrival);
            tickets.push(replicas[chosen].seen.begin(time(now), &request));
            rate.count(time(now));
            continue;
        }
        if now >= plans {
            let in_flight = replicas.iter().map(|it| it.seen.load()).sum();
            operator.plan(time(now), targets, &score, rate.per_second(time(now)), in_flight);
            (plans, active_seconds) = (plans + 1.0, active_seconds + operator.active);
        }
        for Replica { engine, governor, .. } in &mut replicas {
            let (server, gpu) = engine.read();
            let clock = governor.decide(time(now), server, gpu);
            engine.set_clock(if operator.lateness.is_late() { Clock::Default } else { clock });
        }
        // The operator keeps what the first replica learns.
        let Replica { governor, reports, .. } = &mut replicas[0];
        operator.profile = reports.next(time(now), targets, || governor.learned()).or(operator.profile);
        next_reading += period;
    }
    score.joules = replicas.iter().map(|it| it.engine.joules).sum();
    (score, active_seconds as f64 / plans)
}
