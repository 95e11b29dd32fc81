//! Cohere's rerank API, in both its versions.

use std::{sync::Arc, time::Instant};

use axum::{
    Json, Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{
    App,
    http::{elements, parse_json, parse_text, read_body},
    items,
    openai::{ApiError, check_model},
};
use crate::{
    failure::{Failure, Result, require},
    model::{Item, Model, Task, TextOptions},
};

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new().route("/v1/rerank", post(rerank)).route("/v2/rerank", post(rerank))
}

#[derive(Deserialize)]
struct RerankRequest<'a> {
    model: Option<String>,
    query: String,
    #[serde(borrow)]
    documents: &'a RawValue,
    top_n: Option<usize>,
    return_documents: Option<bool>,
    max_tokens_per_doc: Option<usize>,
    prompt_name: Option<String>,
    max_chunks_per_doc: Option<usize>,
    #[serde(borrow)]
    rank_fields: Option<&'a RawValue>,
    #[serde(borrow)]
    relevant_spans: Option<&'a RawValue>,
}

#[derive(Deserialize, Serialize)]
struct Document<'a> {
    #[serde(borrow)]
    text: &'a RawValue,
}

#[derive(Serialize)]
struct Ranking<'a> {
    model: &'a str,
    results: Vec<Ranked<'a>>,
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<&'a RawValue>,
}

/// Holds what the answer needs from the request. `documents` is empty unless they are to be returned.
struct Wanted {
    top_n: Option<usize>,
    documents: Vec<Box<RawValue>>,
}

async fn rerank(State(service): State<Arc<App>>, request: Request) -> std::result::Result<Response, ApiError> {
    let (body, room) = read_body(&service, request).await?;
    let (answers, wanted) = (service.answer(&room, Instant::now(), body.len(), move |service, model| {
        let request: RerankRequest = parse_json(&body)?;
        check_model(service, model, request.model.as_deref(), Task::Reranking)?;
        prepare(model, &request)
    }))
    .await?;
    let results = answers.iter().enumerate().map(|(index, answer)| Ranked {
        index,
        relevance_score: answer.values[0],
        document: wanted.documents.get(index).map(AsRef::as_ref),
    });
    let mut results = Vec::from_iter(results);
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(wanted.top_n.unwrap_or(usize::MAX));
    Ok(Json(Ranking { model: &service.name, results }).into_response())
}

fn prepare(model: &Model, request: &RerankRequest) -> Result<(Vec<Item>, Wanted)> {
    let is_only_text =
        |fields: &RawValue| serde_json::from_str::<[&str; 1]>(fields.get()).is_ok_and(|it| it == ["text"]);
    require!(request.rank_fields.is_none_or(is_only_text), "rank_fields is not supported; only text is ranked");
    require!(
        request.max_chunks_per_doc.is_none_or(|chunks| chunks == 1),
        "max_chunks_per_doc can only be 1, since a long document is cut and not split"
    );
    require!(request.relevant_spans.is_none(), "relevant_spans is not supported");
    require!(request.max_tokens_per_doc != Some(0), "max_tokens_per_doc must be at least 1");
    let documents = elements(request.documents)?.unwrap_or_else(|| vec![request.documents]);
    let options =
        TextOptions { prompt_name: request.prompt_name.as_deref(), max_document_tokens: request.max_tokens_per_doc };
    let items = items(&documents, |document| model.text_with(&text_of(document)?, Some(&request.query), options))?;
    let returned = documents.into_iter().filter(|_| request.return_documents == Some(true));
    let returned =
        returned.map(|text| if is_object(text) { Ok(text.to_owned()) } else { to_raw_value(&Document { text }) });
    let documents = returned.collect::<serde_json::Result<_>>().map_err(Failure::internal)?;
    Ok((items, Wanted { top_n: request.top_n, documents }))
}

fn is_object(json: &RawValue) -> bool {
    json.get().starts_with('{')
}

fn text_of(document: &RawValue) -> Result<String> {
    if !is_object(document) {
        return parse_text(document);
    }
    let document: Document = serde_json::from_str(document.get())
        .map_err(|_| Failure::bad_input("a document that is an object must have one field named text"))?;
    parse_text(document.text)
}
