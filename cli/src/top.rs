//! `gleaner top`: cores from the `NodePlan`s, and clocks and watts from the GPUs agents.

use std::{fmt, io::IsTerminal, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::StreamExt;
use gleaner_crds::{CoresStatus, GpuStatus, Mode, NodePlan, names};
use gleaner_policy::cores::cpuset::CpuSet;
use gleaner_telemetry::scrape::Page;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use serde::Serialize;

use crate::{
    connection::Connection,
    objects::{self, condition},
    output::{self, Format, figure, table},
};

const CONCURRENT_SCRAPES: usize = 16;
const LONGEST_BAR: usize = 32;
const LEGEND: &str = "Cores: # kept for training and other pods, o lent to services, . on offer to offline work\n";
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Options {
    /// By default, every node that has an agent
    nodes: Vec<String>,
    /// Print once, as when the output is JSON or not a terminal
    #[arg(long)]
    once: bool,
    /// The time between refreshes
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    interval: Duration,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Serialize)]
struct View {
    nodes: Vec<Node>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    mode: Mode,
    cores: Option<Cores>,
    gpus: Vec<Gpu>,
}

#[derive(Serialize)]
struct Cores {
    total: usize,
    training: usize,
    online: usize,
    offline: usize,
    reason: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Gpu {
    #[serde(flatten)]
    status: GpuStatus,
    clock_mhz: Option<f64>,
    wanted_clock_mhz: Option<f64>,
    watts: Option<f64>,
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    let client = connection.client().await?;
    let mut view = look(&client, &options.nodes).await?;
    if options.once || options.output == Format::Json || !std::io::stdout().is_terminal() {
        return options.output.print(&view);
    }
    loop {
        output::write(&format!("{CLEAR_SCREEN}{}", options.output.render(&view)?))?;
        tokio::time::sleep(options.interval.max(Duration::from_millis(500))).await;
        match look(&client, &options.nodes).await {
            Ok(fresh) => view = fresh,
            Err(error) => view.warnings = vec![format!("these figures are stale: {error:#}")],
        }
    }
}

async fn look(client: &Client, wanted: &[String]) -> Result<View> {
    let mut plans = objects::all::<NodePlan>(client).await?;
    for name in wanted {
        ensure!(plans.iter().any(|plan| plan.name_any() == *name), "there is no NodePlan for a node named {name}");
    }
    plans.retain(|plan| if wanted.is_empty() { plan.status.is_some() } else { wanted.contains(&plan.name_any()) });
    let components = objects::components(client).await;
    let pages = plans.iter().map(async |plan| match &components {
        _ if plan.gpus_status().is_none_or(|gpus| gpus.devices.is_empty()) => Ok(String::new()),
        Ok(components) => gpu_metrics(client, components, &plan.name_any()).await,
        Err(error) => Err(anyhow::anyhow!("{error:#}")),
    });
    let pages: Vec<_> = futures::stream::iter(pages).buffered(CONCURRENT_SCRAPES).collect().await;
    let nodes = plans.iter().zip(&pages).map(|(plan, page)| Node::new(plan, page.as_deref().unwrap_or_default()));
    let failures = plans.iter().zip(&pages).filter_map(|(plan, page)| Some((plan.name_any(), page.as_ref().err()?)));
    let warnings = failures.map(|(node, error)| format!("no clocks or watts from {node}: {error:#}"));
    Ok(View { nodes: nodes.collect(), warnings: warnings.collect() })
}

async fn gpu_metrics(client: &Client, components: &[Pod], node: &str) -> Result<String> {
    let is_its_agent =
        |pod: &&Pod| objects::is_component(pod, names::GPUS_AGENT) && objects::node_of(pod) == Some(node);
    let agent = components.iter().find(is_its_agent).context("it has no GPUs agent")?;
    let namespace = agent.namespace().unwrap_or_default();
    let name = agent.name_any();
    let port = names::METRICS_PORT;
    objects::proxied(client, &format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/metrics")).await
}

impl Node {
    fn new(plan: &NodePlan, metrics: &str) -> Self {
        let gpu = |status: &GpuStatus| {
            let page = Page(metrics.into()).with_labels(&[("gpu".into(), status.uuid.clone())].into());
            let mhz = |metric| page.sum(metric).ok().map(|hertz| hertz / 1e6);
            Gpu {
                status: status.clone(),
                clock_mhz: mhz("gleaner_gpu_clock_hertz"),
                wanted_clock_mhz: mhz("gleaner_gpu_wanted_clock_hertz"),
                watts: page.sum("gleaner_gpu_power_watts").ok(),
            }
        };
        let gpus = plan.gpus_status().into_iter().flat_map(|gpus| &gpus.devices).map(gpu).collect();
        Self { name: plan.name_any(), mode: plan.spec.cores.mode, cores: plan.cores_status().map(Cores::new), gpus }
    }
}

impl Cores {
    fn new(status: &CoresStatus) -> Self {
        let [total, cpus] = [status.topology.cores, status.topology.cpus].map(|count| count.max(1) as usize);
        let cores = |list: &str| list.parse::<CpuSet>().map_or(0, |set| set.len() * total / cpus);
        let online = cores(&status.zones.online);
        let offline = cores(&status.zones.offline);
        let reason = condition(&status.conditions, "Lending").map(|it| it.reason.clone()).unwrap_or_default();
        Self { total, training: total.saturating_sub(online + offline), online, offline, reason }
    }

    fn bar(&self) -> String {
        let marks = [("#", self.training), ("o", self.online), (".", self.offline)];
        let scale = self.total.div_ceil(LONGEST_BAR);
        marks.map(|(mark, cores)| mark.repeat(cores.div_ceil(scale))).concat()
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cores = self.nodes.iter().filter_map(|node| {
            let it = node.cores.as_ref()?;
            let [training, online, offline] = [it.training, it.online, it.offline].map(|count| count.to_string());
            Some([
                node.name.clone(),
                format!("{:?}", node.mode),
                training,
                online,
                offline,
                it.bar(),
                it.reason.clone(),
            ])
        });
        let gpus =
            self.nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu))).map(|(node, gpu)| {
                let GpuStatus { uuid, product, pod, reason, .. } = gpu.status.clone();
                let [clock, wanted, watts] = [gpu.clock_mhz, gpu.wanted_clock_mhz, gpu.watts].map(|it| figure(it, 0));
                let pod = pod.map_or("-".into(), |pod| pod.to_string());
                [node.name.clone(), uuid, product, clock, wanted, watts, reason, pod]
            });
        let legend = if self.nodes.iter().any(|node| node.cores.is_some()) { LEGEND } else { "" };
        let mut parts = vec![
            table(["NODE", "MODE", "TRAINING", "ONLINE", "OFFLINE", "CORES", "LENDING"], cores) + legend,
            table(["NODE", "GPU", "PRODUCT", "MHZ", "WANTED MHZ", "WATTS", "STATE", "POD"], gpus),
            self.warnings.iter().take(5).map(|warning| format!("warning: {warning}\n")).collect(),
        ];
        parts.retain(|part| !part.is_empty());
        if parts.is_empty() {
            return writeln!(f, "No agent has reported. `gleaner doctor` tells why.");
        }
        f.write_str(&parts.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_whole_cores_and_gives_each_gpu_its_own_readings() {
        let plan = objects::parse(
            "{metadata: {name: n}, spec: {cores: {mode: Enforce}}, status: {
               cores: {topology: {cores: 4, cpus: 8}, zones: {training: 0-1, online: 2-3, offline: 4-7}},
               gpus: {devices: [{uuid: GPU-a, product: A100, reason: Governed, message: ''},
                                {uuid: GPU-b, product: A100, reason: GpuLost, message: ''}]}}}",
        );
        let page = "gleaner_gpu_clock_hertz{gpu=\"GPU-a\"} 810000000\ngleaner_gpu_power_watts{gpu=\"GPU-a\"} 91.4\n";
        let text = View { nodes: vec![Node::new(&plan, page)], warnings: Vec::new() }.to_string();
        let rows: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert_eq!(rows[1], "n Enforce 1 1 2 #o..");
        assert_eq!(rows[5..], ["n GPU-a A100 810 - 91 Governed -", "n GPU-b A100 - - - GpuLost -"]);
    }
}
