//! One target's account of late tokens, which sets the price of risking another.

use super::{observer::Observer, refine::Cell};
use crate::clocks::{
    blend,
    profile::{Metric, Target},
};

/// The governor aims to use at most this share of the allowed late tokens.
const AIM: f64 = 0.85;
/// With an even balance, using all of a target's allowance is worth this share of the power at the top clock.
const WORTH: f64 = 0.4;
/// A debt or a credit of this many clumps of late tokens changes the price by a factor of e.
const SCALE: f64 = 3.0;
/// The balance stays within this many scales of debt, and of credit.
const BOUNDS: (f64, f64) = (5.0, 4.0);
/// The allowance is averaged over this many seconds.
const MEMORY_SECONDS: f64 = 600.0;
/// Once what was timed has faded to this, a standby's old debt no longer keeps it from being parked.
const FORGOTTEN: f64 = 0.5;
/// The density of times near a limit is taken over this share of the limit, below it and above.
const NEAR: f64 = 0.2;
/// This many times are assumed near the limit beyond those seen, so that a short history promises little.
const UNSEEN: f64 = 1.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub target: Target,
    /// The balance counts late tokens that were allowed for and have not happened. It is negative when overspent.
    balance: f64,
    /// A late token comes with this many others, on average, as the gaps of one step do.
    clump: f64,
    /// These totals of what was timed and of seconds fade together.
    timed: f64,
    seconds: f64,
}

/// This is what may happen before a clock that is chosen now can be changed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlook {
    pub period: f64,
    /// A prompt that arrives runs at this clock for so long, on average. It is `None` if prompts cannot be seen.
    pub exposure: Option<f64>,
    /// This many sequences will be decoding.
    pub sequences: f64,
}

impl Budget {
    pub fn new(target: Target) -> Self {
        Self { target, balance: 0.0, clump: 1.0, timed: 0.0, seconds: 0.0 }
    }

    /// Records an interval's times, and returns true if most were late with no credit to pay for them.
    pub fn spend(&mut self, cells: &[Cell], seconds: f64, together: f64) -> bool {
        let count: f64 = cells.iter().map(|cell| cell.count).sum();
        let late: f64 = cells.iter().map(|cell| cell.count_above(self.target.latency.as_secs_f64())).sum();
        let kept = 1.0 - (seconds / MEMORY_SECONDS).min(1.0);
        (self.timed, self.seconds) = (self.timed * kept + count, self.seconds * kept + seconds);
        self.clump = blend(self.clump, late.max(1.0), late / (self.clump * 10.0)).max(together);
        let balance = self.balance + count * self.target.late_share() * AIM - late;
        self.balance = balance.clamp(-BOUNDS.0 * self.scale(), BOUNDS.1 * self.scale());
        late > count / 2.0 && self.balance < 0.0
    }

    fn scale(&self) -> f64 {
        SCALE * self.clump
    }

    /// Returns true once the debt is so deep that the model cannot fit the server, or no clock keeps the target.
    pub fn is_exhausted(&self) -> bool {
        self.balance <= -(BOUNDS.0 - 1.0) * self.scale() && self.timed > FORGOTTEN
    }

    /// Returns the share of the top clock's power that one more late token each second is worth.
    pub fn price(&self) -> f64 {
        let allowed = (self.timed + 1.0) / self.seconds.max(1.0) * self.target.late_share();
        WORTH * (-self.balance / self.scale()).exp() / allowed
    }

    /// Returns how many tokens each second would be late at this clock, and on time at the top.
    pub fn added_lateness(&self, observer: &Observer, outlook: Outlook, clock: usize) -> f64 {
        let limit = self.target.latency.as_secs_f64();
        let times = observer.times(self.target.metric);
        let all = times.weight() + UNSEEN;
        let between = |low: f64, high: f64| times.weight_above(low) - times.weight_above(high);
        // With few times near the limit, those a little further off tell how many to expect.
        let delayed_past = |limit: f64, delay: f64| {
            let near = between(limit * (1.0 - NEAR), limit * (1.0 + NEAR)) + UNSEEN;
            between(limit - delay, limit).max(near * delay / (2.0 * NEAR * limit))
        };
        let traffic = &observer.traffic;
        match self.target.metric {
            Metric::InterTokenLatency => {
                let least = observer.gap_at_the_top(clock, limit);
                let unseen = UNSEEN * observer.sequences * (limit / least - 1.0);
                let gaps_per_second = self.timed / self.seconds.max(1.0) * outlook.sequences;
                gaps_per_second * (between(least, limit) + unseen) / all
            }
            Metric::Latency => {
                traffic.rate * delayed_past(limit, limit * (1.0 - 1.0 / observer.answer_slowness(clock))) / all
            }
            Metric::TimeToFirstToken => {
                let lost = 1.0 - observer.model.speed(clock);
                // A burst can begin at any time, even after a lull.
                let rate = traffic.rate.max(traffic.burst_rate).max(self.timed / self.seconds.max(1.0) / 2.0);
                let exposure = outlook.exposure.unwrap_or(limit).min(limit);
                let arriving = rate * delayed_past(limit, exposure * lost) / all;

                // A prompt that has had no first token yet is a long one, or is behind others, so it is nearer the limit.
                let prompts = &observer.prompts;
                let each = observer.load().prompt_tokens * observer.model.top().per_prompt_token;
                let limit = limit - prompts.delay;
                let waiting = |(ahead, age): (usize, &f64)| {
                    let least = (age - prompts.delay).max(0.0) + ahead as f64 * each;
                    let delay = outlook.period * lost;
                    let is_near = least + outlook.period >= limit * (1.0 - NEAR);
                    if is_near { lost } else { delayed_past(limit, delay) / (times.weight_above(least) + UNSEEN) }
                };
                // A delay is passed on to every prompt that arrives before the queue is empty again.
                let passed_on = 1.0 / (1.0 - (traffic.burst_rate * each).min(0.8));
                passed_on * (arriving + prompts.ages.iter().enumerate().map(waiting).sum::<f64>() / outlook.period)
            }
        }
    }
}
