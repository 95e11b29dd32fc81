//! Gathers what the engine has seen of each job, and serves that to the operator.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Json, Router, routing::get};
use gleaner_crds::{GUARD_SAMPLES_PATH, GuardSamples, JobSamples, RankStatus, Reclaims};
use gleaner_node::cores::{Engine, JobPlan, Plan, Rank, Reclaim};
use gleaner_telemetry::Component;
use prometheus::Histogram;
use tokio::sync::watch;

use super::State;

const PERIOD: Duration = Duration::from_secs(1);

/// Receives the time at which the operator last fetched the samples.
pub(super) type PollFeed = watch::Receiver<Option<Instant>>;

pub(super) fn routes(state: watch::Receiver<State>) -> (Router, PollFeed) {
    let (polled, polls) = watch::channel(None);
    let samples = async move || {
        polled.send_replace(Some(Instant::now()));
        Json(GuardSamples::clone(&state.borrow().samples))
    };
    (Router::new().route(GUARD_SAMPLES_PATH, get(samples)), polls)
}

pub(super) struct Sampling {
    pub samples: Arc<GuardSamples>,
    pub processes: Arc<HashMap<String, u32>>,
    node_name: String,
    next_refresh: Duration,
    /// Reclaims are keyed by the job's UID.
    reclaims: HashMap<String, Reclaims>,
    durations: Histogram,
}

impl Sampling {
    pub fn new(node_name: &str, component: &Component) -> Self {
        let help = "The time from the start of the look that showed a rank to be starved until borrowers had left.";
        Self {
            samples: Arc::default(),
            processes: Arc::default(),
            node_name: node_name.into(),
            next_refresh: Duration::ZERO,
            reclaims: HashMap::new(),
            durations: component
                .latency_histogram("gleaner_reclaim_duration_seconds", help, &[])
                .with_label_values::<&str>(&[]),
        }
    }

    pub fn count(&mut self, plan: &Plan, reclaims: &[Reclaim]) {
        for reclaim in reclaims {
            self.durations.observe(reclaim.took.as_secs_f64());
            for job in plan.jobs.iter().filter(|job| job.pods.contains(&reclaim.uid)) {
                let total = self.reclaims.entry(job.uid.clone()).or_default();
                *total = total.and(Reclaims { count: 1, slowest_millis: reclaim.took.as_millis() as i64 });
            }
        }
    }

    pub fn refresh(&mut self, now: Duration, engine: &Engine, plan: &Plan) {
        if now < self.next_refresh {
            return;
        }
        self.next_refresh = now + PERIOD;
        self.reclaims.retain(|uid, _| plan.jobs.iter().any(|job| job.uid == *uid));
        let observations = engine.observations();
        let of_job = |job: &JobPlan| {
            let mut samples = observations.get(&job.uid).map(JobSamples::from).unwrap_or_default();
            samples.ranks = ranks(&self.node_name, &engine.ranks(job));
            samples.reclaims = self.reclaims.get(&job.uid).copied().unwrap_or_default();
            (job.uid.clone(), samples)
        };
        self.samples = Arc::new(GuardSamples { jobs: plan.jobs.iter().map(of_job).collect() });
        let processes = plan.trainers.iter().filter_map(|it| Some((it.uid.clone(), engine.process_of(&it.uid)?)));
        self.processes = Arc::new(processes.collect());
    }
}

/// Returns the status of the worst ranks. Groups with the same mask in different containers are listed as one.
fn ranks(node: &str, groups: &[Rank]) -> Vec<RankStatus> {
    let mut by_mask = BTreeMap::<_, RankStatus>::new();
    for group in groups {
        let new = || RankStatus { node: node.into(), cpus: group.mask.to_string(), ..RankStatus::default() };
        let rank = by_mask.entry(group.mask).or_insert_with(new);
        rank.used_cpus += group.used_cpus;
        rank.waiting_cpus += group.waiting_cpus;
    }
    let mut ranks: Vec<_> = by_mask.into_values().collect();
    RankStatus::keep_the_worst(&mut ranks);
    ranks
}
