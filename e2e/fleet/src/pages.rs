//! What the operator polls: each router's load, and each agent's windows or GPUs' draw.
//! One listener has all their addresses.

use std::{
    convert::Infallible,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use gleaner_crds::{GuardSamples, NodePlanSpec, PlannedJob, names};
use gleaner_policy::cores::guard::{Load, Observations, Reach, Signal, Window};
use gleaner_telemetry::reports::RouterLoad;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::Shared;

/// Each GPU draws by who holds it. An idle one draws nothing.
#[derive(Clone, Copy, Default)]
pub struct GpuWatts {
    pub trainer: f64,
    pub server: f64,
}

pub async fn serve(shared: Arc<Shared>) -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", names::METRICS_PORT as u16)).await?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (shared, Ok(own)) = (shared.clone(), stream.local_addr()) else { continue };
            let answer = service_fn(move |request: Request<Incoming>| {
                let page = page(&shared, own.ip(), request.uri().path()).unwrap_or_default();
                let is_dead = is_dead(&shared, own.ip());
                async move {
                    if is_dead {
                        std::future::pending::<()>().await;
                    }
                    Ok::<_, Infallible>(Response::new(page))
                }
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
        }
    });
    Ok(())
}

fn is_dead(shared: &Shared, address: IpAddr) -> bool {
    shared.state().residents.get(&address).and_then(|it| it.service.as_ref()).is_some_and(|it| it.starts_with("dead-"))
}

fn page(shared: &Shared, address: IpAddr, path: &str) -> Option<String> {
    let state = shared.state();
    let resident = state.residents.get(&address)?;
    if path == RouterLoad::PATH {
        return serde_json::to_string(&load(resident.service.as_ref()?, state.is_noisy)).ok();
    }
    if path == "/metrics" {
        return Some(gpu_metrics(&resident.node, &state.agents.get(&resident.node)?.plan, state.gpu_watts));
    }
    let jobs = state.agents.get(&resident.node)?.plan.cores.jobs.iter();
    let jobs = jobs.map(|job| (job.uid.clone(), (&observations(job, state.is_noisy)).into())).collect();
    drop(state);
    serde_json::to_string(&GuardSamples { jobs }).ok()
}

/// Returns the GPUs agent's metrics for a node of eight GPUs, of which each trainer holds three.
fn gpu_metrics(node: &str, plan: &NodePlanSpec, watts: GpuWatts) -> String {
    let trained_on = plan.cores.trainers.len() * 3;
    let gpu = |number: usize| {
        let server = number.checked_sub(trained_on).and_then(|place| plan.gpu_servers.get(place));
        let drawn = if number < trained_on { watts.trainer } else { server.map_or(0.0, |_| watts.server) };
        let uuid = format!("gpu=\"{node}-{number}\"");
        let holder = server.map(|it| {
            format!(
                "gleaner_gpu_holder_info{{{uuid},inference={:?},inference_namespace={:?}}} 1\n",
                it.service, it.pod.namespace
            )
        });
        format!("gleaner_gpu_power_watts{{{uuid},product=\"a stand-in\"}} {drawn}\n{}", holder.unwrap_or_default())
    };
    (0..8).map(gpu).collect()
}

/// Returns the load that one of a service's two routers reports. With noise, each service has its own rate, and each
/// report is off by about a tenth.
fn load(service: &str, is_noisy: bool) -> RouterLoad {
    let error = (0..3).map(|_| fastrand::f64() - 0.5).sum::<f64>() / 5.0;
    let rate = if is_noisy { (10.0 + 190.0 * share(service)) * (1.0 + error) } else { 50.0 };
    // A third router adds its load during a rollout. With no noise, the service must come back to its size after that.
    let core_seconds = Some(if is_noisy { 0.02 } else { 0.018 });
    match service.starts_with("gpu") {
        true => RouterLoad { gpu_requests_per_second: rate, ..RouterLoad::default() },
        false => RouterLoad { requests_per_second: rate, core_seconds, ..RouterLoad::default() },
    }
}

/// Returns the observations of a job with steps of half a second that has long been watched, so that its dose is earned
/// at once. Offline work ran in every other window until the last few, and costs the job 0.5%. With noise each window
/// is off by up to 1%.
fn observations(job: &PlannedJob, is_noisy: bool) -> Observations {
    let regime = job.regime.to_policy();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let windows = regime.window.into_iter().flat_map(|length| {
        let latest = (now.as_millis() / length.as_millis()) as u32;
        let runs = move |number: u32| match latest - number {
            ..4 => regime.dose.reach_at(length * number, length) != Reach::Paused,
            _ => number.is_multiple_of(2),
        };
        let noise = move |number: u32| f64::from(is_noisy) * 0.02 * (share((&job.uid, number)) - 0.5);
        let step_time = move |number| 0.005 * f64::from(runs(number)) + noise(number);
        (latest - 64..latest).map(move |number| Window {
            start: length * number,
            load: Load { offline: runs(number).into(), ..Load::default() },
            change: Some(step_time(number) - step_time(number - 1)),
            is_stalled: false,
            apart_yield: 1.0,
        })
    });
    Observations { signal: Some((Signal::Counter, Duration::from_millis(500))), windows: windows.collect() }
}

/// Returns a number from 0 to 1 that is always the same for one seed.
fn share(seed: impl Hash) -> f64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() as f64 / u64::MAX as f64
}
