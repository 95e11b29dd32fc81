//! Every pod that is bound runs at once, and stops at once when it is deleted. Every node stays ready. A resolver
//! answers at once, and a pod that names `no-such-model` crash-loops.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use gleaner_crds::names;
use gleaner_e2e::cluster::text;
use k8s_openapi::jiff::Timestamp;
use kube::{
    ResourceExt,
    api::{DeleteParams, DynamicObject, Preconditions},
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::{Shared, api};

/// The lab routes this /16 to itself.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 78, 0, 1);

/// A kubelet writes an unchanged status this often.
const HEARTBEAT: Duration = Duration::from_mins(5);

/// A resident is the pod that answers at an address.
pub struct Resident {
    pub node: String,
    pub service: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unbound,
    Running,
    Stopped,
}

pub async fn run(shared: Arc<Shared>) {
    let mut events =
        watcher(api::of(&shared.client, "v1", "Pod", None), watcher::Config::default()).default_backoff().boxed();
    let mut stages = HashMap::new();
    let turns = Arc::new(Semaphore::new(16));
    while let Some(event) = events.next().await {
        let pod = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => pod,
            Ok(Event::Delete(pod)) => {
                enter(&shared, &pod, "gone");
                stages.remove(&pod.uid());
                continue;
            }
            _ => continue,
        };
        let stage = match (text(&pod.data, "/spec/nodeName"), &pod.metadata.deletion_timestamp) {
            ("", _) => Stage::Unbound,
            (_, None) => Stage::Running,
            _ => Stage::Stopped,
        };
        match stages.insert(pod.uid(), stage) {
            None => enter(&shared, &pod, "made"),
            Some(before) if before == stage => continue,
            Some(_) => {}
        }
        let shared = shared.clone();
        let turns = turns.clone();
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            match stage {
                Stage::Unbound => {}
                Stage::Running if text(&pod.data, "/spec/containers/0/args/0") == "resolve" => {
                    resolve(&shared, &pod).await;
                }
                Stage::Running if pod.data["spec"].to_string().contains("no-such-model") => crash(&shared, &pod).await,
                Stage::Running => start(&shared, &pod).await,
                Stage::Stopped => stop(&shared, &pod).await,
            }
        });
    }
}

pub async fn keep_beating(shared: Arc<Shared>, node: String) {
    let nodes = api::of(&shared.client, "v1", "Node", None);
    tokio::time::sleep(HEARTBEAT.mul_f64(fastrand::f64())).await;
    loop {
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": Timestamp::now().to_string()});
        api::patch_status(&nodes, &node, json!({"status": {"conditions": [ready]}})).await;
        tokio::time::sleep(HEARTBEAT).await;
    }
}

fn enter(shared: &Shared, pod: &DynamicObject, what: &str) {
    let of_job = [names::TRAINING_JOB_LABEL, names::OFFLINE_INFERENCE_LABEL]
        .into_iter()
        .find(|it| pod.labels().contains_key(*it));
    let role = pod.labels().get(names::ROLE_LABEL).map(String::as_str).or(of_job).unwrap_or("other");
    *shared
        .state()
        .ledgers
        .entry(pod.namespace().unwrap_or_default())
        .or_default()
        .entry(format!("{role} {what}"))
        .or_default() += 1;
}

/// Ends a resolver with a commit that differs for each model and revision.
async fn resolve(shared: &Shared, pod: &DynamicObject) {
    let container = &pod.data["spec"]["containers"][0];
    let mut hasher = DefaultHasher::new();
    text(container, "/args/1").hash(&mut hasher);
    let state = json!({"terminated": {"exitCode": 0, "message": format!("{:040x}", hasher.finish())}});
    let status = json!({"name": container["name"], "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
    set_status(shared, pod, json!({"phase": "Succeeded", "containerStatuses": [status]})).await;
}

async fn crash(shared: &Shared, pod: &DynamicObject) {
    let ready = json!({"type": "Ready", "status": "False", "lastTransitionTime": Timestamp::now().to_string()});
    let container = json!({
        "name": pod.data["spec"]["containers"][0]["name"], "image": "", "imageID": "", "ready": false, "restartCount": 3,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "message": "there is no such model; check --model"}},
    });
    set_status(shared, pod, json!({"phase": "Running", "conditions": [ready], "containerStatuses": [container]})).await;
}

async fn start(shared: &Shared, pod: &DynamicObject) {
    let node = text(&pod.data, "/spec/nodeName").into();
    let address = {
        let residents = &mut shared.state().residents;
        let address = IpAddr::V4((u32::from(FIRST_ADDRESS) + residents.len() as u32).into());
        residents.insert(address, Resident { node, service: pod.labels().get(names::ONLINE_INFERENCE_LABEL).cloned() });
        address
    };
    let now = Timestamp::now().to_string();
    let conditions =
        ["PodScheduled", "Ready"].map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let container = |spec: &Value| {
        let state = json!({"running": {"startedAt": now}});
        json!({"name": spec["name"], "image": spec["image"], "imageID": "", "ready": true, "restartCount": 0, "state": state})
    };
    let containers: Vec<_> = pod.data["spec"]["containers"].as_array().into_iter().flatten().map(container).collect();
    let status =
        json!({"phase": "Running", "podIP": address, "conditions": conditions, "containerStatuses": containers});
    set_status(shared, pod, status).await;
}

async fn stop(shared: &Shared, pod: &DynamicObject) {
    // A Job waits to see its pods end.
    if !pod.finalizers().is_empty() {
        set_status(shared, pod, json!({"phase": "Failed"})).await;
    }
    let params =
        DeleteParams::default().grace_period(0).preconditions(Preconditions { uid: pod.uid(), resource_version: None });
    _ = api::of(&shared.client, "v1", "Pod", pod.metadata.namespace.as_deref()).delete(&pod.name_any(), &params).await;
}

async fn set_status(shared: &Shared, pod: &DynamicObject, status: Value) {
    let pods = api::of(&shared.client, "v1", "Pod", pod.metadata.namespace.as_deref());
    api::patch_status(&pods, &pod.name_any(), json!({"metadata": {"uid": pod.uid()}, "status": status})).await;
}
