//! This node's part in each job's guard. It records windows, and is stricter than the operator asks when its own
//! evidence calls for that or when the operator is unreachable.

use std::{collections::HashMap, time::Duration};

use gleaner_policy::cores::guard::{Borrowing, Evidence, Observations, Reading, Regime, Restraint, Sampler, Signal};

use super::{JobPlan, Progress};

pub(super) struct Guards {
    node_cpus: usize,
    /// Guards are keyed by the job's UID.
    jobs: HashMap<String, Guard>,
}

struct Guard {
    sampler: Sampler,
    evidence: Evidence,
    /// This node's own evidence supports this regime.
    own: Regime,
    /// `own` was last computed with this newest window, and with or without a progress signal.
    judged: (Option<Duration>, bool),
}

impl Guards {
    pub fn new(node_cpus: usize) -> Self {
        Self { node_cpus, jobs: HashMap::new() }
    }

    pub fn read(&mut self, job: &str, now: Duration, readings: &[(Signal, Reading)], training_cpus: f64) {
        if let Some(guard) = self.jobs.get_mut(job) {
            guard.sampler.read(now, readings, training_cpus);
        }
    }

    /// Accounts for what borrowers did since the last iteration, and returns what they may do now.
    pub fn turn(&mut self, jobs: &[JobPlan], progress: &Progress, borrowing: Borrowing) -> Restraint {
        self.jobs.retain(|uid, _| jobs.iter().any(|job| job.uid == *uid));
        let sampler = || Sampler::new(self.node_cpus);
        let regime = |job: &JobPlan| {
            let guard = self.jobs.entry(job.uid.clone()).or_insert_with(|| Guard::new(sampler()));
            if progress.has_clock_jumped {
                guard.sampler = sampler();
            }
            guard.sampler.account(progress.now, job.regime.window, borrowing);
            guard.regime(job, progress)
        };
        Restraint::of(&jobs.iter().map(regime).collect::<Vec<_>>(), progress.now)
    }

    pub fn observations(&self) -> HashMap<String, Observations> {
        self.jobs.iter().map(|(uid, guard)| (uid.clone(), guard.sampler.observations())).collect()
    }
}

impl Guard {
    fn new(sampler: Sampler) -> Self {
        Self { sampler, evidence: Evidence::default(), own: Regime::default(), judged: (None, false) }
    }

    fn regime(&mut self, job: &JobPlan, progress: &Progress) -> Regime {
        let has_signal = self.sampler.signal().is_some();
        let latest = (self.sampler.newest_window().map(|window| window.start), has_signal);
        if std::mem::replace(&mut self.judged, latest) != latest {
            let own = Regime { window: job.regime.window, ..self.own };
            self.own = own.next(progress.now, job.budget, &mut self.evidence, &[self.sampler.observations()]);
        }
        // Often only the first rank shows progress, so the other nodes rely on the operator's judgement.
        let is_vouched_for = progress.is_operator_watching && !progress.has_clock_jumped;
        let told = if has_signal || is_vouched_for { job.regime } else { job.regime.unmeasured() };
        let is_on_its_own = has_signal && !is_vouched_for && told.window.is_some();
        if is_on_its_own || told.is_over(&self.evidence, job.budget) { told.min(self.own) } else { told }
    }
}
