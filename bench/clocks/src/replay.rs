//! Arrivals through the router's choice, the governor and the operator's count of active replicas.

use std::time::Duration;

use gleaner_policy::{
    clocks::{
        self, Clock, Governor, Pacing, Prior,
        profile::{Metric, Profile, Target},
    },
    fleet::{
        balance::{self, Outcome, Request, Targets, Ticket},
        scaling::{ActiveReplicas, Rate},
    },
};

use crate::{card::Card, gpu::Gpu};

/// Figures "after learning" leave out this many seconds.
const LEARNING: f64 = 15.0 * 60.0;

#[derive(Clone, Debug)]
pub enum Clocks {
    Stock,
    Fixed(u32),
    /// GPUs run at the stock clock, except that a standby is parked.
    StockOrParked,
    Governed(Option<Profile>),
}

#[derive(Clone)]
pub struct Replay<'a> {
    pub card: &'a Card,
    pub arrivals: &'a [f64],
    pub target_seconds: f64,
    pub switch_seconds: f64,
    pub gpus: usize,
    pub scales_gpus: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    pub joules: f64,
    pub joules_after_learning: f64,
    pub on_time: f64,
    /// Switches are counted per GPU.
    pub switches_per_second: f64,
}

struct Replica<'a> {
    gpu: Gpu<'a, Ticket>,
    seen: balance::Replica,
    governor: Option<Governor>,
}

impl Score {
    pub fn saving_pct(&self, stock: &Self) -> f64 {
        100.0 * (1.0 - self.joules / stock.joules)
    }

    pub fn saving_after_learning_pct(&self, stock: &Self) -> f64 {
        100.0 * (1.0 - self.joules_after_learning / stock.joules_after_learning)
    }
}

impl<'a> Replay<'a> {
    pub fn new(card: &'a Card, arrivals: &'a [f64]) -> Self {
        let target_seconds = (7.0 * card.top().seconds).max(0.2);
        Self { card, arrivals, target_seconds, switch_seconds: 0.05, gpus: 1, scales_gpus: false }
    }

    pub fn run(&self, policy: &Clocks) -> Score {
        let time = Duration::from_secs_f64;
        let targets = [Target { metric: Metric::Latency, percentile: 99.0, latency: time(self.target_seconds) }];
        let period = Pacing::new(&targets, clocks::PERIOD).pause().as_secs_f64();
        let mut replicas: Vec<_> = (0..self.gpus).map(|_| self.replica(policy, &targets)).collect();
        let profile = self.planned_profile(policy);
        let mut scaler = ActiveReplicas::default();
        let mut rate = Rate::default();
        let mut arrivals = self.arrivals.iter().copied().peekable();
        let mut active = self.gpus;
        let mut late = 0;
        let mut next_reading = 0.0;
        let mut next_plan = 0.0;
        let mut joules_learning = 0.0;

        while arrivals.peek().is_some() || replicas.iter().any(|it| !it.gpu.is_idle()) {
            let arrival = arrivals.next_if(|arrival| *arrival < next_reading);
            let now = arrival.unwrap_or(next_reading);
            for Replica { gpu, seen, .. } in &mut replicas {
                gpu.run_until(now, |at, latency, ticket| {
                    late += usize::from(latency > self.target_seconds);
                    seen.end(time(at), ticket, Outcome::Answered);
                });
            }
            if arrival.is_some() {
                let offered = replicas
                    .iter()
                    .enumerate()
                    .map(|(index, it)| (index, &it.seen, (index + 1).saturating_sub(active) as u32));
                let request = Request::default();
                let chosen =
                    balance::choose(time(now), &Targets::of(&targets), &request, offered).expect("there is a replica");
                let Replica { gpu, seen, .. } = &mut replicas[chosen];
                gpu.accept(seen.begin(time(now), &request));
                rate.count(time(now));
                continue;
            }
            if self.scales_gpus && now >= next_plan {
                active = scaler.count(time(now), &vec![&profile; self.gpus], &targets, rate.per_second(time(now)));
                next_plan = now + 1.0;
            }
            for (index, replica) in replicas.iter_mut().enumerate() {
                self.set_clock(policy, replica, time(now), index >= active);
            }
            if now <= LEARNING {
                joules_learning = replicas.iter().map(|it| it.gpu.joules).sum();
            }
            next_reading += period;
        }
        let joules = replicas.iter().map(|it| it.gpu.joules).sum();
        let switches: usize = replicas.iter().map(|it| it.gpu.switches).sum();
        Score {
            joules,
            joules_after_learning: joules - joules_learning,
            on_time: 1.0 - late as f64 / self.arrivals.len() as f64,
            switches_per_second: switches as f64 / next_reading / self.gpus as f64,
        }
    }

    /// Returns the profile by which active replicas are counted. With no clock scaling, it has only the stock clock.
    fn planned_profile(&self, policy: &Clocks) -> Profile {
        let profile = self.card.true_profile();
        if matches!(policy, Clocks::StockOrParked) { profile.at_the_top_clock() } else { profile }
    }

    fn replica(&self, policy: &Clocks, targets: &[Target]) -> Replica<'a> {
        let (mhz, governor) = match policy {
            Clocks::Fixed(mhz) => (Some(*mhz), None),
            Clocks::Governed(profile) => (
                None,
                Some(Governor::new(
                    self.card.supported(),
                    profile.as_ref().map_or(Prior::None, Prior::Given),
                    targets,
                    clocks::LOWER_AFTER,
                )),
            ),
            Clocks::Stock | Clocks::StockOrParked => (None, None),
        };
        let gpu = Gpu::new(self.card, self.switch_seconds, mhz.unwrap_or(self.card.top().locked_mhz));
        Replica { gpu, seen: balance::Replica::default(), governor }
    }

    fn set_clock(&self, policy: &Clocks, Replica { gpu, governor, .. }: &mut Replica, now: Duration, is_standby: bool) {
        if let Some(governor) = governor {
            let (server, reading) = gpu.read();
            gpu.set_clock(governor.decide(now, server, reading));
        } else if matches!(policy, Clocks::StockOrParked) {
            let parked = Clock::Locked(self.card.supported().at_least(0.0));
            gpu.set_clock(if is_standby && gpu.is_idle() { parked } else { Clock::Default });
        }
    }

    /// Returns the single measured clock that uses the least energy and keeps the target, picked in hindsight.
    pub fn best_fixed(&self) -> Option<(u32, Score)> {
        let scores = self.card.runs.iter().map(|run| (run.locked_mhz, self.run(&Clocks::Fixed(run.locked_mhz))));
        scores.filter(|(_, score)| score.on_time >= 0.99).min_by(|a, b| a.1.joules.total_cmp(&b.1.joules))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{card::Run, data};

    /// Makes up a card that is unlike the measured one: a third of the time does not depend on the clock.
    fn card(most_batched: usize) -> Card {
        let idle = |mhz: u32| 25.0 + f64::from(mhz).powi(2) / 1e5;
        let run = |mhz: u32| {
            let seconds = 0.007 + 28.0 / f64::from(mhz);
            let joules = seconds * idle(mhz) + 2.0 * (f64::from(mhz.max(1200)) / 1200.0).powf(1.3);
            Run { locked_mhz: mhz, reached_mhz: mhz, seconds, joules }
        };
        let idle_watts = (6..=40).map(|step| (step * 50, idle(step * 50))).collect();
        Card { workload: String::new(), runs: (3..=10).map(|step| run(step * 200)).collect(), idle_watts, most_batched }
    }

    fn poisson(card: &Card, load: f64) -> Vec<f64> {
        let mut random = fastrand::Rng::with_seed(7);
        let mut time = 0.0;
        let gaps = (0..30_000).map(|_| -(1.0 - random.f64()).ln());
        data::at_load(&gaps.map(|gap| (time += gap, time).1).collect::<Vec<_>>(), card, load)
    }

    #[test]
    fn a_fixed_clock_uses_what_its_measurements_say() {
        let card = card(1);
        let arrivals = [0.0, 0.0, 0.99];
        let score = Replay { target_seconds: 0.04, ..Replay::new(&card, &arrivals) }.run(&Clocks::Fixed(1000));
        let expected = 3.0 * card.run_at(1000).joules + (1.05 - 3.0 * 0.035) * card.idle_watts_at(1000);
        assert!((score.joules - expected).abs() < 1e-6 && (score.on_time - 2.0 / 3.0).abs() < 1e-9, "{score:?}");
    }

    #[test]
    fn on_another_card_it_keeps_the_target_and_nears_the_best_fixed_clock() {
        for (most_batched, load, is_profiled) in [(1, 0.2, true), (1, 0.5, true), (1, 0.4, false), (16, 1.2, false)] {
            let card = card(most_batched);
            let arrivals = poisson(&card, load);
            let replay = Replay::new(&card, &arrivals);
            let stock = replay.run(&Clocks::Stock);
            let (_, fixed) = replay.best_fixed().unwrap();
            let ours = replay.run(&Clocks::Governed(is_profiled.then(|| card.true_profile())));
            let savings = [ours, fixed].map(|score| score.saving_pct(&stock));
            assert!(ours.on_time >= 0.99 && savings[0] > 0.85 * savings[1], "{load}: {ours:?}, {savings:?}");
        }
    }

    #[test]
    fn standbys_take_a_burst_in_time() {
        let card = card(1);
        let arrivals = data::with_bursts(&poisson(&card, 0.4));
        let replay = Replay { gpus: 4, scales_gpus: true, ..Replay::new(&card, &arrivals) };
        let ours = replay.run(&Clocks::Governed(Some(card.true_profile())));
        assert!(ours.on_time >= 0.99 && ours.joules < replay.run(&Clocks::StockOrParked).joules, "{ours:?}");
    }
}
