//! What the operator polls: each router's load, and each agent's trials. One listener has all their addresses.

use std::{
    convert::Infallible,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use gleaner_crds::{GuardSamples, PlannedJob, names};
use gleaner_policy::guard::{Observations, Trial};
use gleaner_telemetry::reports::RouterLoad;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::Shared;

/// A real job that holds its level has a trial in twenty minutes.
const BETWEEN_TRIALS: u64 = 60;

pub async fn serve(shared: Arc<Shared>) -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", names::METRICS_PORT as u16)).await?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (shared, Ok(own)) = (shared.clone(), stream.local_addr()) else { continue };
            let answer = service_fn(move |request: Request<Incoming>| {
                let page = page(&shared, own.ip(), request.uri().path()).unwrap_or_default();
                std::future::ready(Ok::<_, Infallible>(Response::new(page)))
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
        }
    });
    Ok(())
}

fn page(shared: &Shared, address: IpAddr, path: &str) -> Option<String> {
    let state = shared.state();
    let resident = state.residents.get(&address)?;
    if path == RouterLoad::PATH {
        return serde_json::to_string(&load(resident.service.as_ref()?, state.is_noisy)).ok();
    }
    let jobs = state.agents.get(&resident.node)?.plan.cores.jobs.iter();
    let jobs = jobs.map(|job| (job.uid.clone(), trials(job, state.is_noisy).into())).collect();
    drop(state);
    serde_json::to_string(&GuardSamples { jobs }).ok()
}

/// One of two routers'. With noise, each service has its own rate, and each report is off by about a tenth.
fn load(service: &str, is_noisy: bool) -> RouterLoad {
    let error = (0..3).map(|_| fastrand::f64() - 0.5).sum::<f64>() / 5.0;
    let rate = if is_noisy { (10.0 + 190.0 * share(service)) * (1.0 + error) } else { 50.0 };
    match service.starts_with("gpu") {
        true => RouterLoad { gpu_requests_per_second: rate, ..RouterLoad::default() },
        false => RouterLoad { requests_per_second: rate, core_seconds: Some(0.02), ..RouterLoad::default() },
    }
}

/// A full record from the moment that a regime begins, of a slowdown of 0.5%. With noise each trial is off by up to 2%.
fn trials(job: &PlannedJob, is_noisy: bool) -> Observations {
    let (regime, now) = (job.regime.to_policy(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let first = (now.as_secs() + (share(&job.uid) * BETWEEN_TRIALS as f64) as u64) / BETWEEN_TRIALS;
    let trial = |number: u64| Trial {
        at: regime.since + Duration::from_millis(number - first),
        level: Some(regime.level_in_force()),
        slowdown: Some(0.005 + f64::from(is_noisy) * 0.04 * (share((&job.uid, number)) - 0.5)),
    };
    let trials = (first..first + 64).filter(|_| regime.window.is_some()).map(trial).collect();
    Observations { step: Some(Duration::from_millis(500)), trials, waiting: 0.0 }
}

/// From 0 to 1, and always the same for one seed.
fn share(seed: impl Hash) -> f64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() as f64 / u64::MAX as f64
}
