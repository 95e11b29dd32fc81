//! `gleaner-router`: the load balancer of one online service.

mod activity;
mod attempt;
mod connections;
mod grpc;
mod headers;
mod inspect;
mod list;
mod listener;
mod load;
mod memory;
mod metrics;
mod pool;
mod proxy;
mod refusal;
mod reply;
mod request;
mod sequences;
#[cfg(test)]
mod tests;
mod tokens;
mod upload;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Json, Router, routing::get};
use clap::Parser;
use gleaner_telemetry::{Component, reports::RouterLoad};
use kube::{Api, Client};

use self::{listener::Limits, pool::Pool};

#[derive(Parser)]
#[command(name = "gleaner-router", version, about = "Spreads one service's requests over its replicas")]
struct Options {
    /// The ConfigMap, in this pod's namespace, that lists the replicas
    #[arg(long, required_unless_present = "backends_file")]
    backends: Option<String>,
    /// A list to start from, so that the API server need not be there
    #[arg(long)]
    backends_file: Option<PathBuf>,
    #[arg(long, default_value = "[::]:8000")]
    listen: SocketAddr,
    /// The address of /metrics, /healthz and /readyz
    #[arg(long, default_value = "[::]:9090")]
    metrics_listen: SocketAddr,
    /// How long to go on accepting after SIGTERM, while the Service forgets this pod
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    linger: Duration,
}

// One thread costs the least per request, and a service that needs more has more routers.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    gleaner_telemetry::init_logging();
    gleaner_telemetry::exit_code(run(options).await)
}

async fn run(options: Options) -> anyhow::Result<()> {
    let component = Component::start()?;
    let pool = Arc::new(Pool::new(&component));
    let for_load = pool.clone();
    let load = Router::new().route(RouterLoad::PATH, get(async move || Json(for_load.load())));
    component.serve_routes_and(load, options.metrics_listen).await?;
    let listener = gleaner_telemetry::listen(options.listen)?;
    if let Some(path) = &options.backends_file {
        pool.set(list::read(path).with_context(|| format!("cannot read {}", path.display()))?);
        component.set_ready(true);
    }
    if let Some(name) = options.backends {
        let api = Api::default_namespaced(Client::try_default().await?);
        tokio::spawn(list::follow(api, name, pool.clone(), component.clone()));
    }
    let stopping = async {
        component.shutdown.cancelled().await;
        tokio::time::sleep(options.linger).await;
    };
    listener::serve(listener, pool, Limits::default(), stopping).await;
    Ok(())
}

/// Locks a mutex and ignores poisoning, since no critical section here can leave its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
