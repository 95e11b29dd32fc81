//! Every field of every spec is changed, and changed back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gleaner_crds::yaml;
use gleaner_e2e::{
    chaos::report,
    cluster::{self, Namespace},
    process::run,
};
use gleaner_fleet::{Faults, until};
use serde_json::{Value, json};

use self::Outcome::*;
use crate::{FLEET, in_namespace, operator, workloads, world::World};

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// A pod, a plan, a child or a status shows the edit.
    Shows,
    /// The edit is accepted, and bears only on what is yet to happen, such as a crash or a fall in the load.
    Waits,
    Refused,
}

/// An edit names a field, a value as YAML, and the expected outcome.
type Edit = (&'static str, &'static str, Outcome);

const TEMPLATE: &str = "{spec: {containers: [{name: other, image: other}]}}";
/// Replicas that name a missing claim stay pending, and a world with a pending pod cannot be read.
const CACHE_CLAIM: &str = "
apiVersion: v1
kind: PersistentVolume
metadata: {name: models}
spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], hostPath: {path: /models}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec: {volumeName: models, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}
";
/// Its times are years apart, so that no job starts during the test.
const SCHEDULE: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: ScheduledInference
metadata: {name: rare}
spec:
  schedule: 0 12 29 2 *
  jobTemplate:
    spec: {input: {uri: 's3://in'}, output: {uri: 's3://out'}, template: {spec: {containers: [{name: main, image: main}]}}}
";
const EDITS: [(&str, &str, &[Edit]); 8] = [
    (
        "trainingjobs",
        "adopted",
        &[
            ("selector", "{matchLabels: {job: nobody}}", Shows),
            ("maxSlowdown", "5%", Shows),
            ("minCoresPerPod", "3", Shows),
            ("warmup", "1h", Shows),
            ("progress.prometheus", "{port: 9401}", Shows),
            ("progress.log", "{pattern: 'step (.+)'}", Shows),
            ("mode", "Disabled", Shows),
        ],
    ),
    ("trainingjobs", "run", &[("template", TEMPLATE, Refused), ("workers", "3", Refused), ("maxRestarts", "9", Waits)]),
    (
        "onlineinferences",
        "cpu",
        &[
            ("model.uri", "hf://c/d", Shows),
            ("model.file", "other.onnx", Shows),
            ("model.task", "Reranking", Shows),
            ("model.endpoint", "https://mirror.example", Shows),
            ("model.secretRef", "{name: token}", Shows),
            ("model.cacheClaim", "models", Shows),
            ("model.matryoshka", "true", Shows),
            ("model.maxLength", "128", Shows),
            ("model.pooling", "CLS", Shows),
            ("model.precision", "Int8", Refused),
            ("model.promptName", "query", Shows),
            ("model.prompts", "[{name: query, text: 'query: '}]", Shows),
            ("slo", "[{target: 300ms}]", Shows),
            ("cpu.coresPerReplica", "{min: 2}", Shows),
            ("cpu.minReplicas", "3", Shows),
            ("cpu.maxReplicas", "9", Waits),
            ("cpu.memory", "2Gi", Shows),
            ("cpu.fallback", "Reserved", Waits),
            ("cpu.template", TEMPLATE, Shows),
            ("replicas", "3", Shows),
            ("progressDeadline", "1h", Waits),
            ("scaling.downAfter", "2s", Waits),
            ("scaling.holdFor", "9s", Shows),
            ("scaling.drainFor", "9s", Shows),
            ("priority", "5", Shows),
            ("mode", "Observe", Shows),
            ("pod.labels", "{team: a}", Shows),
            ("pod.annotations", "{note: a}", Shows),
            ("pod.serviceAccountName", "cpu-router", Shows),
            ("pod.env", "[{name: A, value: b}]", Shows),
            ("pod.envFrom", "[{configMapRef: {name: more}}]", Shows),
            ("pod.volumes", "[{name: more, emptyDir: {}}]", Shows),
            ("pod.volumeMounts", "[{name: gleaner-cache, mountPath: /more}]", Shows),
            ("pod.tolerations", "[{key: more, operator: Exists}]", Shows),
            ("pod.nodeSelector", "{kubernetes.io/os: linux}", Shows),
            ("pod.imagePullSecrets", "[{name: registry}]", Shows),
        ],
    ),
    (
        "onlineinferences",
        "gpu",
        &[
            ("profile", "missing", Shows),
            ("gpu.server", "VLLM", Shows),
            ("gpu.metrics", "{queue: waiting}", Shows),
            ("gpu.template", TEMPLATE, Shows),
            ("gpu.selector", "{matchLabels: {app: other}}", Refused),
            ("gpu.minReplicas", "3", Refused),
            ("gpu.maxReplicas", "3", Waits),
            ("gpu.memory", "1Gi", Waits),
            ("gpu.stockWindows", "{every: 1h, length: 1m}", Shows),
            ("gpu", "{template: null, selector: {matchLabels: {app: other}}}", Shows),
        ],
    ),
    (
        "offlineinferences",
        "batch",
        &[
            ("model", "{uri: 'hf://a/b'}", Refused),
            ("template", TEMPLATE, Refused),
            ("input", "{column: other}", Refused),
            ("output", "{rowsPerPart: 7}", Refused),
            ("maxWorkers", "3", Shows),
            ("shards", "5", Refused),
            ("suspend", "true", Shows),
            ("activeDeadlineSeconds", "99999", Waits),
            ("ttlSecondsAfterFinished", "99999", Waits),
            ("memory", "3Gi", Refused),
            ("pod", "{labels: {team: a}}", Refused),
        ],
    ),
    (
        "scheduledinferences",
        "rare",
        &[
            ("schedule", "0 13 29 2 *", Shows),
            ("timeZone", "Asia/Tokyo", Shows),
            ("suspend", "true", Shows),
            ("startingDeadlineSeconds", "60", Waits),
            ("successfulJobsHistoryLimit", "0", Waits),
            ("failedJobsHistoryLimit", "0", Waits),
            ("jobTemplate.spec.shards", "5", Waits),
            ("jobTemplate.spec.output.incremental", "false", Refused),
        ],
    ),
    (
        "modelprofiles",
        "model",
        &[
            ("source", "measured again", Waits),
            (
                "gpus",
                "[{product: Other, idleWatts: 1, points: [{clockMHz: 1, requestsPerSecond: 1, latency: 1s, watts: 2}]}]",
                Shows,
            ),
        ],
    ),
    (
        "gleanerconfigs",
        "default",
        &[
            ("lenders", "[{groupBy: job}]", Shows),
            ("borrowers", "[{maxPriority: -1}]", Shows),
            ("energy.hostWatts", "300", Waits),
            ("energy.coreWatts", "6", Waits),
            ("energy.leadTime", "4m", Waits),
            ("energy.hold", "4m", Waits),
            ("nodePower", "{nodes: [], secretName: bmc}", Waits),
            ("powerBudget", "{watts: 1}", Shows),
            ("nodeSelector", "{matchLabels: {pool: none}}", Shows),
            ("mode", "Disabled", Shows),
        ],
    ),
];
/// Each field inside these must have an edit of its own, unless the whole cannot be changed.
const NESTED: [&str; 6] = ["model", "cpu", "gpu", "scaling", "pod", "energy"];

#[test]
fn each_edit_takes_effect_or_is_refused_and_undoing_it_equals_a_fresh_install() -> Result<()> {
    in_namespace("edited", |namespace| {
        EDITS.iter().try_for_each(|(kind, ..)| has_an_edit_for_every_field(kind))?;
        let _operator = operator(Faults::default())?;
        cluster::configure("")?;
        namespace.apply(CACHE_CLAIM)?;
        World::at_rest(namespace)?;
        FLEET.apply(workloads(namespace))?;
        namespace.apply(SCHEDULE)?;
        let fresh = World::at_rest(namespace)?;
        let mut slowest = Duration::ZERO;
        for (kind, name, edits) in EDITS {
            for edit in edits {
                let undoing = change_and_change_back(namespace, &format!("{kind}/{name}"), edit, &fresh);
                slowest = slowest.max(undoing.with_context(|| format!("{} of {kind}/{name}", edit.0))?);
                forget_evictions(namespace, &fresh)?;
            }
        }
        assert_eq!(World::at_rest(namespace)?, fresh);
        report("every field is changed and changed back", slowest);
        Ok(())
    })
}

fn change_and_change_back(
    namespace: Namespace,
    object: &str,
    &(field, value, outcome): &Edit,
    fresh: &World,
) -> Result<Duration> {
    let original = namespace.get(object)?["spec"].take();
    let patch = field.rsplit('.').fold(yaml::from_str::<Value>(value)?, |inner, name| json!({name: inner}));
    if let Err(refusal) = namespace.patch(object, &patch.to_string()) {
        ensure!(outcome == Refused && refusal.to_string().contains("is invalid"), refusal);
        return Ok(Duration::ZERO);
    }
    ensure!(outcome != Refused, "it was accepted");
    until("the edit has been taken up", Duration::from_millis(100), || {
        ensure!(World::of(namespace)? != *fresh || outcome == Waits, "nothing shows it");
        Ok(())
    })?;
    let start = Instant::now();
    let back = json!([{"op": "replace", "path": "/spec", "value": original}]).to_string();
    run("kubectl", &["--namespace", namespace.0, "patch", object, "--type", "json", "--patch", &back], "")?;
    fresh.wait_for(namespace, "all is as it was").map(|()| start.elapsed())
}

/// Replaces the batch Job if it has failed pods. Kubernetes doubles a Job's delay with each evicted pod, so one edit's
/// delay would be added to the next one's.
fn forget_evictions(namespace: Namespace, fresh: &World) -> Result<()> {
    if namespace.get("job batch-batch")?["status"]["failed"].is_null() {
        return Ok(());
    }
    namespace.kubectl("delete job batch-batch")?;
    fresh.wait_for(namespace, "the Job is back")
}

fn has_an_edit_for_every_field(kind: &str) -> Result<()> {
    let crd = cluster::get(&format!("crd {kind}.gleaner.dev"))?;
    let spec = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    let fields = |schema: &Value| -> Vec<String> {
        schema["properties"].as_object().into_iter().flat_map(|it| it.keys().cloned()).collect()
    };
    let edits = || EDITS.iter().filter(|(own, ..)| *own == kind).flat_map(|(.., edits)| *edits);
    for field in fields(spec) {
        let is_fixed = edits().any(|(own, _, outcome)| *own == field && *outcome == Refused);
        let inner = fields(&spec["properties"][&field]).into_iter().filter(|_| NESTED.contains(&&*field) && !is_fixed);
        for path in inner.map(|inner| format!("{field}.{inner}")).chain([field.clone()]) {
            let is_edited = edits().any(|(own, ..)| *own == path || own.starts_with(&format!("{path}.")));
            ensure!(is_edited, "no edit changes {path} of {kind}");
        }
    }
    Ok(())
}
