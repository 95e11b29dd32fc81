//! `gleaner rollout`: what `kubectl rollout` does for a Deployment, which it cannot do for a custom resource.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use gleaner_crds::{OnlineInference, OnlineInferenceStatus};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    connection::Connection,
    objects::{condition, in_words},
    output::{self, Format},
    subject::{Reference, Subject},
};

const POLL_PERIOD: Duration = Duration::from_millis(500);
const FIELD_MANAGER: &str = "gleaner-rollout";
/// `kubectl rollout restart` sets the same annotation.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// The operator's status writes can come between a read and a replacement, which is tried this many times.
const ATTEMPTS: usize = 10;

#[derive(Subcommand)]
pub enum Command {
    /// Wait until a service's spec has rolled out, and fail if it cannot
    Status {
        #[command(flatten)]
        service: Reference,
        /// How long to wait. By default, until the rollout has finished or failed
        #[arg(long, value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
    },
    /// Replace a service's replicas and routers, or try a failed rollout again now
    Restart(Reference),
    /// Set a service's spec back to its last good revision, or to the one before if that is what runs
    Undo(Reference),
}

pub async fn run(command: &Command, connection: &Connection) -> Result<()> {
    let (Command::Status { service, .. } | Command::Restart(service) | Command::Undo(service)) = command;
    let (subject, name) = service.parse()?;
    ensure!(subject == Subject::Online, "only an onlineinference has rollouts");
    let api = Api::default_namespaced(connection.client().await?);
    match command {
        Command::Status { timeout, .. } => wait(&api, &name, timeout.filter(|timeout| !timeout.is_zero())).await,
        Command::Restart(_) => restart(&api, &name).await,
        Command::Undo(_) => undo(&api, &name).await,
    }
}

/// Returns the status, unless it is of an earlier spec.
fn current_status(service: &OnlineInference) -> Option<&OnlineInferenceStatus> {
    service.status.as_ref().filter(|status| Some(status.observed_generation) == service.metadata.generation)
}

async fn wait(api: &Api<OnlineInference>, name: &str, timeout: Option<Duration>) -> Result<()> {
    let start = Instant::now();
    let mut said = String::new();
    loop {
        let Some(reason) = unfinished(&api.get(name).await.map_err(in_words)?)? else {
            return output::write(&format!("onlineinference/{name} has rolled out\n"));
        };
        if reason != said {
            Format::Table.print(&format!("Waiting: {reason}\n"))?;
            said = reason;
        }
        if let Some(timeout) = timeout.filter(|timeout| start.elapsed() >= *timeout) {
            bail!("onlineinference/{name} has not rolled out within {}", humantime::format_duration(timeout));
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

/// Returns what the rollout waits for, or `None` once it has finished. Fails if it has stalled.
fn unfinished(service: &OnlineInference) -> Result<Option<String>> {
    let conditions = current_status(service).map_or(&[][..], |status| &status.conditions);
    if let Some(stalled) = condition(conditions, "Stalled") {
        bail!("{}", stalled.message);
    }
    Ok(match condition(conditions, "Ready") {
        Some(ready) if ready.status == "True" => None,
        Some(ready) => Some(ready.message.clone()),
        None => Some("the operator has not seen the latest spec".into()),
    })
}

async fn restart(api: &Api<OnlineInference>, name: &str) -> Result<()> {
    let service = api.get(name).await.map_err(in_words)?;
    let is_adopted = service.spec.gpu.is_some_and(|gpu| gpu.selector.is_some());
    ensure!(!is_adopted, "{name} adopts its pods with gpu.selector, so restart the workload that runs them");
    let patch = json!({"spec": {"pod": {"annotations": {RESTARTED_AT: Timestamp::now().to_string()}}}});
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
    api.patch(name, &params, &Patch::Merge(patch)).await.map_err(in_words)?;
    output::write(&format!("onlineinference/{name} is restarting\n"))
}

async fn undo(api: &Api<OnlineInference>, name: &str) -> Result<()> {
    let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
    for _ in 0..ATTEMPTS {
        // Which revision to go back to is not known until the operator has seen the latest edit.
        if let Some((revision, service)) = undone(api.get(name).await.map_err(in_words)?)? {
            match api.replace(name, &params, &service).await {
                Ok(_) => return output::write(&format!("onlineinference/{name} goes back to revision {revision}\n")),
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                Err(error) => return Err(in_words(error)),
            }
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
    bail!("the status of {name} is behind its spec, so nothing was changed; if that lasts, run `gleaner doctor`")
}

/// Returns the revision to go back to, and the service with that revision's spec.
fn undone(mut service: OnlineInference) -> Result<Option<(String, OnlineInference)>> {
    let Some(status) = current_status(&service) else { return Ok(None) };
    let good = status.good_revisions.iter().find(|good| Some(&good.revision) != status.update_revision.as_ref());
    let good = good.with_context(|| format!("{} has no earlier revision that rolled out", service.name_any()))?.clone();
    service.spec = service.spec.rolled_back_to(&good).context("this version of gleaner cannot read that revision")?;
    Ok(Some((good.revision, service)))
}
