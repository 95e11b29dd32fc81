//! Every route of the server, with the timing of those that run the model.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{Method, Uri},
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use prometheus::HistogramVec;
use serde_json::{Value, json};

use super::{App, grpc, openai, rerank, rest};
use crate::failure::{Failure, Result};

pub(super) fn routes(service: &Arc<App>) -> Router {
    let help = "The time from a request's arrival to its answer.";
    let durations =
        service.component.latency_histogram("gleaner_server_request_duration_seconds", help, &["route", "code"]);
    let no_route =
        async |method: Method, uri: Uri| Failure::NotFound(format!("there is no route {method} {:.128}", uri.path()));
    (rest::routes()
        .merge(openai::routes())
        .merge(rerank::routes())
        .route("/v1/capacity", get(capacity))
        .with_state(service.clone()))
    .merge(grpc::routes(service.clone()))
    .route_layer(middleware::from_fn_with_state(durations, time))
    .merge(service.component.routes())
    .fallback(no_route)
}

async fn time(State(durations): State<HistogramVec>, request: Request, next: Next) -> Response {
    // Only the routes that run the model are timed, so that labels stay few.
    let routes =
        [("/v1/embeddings", "embeddings"), ("/rerank", "rerank"), ("/infer", "infer"), ("/ModelInfer", "grpc")];
    let Some((_, route)) = routes
        .into_iter()
        .find(|(end, _)| request.uri().path().ends_with(end))
        .filter(|_| request.method() == Method::POST)
    else {
        return next.run(request).await;
    };
    let arrived = Instant::now();
    let response = next.run(request).await;
    // A gRPC call that fails has its status in the headers.
    let grpc_code =
        response.headers().get("grpc-status").and_then(|code| code.to_str().ok()).map(|code| format!("grpc-{code}"));
    let code = grpc_code.unwrap_or_else(|| response.status().as_str().into());
    durations.with_label_values(&[route, &code]).observe(arrived.elapsed().as_secs_f64());
    response
}

async fn capacity(State(service): State<Arc<App>>) -> Result<Json<Value>> {
    let report = service.engine()?.report();
    let capacity = report.capacity.iter().map(|(cpus, estimate)| {
        json!({"cpus": cpus, "items_per_second": estimate.items_per_second, "measured": estimate.measured})
    });
    Ok(Json(json!({
        "cpus": report.cores, "instances": report.instances, "threads": report.threads,
        "capacity": Vec::from_iter(capacity),
    })))
}
