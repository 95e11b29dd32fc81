use super::*;

const NODE: &str = "{kind: Node, metadata: {name: n, labels: {nvidia.com/gpu.product: A100}}}";
const JOB: &str =
    "{kind: TrainingJob, metadata: {name: j, namespace: a}, spec: {selector: {matchLabels: {app: train}}}}";
const BORROWS: &str = "gleaner.dev/surplus-cores: 2";

/// Returns a ready pod whose container started at this minute. The snapshot is taken at minute 10.
fn pod(name: &str, namespace: &str, metadata: &str, limits: &str, minute: u32) -> String {
    let time = format!("'2030-01-01T00:{minute:02}:00Z'");
    format!(
        "{{kind: Pod, metadata: {{name: {name}, namespace: {namespace}, creationTimestamp: {time}, {metadata}}},
          spec: {{nodeName: n, containers: [{{name: c, resources: {{limits: {{{limits}}}}}}}]}},
          status: {{phase: Running, podIP: 10.0.0.1, conditions: [{{type: Ready, status: 'True'}}],
                    containerStatuses: [{{state: {{running: {{startedAt: {time}}}}}}}]}}}}"
    )
}

fn trainer(name: &str, namespace: &str, minute: u32) -> String {
    pod(name, namespace, "labels: {app: train}", "cpu: 6", minute)
}

fn config(spec: &str) -> String {
    format!("{{kind: GleanerConfig, metadata: {{name: default}}, spec: {spec}}}")
}

/// Returns the node's plan, and the names of the pods to evict.
fn plan(documents: &[&str]) -> (NodePlanSpec, Vec<String>) {
    let snapshot = Snapshot::from_yaml(&[&[NODE], documents].concat().join("\n---\n"));
    let parties = Parties::of(&snapshot);
    let specs = specs(&snapshot, &parties);
    let spec = specs["n"].clone();
    let evicted = evictions(&snapshot, &parties.borrowers, &specs).iter().map(|(pod, _)| pod.name_any()).collect();
    (spec, evicted)
}

#[test]
fn a_job_adopts_only_pods_of_its_namespace_that_did_not_opt_out() {
    let opted_out = pod("out", "a", "labels: {app: train}, annotations: {gleaner.dev/lend: 'false'}", "", 0);
    let (spec, _) =
        plan(&[JOB, &trainer("old", "a", 0), &trainer("young", "a", 9), &trainer("other", "b", 0), &opted_out]);
    let trainers: Vec<_> =
        spec.cores.trainers.iter().map(|it| (it.pod.name.as_str(), it.requested_millicpus, it.warming_up)).collect();
    assert_eq!(trainers, [("old", 6000, false), ("young", 6000, true)]);
    assert_eq!(spec.cores.mode, Mode::Enforce);
}

#[test]
fn the_stricter_of_two_jobs_holds() {
    let strict = JOB.replace("name: j", "name: k").replace("spec: {", "spec: {mode: Observe, minCoresPerPod: 3, ");
    let (spec, _) = plan(&[JOB, &strict, &trainer("t", "a", 0)]);
    assert_eq!((spec.cores.mode, spec.cores.trainers.len(), spec.cores.trainers[0].min_cores), (Mode::Observe, 1, 3));
}

#[test]
fn a_node_is_told_its_jobs_regime_and_where_to_read_progress() {
    let job = JOB.replace("spec: {", "spec: {progress: {prometheus: {port: 9400, metric: steps}}, ").replace(
        "{kind: TrainingJob, ",
        "{kind: TrainingJob, status: {guard: {signal: Counter, trials: 0, \
            regime: {level: Apart, dutyPercent: 40, phase: Holding, since: '2030-01-01T00:00:00Z', setbacks: 3}}}, ",
    );
    let jobs = plan(&[&job, &trainer("t", "a", 0), &trainer("u", "a", 0)]).0.cores.jobs;
    assert_eq!(
        (jobs.len(), jobs[0].pods.len(), jobs[0].addresses.len(), jobs[0].regime.duty_percent),
        (1, 2, 2, Some(40.0))
    );
}

#[test]
fn borrowers_are_drained_from_a_node_that_does_not_lend() {
    let training = trainer("t", "a", 0);
    let borrower = pod("b", "a", "", BORROWS, 0);
    assert_eq!(plan(&[JOB, &training, &borrower]).1, [""; 0]);
    assert_eq!(plan(&[JOB, &borrower]), (NodePlanSpec::default(), vec!["b".into()]));
    for spec in ["{mode: Disabled}", "{nodeSelector: {matchLabels: {pool: other}}}"] {
        assert_eq!(plan(&[JOB, &training, &borrower, &config(spec)]), (NodePlanSpec::default(), vec!["b".into()]));
    }
}

#[test]
fn a_starved_borrower_is_evicted() {
    let report = "{kind: NodePlan, metadata: {name: n}, spec: {}, \
        status: {cores: {grants: [{pod: {namespace: a, name: b, uid: b}, cpus: '', starved: true}]}}}";
    assert_eq!(plan(&[JOB, &trainer("t", "a", 0), &pod("b", "a", "", BORROWS, 0), report]).1, ["b"]);
}

#[test]
fn a_worker_is_left_to_a_suspension_that_is_on_its_way() {
    let evicted = |mode: &str, job_name: &str, active: u32| {
        let batch = "{kind: OfflineInference, metadata: {name: b, namespace: a},
            spec: {input: {uri: 's3://in'}, output: {uri: 's3://out'}}}";
        let job = format!(
            "{{kind: Job, status: {{active: {active}}},
              metadata: {{name: {job_name}, namespace: a, ownerReferences: [{{uid: b, controller: true}}]}}}}"
        );
        let label = "labels: {gleaner.dev/offline-inference: b}";
        let owned = format!("{label}, ownerReferences: [{{uid: {job_name}, controller: true}}]");
        let [worker, other] = [("worker", &*owned), ("other", label)].map(|(name, it)| pod(name, "a", it, BORROWS, 0));
        plan(&[&config(&format!("{{mode: {mode}}}")), batch, &job, &other, &worker]).1
    };
    assert_eq!(["b-plan", "b-batch"].map(|job| evicted("Disabled", job, 1)), [["other"]; 2]);
    assert_eq!([evicted("Disabled", "b-batch", 0), evicted("Enforce", "b-batch", 1)], [["other", "worker"]; 2]);
}

#[test]
fn borrowers_are_held_to_their_namespaces_rule() {
    let eager = "annotations: {gleaner.dev/priority: '99', gleaner.dev/max-cores: '16', gleaner.dev/memory: 2Gi}";
    let (spec, evicted) = plan(&[
        JOB,
        &trainer("t", "a", 0),
        &config("{borrowers: [{namespaceSelector: {matchLabels: {may: borrow}}, maxCores: 5, maxPriority: 0}]}"),
        "{kind: Namespace, metadata: {name: a, labels: {may: borrow}}}",
        &pod("third", "a", "", BORROWS, 3),
        &pod("second", "a", eager, BORROWS, 2),
        &pod("first", "a", "", BORROWS, 1),
        &pod("stranger", "b", "", BORROWS, 0),
    ]);
    let borrowers: Vec<_> =
        spec.cores.borrowers.iter().map(|it| (it.pod.name.as_str(), it.max_cores, it.memory_bytes >> 30)).collect();
    assert_eq!(borrowers, [("first", 2, 1), ("second", 3, 2)]);
    assert_eq!(evicted, ["third", "stranger"]);
}

#[test]
fn a_gpu_is_governed_only_with_one_owner_that_does_not_train() {
    let service = "{kind: OnlineInference, metadata: {name: s, namespace: a}, \
        spec: {profile: p, slo: [{target: 1s}], gpu: {server: VLLM, metrics: {port: 81}, selector: {matchLabels: {app: train}}}}}";
    let profile = "{kind: ModelProfile, metadata: {name: p, namespace: a}, spec: {gpus: [{product: A100, idleWatts: 1, points: []}]}}";
    let server = trainer("server", "a", 0);
    let governed = |documents: &[&str]| plan(&[&[service, &server], documents].concat()).0.gpu_servers;
    let planned = &governed(&[profile])[0];
    assert_eq!((planned.metrics.queue.as_deref(), planned.metrics.port), (Some("vllm:num_requests_waiting"), Some(81)));
    assert!(planned.profile.is_some() && planned.needs_percentiles && governed(&[])[0].profile.is_none());
    assert_eq!(governed(&[profile, JOB]), []);
    assert_eq!(governed(&[profile, &service.replace("name: s", "name: rival")]), []);
}

#[test]
fn the_tests_with_real_servers_run_on_what_is_planned() {
    let files = [
        ("Triton", include_str!("../../../e2e/gpu_servers/mappings/triton.json")),
        ("VLLM", include_str!("../../../e2e/gpu_servers/mappings/vllm.json")),
    ];
    for (server, file) in files {
        let service = format!(
            "{{kind: OnlineInference, metadata: {{name: s, namespace: a}},
              spec: {{slo: [{{target: 1s}}], gpu: {{server: {server}, selector: {{matchLabels: {{app: train}}}}}}}}}}"
        );
        let planned = serde_json::json!(plan(&[&service, &trainer("server", "a", 0)]).0.gpu_servers[0]);
        let expected: serde_json::Value = serde_json::from_str(file).unwrap();
        assert_eq!([&planned["metrics"], &planned["tritonPort"]], [&expected["metrics"], &expected["tritonPort"]]);
    }
}

#[test]
fn on_the_hosts_network_only_a_port_that_the_pod_declares_is_scraped() {
    let job = JOB.replace("spec: {", "spec: {progress: {prometheus: {port: 9400, metric: steps}}, ");
    let addresses = |port: u16| {
        let on_host = format!("hostNetwork: true, containers: [{{ports: [{{containerPort: {port}}}], ");
        let pod = trainer("t", "a", 0).replace("containers: [{", &on_host);
        plan(&[&job, &pod]).0.cores.jobs.remove(0).addresses
    };
    assert_eq!([addresses(9400), addresses(8000)], [vec!["10.0.0.1".to_owned()], vec![]]);
}

#[test]
fn the_requests_of_jobs_that_did_not_opt_in_are_kept() {
    let [job, small] = [("theirs", "cpu: 2500m"), ("small", "cpu: 900m")].map(|(name, cpu)| pod(name, "b", "", cpu, 0));
    let borrower = pod("borrower", "b", "", &format!("cpu: 1, {BORROWS}"), 0);
    assert_eq!(plan(&[JOB, &trainer("t", "a", 0), &job, &small, &borrower]).0.cores.neighbour_millicpus, 2500);
}

#[test]
fn a_namespaces_limits_cover_its_offline_work_and_its_memory() {
    let limited = |rule: &str| {
        let [first, second] =
            [("first", 1), ("second", 2)].map(|(name, at)| pod(name, "a", "", "gleaner.dev/offline-slots: 1", at));
        let config = config(&format!("{{borrowers: [{{{rule}}}]}}"));
        let replica = pod("replica", "a", "", BORROWS, 3);
        let (spec, evicted) = plan(&[JOB, &trainer("t", "a", 0), &config, &first, &second, &replica]);
        (spec.cores.borrowers.iter().map(|it| (it.min_cores, it.max_cores)).collect::<Vec<_>>(), evicted.join(","))
    };
    assert_eq!(limited(""), (vec![(0, 0), (0, 0), (2, 2)], String::new()));
    assert_eq!(limited("maxCores: 9"), (vec![(0, 4), (0, 3), (2, 2)], String::new()));
    assert_eq!(limited("maxMemory: 2Gi"), (vec![(0, 0), (2, 2)], "second".into()));
}

#[test]
fn a_borrowers_cap_is_the_limit_that_the_kubelet_gives_its_pod() {
    let gibibytes = |limit: &str, fields: &str| {
        let borrower = pod("b", "a", "", &format!("{BORROWS}, {limit}"), 0)
            .replace("nodeName: n,", &format!("nodeName: n, {fields}"));
        plan(&[JOB, &trainer("t", "a", 0), &borrower]).0.cores.borrowers[0].memory_bytes >> 30
    };
    let init = |extra: &str, limit: &str| format!("{{name: i, {extra} resources: {{limits: {{memory: {limit}}}}}}}");
    assert_eq!(gibibytes("", "resources: {limits: {memory: 8Gi}},"), 8);
    assert_eq!(gibibytes("memory: 2Gi", "overhead: {memory: 1Gi},"), 3);
    assert_eq!(
        gibibytes(
            "memory: 2Gi",
            &format!("initContainers: [{}, {}],", init("restartPolicy: Always,", "1Gi"), init("", "5Gi"))
        ),
        6
    );
}

#[test]
fn a_pod_that_is_being_resized_keeps_the_greater_of_its_requests() {
    let resized = |pod: String| {
        pod.replace(
            "containerStatuses: [{",
            "containerStatuses: [{name: c, resources: {requests: {cpu: 9, memory: 1Gi}}, ",
        )
    };
    let [ours, theirs] = [("labels: {app: train}", "t"), ("", "u")]
        .map(|(it, name)| resized(pod(name, "a", it, "cpu: 6, memory: 4Gi", 0)));
    let cores = plan(&[JOB, &ours, &theirs]).0.cores;
    assert_eq!((cores.trainers[0].requested_millicpus, cores.trainers[0].memory_bytes), (9000, 4 << 30));
    assert_eq!((cores.neighbour_millicpus, cores.neighbour_memory_bytes), (9000, 4 << 30));
}
