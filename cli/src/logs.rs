//! `gleaner logs`: the logs of an object's pods, each line after its pod's name.

use std::{collections::HashSet, pin::pin, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures::{AsyncBufReadExt, StreamExt, stream::FuturesUnordered};
use gleaner_crds::{OfflineInference, OnlineInference, SCHEDULED_INFERENCE_LABEL, ScheduledInference, names};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, LogParams},
    core::Selector,
};

use crate::{
    connection::Connection,
    objects::{self, in_words},
    output,
    subject::{self, Reference, Subject},
};

const POLL_PERIOD: Duration = Duration::from_secs(2);
/// Each log that is followed holds a connection to the API server, and one to a kubelet.
const MOST_FOLLOWED: usize = 50;
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    object: Reference,
    /// Go on printing, from new pods and restarted containers too
    #[arg(short, long)]
    follow: bool,
    /// Print what each container said before it was last restarted
    #[arg(short, long, conflicts_with = "follow")]
    previous: bool,
    /// Start with this many of each log's last lines. By default, all
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// By default, each pod's first
    #[arg(short, long)]
    container: Option<String>,
    /// Print the logs of a service's routers, and not its replicas'
    #[arg(long)]
    routers: bool,
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    let (subject, name) = options.object.parse()?;
    ensure!(!options.routers || subject == Subject::Online, "only an onlineinference has routers");
    let client = connection.client().await?;
    let selection = ListParams::default().labels(&selector(&client, subject, &name, options.routers).await?);
    let api = Api::<Pod>::default_namespaced(client);
    if options.follow {
        return follow(&api, connection, selection, options).await;
    }
    let pods = objects::list(api.clone(), selection).await?;
    ensure!(!pods.is_empty(), "{name} has no pods; `gleaner explain` tells why");
    let mut failures = 0;
    for pod in &pods {
        failures += usize::from(print(&api, pod, options).await.inspect_err(warn).is_err());
    }
    ensure!(failures < pods.len(), "no log could be read");
    Ok(())
}

async fn selector(client: &Client, subject: Subject, name: &str, of_routers: bool) -> Result<String> {
    let written = |selector: LabelSelector| anyhow::Ok(Selector::try_from(selector)?.to_string());
    match subject {
        Subject::Training => {
            let job = subject::training_job(client, name).await?;
            let own = format!("{}={}", names::TRAINING_JOB_LABEL, job.name_any());
            job.spec.selector.map_or(Ok(own), written)
        }
        Subject::Online => {
            let service =
                Api::<OnlineInference>::default_namespaced(client.clone()).get(name).await.map_err(in_words)?;
            let relation = if of_routers { "=" } else { "!=" };
            let own = format!("{}={name},{}{relation}router", names::ONLINE_INFERENCE_LABEL, names::ROLE_LABEL);
            service.spec.gpu.and_then(|gpu| gpu.selector).filter(|_| !of_routers).map_or(Ok(own), written)
        }
        Subject::Offline => {
            Api::<OfflineInference>::default_namespaced(client.clone()).get(name).await.map_err(in_words)?;
            Ok(format!("{}={name}", names::OFFLINE_INFERENCE_LABEL))
        }
        Subject::Scheduled => {
            Api::<ScheduledInference>::default_namespaced(client.clone()).get(name).await.map_err(in_words)?;
            Ok(format!("{SCHEDULED_INFERENCE_LABEL}={name}"))
        }
        Subject::Node => bail!("a node has no logs here; name a job, a schedule or a service"),
    }
}

/// Follows each run of each pod's container, until the program is interrupted.
async fn follow(api: &Api<Pod>, connection: &Connection, selection: ListParams, options: &Options) -> Result<()> {
    let patient = &Api::<Pod>::default_namespaced(connection.client_for_streams().await?);
    let mut followed = HashSet::new();
    let mut logs = FuturesUnordered::new();
    let mut polls = tokio::time::interval(POLL_PERIOD);
    loop {
        tokio::select! {
            Some(outcome) = logs.next() => Result::unwrap_or_else(outcome, |error| warn(&error)),
            _ = polls.tick() => {
                let pods = objects::list(api.clone(), selection.clone()).await?;
                let running = pods.iter().filter(|pod| !has_finished(pod)).count();
                ensure!(running <= MOST_FOLLOWED, "at most {MOST_FOLLOWED} pods can be followed; leave out --follow");
                for pod in pods {
                    // A batch job keeps a finished pod for each shard. Their logs end, and so make room for the rest.
                    let has_room = logs.len() < 2 * MOST_FOLLOWED;
                    if has_room && container_id(&pod, options).is_some_and(|id| followed.insert(id.to_owned())) {
                        logs.push(async move { print(patient, &pod, options).await });
                    }
                }
            }
        }
    }
}

fn has_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

fn container<'a>(pod: &'a Pod, options: &'a Options) -> Option<&'a String> {
    let first = || Some(&pod.spec.as_ref()?.containers.first()?.name);
    options.container.as_ref().or(pod.annotations().get(DEFAULT_CONTAINER)).or_else(first)
}

/// Returns the ID of the container's latest run, or `None` until it has started.
fn container_id<'a>(pod: &'a Pod, options: &Options) -> Option<&'a str> {
    let status = pod.status.as_ref()?;
    let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    statuses.find(|it| Some(&it.name) == container(pod, options))?.container_id.as_deref()
}

async fn print(api: &Api<Pod>, pod: &Pod, options: &Options) -> Result<()> {
    let name = pod.name_any();
    let params = LogParams {
        container: container(pod, options).cloned(),
        follow: options.follow,
        previous: options.previous,
        tail_lines: options.tail.map(Into::into),
        ..LogParams::default()
    };
    let failure = || format!("cannot read the log of {name}");
    let mut log = pin!(api.log_stream(&name, &params).await.map_err(in_words).with_context(failure)?);
    let mut line = Vec::new();
    while log.read_until(b'\n', &mut line).await.with_context(failure)? > 0 {
        output::write(&format!("[{name}] {}\n", String::from_utf8_lossy(&line).trim_end_matches('\n')))?;
        line.clear();
    }
    Ok(())
}

fn warn(error: &anyhow::Error) {
    eprintln!("warning: {error:#}");
}
