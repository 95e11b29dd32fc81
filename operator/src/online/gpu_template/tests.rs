use serde_json::{Value, json};

use crate::{
    cluster::{Role, Snapshot},
    online::{metrics_port, tests::with_context},
    workload::Defaults,
};

const HUB: &str = "model: {uri: 'hf://a/b@v1', secretRef: {name: token}, endpoint: 'https://mirror'},";
const CLAIM: &str = "model: {uri: 'pvc://models/a'},";

fn snapshot(fields: &str, server: &str, container: &str) -> Snapshot {
    Snapshot::from_yaml(&format!(
        "{{kind: OnlineInference, metadata: {{name: vllm, namespace: a}}, spec: {{slo: [{{target: 1s}}], {fields}
          gpu: {{server: {server}, template: {{spec: {{containers: [{{name: c, {container}}}]}}}}}}}}}}"
    ))
}

fn pod_of(role: Role, snapshot: &Snapshot) -> Value {
    with_context(snapshot, None, |context| json!(context.revision(role).unwrap().template.spec))
}

fn pod(fields: &str, server: &str, container: &str) -> Value {
    pod_of(Role::Gpu, &snapshot(fields, server, container))
}

fn list<'a>(pod: &'a Value, field: &str) -> impl Iterator<Item = &'a Value> {
    pod["containers"][0][field].as_array().into_iter().flatten()
}

fn command(pod: &Value) -> String {
    list(pod, "command").chain(list(pod, "args")).filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
}

fn variable<'a>(pod: &'a Value, name: &str) -> Option<&'a str> {
    list(pod, "env").filter(|it| it["name"] == name).last()?["value"].as_str()
}

fn mounts(pod: &Value) -> Vec<&str> {
    list(pod, "volumeMounts").filter_map(|mount| mount["mountPath"].as_str()).collect()
}

#[test]
fn a_gpu_is_added_only_to_a_template_with_no_claim_and_no_slice() {
    let resources = |container: &str| pod("", "VLLM", container)["containers"][0]["resources"].take();
    assert_eq!(resources(""), json!({"limits": {"nvidia.com/gpu": "1"}}));
    for slice in ["nvidia.com/gpu.shared", "nvidia.com/mig-1g.5gb"] {
        assert_eq!(resources(&format!("resources: {{limits: {{{slice}: '1'}}}}")), json!({"limits": {slice: "1"}}));
    }
    let claiming = Snapshot::from_yaml(
        "{kind: OnlineInference, metadata: {name: s}, spec: {slo: [{target: 1s}], gpu: {server: VLLM, template: {spec: {
           resourceClaims: [{name: g, resourceClaimTemplateName: missing}], containers: [{name: c}]}}}}}",
    );
    assert_eq!(pod_of(Role::Gpu, &claiming)["containers"][0]["resources"], Value::Null);
}

#[test]
fn a_bare_vllm_template_gets_all_that_it_needs() {
    let pod = pod(&format!("{HUB} scaling: {{drainFor: 100s}},"), "VLLM", "image: 'vllm/vllm-openai:v1'");
    let main = &pod["containers"][0];
    assert_eq!((&pod["enableServiceLinks"], &pod["terminationGracePeriodSeconds"]), (&json!(false), &json!(130)));
    assert_eq!(command(&pod), "--model=a/b --revision=v1");
    assert_eq!(main["envFrom"], json!([{"secretRef": {"name": "token"}}]));
    assert_eq!(variable(&pod, "HF_ENDPOINT"), Some("https://mirror"));
    assert_eq!(variable(&pod, "HF_HOME"), Some("/var/cache/gleaner/huggingface"));
    assert_eq!(mounts(&pod), ["/dev/shm", "/var/cache/gleaner"]);
    assert_eq!(pod["volumes"][0]["emptyDir"]["medium"], "Memory");
    for probe in ["readinessProbe", "startupProbe"] {
        assert_eq!(main[probe]["httpGet"], json!({"path": "/health", "port": 8000}));
    }
    assert_eq!(main["lifecycle"]["preStop"]["exec"]["command"].as_array().unwrap()[3..], ["8000", "/metrics"]);
}

#[test]
fn downloads_go_to_the_cache_claim() {
    let pod = pod("model: {uri: 'hf://a/b', cacheClaim: shared},", "VLLM", "");
    assert_eq!(variable(&pod, "HF_HOME"), Some("/mnt/gleaner/shared/.gleaner-cache/huggingface"));
    assert_eq!(pod["volumes"][1]["persistentVolumeClaim"], json!({"claimName": "shared"}));
}

#[test]
fn what_the_user_set_is_kept() {
    let own =
        "readinessProbe: {exec: {command: [ok]}, successThreshold: 2}, lifecycle: {preStop: {sleep: {seconds: 1}}},
               volumeMounts: [{name: hub, mountPath: /root/.cache/huggingface}]";
    let options = "pod: {volumeMounts: [{name: shm, mountPath: /dev/shm/}], env: [{name: HF_ENDPOINT, value: own}]},";
    let pod = pod(&format!("{HUB} {options}"), "VLLM", own);
    let main = &pod["containers"][0];
    assert_eq!(mounts(&pod), ["/root/.cache/huggingface", "/dev/shm/"]);
    assert_eq!([variable(&pod, "HF_HOME"), variable(&pod, "HF_ENDPOINT")], [None, Some("own")]);
    assert_eq!(main["lifecycle"], json!({"preStop": {"sleep": {"seconds": 1}}}));
    assert_eq!(
        main["startupProbe"],
        json!({"exec": {"command": ["ok"]}, "periodSeconds": 2, "failureThreshold": 1800})
    );
}

#[test]
fn the_model_is_named_once_as_each_server_takes_it() {
    const S3: &str = "model: {uri: 's3://bucket/a', endpoint: 'https://store/'},";
    const TRITON: &str = "tritonserver --metrics-config summary_latencies=true --exit-timeout-secs=9";
    let cases = [
        (HUB, "VLLM", "command: [vllm, serve, -tp, '2']", "vllm serve a/b -tp 2 --revision=v1"),
        (CLAIM, "VLLM", "command: [/bin/vllm], args: [serve]", "/bin/vllm serve /mnt/gleaner/models/a"),
        (S3, "VLLM", "image: vllm-openai, args: [--port=1]", "--port=1 --model=s3://bucket/a"),
        (HUB, "VLLM", "command: [vllm, serve, c/d]", "vllm serve c/d"),
        (HUB, "VLLM", "image: vllm-openai, args: [c/d]", "c/d"),
        (HUB, "VLLM", "image: vllm-openai, args: [--model, c/d]", "--model c/d"),
        (HUB, "VLLM", "image: own", ""),
        (HUB, "VLLM", "command: [sh, -c, 'vllm serve $GLEANER_MODEL']", "sh -c vllm serve $GLEANER_MODEL"),
        (
            HUB,
            "SGLang",
            "command: [python3, -m, sglang.launch_server]",
            "python3 -m sglang.launch_server --enable-metrics --host=0.0.0.0 --model-path=a/b --revision=v1",
        ),
        (
            HUB,
            "SGLang",
            "command: [sglang, serve, --enable-metrics, --host, '::', --model=c]",
            "sglang serve --enable-metrics --host :: --model=c",
        ),
        (CLAIM, "Triton", "args: [tritonserver]", &format!("{TRITON} --model-repository=/mnt/gleaner/models/a")),
        (S3, "Triton", "args: [tritonserver]", &format!("{TRITON} --model-repository=s3://https://store:443/bucket/a")),
        // Only an object that was stored before such a model was refused can have it.
        (HUB, "Triton", "args: [tritonserver]", TRITON),
    ];
    for (model, server, container, expected) in cases {
        let pod = pod(&format!("{model} scaling: {{drainFor: 9s}},"), server, container);
        assert_eq!(command(&pod), expected, "{container}");
        assert!(variable(&pod, "GLEANER_MODEL").is_some(), "{container}");
    }
    let embeddings = pod(HUB, "TextEmbeddingsInference", "");
    assert_eq!([variable(&embeddings, "MODEL_ID"), variable(&embeddings, "REVISION")], [Some("a/b"), Some("v1")]);
}

#[test]
fn the_model_is_gleaner_servers_if_that_runs_and_otherwise_every_templates() {
    let both = snapshot(&format!("{CLAIM} cpu: {{}},"), "VLLM", "command: [vllm, serve]");
    assert!(command(&pod_of(Role::Surplus, &both)).contains("--model=/mnt/gleaner/models/a"));
    let on_gpus = pod_of(Role::Gpu, &both);
    assert_eq!((command(&on_gpus), mounts(&on_gpus)), ("vllm serve".into(), vec!["/dev/shm"]));

    let own = snapshot(&format!("{CLAIM} cpu: {{template: {{spec: {{containers: [{{name: c}}]}}}}}},"), "VLLM", "");
    for pod in [Role::Surplus, Role::Reserved, Role::Gpu].map(|role| pod_of(role, &own)) {
        assert_eq!(variable(&pod, "GLEANER_MODEL"), Some("/mnt/gleaner/models/a"));
        assert_eq!(pod["enableServiceLinks"], false);
    }
}

#[test]
fn probes_and_metrics_follow_the_request_port() {
    let ports = |server, container| {
        let snapshot = snapshot("", server, container);
        let probe = &pod_of(Role::Gpu, &snapshot)["containers"][0]["readinessProbe"];
        let metrics = metrics_port(snapshot.all.services[0].spec.gpu.as_ref().unwrap());
        (probe["httpGet"]["port"].as_i64(), probe["tcpSocket"]["port"].as_i64(), metrics.unwrap())
    };
    let moved = "ports: [{containerPort: 9000}]";
    assert_eq!(ports("VLLM", moved), (Some(9000), None, 9000));
    assert_eq!(ports("VLLM, metrics: {port: 81}", moved), (Some(9000), None, 81));
    assert_eq!(ports("SGLang", ""), (Some(30000), None, 30000));
    assert_eq!(ports("Triton", moved), (Some(9000), None, 8002));
    assert_eq!(ports("Triton", "ports: [{containerPort: 8001}]"), (None, Some(8001), 8002));
    assert_eq!(ports("Triton", "ports: [{name: grpc, containerPort: 9001}]"), (None, Some(9001), 8002));
    assert_eq!(ports("Triton", "args: [--allow-http=false], ports: [{containerPort: 9000}]"), (None, Some(9000), 8002));
    assert_eq!(ports("VLLM, metrics: {requests: mine}", moved), (None, Some(9000), 9000));
    assert_eq!(ports("Custom, metrics: {port: 81}", moved), (None, Some(9000), 81));
}

/// The forms are those of `create_server_socket` in vLLM, `evhtp_bind_socket` under Triton, and `run` in
/// text-embeddings-inference's `router/src/lib.rs`.
#[test]
fn stock_servers_listen_on_ipv6_only_where_pods_have_it_first() {
    let at = |address: &str, server, container| {
        let defaults = Defaults { pod_ip: address.parse().ok(), ..Defaults::example() };
        json!(super::build(&defaults, &snapshot(CLAIM, server, container).all.services[0].spec).unwrap().spec)
    };
    for (server, container, flag) in [
        ("Triton", "command: [tritonserver]", "--http-address=ipv6:::"),
        ("VLLM", "image: vllm/vllm-openai", "--host=::"),
        ("VLLM", "command: [vllm, serve]", "serve /mnt/gleaner/models/a --host=::"),
        ("SGLang", "command: [sglang, serve]", "--host=::"),
    ] {
        let on_ipv6 = command(&at("fd00::1", server, container));
        assert!(on_ipv6.contains(flag) && !on_ipv6.contains("0.0.0.0"), "{on_ipv6}");
        assert!(!command(&at("10.0.0.1", server, container)).contains("::"));
    }
    assert!(!command(&at("fd00::1", "VLLM", "command: [vllm, serve, --host, own]")).contains("::"));
    assert_eq!(variable(&at("fd00::1", "TextEmbeddingsInference", "image: tei"), "HOSTNAME"), Some("::"));
}
