//! The load and the lateness that the operator is told of.

use std::time::Duration;

use gleaner_crds::{Objective, SloMetric};
use gleaner_policy::fleet::scaling::Rate;
use gleaner_telemetry::reports::{Lateness, RouterLoad};

#[derive(Default)]
pub struct Load {
    pub arrivals: Rate,
    /// A request is counted here as well when it first goes to a GPU replica.
    pub on_gpus: Rate,
    pub core_seconds: Option<f64>,
    judges: Vec<Judge>,
}

/// A judge counts GPU replicas' times against one objective.
struct Judge {
    objective: Objective,
    timed: Rate,
    late: Rate,
}

impl Load {
    pub fn set_objectives(&mut self, objectives: &[Objective]) {
        if !self.judges.iter().map(|judge| &judge.objective).eq(objectives) {
            let judge = |it: &Objective| Judge { objective: it.clone(), timed: Rate::default(), late: Rate::default() };
            self.judges = objectives.iter().map(judge).collect();
        }
    }

    /// Counts a request that already has its replica.
    pub fn count_placed(&mut self, now: Duration, is_on_gpu: bool) {
        self.arrivals.count(now);
        if is_on_gpu {
            self.on_gpus.count(now);
        }
    }

    pub fn judge(&mut self, now: Duration, metric: SloMetric, took: Duration) {
        for judge in self.judges.iter_mut().filter(|judge| judge.objective.metric == metric) {
            judge.count(now, took);
        }
    }

    /// Judges a wait that the client gave up on. It counts only if it was already late, or an overload in which
    /// every client times out would show no lateness.
    pub fn judge_unfinished(&mut self, now: Duration, metric: SloMetric, waited: Duration) {
        for judge in self.judges.iter_mut().filter(|it| it.objective.metric == metric && waited > it.objective.target.0)
        {
            judge.count(now, waited);
        }
    }

    pub fn report(&self, now: Duration) -> RouterLoad {
        let on_gpus = self.on_gpus.per_second(now);
        let lateness = |judge: &Judge| Lateness {
            timed_per_second: judge.timed.per_second(now),
            late_per_second: judge.late.per_second(now),
        };
        RouterLoad {
            requests_per_second: (self.arrivals.per_second(now) - on_gpus).max(0.0),
            gpu_requests_per_second: on_gpus,
            gpu_lateness: self.judges.iter().map(lateness).collect(),
            // One stream can stay open for hours, and the operator ignores a whole report if any figure is wild.
            core_seconds: self.core_seconds.map(|cost| cost.min(RouterLoad::MOST_CORE_SECONDS)),
            ..RouterLoad::default()
        }
    }
}

impl Judge {
    fn count(&mut self, now: Duration, took: Duration) {
        self.timed.count(now);
        if took > self.objective.target.0 {
            self.late.count(now);
        }
    }
}

#[test]
fn a_stream_that_lasted_for_hours_does_not_spoil_the_report() {
    let report = |cost| Load { core_seconds: Some(cost), ..Load::default() }.report(Duration::from_secs(60));
    assert_eq!([0.5, 7200.0].map(|cost| report(cost).core_seconds), [Some(0.5), Some(3600.0)]);
    assert!(report(7200.0).makes_sense());
}
