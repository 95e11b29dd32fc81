//! Stands for Triton: it has Triton's ports and metric names, and answers one request at a time,
//! as fast as its simulated GPU's clock allows. It runs no model.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use gleaner_doubles::DRIVER_ROOT;
use gleaner_telemetry::Component;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UnixStream},
    sync::Mutex,
};

#[derive(Default)]
struct Server {
    gpu: String,
    turn: Mutex<()>,
    pending: AtomicU64,
    answered: AtomicU64,
    microseconds: AtomicU64,
    /// The latest latency stands for every quantile.
    latest_microseconds: AtomicU64,
    /// While this is set, the metrics page hangs.
    is_silent: AtomicBool,
    /// The metrics page can be `missing`, `renamed`, `nonsense` or `stuck`. With `reset`, its counters start again.
    fault: Mutex<String>,
    page_at_fault: Mutex<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let gpu = std::env::var("NVIDIA_VISIBLE_DEVICES").context("this pod has no GPU")?;
    let gpu = gpu.split(',').next().unwrap_or_default().into();
    let routes = Router::new()
        .route("/v2/health/ready", get(async || ()))
        .route("/v2/models/{model}/infer", post(infer))
        .route("/metrics", get(metrics))
        .route(
            "/silence/{is_on}",
            get(async |State::<Arc<Server>>(it), Path(is_on)| it.is_silent.store(is_on, Relaxed)),
        )
        .route("/fault/{name}", get(set_fault))
        .with_state(Arc::new(Server { gpu, ..Server::default() }));
    tokio::spawn(axum::serve(TcpListener::bind("0.0.0.0:8002").await?, routes.clone()).into_future());
    let stopping = Component::start()?.shutdown.cancelled_owned();
    Ok(axum::serve(TcpListener::bind("0.0.0.0:8000").await?, routes).with_graceful_shutdown(stopping).await?)
}

async fn infer(
    State(server): State<Arc<Server>>,
    Path(model): Path<String>,
    _body: String,
) -> Result<Json<Value>, StatusCode> {
    // The request runs in a task of its own, so that a client that hangs up leaves the counts right.
    match tokio::spawn(async move { server.run().await }).await {
        Ok(Ok(())) => Ok(Json(json!({"model_name": model, "outputs": []}))),
        _ => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

impl Server {
    async fn run(&self) -> anyhow::Result<()> {
        let arrived = Instant::now();
        self.pending.fetch_add(1, Relaxed);
        let _turn = self.turn.lock().await;
        self.pending.fetch_sub(1, Relaxed);

        let mut driver = UnixStream::connect(format!("{DRIVER_ROOT}/gpu.sock")).await?;
        let mut reply = String::new();
        driver.write_all(format!("work {}\n", self.gpu).as_bytes()).await?;
        driver.read_to_string(&mut reply).await?;
        tokio::time::sleep(Duration::from_micros(reply.trim_start_matches("ok ").parse()?)).await;
        self.answered.fetch_add(1, Relaxed);
        self.microseconds.fetch_add(arrived.elapsed().as_micros() as u64, Relaxed);
        self.latest_microseconds.store(arrived.elapsed().as_micros() as u64, Relaxed);
        Ok(())
    }
}

async fn set_fault(State(server): State<Arc<Server>>, Path(name): Path<String>) {
    if name == "reset" {
        [&server.answered, &server.microseconds].into_iter().for_each(|counter| counter.store(0, Relaxed));
    }
    *server.page_at_fault.lock().await = page(&server).await;
    *server.fault.lock().await = name;
}

async fn metrics(State(server): State<Arc<Server>>) -> Result<String, StatusCode> {
    let page = page(&server).await;
    match server.fault.lock().await.as_str() {
        "missing" => Err(StatusCode::NOT_FOUND),
        "renamed" => Ok(page.replace("nv_inference", "triton")),
        "nonsense" => Ok(page.replace("} ", "} -1")),
        "stuck" => Ok(server.page_at_fault.lock().await.clone()),
        _ => Ok(page),
    }
}

async fn page(server: &Server) -> String {
    if server.is_silent.load(Relaxed) {
        std::future::pending::<()>().await;
    }
    let has_summaries = std::env::args().any(|argument| argument == "summary_latencies=true");
    let quantiles = [0.5, 0.99].into_iter().filter(|_| has_summaries).map(|quantile| {
        format!(
            "nv_inference_request_summary_us{{quantile=\"{quantile}\"}} {}\n",
            server.latest_microseconds.load(Relaxed)
        )
    });
    let series = [
        ("nv_inference_request_success", &server.answered),
        ("nv_inference_request_duration_us", &server.microseconds),
        ("nv_inference_pending_request_count", &server.pending),
    ];
    series
        .map(|(name, value)| format!("{name}{{model=\"double\",version=\"1\"}} {}\n", value.load(Relaxed)))
        .into_iter()
        .chain(quantiles)
        .collect()
}
