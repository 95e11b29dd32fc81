//! The Open Inference Protocol over REST.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{App, http::read_body, inference, wire};
use crate::{
    failure::{Failure, Result},
    tensor::Signature,
};

const JSON_LENGTH: &str = "inference-header-content-length";

#[derive(Deserialize)]
struct ModelPath {
    name: String,
    #[serde(default)]
    version: String,
}

pub(super) fn routes() -> Router<Arc<App>> {
    let server = get(async || {
        let version = env!("CARGO_PKG_VERSION");
        Json(json!({"name": inference::SERVER_NAME, "version": version, "extensions": inference::EXTENSIONS}))
    });
    let mut routes = Router::new()
        .route("/v2", server.clone())
        .route("/v2/", server)
        .route("/v2/health/live", get(async || Json(json!({"live": true}))))
        .route("/v2/health/ready", get(async |State(service): State<Arc<App>>| readiness(&service)));
    for model in ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"] {
        routes = routes
            .route(model, get(metadata))
            .route(&format!("{model}/ready"), get(model_ready))
            .route(&format!("{model}/infer"), post(infer));
    }
    routes
}

fn readiness(service: &App) -> Response {
    let ready = service.component.is_ready();
    (
        if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        Json(json!({"name": service.name, "ready": ready})),
    )
        .into_response()
}

async fn model_ready(State(service): State<Arc<App>>, Path(path): Path<ModelPath>) -> Result<Response> {
    service.check_name(&path.name, &path.version).map(|()| readiness(&service))
}

async fn metadata(State(service): State<Arc<App>>, Path(path): Path<ModelPath>) -> Result<Json<Value>> {
    service.check_name(&path.name, &path.version)?;
    let model = &service.engine()?.model;
    let describe = |signatures: Vec<Signature>| -> Vec<_> {
        signatures
            .iter()
            .map(|it| json!({"name": it.name, "datatype": it.datatype.to_string(), "shape": it.shape}))
            .collect()
    };
    let inputs = describe(inference::inputs(model));
    let outputs = describe(inference::outputs(model));
    let name = &service.name;
    let platform = inference::PLATFORM;
    Ok(Json(json!({"name": name, "versions": ["1"], "platform": platform, "inputs": inputs, "outputs": outputs})))
}

async fn infer(State(service): State<Arc<App>>, Path(path): Path<ModelPath>, request: Request) -> Result<Response> {
    let json_length = request.headers().get(JSON_LENGTH).map(|value| value.to_str().ok()?.parse().ok());
    let (body, room) = read_body(&service, request).await?;
    let arrived = Instant::now();
    service.check_name(&path.name, &path.version)?;
    let json_length = json_length
        .map(|length| length.ok_or_else(|| Failure::bad_input("Inference-Header-Content-Length is not a number")))
        .transpose()?;

    let (answers, (request, wanted)) = (service.answer(&room, arrived, body.len(), move |_, model| {
        let mut request = wire::parse(&body, json_length)?;
        let requested: Vec<_> = request.outputs.iter().map(|(name, _)| name.as_str()).collect();
        let inputs = std::mem::take(&mut request.inputs);
        let (items, wanted) = inference::prepare(model, inputs, &requested, request.prompt_name.as_deref())?;
        Ok((items, (request, wanted)))
    }))
    .await?;
    let model = &service.engine()?.model;
    let tensors = inference::respond(model, answers, &wanted);
    let (body, json_length) = wire::render(&service.name, &request, &tensors)?;
    // The size of raw tensors is known only now.
    room.resize(&model.memory, body.len())?;
    let content_type = if json_length.is_some() { "application/octet-stream" } else { "application/json" };
    Ok(([(header::CONTENT_TYPE, content_type)], json_length.map(|length| [(JSON_LENGTH, length)]), body)
        .into_response())
}
