//! Reads each job's progress, and serves the guard's samples to the operator.

use std::{
    collections::HashMap,
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use axum::{Json, Router, routing::get};
use gleaner_crds::{GUARD_SAMPLES_PATH, GuardSamples, PlannedJob, ProgressCounter};
use gleaner_node::gpus::BusyTimes;
use gleaner_policy::guard::Reading;
use gleaner_telemetry::scrape::Scraper;
use tokio::{sync::watch, time::MissedTickBehavior};

use super::State;
use crate::{
    feeds::{AllocationFeed, PlanFeed},
    unix_time,
};

/// Each job's latest reading, by UID.
pub(super) type ReadingFeed = watch::Receiver<HashMap<String, Reading>>;
/// When the operator last fetched the samples.
pub(super) type PollFeed = watch::Receiver<Option<Instant>>;

pub(super) fn routes(state: watch::Receiver<State>) -> (Router, PollFeed) {
    let (polled, polls) = watch::channel(None);
    let samples = async move || {
        polled.send_replace(Some(Instant::now()));
        let jobs = state.borrow().observations.clone().into_iter().map(|(uid, seen)| (uid, seen.into()));
        Json(GuardSamples { jobs: jobs.collect() })
    };
    (Router::new().route(GUARD_SAMPLES_PATH, get(samples)), polls)
}

pub(super) struct Sources {
    pub plans: PlanFeed,
    pub allocations: AllocationFeed,
    /// The GPUs agent's state folder.
    pub gpus_state: Option<PathBuf>,
    pub period: Duration,
}

impl Sources {
    pub fn follow(self) -> ReadingFeed {
        let (readings, feed) = watch::channel(HashMap::new());
        tokio::spawn(async move {
            let scraper = Scraper::new(self.period * 2);
            let mut ticks = tokio::time::interval(self.period.max(Duration::from_millis(1)));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            // Often only one of a job's pods has the counter, so each failure moves on to the next.
            let mut failures = HashMap::<String, usize>::new();
            loop {
                ticks.tick().await;
                let planned = self.plans.borrow().clone();
                let jobs = &planned.spec.cores.jobs;
                let reads =
                    jobs.iter().map(|job| self.read(&scraper, job, failures.get(&job.uid).copied().unwrap_or(0)));
                let mut latest = HashMap::new();
                for (job, reading) in jobs.iter().zip(futures::future::join_all(reads).await) {
                    match reading {
                        Some(reading) => _ = latest.insert(job.uid.clone(), reading),
                        None => *failures.entry(job.uid.clone()).or_default() += 1,
                    }
                }
                failures.retain(|uid, _| jobs.iter().any(|job| job.uid == *uid));
                readings.send_replace(latest);
            }
        });
        feed
    }

    async fn read(&self, scraper: &Scraper, job: &PlannedJob, failures: usize) -> Option<Reading> {
        if let Some(counter) = &job.counter {
            let address = job.addresses.get(failures.checked_rem(job.addresses.len())?)?;
            let reading = scrape(scraper, address, counter).await;
            return reading.inspect_err(|error| tracing::debug!(%error, job.name, "cannot read progress")).ok();
        }
        let (pod, allocations) = (job.gpu_pod.as_ref()?, self.allocations.borrow().clone()?);
        let held = allocations.iter().find(|held| held.is(&pod.namespace, &pod.name))?;
        // The ID of a shared GPU or a MIG slice is no GPU's UUID, so it gives no reading.
        let uuid = held.device_ids(gleaner_crds::names::NVIDIA_GPU).pop_first()?;
        BusyTimes::read(self.gpus_state.as_ref()?).ok()?.of(uuid)
    }
}

async fn scrape(scraper: &Scraper, address: &str, counter: &ProgressCounter) -> anyhow::Result<Reading> {
    let page = scraper.scrape(SocketAddr::new(address.parse()?, counter.port.try_into()?), &counter.path).await?;
    Ok(Reading { at: unix_time(), total: page.sum(&counter.metric)? })
}
