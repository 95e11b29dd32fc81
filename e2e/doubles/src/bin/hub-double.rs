//! Stands for the Hugging Face hub, which the lab cannot reach: `hub-double ADDRESS FOLDER` serves
//! `FOLDER/owner/name/file` at every revision, as of one commit.

use std::path::{Component, PathBuf};

use anyhow::Context;
use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    response::IntoResponse,
    routing::get,
};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (address, folder) = arguments.next().zip(arguments.next()).context("usage: hub-double ADDRESS FOLDER")?;
    let routes =
        Router::new().route("/{owner}/{name}/resolve/{revision}/{*file}", get(resolve)).with_state(folder.into());
    Ok(axum::serve(tokio::net::TcpListener::bind(address).await?, routes).await?)
}

async fn resolve(
    State(folder): State<PathBuf>,
    Path((owner, name, _revision, file)): Path<(String, String, String, String)>,
) -> Result<impl IntoResponse, StatusCode> {
    let path = PathBuf::from_iter([owner, name, file]);
    let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    let bytes = is_inside.then(|| std::fs::read(folder.join(path)).ok()).flatten().ok_or(StatusCode::NOT_FOUND)?;
    Ok(([("etag", format!("\"{}\"", bytes.len())), ("x-repo-commit", COMMIT.into())], bytes))
}
