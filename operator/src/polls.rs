//! Polls agents, routers and workers for what moves too fast for a status. The operator only ever
//! calls out, so nobody needs credentials to reach it.

use std::{
    collections::HashMap,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use gleaner_crds::{GUARD_SAMPLES_PATH, GuardSamples, JobSamples, names};
use gleaner_telemetry::{
    reports::{RouterLoad, ShardProgress},
    scrape::{self, Scraper},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::{
    cluster::{Cluster, Snapshot, pods},
    gpu_power::{self, GpuPower},
    tasks::{Finished, Tasks},
};

const TIMEOUT: Duration = Duration::from_secs(3);
/// Reports are kept in memory, and any pod can pose as a router or a worker.
const LONGEST_REPORT: usize = 128 << 10;
const CONCURRENT_POLLS: u32 = 64;
/// A pod's last answer is used for this long after it stops answering.
const KEPT_FOR: Duration = Duration::from_secs(30);

/// Each pod's last answer is kept under the pod's UID.
pub struct Answers<T>(HashMap<String, (Instant, Arc<T>)>);

/// Each field is `None` until its pods have all been polled once.
#[derive(Clone, Default)]
pub struct Polled {
    pub agents: Option<Arc<Answers<GuardSamples>>>,
    pub routers: Option<Arc<Answers<RouterLoad>>>,
    pub workers: Option<Arc<Answers<ShardProgress>>>,
    /// GPUs agents are polled only under a power budget.
    pub gpus: Option<Arc<Answers<Vec<GpuPower>>>>,
}

impl<T> Answers<T> {
    pub fn of(&self, pod: &Pod) -> Option<&T> {
        self.0.get(pod.metadata.uid.as_ref()?).map(|(_, answer)| answer.as_ref())
    }

    #[cfg(test)]
    pub fn new(answers: impl IntoIterator<Item = (&'static str, T)>) -> Self {
        Self(answers.into_iter().map(|(uid, answer)| (uid.into(), (Instant::now(), answer.into()))).collect())
    }
}

impl Answers<GuardSamples> {
    /// Groups the samples by the job's UID. A job has one entry for each node that reports on it.
    pub fn by_job(&self) -> HashMap<&str, Vec<&JobSamples>> {
        let mut by_job = HashMap::<_, Vec<_>>::new();
        for (uid, samples) in self.0.values().flat_map(|(_, samples)| &samples.jobs) {
            by_job.entry(uid.as_str()).or_default().push(samples);
        }
        by_job
    }
}

pub async fn run(cluster: &Cluster, latest: watch::Sender<Polled>) {
    let is_agent =
        |snapshot: &Snapshot, pod: &Pod| snapshot.is_agent(pod, names::CORES_AGENT) && has_job(snapshot, pod);
    let is_worker = |snapshot: &Snapshot, pod: &Pod| snapshot.batch_of(pod).is_some();
    // A window lasts 16 s or more, so a large cluster's agents need not be asked as often.
    let between_samples = |snapshot: &Snapshot| (snapshot.all.nodes.len() as u64 / 100).clamp(2, 8);
    // Each round of answers is a write for each batch job that runs.
    let between_writes = |snapshot: &Snapshot| {
        let running = snapshot.all.batches.iter().flat_map(|batch| &batch.status).filter(|status| status.workers > 0);
        (running.count() as u64 * 4).max(10)
    };
    // Routers are the most numerous, and a large cluster's passes are too far apart to use an answer every second.
    let between_loads = |snapshot: &Snapshot| (snapshot.all.services.len() as u64 / 150).clamp(1, 3);
    let samples = Page { path: GUARD_SAMPLES_PATH, most_bytes: usize::MAX, read: json };
    let load = Page { path: RouterLoad::PATH, most_bytes: LONGEST_REPORT, read: json };
    let progress = Page { path: ShardProgress::PATH, most_bytes: LONGEST_REPORT, read: json };
    let gpus = async {
        while !cluster.has_power_budget() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let is_asked = |it: &Snapshot, pod: &Pod| it.power_budget().is_some() && it.is_agent(pod, names::GPUS_AGENT);
        let draw = Page { path: "/metrics", most_bytes: usize::MAX, read: |page| Ok(gpu_power::read(page)) };
        poll(cluster, is_asked, draw, between_samples, |it| latest.send_modify(|all| all.gpus = Some(it))).await;
    };
    tokio::join!(
        gpus,
        poll(cluster, is_agent, samples, between_samples, |it| latest.send_modify(|all| all.agents = Some(it))),
        poll(cluster, Snapshot::is_router, load, between_loads, |it| latest.send_modify(|all| all.routers = Some(it))),
        poll(cluster, is_worker, progress, between_writes, |it| latest.send_modify(|all| all.workers = Some(it))),
    );
}

struct Page<T> {
    path: &'static str,
    most_bytes: usize,
    read: fn(&scrape::Page) -> anyhow::Result<T>,
}

fn json<T: DeserializeOwned>(page: &scrape::Page) -> anyhow::Result<T> {
    Ok(serde_json::from_str(&page.0)?)
}

async fn poll<T: 'static>(
    cluster: &Cluster,
    is_asked: impl Fn(&Snapshot, &Pod) -> bool,
    page: Page<T>,
    period_seconds: impl Fn(&Snapshot) -> u64,
    publish: impl Fn(Arc<Answers<T>>),
) {
    let scraper = Rc::new(Scraper::new(TIMEOUT));
    let page = Rc::new(page);
    let mut polls = Tasks::new(CONCURRENT_POLLS);
    let mut kept = HashMap::new();
    for round in 0_u64.. {
        let snapshot = cluster.snapshot();
        let asked = snapshot.all.pods.iter().filter(|pod| pods::is_placed(pod) && is_asked(&snapshot, pod));
        let asked: HashMap<_, _> = asked.filter_map(|pod| Some((pod.uid()?, address(pod)?))).collect();
        let period = Duration::from_secs(period_seconds(&snapshot));
        drop(snapshot);
        for (uid, &address) in &asked {
            let scraper = scraper.clone();
            let page = page.clone();
            let poll = async move {
                let answer = fetch(&scraper, address, &page).await;
                answer.inspect_err(|error| tracing::debug!(%address, page.path, %error, "no answer to a poll")).ok()
            };
            polls.start(uid.clone(), poll).await;
        }
        // A slow answer is published with the next round. In the first, it would be taken for no answer at all.
        if round == 0 {
            polls.finish_all().await;
        } else {
            polls.settle().await;
        }
        for Finished { key, output, .. } in polls.take_finished() {
            kept.extend(output.map(|answer| (key, (Instant::now(), Arc::new(answer)))));
        }
        kept.retain(|uid, (at, _)| asked.contains_key(uid) && at.elapsed() < KEPT_FOR);
        publish(Arc::new(Answers(kept.clone())));
        tokio::time::sleep(period).await;
    }
}

fn has_job(snapshot: &Snapshot, agent: &Pod) -> bool {
    pods::node(agent).and_then(|node| snapshot.plan(node)).is_some_and(|plan| !plan.spec.cores.jobs.is_empty())
}

fn address(pod: &Pod) -> Option<SocketAddr> {
    pods::running_since(pod)?;
    let port = pods::named_port(pod, "metrics")?;
    Some(SocketAddr::new(pods::address(pod, port.into())?.parse().ok()?, port))
}

async fn fetch<T>(scraper: &Scraper, address: SocketAddr, page: &Page<T>) -> anyhow::Result<T> {
    let answer = scraper.scrape(address, page.path).await?;
    anyhow::ensure!(answer.0.len() <= page.most_bytes, "it is over {} bytes", page.most_bytes);
    (page.read)(&answer)
}
