//! OpenAI's embeddings API.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{
    App,
    http::{elements, parse_json, parse_text, read_body, refusal},
    items,
};
use crate::{
    failure::{Failure, Result, require},
    model::{Item, Model, Task, TextOptions},
};

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new().route("/v1/embeddings", post(embeddings)).route("/v1/models", get(models))
}

/// Renders a failure in the form that OpenAI's clients read.
pub(super) struct ApiError(Failure);

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let is_ours = self.0.retry_after().is_some() || matches!(self.0, Failure::Internal(_));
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
    prompt_name: Option<String>,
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

async fn embeddings(State(service): State<Arc<App>>, request: Request) -> std::result::Result<Response, ApiError> {
    let (body, room) = read_body(&service, request).await?;
    let (answers, (format, dimensions, tokens)) =
        (service.answer(&room, Instant::now(), body.len(), move |service, model| {
            let request: EmbeddingRequest = parse_json(&body)?;
            check_model(service, model, request.model.as_deref(), Task::Embedding)?;
            request.dimensions.map_or(Ok(()), |dimensions| model.check_dimensions(dimensions))?;
            let options = TextOptions { prompt_name: request.prompt_name.as_deref(), ..TextOptions::default() };
            let items = items(texts(request.input)?, |text| model.text_with(&parse_text(text)?, None, options))?;
            let tokens: usize = items.iter().map(Item::length).sum();
            Ok((items, (request.encoding_format, request.dimensions, tokens)))
        }))
        .await?;

    let model = &service.engine()?.model;
    let data = answers.into_iter().enumerate().map(|(index, mut answer)| {
        if let Some(dimensions) = dimensions {
            model.shorten(&mut answer.values, dimensions);
        }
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

/// Checks a request's model name and task. A request may leave the model unnamed, since there is only one.
pub(super) fn check_model(service: &App, model: &Model, name: Option<&str>, task: Task) -> Result<()> {
    name.map_or(Ok(()), |name| service.check_name(name, ""))?;
    require!(model.task == task, "this route needs --task {task}, and the model's task is {}", model.task);
    Ok(())
}

fn texts(input: &RawValue) -> Result<Vec<&RawValue>> {
    let json = input.get();
    let first = json.trim_start_matches(|symbol: char| symbol == '[' || symbol.is_whitespace());
    // These are the IDs of OpenAI's own tokenizer, which mean nothing to another model.
    require!(
        !(json.starts_with('[') && first.starts_with(|symbol: char| symbol.is_ascii_digit())),
        "input has token IDs, and must be text; with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
    );
    require!(json.starts_with(['[', '"']), "input must be a string or a list of strings, and not {json:.40}");
    Ok(elements(input)?.unwrap_or_else(|| vec![input]))
}
