use std::{
    io::IsTerminal,
    net::SocketAddr,
    process::ExitCode,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, TextEncoder, core::Collector,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

/// Logs to standard error, filtered by `RUST_LOG`, and as JSON if `GLEANER_LOG_FORMAT=json`.
pub fn init_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    if std::env::var("GLEANER_LOG_FORMAT").is_ok_and(|format| format == "json") {
        logs.json().init();
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).init();
    }
}

/// Prints a failure as one line, with its causes.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", format!("{error:#}").replace('\n', " ").trim_end());
            ExitCode::FAILURE
        }
    }
}

/// Holds a running component's metrics, readiness and shutdown signal.
#[derive(Clone, Default)]
pub struct Component {
    registry: Registry,
    ready: Arc<AtomicBool>,
    scrapes: Arc<Mutex<()>>,
    pub shutdown: CancellationToken,
}

impl Component {
    /// Creates a component that shuts down on SIGTERM or SIGINT.
    pub fn start() -> anyhow::Result<Self> {
        let component = Self::default();
        component
            .gauge("gleaner_build_info", "Always 1.", &["version"])
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1.0);
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let mut signal = signal(kind)?;
            let shutdown = component.shutdown.clone();
            tokio::spawn(async move {
                signal.recv().await;
                tracing::info!("shutting down");
                shutdown.cancel();
            });
        }
        Ok(component)
    }

    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed) && !self.shutdown.is_cancelled()
    }

    /// Holds scrapes off during an update that clears series and sets them again. A scrape in between
    /// would reset alerts' timers.
    pub fn between_scrapes<T>(&self, update: impl FnOnce() -> T) -> T {
        let _held = self.scrapes.lock().unwrap_or_else(PoisonError::into_inner);
        update()
    }

    pub fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.register(GaugeVec::new(Opts::new(name, help), labels))
    }

    pub fn counter(&self, name: &str, help: &str, labels: &[&str]) -> CounterVec {
        self.register(CounterVec::new(Opts::new(name, help), labels))
    }

    /// Registers a gauge with no labels.
    pub fn plain_gauge(&self, name: &str, help: &str) -> Gauge {
        self.register(Gauge::new(name, help))
    }

    /// Registers a counter with no labels.
    pub fn plain_counter(&self, name: &str, help: &str) -> Counter {
        self.register(Counter::new(name, help))
    }

    /// Registers a histogram of seconds, with buckets from 1 ms to a minute.
    pub fn latency_histogram(&self, name: &str, help: &str, labels: &[&str]) -> HistogramVec {
        let buckets = [
            0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 2.0, 5.0, 10.0, 30.0,
            60.0,
        ];
        self.register(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels))
    }

    fn register<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect("metric names are constants");
        self.registry.register(Box::new(metric.clone())).expect("each metric is registered once");
        metric
    }

    /// Returns the routes `/metrics`, `/healthz` and `/readyz`.
    pub fn routes(&self) -> Router {
        Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .with_state(self.clone())
    }

    /// Serves [`Self::routes`] until the process ends.
    pub async fn serve_routes(&self, address: SocketAddr) -> anyhow::Result<()> {
        self.serve_routes_and(Router::new(), address).await
    }

    pub async fn serve_routes_and(&self, more: Router, address: SocketAddr) -> anyhow::Result<()> {
        let listener = crate::listen(address)?;
        tokio::spawn(axum::serve(listener, self.routes().merge(more)).into_future());
        Ok(())
    }
}

async fn metrics(State(component): State<Component>) -> impl IntoResponse {
    let page = TextEncoder::new().encode_to_string(&component.between_scrapes(|| component.registry.gather()));
    page.map(|page| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], page))
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

async fn readiness(State(component): State<Component>) -> impl IntoResponse {
    if component.is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}
