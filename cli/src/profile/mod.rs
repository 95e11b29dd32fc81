//! `gleaner profile`: asks a replica's agent for a clock sweep, and supplies the load.

mod load;
mod samples;

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use gleaner_crds::{ClockSweep, GpuProfile, Mode, ModelProfile, NodePlan, OnlineInference, Span, names};
use gleaner_policy::clocks::profile::{OperatingPoint, Profile, Steps};
use gleaner_telemetry::Component;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};

use self::{load::Sender, samples::Samples};
use crate::{
    connection::Connection,
    objects::{self, in_words},
    output,
};

/// A sweep starts after this delay, so that the plan can reach the agent and the routers can drain the replica.
const LEAD: Duration = Duration::from_secs(15);
const RESULT_WITHIN_SECONDS: u32 = 60;

#[derive(Args)]
pub struct Options {
    /// An OnlineInference that has a ready GPU replica
    service: String,
    /// A file with the body of a typical request, or with several as JSON Lines
    #[arg(long)]
    request: PathBuf,
    /// Where to POST it, such as /v2/models/NAME/infer or /v1/completions
    #[arg(long)]
    path: String,
    #[arg(long, default_value = "application/json")]
    content_type: String,
    /// The replica to measure. By default, the last by name
    #[arg(long)]
    pod: Option<String>,
    /// The ModelProfile to write. By default, the service's, or else one of its name
    #[arg(long)]
    name: Option<String>,
    /// How many clocks to measure
    #[arg(long, default_value_t = 10)]
    clocks: i32,
    /// The time at each clock, in each of three passes
    #[arg(long, default_value = "8s", value_parser = humantime::parse_duration)]
    step: Duration,
    /// How many requests at once keep the replica full
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(2..=1024))]
    concurrency: u16,
    /// Go on although the replica cannot be taken out of service, which slows users' requests
    #[arg(long)]
    while_serving: bool,
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    let sweep_from = |start: Duration| {
        let asked = ClockSweep { start: start.as_secs() as i64, step: Span(options.step), clocks: options.clocks };
        let bounds =
            "a sweep has 2 to 64 clocks and steps of at least 1s, and its three passes take at most 30 minutes";
        asked.to_policy().map(|sweep| (asked, sweep)).context(bounds)
    };
    sweep_from(Duration::ZERO)?;
    let samples = Samples::read(&options.request)?;
    let client = connection.client().await?;
    let service =
        Api::<OnlineInference>::default_namespaced(client.clone()).get(&options.service).await.map_err(in_words)?;
    let (node, pod) = replica(&client, &service, options).await?;
    let labels = Api::<Node>::all(client.clone()).get(&node).await.map_err(in_words)?.labels().clone();
    let gpu_type = plan(&client, &node).await?.spec.gpu_type.map(|it| it.product);
    let product = labels.get(names::NVIDIA_GPU_PRODUCT).or(gpu_type.as_ref());
    let product = product.with_context(|| format!("neither a label nor its agent says which GPUs {node} has"))?;
    let sender = Sender::new(client.clone(), &pod, options, samples);
    sender.send().await.context("the replica did not answer the sample request")?;

    let component = Component::start()?;
    let (asked, sweep) = sweep_from(unix_time() + LEAD)?;
    annotate(&client, &pod, Some(serde_json::to_string(&asked)?)).await?;
    let measure = async {
        load::drive(&sender, sweep, options.concurrency).await?;
        outcome(&client, &node, &pod, asked).await
    };
    let measured = component.shutdown.run_until_cancelled(measure).await.unwrap_or(Err(anyhow!("interrupted")));
    if let Err(error) = annotate(&client, &pod, None).await {
        eprintln!("warning: cannot remove the annotation, though the sweep ends by itself: {error}");
    }
    let measured = GpuProfile { product: product.clone(), ..measured? };
    let table = table(&measured);

    // The profile is stored first, so that a closed pipe does not lose the measurements.
    let name = options.name.as_ref().or(service.spec.profile.as_ref()).unwrap_or(&options.service);
    let stored = store(&client, name, measured).await;
    output::write(&table)?;
    stored.map_err(in_words)?;
    output::write(&format!("modelprofile/{name} has the figures for {product}\n"))?;
    if service.spec.profile.as_ref() != Some(name) {
        output::write(&format!("To use it, set spec.profile of onlineinference/{} to {name}\n", options.service))?;
    }
    Ok(())
}

/// Returns the replica to measure, with its node's name.
async fn replica(client: &Client, service: &OnlineInference, options: &Options) -> Result<(String, Pod)> {
    let plans = objects::all::<NodePlan>(client).await?;
    let planned = plans.iter().flat_map(|plan| plan.spec.gpu_servers.iter().map(|server| (plan.name_any(), server)));
    let own: Vec<_> = planned
        .filter(|(_, it)| it.service == options.service && it.pod.namespace == client.default_namespace())
        .collect();
    let named = own.iter().filter(|(_, server)| options.pod.as_ref().is_none_or(|name| *name == server.pod.name));
    let (node, server) = named.max_by_key(|(_, server)| &server.pod.name).with_context(|| match &options.pod {
        Some(pod) => format!("{pod} is not a ready GPU replica of {}", options.service),
        None => format!("{} has no ready GPU replica", options.service),
    })?;
    ensure!(server.mode == Mode::Enforce, "a sweep locks clocks, so it needs mode Enforce");
    let is_routed = service.spec.gpu.as_ref().is_some_and(|gpu| gpu.template.is_some());
    ensure!(
        options.while_serving || (is_routed && own.len() > 1),
        "{} cannot be taken out of service, and a sweep would slow its users; add a replica, or pass --while-serving",
        server.pod.name
    );
    Ok((node.clone(), Api::default_namespaced(client.clone()).get(&server.pod.name).await.map_err(in_words)?))
}

async fn plan(client: &Client, node: &str) -> Result<NodePlan> {
    Api::all(client.clone()).get(node).await.map_err(in_words)
}

async fn annotate(client: &Client, pod: &Pod, value: Option<String>) -> Result<()> {
    let patch = Patch::Merge(serde_json::json!({"metadata": {"annotations": {names::SWEEP_ANNOTATION: value}}}));
    Api::<Pod>::default_namespaced(client.clone())
        .patch(&pod.name_any(), &PatchParams::default(), &patch)
        .await
        .map(drop)
        .map_err(in_words)
}

async fn outcome(client: &Client, node: &str, pod: &Pod, asked: ClockSweep) -> Result<GpuProfile> {
    for _ in 0..RESULT_WITHIN_SECONDS {
        let status = plan(client, node).await?.status.and_then(|status| status.gpus);
        let own =
            status.into_iter().flat_map(|it| it.profiles).filter(|it| Some(&it.pod.uid) == pod.metadata.uid.as_ref());
        if let Some(swept) = own.filter_map(|it| it.swept).find(|swept| swept.start == asked.start) {
            return swept.profile.with_context(|| format!("the sweep failed: {}", swept.failure.unwrap_or_default()));
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Err(anyhow!("the agent on {node} reported no result; see the service's ClocksGoverned condition"))
}

/// Saves the measurements in a `ModelProfile`, and keeps its figures for other GPU types.
async fn store(client: &Client, name: &str, measured: GpuProfile) -> kube::Result<()> {
    let api = Api::<ModelProfile>::default_namespaced(client.clone());
    let params = PostParams::default();
    let mut profile = api.get_opt(name).await?.unwrap_or_else(|| ModelProfile::new(name, Default::default()));
    profile.spec.source.get_or_insert_with(|| "Measured by gleaner profile.".into());
    profile.spec.set(measured);
    match profile.resource_version() {
        Some(_) => api.replace(name, &params, &profile).await.map(drop),
        None => api.create(&params, &profile).await.map(drop),
    }
}

fn table(profile: &GpuProfile) -> String {
    match profile.to_policy() {
        Profile::Batch(batch) => {
            let row = |OperatingPoint { clock_mhz, capacity, latency, watts, idle_watts }| {
                let joules = watts / capacity;
                format!(
                    "{clock_mhz:>5} {capacity:>11.1} {latency:>11.1?} {watts:>7.1} {idle_watts:>11.1} {joules:>15.3}\n"
                )
            };
            let header = "  MHz  requests/s     latency   watts  idle watts  joules/request";
            format!("{header}\n{}", String::from_iter(batch.points.into_iter().map(row)))
        }
        Profile::Llm(llm) => {
            let row = |Steps { clock_mhz, decode, per_sequence, longest, per_prompt_token, watts, idle_watts }| {
                let [decode, each, full] = [decode, per_sequence, longest].map(|seconds| seconds * 1e3);
                let speed = per_prompt_token.recip();
                format!(
                    "{clock_mhz:>5} {decode:>10.1} {each:>13.3} {full:>13.1} {speed:>16.0} {watts:>7.1} {idle_watts:>11.1}\n"
                )
            };
            let header = "  MHz  decode ms  per sequence  full step ms  prompt tokens/s   watts  idle watts";
            format!("{header}\n{}", String::from_iter(llm.clocks.into_iter().map(row)))
        }
    }
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
