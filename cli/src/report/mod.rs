//! `gleaner report`: what was lent, what it cost training, the energy used and saved, and what all that was worth.

mod figures;
mod html;
mod measure;
mod prices;
mod prometheus;
mod source;
mod spreadsheet;
mod text;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use k8s_openapi::jiff::Timestamp;
use reqwest::Url;
use serde::Serialize;

use self::{
    figures::{Cluster, Job, Lender, Usage},
    prices::Prices,
    prometheus::Prometheus,
    source::Source,
};
use crate::{connection::Connection, output};

#[derive(Args)]
pub struct Options {
    /// Its URL. By default, the Service prometheus-operated. $GLEANER_PROMETHEUS_TOKEN may hold a bearer token
    #[arg(long, env = "GLEANER_PROMETHEUS", hide_env_values = true, value_name = "URL")]
    prometheus: Option<Url>,
    /// How far to look back
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    period: Duration,
    /// The period's end, such as 2027-01-01T00:00:00Z. By default, now
    #[arg(long)]
    until: Option<Timestamp>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    /// Also write a page with plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    prices: Prices,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    from: Timestamp,
    until: Timestamp,
    /// The figures cover only this much of the period, and are never scaled up to the whole.
    hours_with_data: f64,
    prices: Prices,
    #[serde(flatten)]
    cluster: Cluster,
    total: Usage,
    namespaces: BTreeMap<String, Usage>,
    services: BTreeMap<String, Usage>,
    lenders: BTreeMap<String, Lender>,
    training_jobs: BTreeMap<String, Job>,
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    ensure!(options.period >= Duration::from_secs(60), "--period must be at least a minute");
    let until = options.until.map_or_else(|| Timestamp::from_second(Timestamp::now().as_second()), Ok)?;
    let from = until.checked_sub(options.period).ok().context("--period is too long")?;
    let prometheus = Prometheus::find(options.prometheus.as_ref(), connection).await?;
    let source = Source { prometheus, from, until, namespace: connection.namespace.as_deref() };
    let mut report = measure::report(&source).await?;
    options.prices.apply_to(&mut report);
    match options.output {
        Format::Table => output::Format::Table.print(&report)?,
        Format::Json => output::Format::Json.print(&report)?,
        Format::Csv => output::write(&spreadsheet::csv(&report)?)?,
    }
    if let Some(path) = &options.report {
        let page = html::page(&report, &measure::plots(&source).await?);
        std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
