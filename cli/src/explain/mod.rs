//! `gleaner explain`: one object's status, pods, plans and Events, put together.

mod guard;
mod power;
mod reasons;

use std::fmt;

use anyhow::Result;
use clap::Args;
use gleaner_crds::{
    GleanerConfig, NodePlan, OfflineInference, OnlineInference, ScheduledInference, TrainingJob, names,
};
use k8s_openapi::{
    api::core::v1::{Event, Node, Pod},
    apimachinery::pkg::apis::meta::v1::Condition,
    jiff::Timestamp,
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde::Serialize;

use self::reasons::Related;
use crate::{
    connection::Connection,
    objects::{self, Kind, in_words},
    output::{Format, table},
    subject::{self, Reference, Subject},
};

const MOST_EVENTS: usize = 8;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    object: Reference,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Default, Serialize)]
struct Explanation {
    object: String,
    /// Each reason is made of whole sentences.
    reasons: Vec<String>,
    conditions: Vec<Condition>,
    pods: Vec<PodShare>,
    events: Vec<Happening>,
}

#[derive(Serialize)]
struct PodShare {
    name: String,
    node: Option<String>,
    /// The state says what the pod has been given, or why it has nothing.
    state: String,
}

#[derive(Serialize)]
struct Happening {
    time: Option<Timestamp>,
    reason: String,
    message: String,
}

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    let (subject, name) = options.object.parse()?;
    let name = name.as_str();
    let client = connection.client().await?;
    let explanation = match subject {
        Subject::Training => {
            let name = subject::training_job(&client, name).await?.name_any();
            explain(&client, own::<TrainingJob>(&client), &name, reasons::of_training).await?
        }
        Subject::Online => explain(&client, own::<OnlineInference>(&client), name, reasons::of_service).await?,
        Subject::Offline => explain(&client, own::<OfflineInference>(&client), name, reasons::of_batch).await?,
        Subject::Scheduled => explain(&client, own::<ScheduledInference>(&client), name, reasons::of_schedule).await?,
        Subject::Node => explain(&client, Api::<Node>::all(client.clone()), name, reasons::of_node).await?,
    };
    options.output.print(&explanation)
}

fn own<K: Kind<Scope = k8s_openapi::NamespaceResourceScope>>(client: &Client) -> Api<K> {
    Api::default_namespaced(client.clone())
}

/// Explains one object. Only the object itself must be readable: a tenant, who cannot read `NodePlan`s, is told less.
async fn explain<K: Kind>(
    client: &Client,
    api: Api<K>,
    name: &str,
    reason: fn(&K, &Related) -> Explanation,
) -> Result<Explanation> {
    let object = api.get(name).await.map_err(in_words)?;
    let namespace = object.meta().namespace.as_deref();
    let (pods, of_pods) = match namespace {
        Some(_) => (own::<Pod>(client), ListParams::default()),
        None => (Api::all(client.clone()), ListParams::default().fields(&format!("spec.nodeName={name}"))),
    };
    let of_events = format!("involvedObject.kind={},involvedObject.name={name}", K::kind(&()));
    let events = Api::<Event>::namespaced(client.clone(), namespace.unwrap_or("default"));
    let configs = Api::<GleanerConfig>::all(client.clone());
    let (pods, plans, config, events) = tokio::join!(
        objects::list(pods, of_pods),
        objects::all::<NodePlan>(client),
        configs.get_opt(names::CONFIG),
        objects::list(events, ListParams::default().fields(&of_events)),
    );
    let failures = [pods.as_ref().err(), plans.as_ref().err(), events.as_ref().err()].into_iter().flatten();
    let gap = |error: &anyhow::Error| format!("This explanation is incomplete, since you {error}.");
    let mut gaps: Vec<_> = failures.map(gap).collect();
    let config = config.ok().flatten().map(|config| config.spec).unwrap_or_default();
    // Nodes are needed only to tell which are outside the selector.
    let nodes = if config.node_selector.is_some() { objects::all::<Node>(client).await } else { Ok(Vec::new()) };
    gaps.extend(nodes.as_ref().err().map(gap));
    let related = Related {
        config,
        pods: pods.unwrap_or_default(),
        plans: plans.unwrap_or_default(),
        nodes: nodes.unwrap_or_default(),
    };

    let mut explanation = reason(&object, &related);
    explanation.object = format!("{} {}{name}", K::kind(&()), namespace.map(|it| format!("{it}/")).unwrap_or_default());
    explanation.reasons.extend(gaps);
    explanation.events = latest(events.unwrap_or_default());
    Ok(explanation)
}

fn latest(events: Vec<Event>) -> Vec<Happening> {
    let happening = |event: Event| Happening {
        time: event.last_timestamp.map(|time| time.0).or(event.event_time.map(|time| time.0)),
        reason: event.reason.unwrap_or_default(),
        message: event.message.unwrap_or_default(),
    };
    let ours = events.into_iter().filter(|event| event.reporting_component.as_deref() == Some(names::OPERATOR));
    let mut happenings: Vec<_> = ours.map(happening).collect();
    happenings.sort_by_key(|happening| happening.time);
    happenings.split_off(happenings.len().saturating_sub(MOST_EVENTS))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.object)?;
        self.reasons.iter().try_for_each(|reason| writeln!(f, "  {reason}"))?;
        let conditions =
            self.conditions.iter().map(|it| [&it.type_, &it.status, &it.reason, &it.message].map(String::clone));
        let pods =
            self.pods.iter().map(|it| [it.name.clone(), it.node.clone().unwrap_or("-".into()), it.state.clone()]);
        let events = self.events.iter().map(|it| {
            [it.time.map(|time| format!("{time:.0}")).unwrap_or_default(), it.reason.clone(), it.message.clone()]
        });
        let tables = [
            table(["CONDITION", "STATUS", "REASON", "MESSAGE"], conditions),
            table(["POD", "NODE", "STATE"], pods),
            table(["TIME", "EVENT", "MESSAGE"], events),
        ];
        tables.iter().filter(|table| !table.is_empty()).try_for_each(|table| write!(f, "\n{table}"))
    }
}
