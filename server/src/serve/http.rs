//! What the HTTP routes share: limits, errors and timing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    http::{Method, StatusCode, Uri, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http_body_util::BodyExt;
use prometheus::HistogramVec;
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;

use super::{MAX_BODY_BYTES, Service, grpc, openai, rest};
use crate::failure::{Failure, Result};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn routes(service: &Arc<Service>) -> Router {
    let help = "The time from a request's arrival to its answer.";
    let durations =
        service.component.latency_histogram("gleaner_server_request_duration_seconds", help, &["route", "code"]);
    let no_route =
        async |method: Method, uri: Uri| Failure::NotFound(format!("there is no route {method} {:.128}", uri.path()));
    (rest::routes().merge(openai::routes()).route("/v1/capacity", get(capacity)).with_state(service.clone()))
        .merge(grpc::routes(service.clone()))
        .route_layer(middleware::from_fn_with_state(durations, time))
        .merge(service.component.routes())
        .fallback(no_route)
}

async fn time(State(durations): State<HistogramVec>, request: Request, next: Next) -> Response {
    // Only the routes that run the model are timed, so that labels stay few.
    let routes =
        [("/v1/embeddings", "embeddings"), ("/v1/rerank", "rerank"), ("/infer", "infer"), ("/ModelInfer", "grpc")];
    let Some((_, route)) = routes.into_iter().find(|(end, _)| request.uri().path().ends_with(end)) else {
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

async fn capacity(State(service): State<Arc<Service>>) -> Result<Json<Value>> {
    let report = service.engine()?.report();
    let capacity = report.capacity.iter().map(|(cpus, estimate)| {
        json!({"cpus": cpus, "items_per_second": estimate.items_per_second, "measured": estimate.measured})
    });
    Ok(Json(json!({
        "cpus": report.cores, "instances": report.instances, "threads": report.threads,
        "capacity": Vec::from_iter(capacity),
    })))
}

/// The body, and its room in the buffer, which is to be held until the request is answered. Room
/// is taken as bytes arrive, so a client that only promises them holds none.
pub(super) async fn read_body(service: &Service, mut body: Body) -> Result<(Bytes, SemaphorePermit<'_>)> {
    let too_large = || Failure::TooLarge(format!("the request's body is over the limit of {MAX_BODY_BYTES} bytes"));
    let reserve = |bytes: usize| {
        service.buffer.try_acquire_many(bytes as u32).map_err(|_| Failure::Overloaded { retry_after: Duration::ZERO })
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let read = async {
        let (mut content, mut room) = (Vec::new(), reserve(0)?);
        while let Some(frame) = body.frame().await {
            let data = frame
                .map_err(|_| Failure::bad_input("the request's body was cut short"))?
                .into_data()
                .unwrap_or_default();
            if content.len() + data.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            room.merge(reserve(data.len())?);
            content.extend_from_slice(&data);
        }
        Ok((content.into(), room))
    };
    let stalled = || Failure::bad_input(format!("the request's body did not arrive within {BODY_TIMEOUT:?}"));
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| stalled())?
}

pub(super) fn parse_json<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| match error.classify() {
        serde_json::error::Category::Eof => Failure::bad_input(format!("the request's JSON is cut short: {error}")),
        _ => Failure::bad_input(format!("the request's JSON is not valid: {:.300}", error.to_string())),
    })
}

/// `body` is the protocol's own form of the message.
pub(super) fn refusal(failure: &Failure, body: Value) -> Response {
    let status = match failure {
        Failure::BadInput(_) => StatusCode::BAD_REQUEST,
        Failure::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        Failure::NotFound(_) => StatusCode::NOT_FOUND,
        Failure::Overloaded { .. } | Failure::Loading => StatusCode::SERVICE_UNAVAILABLE,
        Failure::Internal(cause) => {
            tracing::error!(cause, "a request failed");
            StatusCode::INTERNAL_SERVER_ERROR
        }
    };
    (status, failure.retry_after().map(|seconds| [(header::RETRY_AFTER, seconds)]), Json(body)).into_response()
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        refusal(&self, json!({"error": self.to_string()}))
    }
}
