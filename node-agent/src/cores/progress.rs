//! Reads every signal that may show a job's progress. The guard picks among them.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_crds::{Mode, NodePlanSpec, PlannedJob, PodRef, ProgressCounter, ProgressLog};
use gleaner_kubelet::pod_resources::PodResources;
use gleaner_node::{
    gpus::{GpuCounter, GpuTotals},
    progress::{LogFollower, network_bytes, rdma_bytes},
};
use gleaner_policy::cores::guard::{Reading, Signal};
use gleaner_telemetry::scrape::Scraper;
use tokio::{sync::watch, time::MissedTickBehavior};

use super::State;
use crate::{
    feeds::{AllocationFeed, PlanFeed},
    gpus::holdings::{Directory, Holding},
    unix_time,
};

/// Holds the latest round of readings, by the job's UID.
type Readings = HashMap<String, Vec<(Signal, Reading)>>;
pub(super) type ReadingFeed = watch::Receiver<Readings>;

#[derive(Clone)]
pub(super) struct Sources {
    pub plans: PlanFeed,
    pub allocations: AllocationFeed,
    pub state: watch::Receiver<State>,
    /// The GPUs agent keeps its state in this folder.
    pub gpus_state: Option<PathBuf>,
    pub pod_logs: Option<PathBuf>,
    pub period: Duration,
}

/// Maps the UIDs of a job and a pod to the pod's log follower and the pattern that it was given.
type Logs = HashMap<(String, String), (Option<ProgressLog>, LogFollower)>;

impl Sources {
    pub fn follow(self) -> ReadingFeed {
        let (readings, feed) = watch::channel(HashMap::new());
        tokio::spawn(async move {
            let mut counters = Counters { scraper: Scraper::new(self.period * 2), failures: HashMap::new() };
            let mut logs = Logs::new();
            let mut ticks = tokio::time::interval(self.period.max(Duration::from_millis(1)));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let planned = self.plans.borrow().clone();
                let sources = self.clone();
                // A job's progress is read only in Enforce mode, where lending could slow it.
                if planned.spec.cores.mode != Mode::Enforce {
                    logs.clear();
                    continue;
                }
                let scrapes = counters.read(&planned.spec.cores.jobs);
                let files = tokio::task::spawn_blocking({
                    let planned = planned.clone();
                    move || (sources.read_files(&planned.spec, &mut logs), logs)
                });
                let (scraped, files) = tokio::join!(scrapes, files);
                let mut round;
                (round, logs) = files.unwrap_or_default();
                scraped.into_iter().for_each(|(uid, it)| round.entry(uid).or_default().push((Signal::Counter, it)));
                readings.send_replace(round);
            }
        });
        feed
    }

    fn read_files(&self, spec: &NodePlanSpec, logs: &mut Logs) -> Readings {
        let jobs = &spec.cores.jobs;
        logs.retain(|(job_uid, pod_uid), (pattern, _)| {
            jobs.iter()
                .any(|job| job.uid == *job_uid && job.log == *pattern && job.pods.iter().any(|it| it.uid == *pod_uid))
        });
        let totals = self.gpus_state.as_deref().and_then(|state| GpuTotals::read(state).ok()).unwrap_or_default();
        let directory = Directory { claimed: &spec.claimed_gpus, totals: &totals };
        let now = |total| Reading { at: unix_time(), total };
        let of_job = |job: &PlannedJob| {
            let has_the_ports = jobs.len() == 1 && self.has_the_ports(job, directory);
            let mut readings = vec![
                (Signal::Log, self.logged_steps(logs, job)),
                (Signal::NetworkBytes, self.network_bytes(job).map(now)),
                (Signal::RdmaBytes, has_the_ports.then(|| rdma_bytes("/sys".as_ref())).flatten().map(now)),
            ];
            readings.extend(self.of_gpus(job, directory));
            (job.uid.clone(), readings.into_iter().filter_map(|(signal, reading)| Some((signal, reading?))).collect())
        };
        jobs.iter().map(of_job).collect()
    }

    /// Returns the logged steps, summed over the job's pods, since any one of them may be the one that logs.
    fn logged_steps(&self, logs: &mut Logs, job: &PlannedJob) -> Option<Reading> {
        let readings = job.pods.iter().filter_map(|pod| self.follower(logs, job, pod)?.read());
        readings.reduce(|a, b| Reading { at: a.at.max(b.at), total: a.total + b.total })
    }

    /// Returns true if the node's RDMA counters reflect its only job. They cover the whole node, so the job must span
    /// nodes and have this node's GPUs to itself.
    fn has_the_ports(&self, job: &PlannedJob, directory: Directory) -> bool {
        let allocations = self.allocations.borrow().clone().unwrap_or_default();
        let mut holders = allocations.pods.iter().filter(|held| !directory.holdings(held).is_empty());
        job.spans_nodes && holders.all(|held| is_of(job, held))
    }

    fn follower<'a>(&self, logs: &'a mut Logs, job: &PlannedJob, pod: &PodRef) -> Option<&'a mut LogFollower> {
        let root = self.pod_logs.as_deref()?;
        let start = || {
            // A pattern that does not compile is reported in the job's status.
            let pattern = job.log.as_ref().and_then(|log| log.compile().ok());
            (
                job.log.clone(),
                LogFollower::new(root.join(format!("{}_{}_{}", pod.namespace, pod.name, pod.uid)), pattern),
            )
        };
        Some(&mut logs.entry((job.uid.clone(), pod.uid.clone())).or_insert_with(start).1)
    }

    fn network_bytes(&self, job: &PlannedJob) -> Option<f64> {
        let processes = self.state.borrow().processes.clone();
        let of_pod = |pod: &PodRef| network_bytes(Path::new("/proc"), *processes.get(&pod.uid)?);
        (!job.host_network).then(|| job.pods.iter().map(of_pod).sum())?
    }

    /// Returns the readings of a job's GPUs. There are none unless all are whole, since a GPU's counters sum its slices.
    fn of_gpus(&self, job: &PlannedJob, directory: Directory) -> [(Signal, Option<Reading>); 4] {
        let allocations = self.allocations.borrow().clone().unwrap_or_default();
        let held = allocations.pods.iter().filter(|held| is_of(job, held));
        let holdings: BTreeSet<_> = held.flat_map(|held| directory.holdings(held)).collect();
        let uuids = holdings.iter().map(Holding::whole).collect::<Option<Vec<_>>>().unwrap_or_default();
        let totals = directory.totals;
        [
            (Signal::NvlinkBytes, totals.of(GpuCounter::NvlinkBytes, &uuids)),
            (Signal::TensorActivity, totals.of(GpuCounter::TensorActivity, &uuids)),
            (Signal::PcieBytes, totals.of(GpuCounter::PcieBytes, &uuids)),
            // With several GPUs, utilisation says nothing, since NCCL shows 100% while it waits.
            (Signal::GpuUtilisation, job.gpu_pod.as_ref().and_then(|_| totals.of(GpuCounter::Utilisation, &uuids))),
        ]
    }
}

fn is_of(job: &PlannedJob, held: &PodResources) -> bool {
    job.pods.iter().any(|pod| held.is(&pod.namespace, &pod.name))
}

struct Counters {
    scraper: Scraper,
    /// Failed scrapes are counted by the job's UID. Often only one of a job's pods has the counter, so each failure
    /// moves on to the next pod.
    failures: HashMap<String, usize>,
}

impl Counters {
    async fn read(&mut self, jobs: &[PlannedJob]) -> Vec<(String, Reading)> {
        self.failures.retain(|uid, _| jobs.iter().any(|job| job.uid == *uid));
        let scraped = futures::future::join_all(jobs.iter().map(|job| self.read_one(job))).await;
        let mut readings = Vec::new();
        for (job, reading) in jobs.iter().zip(scraped) {
            match reading {
                Some(reading) => readings.push((job.uid.clone(), reading)),
                None => *self.failures.entry(job.uid.clone()).or_default() += 1,
            }
        }
        readings
    }

    async fn read_one(&self, job: &PlannedJob) -> Option<Reading> {
        let failures = self.failures.get(&job.uid).copied().unwrap_or(0);
        let address = job.addresses.get(failures.checked_rem(job.addresses.len())?)?;
        let reading = scrape(&self.scraper, address, job.counter.as_ref()?).await;
        reading.inspect_err(|error| tracing::debug!(%error, job.name, "cannot read progress")).ok()
    }
}

async fn scrape(scraper: &Scraper, address: &str, counter: &ProgressCounter) -> anyhow::Result<Reading> {
    let page = scraper.scrape(SocketAddr::new(address.parse()?, counter.port.try_into()?), &counter.path).await?;
    Ok(Reading { at: unix_time(), total: page.sum(&counter.metric)? })
}
