//! `gleaner-server resolve`: tells the commit that a hub revision is at, so that all of a service's replicas can be given it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use gleaner_telemetry::Component;

use crate::model;

#[derive(Args)]
pub struct Options {
    /// Also write the commit to this file
    #[arg(long)]
    report: Option<PathBuf>,
    #[command(flatten)]
    model: model::Options,
}

pub async fn run(Options { report, model }: Options, component: Component) -> Result<()> {
    let asking = tokio::task::spawn_blocking(move || model.commit());
    let commit =
        component.shutdown.run_until_cancelled(asking).await.context("stopped before the hub answered")???;
    println!("{commit}");
    let Some(path) = report else { return Ok(()) };
    std::fs::write(&path, commit).with_context(|| format!("cannot write {}", path.display()))
}
