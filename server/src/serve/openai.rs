//! OpenAI's embeddings API, and the `/v1/rerank` that its imitators have settled on.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};

use super::{
    App, check_count,
    http::{parse_json, read_body, refusal},
    inference,
};
use crate::{
    failure::{Failure, Result, require},
    model::{Item, Model, Task},
};

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/embeddings", post(embeddings))
        .route("/v1/rerank", post(rerank))
        .route("/v1/models", get(models))
}

/// Renders a failure in the form that OpenAI's clients read.
struct ApiError(Failure);

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let is_ours = matches!(self.0, Failure::Overloaded { .. } | Failure::Loading | Failure::Internal(_));
        let kind = if is_ours { "server_error" } else { "invalid_request_error" };
        refusal(&self.0, json!({"error": {"message": self.0.to_string(), "type": kind, "param": null, "code": null}}))
    }
}

async fn models(State(service): State<Arc<App>>) -> Json<Value> {
    Json(
        json!({"object": "list", "data": [{"id": service.name, "object": "model", "created": 0, "owned_by": "gleaner"}]}),
    )
}

#[derive(Deserialize)]
struct EmbeddingRequest<'a> {
    model: Option<String>,
    #[serde(borrow)]
    input: &'a RawValue,
    encoding_format: Option<Format>,
    dimensions: Option<usize>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

#[derive(Serialize)]
struct EmbeddingList<'a> {
    object: &'static str,
    model: &'a str,
    data: Vec<Embedding>,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

async fn embeddings(State(service): State<Arc<App>>, body: Body) -> std::result::Result<Response, ApiError> {
    let (body, _room) = read_body(&service, body).await?;
    let (answers, (format, dimensions, tokens)) =
        (service.answer(Instant::now(), body.len(), move |service, model| {
            let request: EmbeddingRequest = parse_json(&body)?;
            check_model(service, model, request.model.as_deref(), Task::Embedding)?;
            let items =
                texts(request.input, "input")?.iter().map(|text| model.text(text, None)).collect::<Result<Vec<_>>>()?;
            let tokens: usize = items.iter().map(Item::length).sum();
            Ok((items, (request.encoding_format, request.dimensions, tokens)))
        }))
        .await?;

    let width = answers.first().map_or(0, |answer| answer.values.len());
    if dimensions.is_some_and(|asked| asked != width) {
        return Err(Failure::bad_input(format!(
            "this model's embeddings have {width} dimensions, and cannot be shortened"
        ))
        .into());
    }
    let data = answers.into_iter().enumerate().map(|(index, answer)| {
        let embedding = match format {
            Some(Format::Base64) => Vector::Base64(
                BASE64_STANDARD.encode(answer.values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()),
            ),
            Some(Format::Float) | None => Vector::Floats(answer.values),
        };
        Embedding { object: "embedding", index, embedding }
    });
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(EmbeddingList { object: "list", model: &service.name, data: data.collect(), usage }).into_response())
}

#[derive(Deserialize)]
struct RerankRequest<'a> {
    model: Option<String>,
    query: String,
    #[serde(borrow)]
    documents: &'a RawValue,
    top_n: Option<usize>,
}

async fn rerank(State(service): State<Arc<App>>, body: Body) -> std::result::Result<Json<Value>, ApiError> {
    let (body, _room) = read_body(&service, body).await?;
    let (answers, top_n) = (service.answer(Instant::now(), body.len(), move |service, model| {
        let request: RerankRequest = parse_json(&body)?;
        check_model(service, model, request.model.as_deref(), Task::Reranking)?;
        let documents = texts(request.documents, "documents")?;
        Ok((
            inference::pairs(model, &[&request.query], &Vec::from_iter(documents.iter().map(String::as_str)))?,
            request.top_n,
        ))
    }))
    .await?;
    let mut ranked: Vec<_> = answers.iter().map(|answer| answer.values[0]).enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results = ranked
        .iter()
        .take(top_n.unwrap_or(usize::MAX))
        .map(|(index, score)| json!({"index": index, "relevance_score": score}));
    Ok(Json(json!({"model": service.name, "results": Vec::from_iter(results)})))
}

/// Checks a request's model name and task. A request may leave the model unnamed, since there is only one.
fn check_model(service: &App, model: &Model, name: Option<&str>, task: Task) -> Result<()> {
    name.map_or(Ok(()), |name| service.check_name(name, ""))?;
    require!(model.task == task, "this route needs --task {task}, and the model's task is {}", model.task);
    Ok(())
}

fn texts(json: &RawValue, field: &str) -> Result<Vec<String>> {
    if let Ok(text) = serde_json::from_str(json.get()) {
        return Ok(vec![text]);
    }
    // Some clients send OpenAI's own token IDs, which mean nothing to another model.
    let unfit =
        |_| Failure::bad_input(format!("{field} must be a string or a list of strings; token IDs are not accepted"));
    // The strings are counted first, since millions of empty ones take far more memory than their JSON.
    check_count(serde_json::from_str::<Vec<IgnoredAny>>(json.get()).map_err(unfit)?.len())?;
    serde_json::from_str(json.get()).map_err(unfit)
}
