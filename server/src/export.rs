//! `gleaner-server export`: sends a finished job's results to `gleaner fetch`, which runs it in a pod.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use gleaner_telemetry::Component;

use crate::{
    batch,
    storage::{Access, Store},
};

/// A pod whose `gleaner fetch` was killed ends by itself after this long.
const LONGEST_WAIT: Duration = Duration::from_hours(12);

#[derive(Args)]
pub struct Options {
    /// The job's output folder
    #[arg(long, env = "GLEANER_OUTPUT")]
    output: String,
    /// The address of its store
    #[arg(long, env = "GLEANER_OUTPUT_ENDPOINT")]
    output_endpoint: Option<String>,
    /// Send every file, for an output that another program wrote
    #[arg(long, env = "GLEANER_EXPORT_ALL")]
    all: bool,
    /// Only keep the pod running. A container's own output would also go into its log
    #[arg(long)]
    wait: bool,
}

pub async fn run(options: Options, component: Component) -> Result<()> {
    if options.wait {
        component.shutdown.run_until_cancelled(tokio::time::sleep(LONGEST_WAIT)).await;
        return Ok(());
    }
    let sending = tokio::task::spawn_blocking(move || send(&options, &mut std::io::stdout().lock()));
    component.shutdown.run_until_cancelled(sending).await.context("stopped before the end")??
}

/// Writes the files' sizes as a line of JSON, and then the bytes of each, in the order of their names.
fn send(options: &Options, stream: &mut impl Write) -> Result<()> {
    let store =
        Store::open(&options.output, Access { purpose: "OUTPUT", endpoint: options.output_endpoint.as_deref() })?;
    let files: BTreeMap<_, _> = match options.all {
        true => store.list()?.into_iter().map(|file| (file.name.clone(), file)).collect(),
        false => batch::results(&store)?.into_iter().collect(),
    };
    ensure!(!files.is_empty(), "{store} has no files");
    let sizes = BTreeMap::from_iter(files.iter().map(|(name, file)| (name, file.size)));
    writeln!(stream, "{}", serde_json::json!(sizes))?;
    for file in files.values() {
        let name = store.describe(&file.name);
        let mut content = store.reader(file)?.take(file.size);
        let size = std::io::copy(&mut content, stream).with_context(|| format!("cannot send {name}"))?;
        ensure!(size == file.size && content.into_inner().read(&mut [0])? == 0, "{name} changed while it was sent");
    }
    Ok(stream.flush()?)
}
