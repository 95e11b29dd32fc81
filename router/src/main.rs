//! `gleaner-router`: the load balancer of one online service.

mod connections;
mod list;
mod metrics;
mod pool;
mod proxy;
mod refusal;
mod reply;
#[cfg(test)]
mod tests;
mod upload;

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Json, Router, routing::get};
use clap::Parser;
use gleaner_telemetry::{Component, reports::RouterLoad};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use kube::{Api, Client};
use tokio::{net::TcpListener, sync::watch};

use self::{pool::Pool, proxy::Proxy};

#[derive(Parser)]
#[command(name = "gleaner-router", version, about = "Spreads one service's requests over its replicas")]
struct Options {
    /// The ConfigMap, in this pod's namespace, that lists the replicas
    #[arg(long, required_unless_present = "backends_file")]
    backends: Option<String>,
    /// A list to start from, so that the API server need not be there
    #[arg(long)]
    backends_file: Option<PathBuf>,
    #[arg(long, default_value = "0.0.0.0:8000")]
    listen: SocketAddr,
    /// The address of /metrics, /healthz and /readyz
    #[arg(long, default_value = "0.0.0.0:9090")]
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
    let listener =
        TcpListener::bind(options.listen).await.with_context(|| format!("cannot listen on {}", options.listen))?;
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
    serve(listener, Proxy::new(pool), stopping).await;
    Ok(())
}

/// Serves connections until `stopping` completes, and then finishes the requests in flight before it returns.
async fn serve(listener: TcpListener, proxy: Proxy, stopping: impl Future) {
    let proxy = Arc::new(proxy);
    let connections = watch::Sender::new(());
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http2().max_concurrent_streams(1024);
    let accept = async {
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            _ = stream.set_nodelay(true);
            let proxy = proxy.clone();
            let service = service_fn(move |request| {
                let proxy = proxy.clone();
                async move { Ok::<_, Infallible>(proxy.handle(request).await) }
            });
            let connection = server.serve_connection(TokioIo::new(stream), service).into_owned();
            let mut closing = connections.subscribe();
            tokio::spawn(async move {
                tokio::pin!(connection);
                tokio::select! {
                    _ = &mut connection => return,
                    _ = closing.changed() => connection.as_mut().graceful_shutdown(),
                }
                _ = connection.await;
            });
        }
    };
    tokio::select! {
        () = accept => {}
        _ = stopping => {}
    }
    drop(listener);
    connections.send_replace(());
    connections.closed().await;
}

/// Locks a mutex and ignores poisoning, since no critical section here can leave its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
