//! Picks the sequence of step numbers that is training's, among all that a pod prints, and sums its steps.
//!
//! A bar of epochs, one of steps and one of evaluation can look alike. So the time between two advances is credited
//! to the sequence that made the second, and the one with the most time leads. That is the bar of steps: the bar of
//! epochs only ever advances just after it, and evaluation takes less time than training.

use std::{collections::HashMap, time::Duration};

use gleaner_policy::cores::guard::Reading;

use super::{
    formats::{Format, LoggedStep},
    series::Series,
};

const MOST_CANDIDATES: usize = 32;
/// Credited time fades with this time constant, so that a sequence that has ended is overtaken.
const MEMORY: Duration = Duration::from_secs(3600);
/// A sequence needs this many times the leader's time to take over, so that two similar ones do not alternate.
const TAKEOVER_RATIO: f64 = 2.0;
/// A sequence that does not say it counts training steps is credited with only this share of its time.
const UNLABELLED_SHARE: f64 = 0.25;

/// Identifies one of a pod's containers.
pub type ContainerId = usize;

#[derive(Default)]
pub struct StepCounter {
    candidates: Vec<Candidate>,
    clocks: HashMap<ContainerId, Clock>,
    reading: Option<Reading>,
}

struct Candidate {
    container: ContainerId,
    format: Format,
    series: Series,
    /// The sequence last reported at this time, and its bar then showed `elapsed`.
    seen_at: Duration,
    elapsed: Duration,
    /// The credited time is in seconds, as of `seen_at`.
    credit: f64,
    is_leader: bool,
}

/// Shares out a container's time among its sequences.
struct Clock {
    last_advance: Duration,
    /// This much of the time before the last advance is not yet credited. One record can hold many advances.
    unclaimed: Duration,
}

impl StepCounter {
    pub fn reading(&self) -> Option<Reading> {
        self.reading
    }

    pub fn observe(&mut self, container: ContainerId, at: Duration, report: LoggedStep) {
        let index = self.find_or_add(container, at, report);
        let candidate = &mut self.candidates[index];
        let elapsed = report.elapsed.unwrap_or_default();
        // The redraws in one record share a timestamp, and only the bar tells how long they took.
        let took = at.saturating_sub(candidate.seen_at).max(elapsed.saturating_sub(candidate.elapsed));
        let steps = report.step.map_or(1, |step| candidate.series.observe(step, candidate.format.length()));
        candidate.credit = candidate.credit_at(at);
        candidate.format = report.format;
        candidate.seen_at = at;
        candidate.elapsed = elapsed;
        if steps == 0 {
            return;
        }
        let clock = self.clocks.entry(container).or_insert(Clock { last_advance: at, unclaimed: Duration::MAX });
        candidate.credit += clock.claim(at, took).as_secs_f64() * credited_share(report.format);
        if self.leads(index, at) {
            let before = self.reading.unwrap_or(Reading { at, total: 0.0 });
            self.reading = Some(Reading { at: at.max(before.at), total: before.total + steps as f64 });
        }
    }

    /// Notes that some of a container's log went unread.
    pub fn skip(&mut self, container: ContainerId) {
        self.series_of(container).for_each(Series::skip);
    }

    /// Notes that a container has restarted, so that the step from which it resumes is not taken for work.
    pub fn restart(&mut self, container: ContainerId) {
        self.series_of(container).for_each(|series| *series = Series::default());
    }

    fn series_of(&mut self, container: ContainerId) -> impl Iterator<Item = &mut Series> {
        let candidates = self.candidates.iter_mut().filter(move |candidate| candidate.container == container);
        candidates.map(|candidate| &mut candidate.series)
    }

    fn find_or_add(&mut self, container: ContainerId, at: Duration, report: LoggedStep) -> usize {
        let LoggedStep { format, elapsed, .. } = report;
        let is_same = |candidate: &Candidate| candidate.container == container && format.continues(candidate.format);
        self.candidates.iter().position(is_same).unwrap_or_else(|| {
            if self.candidates.len() == MOST_CANDIDATES {
                self.candidates.sort_by_key(|candidate| (!candidate.is_leader, std::cmp::Reverse(candidate.seen_at)));
                self.candidates.pop();
            }
            self.candidates.push(Candidate {
                container,
                format,
                series: Series::default(),
                seen_at: at,
                elapsed: elapsed.unwrap_or_default(),
                credit: 0.0,
                is_leader: false,
            });
            self.candidates.len() - 1
        })
    }

    /// Returns true if this candidate leads, after letting it take over if it has earned that.
    fn leads(&mut self, index: usize, at: Duration) -> bool {
        let credit = self.candidates[index].credit;
        match self.candidates.iter_mut().find(|candidate| candidate.is_leader) {
            Some(leader) if credit <= leader.credit_at(at) * TAKEOVER_RATIO => {}
            leader => {
                if let Some(leader) = leader {
                    leader.is_leader = false;
                }
                self.candidates[index].is_leader = true;
            }
        }
        self.candidates[index].is_leader
    }
}

impl Candidate {
    fn credit_at(&self, at: Duration) -> f64 {
        self.credit * (-at.saturating_sub(self.seen_at).div_duration_f64(MEMORY)).exp()
    }
}

impl Clock {
    /// Grants as much of `wanted` as no other advance has had.
    fn claim(&mut self, at: Duration, wanted: Duration) -> Duration {
        if at != self.last_advance {
            self.unclaimed = at.saturating_sub(self.last_advance);
            self.last_advance = at;
        }
        let granted = wanted.min(self.unclaimed);
        self.unclaimed -= granted;
        granted
    }
}

fn credited_share(format: Format) -> f64 {
    match format {
        Format::Tqdm { label: None, .. } | Format::TrainerMetrics => UNLABELLED_SHARE,
        _ => 1.0,
    }
}
