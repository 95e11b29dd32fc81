//! This node's part in each job's guard: it pauses on time, samples, and may be stricter than told.

use std::{collections::HashMap, time::Duration};

use gleaner_policy::guard::{Level, Observations, Offline, Sampler};

use super::{JobPlan, Progress};

#[derive(Default)]
pub(super) struct Guards {
    jobs: HashMap<String, Guard>,
    waiting: f64,
}

#[derive(Default)]
struct Guard {
    sampler: Sampler,
    step: Option<Duration>,
    /// The plan under which this node's own trials were last judged, the newest of them, and the verdict.
    judged: Option<(JobPlan, Option<Duration>, bool)>,
}

impl Guards {
    /// The strictest level of any job, and whether any of them wants offline work paused.
    pub fn restraint(&mut self, jobs: &[JobPlan], progress: &Progress) -> (Level, bool) {
        // Work that was found to harm training stays stopped, whatever the time.
        let stands = |guard: &Guard| !progress.has_clock_jumped || matches!(guard.judged, Some((.., true)));
        self.jobs.retain(|uid, guard| stands(guard) && jobs.iter().any(|job| job.uid == *uid));
        let level = |job: &JobPlan| {
            let own = self.jobs.get_mut(&job.uid).map_or(Level::Apart, |guard| guard.laxest_level(job, progress));
            job.regime.level_in_force().max(own)
        };
        let level = jobs.iter().map(level).max().unwrap_or_default();
        let mut schedules = jobs.iter().filter(|_| !progress.has_clock_jumped).filter_map(|job| job.regime.schedule());
        (level, schedules.any(|schedule| schedule.is_paused(progress.now)))
    }

    pub fn sample(&mut self, jobs: &[JobPlan], progress: &Progress, offline: Offline, waiting: f64) {
        self.waiting = waiting;
        for job in jobs {
            let guard = self.jobs.entry(job.uid.clone()).or_default();
            let reading = progress.readings.get(&job.uid).copied();
            guard.sampler.observe(progress.now, job.regime.schedule(), reading, offline);
            guard.step = guard.sampler.step(progress.now);
        }
    }

    pub fn observations(&self) -> HashMap<String, Observations> {
        self.jobs.iter().map(|(uid, guard)| (uid.clone(), guard.observations(self.waiting))).collect()
    }
}

impl Guard {
    fn laxest_level(&mut self, job: &JobPlan, progress: &Progress) -> Level {
        if self.is_over(job) {
            Level::NoOffline
        } else if job.regime.is_from_the_future(progress.now) {
            Level::Apart
        } else if self.step.is_some() || progress.is_operator_watching {
            // Often only the first rank has a counter, and then the operator speaks for it.
            Level::Soak
        } else {
            Level::Apart
        }
    }

    fn is_over(&mut self, job: &JobPlan) -> bool {
        let newest = self.sampler.trials().last().map(|trial| trial.at);
        match &self.judged {
            Some((plan, at, verdict)) if plan == job && *at == newest => *verdict,
            _ => {
                let verdict = job.regime.is_over(job.budget, &[self.observations(0.0)]);
                self.judged = Some((job.clone(), newest, verdict));
                verdict
            }
        }
    }

    fn observations(&self, waiting: f64) -> Observations {
        Observations { step: self.step, trials: self.sampler.trials().to_vec(), waiting }
    }
}
