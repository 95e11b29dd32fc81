//! Stands for a user's own server, at `:8080`. It answers one request at a time, with its `VERSION`, and
//! dies at SIGTERM without draining. With `VERSION=broken`, it does not start.

use std::{sync::Arc, time::Duration};

use axum::Router;
use gleaner_telemetry::Component;
use tokio::{net::TcpListener, sync::Mutex};

const SERVICE_TIME: Duration = Duration::from_millis(200);

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let version = std::env::var("VERSION")?;
    anyhow::ensure!(version != "broken", "this version is broken");
    let turn = Arc::new(Mutex::new(()));
    let routes = Router::new().fallback(async move || {
        let _turn = turn.lock().await;
        tokio::time::sleep(SERVICE_TIME).await;
        version
    });
    let server = axum::serve(TcpListener::bind("0.0.0.0:8080").await?, routes).into_future();
    Ok(Component::start()?.shutdown.run_until_cancelled(server).await.unwrap_or(Ok(()))?)
}
