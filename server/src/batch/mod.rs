//! `gleaner-server batch`: runs a model over files, so that each row is answered exactly once.
//!
//! The input is cut into chunks by a rule that depends on nothing else. Each chunk's results go
//! into one file whose name says which chunk it is, and that file appears whole or not at all. So
//! a rerun, or another worker, knows what is done by comparing the output with the input.

mod columns;
mod finish;
mod incremental;
mod input;
mod json;
mod manifest;
mod openai;
mod output;
mod pipeline;
mod plan;
mod progress;
mod row;
mod schema;
mod tickets;
mod worker;

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use axum::{Json, Router, routing::get};
use clap::Args;
use gleaner_telemetry::{Component, reports::ShardProgress};
use tokio::sync::watch;

use self::{input::Input, manifest::Format};
use crate::{
    engine::Overrides,
    model::{self, Task},
    storage::{Access, Entry, Store},
};

#[derive(Args)]
pub struct Options {
    /// A JSONL, CSV or Parquet file, or a folder of them or of images: a path, or an s3://, gs:// or az:// URI
    #[arg(long, env = "GLEANER_INPUT")]
    input: String,
    /// The folder for the results: a path, or an s3://, gs:// or az:// URI
    #[arg(long, env = "GLEANER_OUTPUT")]
    output: String,
    /// The field that holds each row's text
    #[arg(long, default_value = "text")]
    column: String,
    /// For reranking, the field that holds each row's query
    #[arg(long, default_value = "query")]
    query_column: String,
    /// An input field to copy to the output; may be repeated [default: all of them]
    #[arg(long)]
    keep: Vec<String>,
    /// The form of the output [default: openai if the input is OpenAI's requests, and otherwise jsonl]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// The encoding of text files that are neither UTF-8 nor UTF-16, such as windows-1252
    #[arg(long, value_parser = input::encoding)]
    encoding: Option<&'static encoding_rs::Encoding>,
    /// The run fails if more than this percentage of its rows are rejected
    #[arg(long, default_value = "10%", value_parser = percentage)]
    max_rejected: f64,
    /// The most rows in one output file, and so the most work that a kill can lose
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..=65536))]
    rows_per_part: u32,
    /// Process only the files that are new or changed since the last run, and publish the results as a snapshot
    #[arg(long)]
    incremental: bool,
    /// How many workers share this job
    #[arg(long, env = "GLEANER_SHARDS", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    shards: u32,
    /// Which of them this is, from 0
    #[arg(long, env = "GLEANER_SHARD", default_value_t = 0)]
    shard: u32,
    /// Go on to any shard that no other worker with this run ID has taken
    #[arg(long, value_name = "ID", value_parser = run_id)]
    run: Option<String>,
    /// Only check the input and the output, and record the input's files and the model's commit for later runs
    #[arg(long)]
    plan: bool,
    /// After a success, write a summary to this file, as JSON
    #[arg(long)]
    report: Option<PathBuf>,
    /// The address of the input's store
    #[arg(long, env = "GLEANER_INPUT_ENDPOINT")]
    input_endpoint: Option<String>,
    /// The address of the output's store
    #[arg(long, env = "GLEANER_OUTPUT_ENDPOINT")]
    output_endpoint: Option<String>,
    /// Serve /metrics, /healthz and /readyz at this address
    #[arg(long)]
    metrics_listen: Option<SocketAddr>,
    #[command(flatten)]
    model: model::Options,
    #[command(flatten)]
    overrides: Overrides,
}

fn percentage(text: &str) -> Result<f64> {
    let number = text.strip_suffix('%').or((text == "0").then_some(text)).and_then(|number| number.parse().ok());
    number.filter(|number| (0.0..=100.0).contains(number)).context("write it with its sign, from 0% to 100%")
}

fn run_id(text: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    ensure!(is_plain && (1..=64).contains(&text.len()), "it must be 1 to 64 letters, digits and dashes");
    Ok(text.into())
}

pub async fn run(options: Options, component: Component) -> Result<()> {
    ensure!(
        options.model.task != Task::Tensors,
        "batch needs --task embedding, text-classification, reranking or image-classification"
    );
    ensure!(options.shard < options.shards, "--shard {} must be below --shards {}", options.shard, options.shards);
    let (reports, latest) = watch::channel(ShardProgress::default());
    if let Some(address) = options.metrics_listen {
        let progress = Router::new().route(ShardProgress::PATH, get(async move || Json(*latest.borrow())));
        component.serve_routes_and(progress, address).await?;
    }
    let for_job = component.clone();
    match component
        .shutdown
        .run_until_cancelled(tokio::task::spawn_blocking(move || job(&options, &for_job, &reports)))
        .await
    {
        Some(outcome) => outcome?,
        None => bail!("stopped before the end; run the same command to go on"),
    }
}

fn report(options: &Options, summary: &impl serde::Serialize) -> Result<()> {
    let Some(path) = &options.report else { return Ok(()) };
    std::fs::write(path, serde_json::to_vec(summary)?).with_context(|| format!("cannot write {}", path.display()))
}

fn job(options: &Options, component: &Component, reports: &watch::Sender<ShardProgress>) -> Result<()> {
    let source = Store::open(&options.input, Access { purpose: "INPUT", endpoint: options.input_endpoint.as_deref() })?;
    let destination =
        Store::open(&options.output, Access { purpose: "OUTPUT", endpoint: options.output_endpoint.as_deref() })?;
    ensure!(destination.stat("")?.is_none(), "the output must be a folder, and {destination} is a file");
    incremental::check_layout(options, &destination)?;
    if options.plan {
        let input = Input::list(source, &destination, None, options)?;
        let plan = if options.incremental { incremental::plan } else { plan::plan };
        return report(options, &plan(options, &input, &destination)?);
    }
    let progress = match options.incremental {
        true => incremental::work(options, source, destination, component, reports)?,
        false => worker::work(options, source, destination, None, component, reports)?.0,
    };
    report(options, &progress)
}

/// Returns the parts and the rejections of a finished job, each with a name that suits one flat folder.
pub fn results(output: &Store) -> Result<Vec<(String, Entry)>> {
    if let Some(files) = incremental::results(output)? {
        return Ok(files);
    }
    output::results(output)?.with_context(|| format!("no job has finished in {output}"))
}
