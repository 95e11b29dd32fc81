//! Stands for a trainer's progress counter, at `:9400/metrics`. With `--busy`, it also uses a third of a CPU.

use std::time::{Duration, Instant};

use axum::{Router, routing::get};

const STEP: Duration = Duration::from_millis(50);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    if std::env::args().any(|argument| argument == "--busy") {
        std::thread::spawn(work);
    }
    let start = Instant::now();
    let page = move || async move { format!("steps_total {:.0}\n", start.elapsed().div_duration_f64(STEP)) };
    let routes = Router::new().route("/metrics", get(page));
    Ok(axum::serve(tokio::net::TcpListener::bind("0.0.0.0:9400").await?, routes).await?)
}

fn work() {
    loop {
        let start = Instant::now();
        while start.elapsed() < STEP {}
        std::thread::sleep(STEP * 2);
    }
}
