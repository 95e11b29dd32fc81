//! A trace on one GPU, at a fixed clock or under the governor.

use std::time::Duration;

use gleaner_policy::clocks::{
    self, Governor, Pacing, Prior,
    profile::{Metric, Profile, Target},
};

use crate::{
    card::Card,
    engine::{Engine, Event},
    traces::Trace,
};

/// A page costs vLLM's API process this long, which sets how often it may be read.
const PAGE_COST: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Replay<'a> {
    pub card: &'a Card,
    pub trace: &'a Trace,
    pub targets: &'a [Target],
    /// A step has at most this many tokens.
    pub budget: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Score {
    pub joules: f64,
    pub switches_per_second: f64,
    /// Each target has the number that it timed, and how many of those were late.
    counts: Vec<(Target, f64, f64)>,
}

impl Score {
    pub fn new(targets: &[Target]) -> Self {
        Self { counts: targets.iter().map(|target| (*target, 0.0, 0.0)).collect(), ..Self::default() }
    }

    pub fn record(&mut self, event: Event) {
        let (metric, count, seconds) = match event {
            Event::FirstToken { seconds, .. } => (Metric::TimeToFirstToken, 1.0, seconds),
            Event::Gaps { count, seconds, .. } => (Metric::InterTokenLatency, count as f64, seconds),
            Event::Answer { seconds, .. } => (Metric::Latency, 1.0, seconds),
        };
        for (target, timed, late) in self.counts.iter_mut().filter(|(target, ..)| target.metric == metric) {
            *timed += count;
            *late += if seconds > target.latency.as_secs_f64() { count } else { 0.0 };
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.joules += other.joules;
        for ((_, timed, late), more) in self.counts.iter_mut().zip(other.totals()) {
            (*timed, *late) = (*timed + more.0, *late + more.1);
        }
    }

    /// Returns each target's running totals of what was timed, and of what was late.
    pub fn totals(&self) -> impl Iterator<Item = (f64, f64)> {
        self.counts.iter().map(|(_, timed, late)| (*timed, *late))
    }

    pub fn late_shares(&self) -> impl Iterator<Item = f64> {
        self.totals().map(|(timed, late)| late / timed.max(1.0))
    }

    pub fn on_time(&self) -> f64 {
        1.0 - self.late_shares().fold(0.0, f64::max)
    }

    pub fn keeps_targets(&self) -> bool {
        self.late_shares().zip(&self.counts).all(|(late, (target, ..))| late <= target.late_share())
    }

    pub fn saving_pct(&self, stock: &Self) -> f64 {
        100.0 * (1.0 - self.joules / stock.joules)
    }
}

/// Returns the seconds between two readings of vLLM.
pub fn period(targets: &[Target]) -> f64 {
    let mut pacing = Pacing::new(targets, clocks::PERIOD);
    [PAGE_COST; 2].into_iter().for_each(|took| pacing.observe(took));
    pacing.pause().as_secs_f64()
}

pub fn governor(card: &Card, targets: &[Target]) -> Governor {
    Governor::new(card.supported(), Prior::None, targets, clocks::LOWER_AFTER)
}

impl Replay<'_> {
    pub fn stock(&self) -> Score {
        self.fixed(self.card.top())
    }

    pub fn fixed(&self, mhz: u32) -> Score {
        self.run(mhz, 1.0, |_, _| ())
    }

    /// Runs the governor with no profile. `learned` gets the time and the profile, once a minute after there is one.
    pub fn governed_and(&self, mut learned: impl FnMut(f64, Profile)) -> Score {
        let mut governor = governor(self.card, self.targets);
        let mut next_profile = 0.0;
        self.run(self.card.top(), period(self.targets), |now, engine| {
            let (server, gpu) = engine.read();
            engine.set_clock(governor.decide(Duration::from_secs_f64(now), server, gpu));
            if now >= next_profile {
                next_profile = now + 60.0;
                governor.learned().into_iter().for_each(|profile| learned(now, profile));
            }
        })
    }

    pub fn governed(&self) -> Score {
        self.governed_and(|_, _| ())
    }

    /// Replays the trace from this clock, and calls `at_each` once in each period.
    pub fn run(&self, mhz: u32, period: f64, mut at_each: impl FnMut(f64, &mut Engine)) -> Score {
        let requests = &self.trace.requests;
        let mut engine = Engine::new(self.card, self.budget, mhz);
        let mut score = Score::new(self.targets);
        let mut arrivals = (0..requests.len()).peekable();
        let mut next_reading = 0.0;
        while next_reading < self.trace.end || arrivals.peek().is_some() || !engine.is_idle() {
            let arrival = arrivals.next_if(|number| requests[*number].at < next_reading);
            let now = arrival.map_or(next_reading, |number| requests[number].at);
            engine.run_until(now, &mut |event| score.record(event));
            if let Some(number) = arrival {
                engine.accept(number, requests[number]);
            } else {
                at_each(now, &mut engine);
                next_reading += period;
            }
        }
        engine.run_until(self.trace.end, &mut |_| ());
        Score { joules: engine.joules, switches_per_second: engine.switches as f64 / next_reading, ..score }
    }

    /// Returns the supported clock that keeps the targets for the least energy, picked in hindsight.
    pub fn best_fixed(&self) -> Option<(u32, Score)> {
        let scores = self.card.clocks().rev().map(|mhz| (mhz, self.fixed(mhz)));
        // Chance can make one clock miss and the next one keep, but not one that is far below.
        let scores = scores.take_while(|(_, score)| score.late_shares().all(|late| late < 0.05));
        scores.filter(|(_, score)| score.keeps_targets()).min_by(|a, b| a.1.joules.total_cmp(&b.1.joules))
    }
}
