//! What a service does when its routers see a target missed. Its clocks are released first. If it is still late then,
//! its replicas can do less than their profile says, and it gets another.

use std::time::Duration;

use crate::{
    clocks::profile::{Metric, Target},
    signal::peak::Peak,
};

/// Lateness is averaged over this time.
const MEMORY: Duration = Duration::from_secs(60);
/// A target is missed once what was late exceeds the allowance by this many. For gaps that is in steps, since one slow
/// step makes a late gap for every request in the batch.
const EXCESS: f64 = 8.0;
/// Clocks are released, and a new replica takes its share, within this time.
const SETTLING: Duration = Duration::from_secs(30);
/// Clocks stay released until the service has been on time for this long. Each relapse doubles that, so many times.
const HOLD: (Duration, u32) = (Duration::from_secs(30), 5);
/// A relapse counts, and a load that was too much is avoided, for this long.
const LESSON: Duration = Duration::from_mins(30);
/// With no more requests than this in flight at each replica, none is late for waiting, so another would not help.
const CROWDED: f64 = 1.5;
/// Fewer requests than this in one settling time say nothing of a rate.
const FEWEST_REQUESTS: f64 = 5.0;

/// A sample is what a service's routers report of its GPU replicas, summed.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub rate: f64,
    pub in_flight: f64,
    /// This many replicas get traffic.
    pub replicas: usize,
    pub targets: Vec<Timed>,
}

#[derive(Clone, Copy, Debug)]
pub struct Timed {
    pub per_second: f64,
    pub late_per_second: f64,
    pub target: Target,
}

#[derive(Clone, Debug, Default)]
pub struct Lateness {
    last: Option<Duration>,
    /// Each target has its recent late tokens beyond the allowance.
    excesses: Vec<f64>,
    episode: Option<Episode>,
    /// The last episode ended at this time, and this many came soon after another.
    relapses: Option<(Duration, u32)>,
    overload: Option<Overload>,
    /// The rate is averaged, and the replicas that it calls for fall slowly.
    rate: f64,
    fewest: Peak<usize>,
}

/// The clocks are released during an episode.
#[derive(Clone, Debug)]
struct Episode {
    last_late: Duration,
    /// The samples since this time are summed, each weighted by its seconds.
    since: Duration,
    requests: f64,
    in_flight: f64,
    /// Each target has what was timed, and what was late.
    totals: Vec<(f64, f64)>,
    /// The first window is left out, since it began at the lower clocks.
    is_settled: bool,
}

/// This share of what a target timed was late at the top clock, under this load.
#[derive(Clone, Copy, Debug)]
struct Overload {
    at: Duration,
    rate: f64,
    in_flight: f64,
    replicas: usize,
    late_share: f64,
}

impl Overload {
    /// Returns true if yet another replica may help. A target that none can keep would otherwise add them without end.
    fn calls_for_more_than(&self, last: &Self) -> bool {
        self.late_share < 0.7 * last.late_share || self.rate > 1.2 * last.rate || self.in_flight > 1.2 * last.in_flight
    }

    /// Returns the replicas that give each of them well under what this load did, but never more than one above those.
    /// Returns 0 where one would do, since the load may then also go to lent cores.
    fn replicas_for(&self, rate: f64) -> usize {
        let needed = (self.replicas as f64 * rate / (0.85 * self.rate)).ceil() as usize;
        if needed > 1 { needed.min(self.replicas + 1) } else { 0 }
    }
}

impl Episode {
    fn new(now: Duration, is_settled: bool) -> Self {
        Self { last_late: now, since: now, requests: 0.0, in_flight: 0.0, totals: Vec::new(), is_settled }
    }
}

impl Lateness {
    pub fn observe(&mut self, now: Duration, sample: &Sample) {
        let elapsed = self.last.replace(now).map_or(Duration::ZERO, |last| now.saturating_sub(last).min(SETTLING));
        let seconds = elapsed.as_secs_f64();
        let kept = 1.0 - elapsed.div_duration_f64(MEMORY);
        let batch = (sample.in_flight / sample.replicas.max(1) as f64).max(1.0);
        self.excesses.resize(sample.targets.len(), 0.0);
        let mut is_late = false;
        for (excess, timed) in self.excesses.iter_mut().zip(&sample.targets) {
            let beyond = timed.late_per_second - timed.per_second * timed.target.late_share();
            *excess = *excess * kept + beyond * seconds;
            let limit = if timed.target.metric == Metric::InterTokenLatency { EXCESS * batch } else { EXCESS };
            is_late |= *excess > limit && beyond > 0.0;
        }
        self.relapses.take_if(|(at, _)| now.saturating_sub(*at) > LESSON && self.episode.is_none());
        self.overload.take_if(|overload| now.saturating_sub(overload.at) > LESSON && self.episode.is_none());
        if is_late {
            self.episode.get_or_insert_with(|| Episode::new(now, false)).last_late = now;
        }
        let relapses = self.relapses.map_or(0, |(_, count)| count);
        if self.episode.take_if(|it| now.saturating_sub(it.last_late) > HOLD.0 * (1 << relapses)).is_some() {
            self.relapses = Some((now, (relapses + 1).min(HOLD.1)));
        }
        self.judge_load(now, sample, seconds);
        self.rate = self.rate * kept + sample.rate * (1.0 - kept);
        let needed = self.overload.map_or(0, |it| it.replicas_for(self.rate));
        self.fewest.observe(now, needed, MEMORY);
    }

    fn judge_load(&mut self, now: Duration, sample: &Sample, seconds: f64) {
        let Some(episode) = &mut self.episode else { return };
        episode.requests += sample.rate * seconds;
        episode.in_flight += sample.in_flight * seconds;
        episode.totals.resize(sample.targets.len(), (0.0, 0.0));
        for ((timed, late), sampled) in episode.totals.iter_mut().zip(&sample.targets) {
            *timed += sampled.per_second * seconds;
            *late += sampled.late_per_second * seconds;
        }
        let window = now.saturating_sub(episode.since);
        if window < SETTLING {
            return;
        }
        let ended = std::mem::replace(episode, Episode { last_late: episode.last_late, ..Episode::new(now, true) });
        let missed = ended
            .totals
            .iter()
            .zip(&sample.targets)
            .filter(|((timed, late), it)| *late > timed * it.target.late_share() + 2.0);
        let late_share = missed.map(|((timed, late), _)| late / timed).fold(0.0, f64::max);
        let [rate, in_flight] = [ended.requests, ended.in_flight].map(|total| total / window.as_secs_f64());
        let seen = Overload { at: now, rate, in_flight, replicas: sample.replicas.max(1), late_share };
        let is_crowded = in_flight > CROWDED * seen.replicas as f64 && ended.requests >= FEWEST_REQUESTS;
        let may_help = self.overload.is_none_or(|last| seen.calls_for_more_than(&last));
        if ended.is_settled && late_share > 0.0 && is_crowded && may_help && sample.replicas >= self.fewest_replicas() {
            (self.rate, self.overload) = (rate, Some(seen));
        }
    }

    /// Returns true while the service's clocks must be left alone.
    pub fn is_late(&self) -> bool {
        self.episode.is_some()
    }

    /// Returns the fewest replicas that give each of them less than what was seen to be too much.
    pub fn fewest_replicas(&self) -> usize {
        self.fewest.highest()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clocks::profile::tests::p99;

    /// Runs a service at 10 requests a second, with as many replicas as it is told to have. `late_share` takes the
    /// second and the replicas. Returns whether it is late at each second, and its replicas.
    fn run(seconds: u64, in_flight: f64, late_share: impl Fn(u64, usize) -> f64) -> Vec<(bool, usize)> {
        let mut lateness = Lateness::default();
        let mut replicas = 1;
        let second = |second| {
            let timed =
                Timed { per_second: 10.0, late_per_second: 10.0 * late_share(second, replicas), target: p99(200)[0] };
            lateness.observe(
                Duration::from_secs(second),
                &Sample { rate: 10.0, in_flight, replicas, targets: vec![timed] },
            );
            replicas = lateness.fewest_replicas().max(1);
            (lateness.is_late(), replicas)
        };
        (0..seconds).map(second).collect()
    }

    #[test]
    fn what_the_percentile_allows_changes_nothing() {
        assert!(run(900, 1.0, |second, _| if second % 60 == 0 { 0.5 } else { 0.0 }).iter().all(|it| *it == (false, 1)));
    }

    #[test]
    fn lateness_that_the_top_clock_cures_adds_no_replica_and_a_relapse_is_held_for_longer() {
        let states = run(600, 2.0, |second, _| f64::from((100..110).contains(&(second % 200))));
        let late_for = |from: usize| states[from..from + 200].iter().filter(|(is_late, _)| *is_late).count();
        assert_eq!([late_for(0), late_for(200)], [39, 69]);
        assert!(states.iter().all(|(_, replicas)| *replicas == 1));
    }

    #[test]
    fn lateness_at_the_top_clock_adds_replicas_until_it_ends() {
        let states = run(900, 20.0, |_, replicas| [1.0, 0.6, 0.2, 0.0][replicas.min(4) - 1]);
        assert_eq!([states[30], states[899]], [(true, 1), (false, 4)]);
    }

    #[test]
    fn an_added_replica_goes_soon_after_the_load_does() {
        let mut lateness = Lateness::default();
        let mut run = |seconds: std::ops::Range<u64>, rate, late_per_second| {
            let targets = vec![Timed { per_second: rate, late_per_second, target: p99(200)[0] }];
            let sample = Sample { rate, in_flight: rate, replicas: 1, targets };
            seconds.for_each(|second| lateness.observe(Duration::from_secs(second), &sample));
            lateness.fewest_replicas()
        };
        assert_eq!([run(0..100, 10.0, 5.0), run(100..400, 10.0, 0.0), run(400..480, 1.0, 0.0)], [2, 2, 0]);
    }

    #[test]
    fn late_streams_with_no_arrivals_add_no_replica() {
        let mut lateness = Lateness::default();
        let targets = vec![Timed { per_second: 500.0, late_per_second: 400.0, target: p99(200)[0] }];
        for (second, rate) in (0..).zip([0.0; 200].into_iter().chain([1.0; 3])) {
            lateness.observe(
                Duration::from_secs(second),
                &Sample { rate, in_flight: 20.0, replicas: 1, targets: targets.clone() },
            );
        }
        assert_eq!((lateness.is_late(), lateness.fewest_replicas()), (true, 0));
    }

    #[test]
    fn a_target_that_replicas_cannot_help_adds_one_at_most() {
        assert_eq!([0.2, 1.0].map(|share| run(9000, 60.0, |_, _| share)[8999]), [(true, 2); 2]);
        assert_eq!(run(900, 1.0, |_, _| 1.0)[899], (true, 1));
    }
}
