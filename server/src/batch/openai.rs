//! The JSONL of OpenAI's Batch API, for embeddings. Each line of the input is a request, and gets a line that answers it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use sha2::{Digest, Sha256};

use super::{
    json,
    row::{Fields, Row, find_column},
};
use crate::model::hex;

const URL: &str = "/v1/embeddings";
/// OpenAI has the same limit.
const MAX_TEXTS: usize = 2048;
/// Each text adds this much to the size of its row, so that the vectors of one chunk fit in memory.
const VECTOR_BYTES: usize = 4096;

pub struct Request {
    pub texts: Vec<String>,
    pub dimensions: Option<usize>,
    is_base64: bool,
}

#[derive(Deserialize)]
struct Body<'a> {
    #[serde(borrow)]
    input: &'a RawValue,
    encoding_format: Option<String>,
    dimensions: Option<usize>,
}

/// Returns true if a row is a request, and has no field that the job was told to read.
pub fn is_request(fields: &Fields, column: &str) -> bool {
    ["custom_id", "url", "body"].iter().all(|name| fields.get(name).is_some())
        && find_column(fields.names(), column).is_none()
}

pub fn result_bytes(row: &Row) -> usize {
    Request::parse(row.readable()).map_or(0, |request| request.texts.len() * VECTOR_BYTES)
}

impl Request {
    pub fn parse(fields: &Fields) -> Result<Self, String> {
        fields.text("custom_id")?;
        let url = fields.text("url")?;
        if url != URL {
            return Err(format!("its url is {url:.80}, and only {URL} is answered"));
        }
        let body = fields.get("body").ok_or("it has no body")?;
        let body: Body = serde_json::from_str(body).map_err(|error| format!("its body is not valid: {error}"))?;
        let input = body.input.get();
        let texts = json::elements(input).unwrap_or_else(|_| vec![input]);
        if !(1..=MAX_TEXTS).contains(&texts.len()) {
            return Err(format!("its input has {} items, and must have from 1 to {MAX_TEXTS}", texts.len()));
        }
        let text = |json: &str| {
            serde_json::from_str(json).map_err(|error| match json.as_bytes()[0] {
                b'"' => format!("its input is not valid text: {error}"),
                b'[' | b'0'..=b'9' => "its input is token IDs, which mean nothing to another model; send text".into(),
                _ => "its input must be a string or a list of strings".into(),
            })
        };
        let is_base64 = match body.encoding_format.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(other) => return Err(format!("its encoding_format is {other:.40}, and must be float or base64")),
        };
        Ok(Self {
            texts: texts.into_iter().map(text).collect::<Result<_, _>>()?,
            dimensions: body.dimensions,
            is_base64,
        })
    }
}

#[derive(Serialize)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

/// Returns the start of the IDs of a table's answers, each of which ends with its line's number. An incremental run
/// numbers only the tables that it processes, so there the file's name tells them apart.
pub fn id_prefix(table: usize, name: &str, is_incremental: bool) -> String {
    let source = if is_incremental { hex(&Sha256::digest(name)[..8]) } else { table.to_string() };
    format!("batch_req_{source}_")
}

/// Returns the start of the line that answers a row, which depends on the input alone.
pub fn opening(row: &Row) -> String {
    let id = &row.id;
    let custom_id = row.readable().get("custom_id").unwrap_or("null");
    format!(
        r#"{{"id":"{id}","custom_id":{custom_id},"error":null,"response":{{"status_code":200,"request_id":"{id}","body":"#
    )
}

/// Returns the rest of that line.
pub fn closing(row: &Row, model: &str, vectors: &[Vec<f32>], tokens: usize) -> serde_json::Result<String> {
    let is_base64 = Request::parse(row.readable()).is_ok_and(|request| request.is_base64);
    let data = vectors.iter().enumerate().map(|(index, vector)| {
        let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        let embedding =
            if is_base64 { Vector::Base64(BASE64_STANDARD.encode(bytes())) } else { Vector::Floats(vector) };
        Embedding { object: "embedding", index, embedding }
    });
    let data = serde_json::to_string(&Vec::from_iter(data))?;
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(format!(r#"{{"object":"list","model":{},"data":{data},"usage":{usage}}}}}}}"#, json::string(model)))
}

/// Returns the fields that a line of OpenAI's error file has.
pub fn refusal(row: &Row, reason: &str) -> Value {
    let error = json!({"code": "invalid_request", "message": reason});
    json!({"id": row.id, "custom_id": row.readable().text("custom_id").ok(), "response": null, "error": error})
}

#[cfg(test)]
mod tests {
    use super::id_prefix;

    #[test]
    fn ids_follow_the_file_in_an_incremental_run_and_its_place_in_any_other() {
        assert_eq!(id_prefix(0, "a.jsonl", true), id_prefix(1, "a.jsonl", true));
        assert_ne!(id_prefix(0, "a.jsonl", true), id_prefix(0, "b.jsonl", true));
        assert_eq!(id_prefix(1, "a.jsonl", false), "batch_req_1_");
    }
}
