//! The CRDs, against the real API server.

use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{self, Namespace, kubectl},
    eventually,
    process::run,
};
use serde_json::json;

const DEFAULT: Namespace = Namespace("default");
const SELECTOR: &str = "selector: {matchLabels: {a: b}}";
const SERVES: &str = "model: {uri: 'hf://a/b'}, slo: [{target: 1s}]";
const BATCH: &str = "model: {uri: 'hf://a/b'}, input: {uri: 's3://in'}, output: {uri: 's3://out'}";

fn apply(kind: &str, name: &str, spec: &str) -> Result<String> {
    DEFAULT
        .apply(&format!("apiVersion: gleaner.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}"))
}

fn scheduled(schedule: &str, job: &str) -> String {
    format!("schedule: '{schedule}', jobTemplate: {{spec: {{{job}}}}}")
}

fn on_gpus(server: &str, model: &str) -> String {
    format!("model: {{{model}}}, slo: [{{target: 1s}}], gpu: {{server: {server}, template: {{}}}}")
}

fn on_cpus(objective: &str) -> String {
    format!("model: {{uri: 'hf://a/b'}}, slo: [{{target: 1s, {objective}}}], cpu: {{}}")
}

#[test]
fn the_crds_apply_default_explain_and_refuse() -> Result<()> {
    crate::with_crds(|| {
        defaults_are_filled_in()?;
        kubectl_knows_them()?;
        models_that_gpu_servers_can_load_are_accepted()?;
        bad_manifests_are_refused();
        what_was_stored_before_its_rule_does_not_block_edits()
    })
}

fn models_that_gpu_servers_can_load_are_accepted() -> Result<()> {
    let specs = [
        on_gpus("Triton", "uri: 's3://a/b'"),
        on_gpus("Triton", "uri: 'hf://a/b', file: a.onnx") + ", cpu: {}",
        on_gpus("Custom, metrics: {port: 1, requests: a, queue: b, latencySum: c}", "uri: 'https://a/b'"),
        on_gpus("Triton", "uri: 'gs://a/b'") + ", cpu: {}",
        on_gpus("Triton", "uri: 'az://a/b'") + ", cpu: {}",
        on_gpus("TextEmbeddingsInference", "uri: 'pvc://a/b'"),
        on_gpus("VLLM", "uri: 'hf://a/b@refs/pr/1'"),
    ];
    specs.iter().try_for_each(|spec| apply("OnlineInference", "gpus", spec).map(drop))
}

fn what_was_stored_before_its_rule_does_not_block_edits() -> Result<()> {
    let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec";
    let paths = ["", "/properties/slo"].map(|field| format!("{spec}{field}/x-kubernetes-validations"));
    let crd = cluster::get("crd onlineinferences.gleaner.dev")?;
    let set_rules = |are_on: bool| {
        let set = |path| json!({"op": "add", "path": path, "value": crd.pointer(path).filter(|_| are_on).unwrap_or(&json!([]))});
        let patch = json!(paths.each_ref().map(String::as_str).map(set)).to_string();
        run("kubectl", &["patch", "crd", "onlineinferences.gleaner.dev", "--type=json", "--patch", &patch], "")
    };
    let stored = [
        ("model", on_gpus("Triton", "uri: 'hf://a/b'")),
        ("percentile", on_cpus("percentile: 0.99")),
        ("metric", on_cpus("metric: TimeToFirstToken")),
    ];
    set_rules(false)?;
    eventually("the rules are gone", || {
        stored.iter().try_for_each(|it| apply("OnlineInference", it.0, &it.1).map(drop))
    })?;
    set_rules(true)?;
    for (name, spec) in stored {
        eventually("the rules are back", || {
            DEFAULT.kubectl("delete gon new --ignore-not-found")?;
            ensure!(apply("OnlineInference", "new", &spec).is_err());
            Ok(())
        })?;
        apply("OnlineInference", name, &format!("{spec}, priority: 1"))?;
        DEFAULT.kubectl(&format!("scale gon/{name} --replicas 2"))?;
    }
    Ok(())
}

fn defaults_are_filled_in() -> Result<()> {
    apply("TrainingJob", "x", SELECTOR)?;
    let spec = json!({
        "selector": {"matchLabels": {"a": "b"}},
        "workers": 1, "maxRestarts": 3, "maxSlowdown": "2%", "minCoresPerPod": 1, "warmup": "2m", "mode": "Enforce",
    });
    assert_eq!(DEFAULT.get("gtj x")?["spec"], spec);
    apply("OnlineInference", "x", &format!("{SERVES}, cpu: {{}}"))?;
    let cpu = json!({"coresPerReplica": {"min": 1, "max": 16}, "minReplicas": 1, "maxReplicas": 8, "memory": "1Gi", "fallback": "None"});
    assert_eq!(DEFAULT.get("gon x")?["spec"]["cpu"], cpu);
    apply("OnlineInference", "int8", &format!("{}, cpu: {{}}", SERVES.replace("uri:", "precision: Int8, uri:")))?;
    apply("OfflineInference", "x", BATCH)?;
    apply("OfflineInference", "x", &format!("{BATCH}, maxWorkers: 4"))?;
    apply("GleanerConfig", "default", "")?;
    assert_eq!(cluster::get("gcfg default")?["spec"]["mode"], "Enforce");
    Ok(())
}

fn kubectl_knows_them() -> Result<()> {
    assert!(kubectl("explain onlineinference.spec.cpu.coresPerReplica.min")?.contains("only training overrides"));
    let table = DEFAULT.kubectl("get gtj")?;
    assert_eq!(
        table.split_whitespace().take(8).collect::<Vec<_>>(),
        ["NAME", "MODE", "PODS", "LENDING", "REASON", "GUARD", "SLOWDOWN%", "AGE"]
    );
    DEFAULT.kubectl("get goff,gmp,gnp").map(drop)
}

fn bad_manifests_are_refused() {
    let point = "{clockMHz: 900, requestsPerSecond: 0, latency: 1s, watts: 100}";
    let cases = [
        ("TrainingJob", "bad", String::new(), "exactly one of selector and template"),
        ("TrainingJob", "bad", "selector: {}".into(), "spec.selector"),
        ("TrainingJob", "bad", format!("{SELECTOR}, maxSlowdown: '150%'"), "spec.maxSlowdown"),
        ("TrainingJob", "bad", format!("{SELECTOR}, warmup: soon"), "spec.warmup"),
        ("TrainingJob", "bad", format!("{SELECTOR}, workers: 2"), "spec.workers"),
        ("TrainingJob", "bad", format!("{SELECTOR}, mode: Off"), "spec.mode"),
        ("TrainingJob", "bad", format!("{SELECTOR}, minCores: 2"), "spec.minCores"),
        ("OnlineInference", "bad", on_cpus("percentile: 0.99"), "write 99 for 0.99"),
        ("OnlineInference", "x", on_cpus("percentile: 0.99"), "write 99 for 0.99"),
        ("OnlineInference", "bad", on_cpus("metric: TimeToFirstToken"), "whose metric is Latency"),
        ("OnlineInference", "x", on_cpus("metric: TimeToFirstToken"), "whose metric is Latency"),
        ("OnlineInference", "bad", "slo: [{target: 200 ms}], cpu: {template: {}}".into(), "such as 200ms"),
        (
            "OnlineInference",
            "bad",
            format!("slo: [{{target: 1s}}], replicas: 2, gpu: {{server: VLLM, {SELECTOR}}}"),
            "spec.replicas",
        ),
        ("OnlineInference", "bad", SERVES.into(), "set cpu, gpu or both"),
        ("OnlineInference", "a.b", format!("{SERVES}, cpu: {{}}"), "metadata.name"),
        ("OnlineInference", "bad", "slo: [{target: 1s}], cpu: {}".into(), "spec.model"),
        ("OnlineInference", "bad", "model: {uri: 'ftp://a'}, slo: [{target: 1s}], cpu: {}".into(), "spec.model.uri"),
        ("OnlineInference", "bad", "slo: [{target: 0s}], cpu: {template: {}}".into(), "spec.slo[0].target"),
        (
            "OnlineInference",
            "bad",
            "slo: [{target: 1s, percentile: 100}], cpu: {template: {}}".into(),
            "spec.slo[0].percentile",
        ),
        (
            "OnlineInference",
            "bad",
            format!("{SERVES}, cpu: {{coresPerReplica: {{min: 4, max: 2}}}}"),
            "spec.cpu.coresPerReplica.min",
        ),
        ("OnlineInference", "bad", format!("{SERVES}, cpu: {{memory: 512m}}"), "spec.cpu.memory"),
        ("OnlineInference", "bad", format!("{SERVES}, gpu: {{server: Custom, {SELECTOR}}}"), "spec.gpu.metrics"),
        ("OnlineInference", "bad", format!("{SERVES}, gpu: {{server: VLLM, {SELECTOR}}}"), "gpu.selector adopts"),
        ("OnlineInference", "bad", on_gpus("Triton", "uri: 'hf://a/b'"), "must be a model repository"),
        ("OnlineInference", "bad", on_gpus("VLLM", "uri: 'https://a/b'"), "for vLLM"),
        ("OnlineInference", "bad", on_gpus("VLLM", "uri: 'hf://a/b/onnx'"), "for vLLM"),
        ("OnlineInference", "bad", on_gpus("VLLM", "uri: 'hf://a/b', file: a.onnx"), "only gleaner-server"),
        ("OnlineInference", "bad", on_gpus("VLLM", "uri: 'hf://a/b', pooling: CLS"), "only gleaner-server"),
        ("OnlineInference", "bad", on_gpus("VLLM", "uri: 'hf://a/b', precision: Int8"), "in another precision"),
        (
            "OnlineInference",
            "x",
            format!("{}, cpu: {{}}", SERVES.replace("uri:", "precision: Int8, uri:")),
            "would mix",
        ),
        ("OnlineInference", "bad", on_gpus("SGLang", "uri: 's3://a/b'"), "for this server"),
        ("OnlineInference", "gpus", on_gpus("Triton", "uri: 'hf://a/b'"), "must be a model repository"),
        ("OfflineInference", "bad", BATCH.replace("s3://out", "s3://in"), "spec.output.uri"),
        ("OfflineInference", "bad", BATCH.replace("in'", "in', queryColumn: q"), "spec.input.queryColumn"),
        (
            "OfflineInference",
            "bad",
            "template: {}, input: {uri: 's3://a'}, output: {uri: 's3://b', format: Parquet}".into(),
            "need model",
        ),
        ("ScheduledInference", "bad", scheduled("TZ=UTC 0 2 * * *", BATCH), "spec.schedule"),
        ("ScheduledInference", "bad", scheduled("@daily", &BATCH.replace("s3://out", "s3://in")), "output.uri"),
        (
            "ScheduledInference",
            "bad",
            scheduled("@daily", &BATCH.replace("out'", "out', incremental: false")),
            "cannot be false",
        ),
        ("OfflineInference", "x", BATCH.replace("s3://in", "s3://other"), "spec.input"),
        (
            "ModelProfile",
            "bad",
            format!("gpus: [{{product: a, idleWatts: 1, points: [{point}]}}]"),
            "spec.gpus[0].points[0].requestsPerSecond",
        ),
        ("GleanerConfig", "second", String::new(), "metadata.name"),
        ("NodePlan", "bad", "cores: {mode: Sometimes}".into(), "spec.cores.mode"),
    ];
    for (kind, name, spec, expected) in cases {
        let refusal = apply(kind, name, &spec).expect_err(&format!("{kind} {{{spec}}} was accepted")).to_string();
        // Some refusals begin by quoting the manifest, which would name any field.
        let reason = refusal.rsplit_once("for: ").map_or(refusal.as_str(), |(_, reason)| reason);
        assert!(reason.contains(expected), "{kind} {{{spec}}}: {refusal}");
    }
}
