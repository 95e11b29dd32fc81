//! All that the operator has made and said in a namespace, without what differs between two runs that are alike.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::{Namespace, text};
use gleaner_fleet::until;
use serde_json::{Value, json};

use crate::FLEET;

const KINDS: &str = "pods,jobs,deployments,services,configmaps,roles,\
    trainingjobs,onlineinferences,offlineinferences,scheduledinferences";
/// These fields hold names, places, times and measurements, which differ between runs.
const INCIDENTAL: [&str; 30] = [
    "address",
    "addresses",
    "affinity",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "clusterIP",
    "clusterIPs",
    "controller-uid",
    "currentRevision",
    "gleaner.dev/planned-node",
    "gleaner.dev/revision",
    "goodRevisions",
    "gpuProduct",
    "guard",
    "hostname",
    "lastTransitionTime",
    "message",
    "models",
    "nodeName",
    "observedGeneration",
    "pod",
    "pod-template-hash",
    "regime",
    "selector",
    "spansNodes",
    "startTime",
    "uid",
    "updateRevision",
    "gpuPod",
    "product",
];
const PAUSE: Duration = Duration::from_millis(100);

/// A world has a line for each object, in sorted order.
#[derive(Clone, Debug, PartialEq)]
pub struct World(Vec<String>);

impl World {
    /// Reads a namespace's world. Fails while something is starting or stopping, or a status is behind its spec.
    pub fn of(namespace: Namespace) -> Result<Self> {
        let mut things = planned(namespace);
        for object in namespace.get(KINDS)?["items"].as_array().into_iter().flatten() {
            let (Value::Object(metadata), status) = (&object["metadata"], &object["status"]) else { continue };
            let name = format!("{} {}", text(object, "/kind"), text(object, "/metadata/name"));
            ensure!(
                !metadata.contains_key("deletionTimestamp") && status["phase"] != "Pending",
                "{name} is on its way"
            );
            things.push(match text(object, "/kind") {
                "Pod" if status["phase"] == "Failed" => continue,
                "Pod" => json!(["Pod", metadata.get("labels"), metadata.get("annotations"), object["spec"]]),
                "ConfigMap" => json!([name, text(object, "/data/backends.json").parse::<Value>().ok()]),
                "Job" | "Deployment" | "Service" | "Role" => json!([name, object["spec"], object["rules"]]),
                _ => {
                    ensure!(status["observedGeneration"] == metadata["generation"], "the status of {name} is behind");
                    json!([name, status])
                }
            });
        }
        let line = |mut thing: Value| {
            scrub(&mut thing);
            thing.to_string().replace(namespace.0, "here")
        };
        let mut lines: Vec<_> = things.into_iter().map(line).collect();
        lines.sort();
        Ok(Self(lines))
    }

    /// Returns the world once it has not changed for longer than the operator's longest pause.
    pub fn at_rest(namespace: Namespace) -> Result<Self> {
        let mut last: Option<(Instant, Self)> = None;
        until("nothing changes any more", PAUSE * 3, || {
            let earlier = last.take();
            let world = Self::of(namespace)?;
            let since = earlier.filter(|(_, earlier)| *earlier == world).map_or_else(Instant::now, |(since, _)| since);
            ensure!(last.insert((since, world.clone())).0.elapsed() > Duration::from_secs(5), "it has just changed");
            Ok(world)
        })
    }

    pub fn wait_for(&self, namespace: Namespace, why: &str) -> Result<()> {
        until(why, PAUSE, || {
            let found = Self::of(namespace)?;
            ensure!(found == *self, "missing:\n{}\nextra:\n{}", self.without(&found), found.without(self));
            Ok(())
        })
    }

    pub fn has(&self, part: &str) -> usize {
        self.0.iter().filter(|line| line.contains(part)).count()
    }

    fn without(&self, other: &Self) -> String {
        let count = |world: &Self, line| world.0.iter().filter(|it| *it == line).count();
        self.0.iter().filter(|line| count(self, *line) > count(other, *line)).cloned().collect::<Vec<_>>().join("\n")
    }
}

fn planned(namespace: Namespace) -> Vec<Value> {
    let state = FLEET.state();
    let mut things = Vec::new();
    for plan in state.agents.values().map(|agent| &agent.plan) {
        things.extend(plan.cores.trainers.iter().map(|it| json!(["trains", it])));
        things.extend(plan.cores.borrowers.iter().map(|it| json!(["borrows", it])));
        things.extend(plan.gpu_servers.iter().map(|it| json!(["is governed", it])));
    }
    let mut jobs: Vec<_> = state.agents.values().flat_map(|agent| &agent.plan.cores.jobs).collect();
    jobs.sort_by_key(|job| &job.name);
    jobs.dedup_by_key(|job| &job.name);
    things
        .extend(jobs.into_iter().filter(|job| job.name.starts_with(namespace.0)).map(|job| json!(["is guarded", job])));
    things
}

fn scrub(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // A plan lists a job's pods by name, where a status only counts them.
            fields.retain(|key, value| !(INCIDENTAL.contains(&key.as_str()) || (key == "pods" && value.is_array())));
            fields.values_mut().for_each(scrub);
        }
        Value::Array(items) => {
            // The energy plan is held for half a minute after each restart.
            items.retain(|item| !text(item, "/name").starts_with("kube-api-access") && item["type"] != "Planned");
            // A worker that the operator replaces gets its index in another way than the Job controller gives it.
            items.retain(|item| item["name"] != "JOB_COMPLETION_INDEX");
            items.iter_mut().for_each(scrub);
            if items.iter().all(|item| item.get("tier").is_some()) {
                items.sort_by_key(Value::to_string);
            }
        }
        _ => {}
    }
}
