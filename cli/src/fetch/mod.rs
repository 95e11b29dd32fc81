//! `gleaner fetch`: copies a job's results here, through a pod that reaches them as the job's workers do.

mod confine;
mod unpack;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use gleaner_crds::{OfflineInference, ScheduledInference, names, reader};
use indicatif::HumanBytes;
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{ConfigMap, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{AttachParams, DeleteParams, ObjectMeta, PostParams},
};
use tokio::{
    io::AsyncReadExt,
    signal::unix::{SignalKind, signal},
};

use self::unpack::Sizes;
use crate::{
    connection::Connection,
    objects::{Kind, in_words, is_ready, why_not_running},
    output::count,
    subject::Subject,
};

#[derive(Args)]
pub struct Options {
    /// offlineinference/NAME or scheduledinference/NAME
    #[arg(value_name = "KIND/NAME")]
    object: String,
    /// A new or empty folder for the results
    folder: PathBuf,
    /// How long to wait for the pod that reads them to start
    #[arg(long, default_value = "5m")]
    pod_running_timeout: humantime::Duration,
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    let (kind, name) = options.object.split_once('/').unwrap_or(("goff", &options.object));
    let draft = unpack::draft_for(&options.folder)?;
    let client = connection.client().await?;
    let pod = match kind.parse()? {
        Subject::Offline => {
            let job: OfflineInference = get(&client, name).await?;
            check_is_whole(&job)?;
            reader_pod(&client, &job).await?
        }
        Subject::Scheduled => {
            let schedule: ScheduledInference = get(&client, name).await?;
            check_is_at_rest(&schedule)?;
            reader_pod(&client, &schedule).await?
        }
        _ => bail!("{kind} has no results; name an offlineinference or a scheduledinference"),
    };

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let pods = Api::<Pod>::default_namespaced(client);
    let streams = Api::<Pod>::default_namespaced(connection.client_for_streams().await?);
    let pod = pods.create(&PostParams::default(), &pod).await.map_err(in_words);
    let pod = pod.context("cannot create the pod that reads the results")?.name_any();
    let copying = async {
        wait_until_ready(&pods, &pod, options.pod_running_timeout).await?;
        copy(&streams, &pod, draft.path()).await
    };
    let outcome = tokio::select! {
        outcome = copying => outcome,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("interrupted")),
    };
    if let Err(error) = pods.delete(&pod, &DeleteParams::default()).await {
        eprintln!("warning: cannot delete the pod {pod}: {}", in_words(error));
    }
    let files = outcome?;
    let folder = options.folder.display();
    unpack::publish(draft.path(), &options.folder).with_context(|| format!("cannot put the files in {folder}"))?;
    println!("copied {}, {}, to {folder}", count(files.len() as i32, "file"), HumanBytes(files.values().sum()));
    Ok(())
}

async fn get<K: Kind + Resource<Scope = NamespaceResourceScope>>(client: &Client, name: &str) -> Result<K> {
    Api::default_namespaced(client.clone()).get(name).await.map_err(in_words)
}

/// Fails unless the job is complete, so that its results are neither partial nor another job's.
fn check_is_whole(job: &OfflineInference) -> Result<()> {
    let name = job.name_any();
    match job.status.as_ref().and_then(|status| status.end()) {
        Some(end) if end.type_ == "Complete" => Ok(()),
        Some(end) => bail!("{name} failed, so its results are not whole: {}", end.message),
        None => bail!("{name} has not finished; wait with kubectl wait goff/{name} --for=condition=Complete"),
    }
}

/// Fails if a user's own worker may have left the output half made. Gleaner's workers publish whole snapshots.
fn check_is_at_rest(schedule: &ScheduledInference) -> Result<()> {
    let status = schedule.status.clone().unwrap_or_default();
    let is_at_rest = status.active.is_none() && status.last_successful_time > status.last_failure_time;
    ensure!(
        is_at_rest || schedule.spec.job_template.spec.model.is_some(),
        "the last job of {} has not completed, so its worker's output may not be whole",
        schedule.name_any()
    );
    Ok(())
}

/// Returns the pod that the operator has described for reading an object's output.
async fn reader_pod<K: Kind>(client: &Client, owner: &K) -> Result<Pod> {
    let name = reader::config_map_name(&K::kind(&()), &owner.name_any());
    let missing = || format!("the operator has not described how to read {}; run gleaner doctor", owner.name_any());
    let map: ConfigMap = get(client, &name).await.with_context(missing)?;
    // One with another owner is left from an earlier object of this name. It is the chart's admission policy, and not
    // this reference, that shows that the operator wrote it.
    let is_owned = map.owner_references().iter().any(|it| Some(&it.uid) == owner.meta().uid.as_ref());
    let described = map.data.as_ref().and_then(|data| data.get(reader::KEY)).filter(|_| is_owned);
    let refused = || format!("will not create the pod that the ConfigMap {name} describes");
    let mut pod: Pod = serde_json::from_str(described.with_context(missing)?).with_context(refused)?;
    confine::confine(&mut pod).with_context(refused)?;
    pod.metadata = ObjectMeta {
        generate_name: Some(format!("{}-fetch-", owner.name_any())),
        owner_references: Some(owner.owner_ref(&()).into_iter().collect()),
        labels: pod.metadata.labels.take(),
        annotations: pod.metadata.annotations.take(),
        ..ObjectMeta::default()
    };
    // The chart's NetworkPolicies let a pod of this role reach the store.
    pod.labels_mut().insert(names::ROLE_LABEL.into(), "reader".into());
    Ok(pod)
}

async fn copy(pods: &Api<Pod>, pod: &str, folder: &Path) -> Result<Sizes> {
    let streams = AttachParams::default().container(reader::CONTAINER).max_stdout_buf_size(1 << 20);
    let process = pods.exec(pod, ["gleaner-server", "export"], &streams).await.map_err(in_words);
    let mut process = process.with_context(|| format!("cannot exec in the pod {pod}"))?;
    let (output, mut errors) = process.stdout().zip(process.stderr()).context("the pod has no output")?;
    let mut log = String::new();
    let files = async {
        let files = unpack::unpack(output, folder).await;
        process.abort();
        files
    };
    let (files, _) = tokio::join!(files, errors.read_to_string(&mut log));
    // The pod's own error says more than the cut stream that it leaves.
    match log.lines().last().and_then(|line| line.strip_prefix("error: ")) {
        Some(cause) if files.is_err() => bail!("{cause}"),
        _ => files,
    }
}

async fn wait_until_ready(pods: &Api<Pod>, name: &str, timeout: humantime::Duration) -> Result<()> {
    let start = Instant::now();
    loop {
        let pod = pods.get(name).await.map_err(in_words)?;
        if is_ready(&pod) {
            return Ok(());
        }
        let why = why_not_running(&pod).unwrap_or_else(|| "it gave no reason".into());
        let phase = pod.status.and_then(|status| status.phase);
        ensure!(phase.as_deref() != Some("Failed"), "the pod {name} failed: {why}");
        ensure!(start.elapsed() < *timeout, "the pod {name} did not start within {timeout}: {why}");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
