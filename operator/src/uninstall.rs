//! The chart's pre-delete hook. It acts as the operator would in mode `Disabled`, while the agents
//! are still there to restore their nodes.

use std::time::{Duration, Instant};

use clap::Args;
use gleaner_crds::{Mode, NodePlan};
use gleaner_policy::fleet::power::Phase;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};

use crate::{
    cluster::{Cluster, PowerRecord, Snapshot, pods},
    offline, online,
    pass::Reconciler,
    plans,
    power::Power,
    training,
    workload::Defaults,
};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// The operator's Deployment, in this pod's namespace
    #[arg(long)]
    deployment: String,
    /// When to give up and let the uninstall go on
    #[arg(long, default_value = "90s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// Drains the cluster. It never fails, since each agent also restores its node when it is stopped.
pub async fn run(client: Client, options: &Options, defaults: &'static Defaults) -> anyhow::Result<()> {
    match tokio::time::timeout(options.timeout, drain(&client, options, defaults)).await {
        Ok(Ok(())) => tracing::info!("every borrower has gone, and every node is on"),
        Ok(Err(error)) => tracing::warn!(%error, "cannot drain the borrowers"),
        Err(_) => tracing::warn!("borrowers or sleeping nodes remain after {:?}", options.timeout),
    }
    // An agent with no plan changes nothing, and a later install finds no stale one.
    let plans = Api::<NodePlan>::all(client);
    let delete = DeleteParams::default();
    let all = ListParams::default();
    if !matches!(tokio::time::timeout(Duration::from_secs(15), plans.delete_collection(&delete, &all)).await, Ok(Ok(_)))
    {
        tracing::warn!("cannot delete the NodePlans");
    }
    Ok(())
}

async fn drain(client: &Client, options: &Options, defaults: &'static Defaults) -> anyhow::Result<()> {
    let start = Instant::now();
    stop_operator(client, &options.deployment).await?;
    let cluster = Cluster::watch(client).await;
    let mut reconciler = Reconciler::new(client, &cluster);
    let mut memory = online::Memory::default();
    let mut power = Power::new(client);
    loop {
        let mut snapshot = reconciler.snapshot().await;
        snapshot.config.mode = Mode::Disabled;
        // A node that will not come on in time must at least not stay tainted.
        let is_out_of_time = start.elapsed() > options.timeout.mul_f64(0.8);
        let is_drained =
            !has_borrowers(&snapshot) && snapshot.all.nodes.iter().all(|node| PowerRecord::of(node).phase == Phase::On);
        let pass = reconciler.run(snapshot, async |pass| {
            training::reconcile(pass, None, &mut Default::default()).await;
            online::reconcile(pass, defaults, None, &mut memory).await;
            offline::reconcile(pass, defaults, None, &mut offline::Memory::default()).await;
            plans::reconcile(pass).await;
            if is_out_of_time { power.abandon(pass).await } else { power.reconcile(pass, &Default::default()).await }
        });
        pass.await;
        if is_drained {
            reconciler.finish().await;
            return Ok(());
        }
        tokio::time::sleep(PERIOD).await;
    }
}

/// Scales the operator to zero, and returns once its pods have gone, so that it cannot undo our work.
async fn stop_operator(client: &Client, name: &str) -> anyhow::Result<()> {
    let deployments = Api::<Deployment>::default_namespaced(client.clone());
    let to_zero = Patch::Merge(serde_json::json!({"spec": {"replicas": 0}}));
    let scale = match deployments.patch_scale(name, &PatchParams::default(), &to_zero).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => return Ok(()),
        scale => scale?,
    };
    let Some(selector) = scale.status.and_then(|status| status.selector) else { return Ok(()) };
    let pods = Api::<Pod>::default_namespaced(client.clone());
    while pods.list(&ListParams::default().labels(&selector)).await?.iter().any(pods::is_placed) {
        tokio::time::sleep(PERIOD).await;
    }
    Ok(())
}

fn has_borrowers(snapshot: &Snapshot) -> bool {
    snapshot.all.pods.iter().any(|pod| pods::is_borrower(pod) && pods::is_placed(pod))
}
