use super::*;
use crate::cluster::pods;

const OURS: &str = "model: {uri: 'hf://a/b'}, maxWorkers: 2";
const SLOTS: &str = "{kind: Node, metadata: {name: fast}, status: {allocatable: {gleaner.dev/offline-slots: 1}}}";

fn batch(fields: &str, status: &str) -> String {
    format!(
        "{{kind: OfflineInference, metadata: {{name: b, namespace: a}}, status: {{{status}}},
          spec: {{input: {{uri: 's3://in'}}, output: {{uri: 's3://out'}}, {fields}}}}}"
    )
}

fn job(name: &str, shards: u32) -> String {
    format!(
        "{{kind: Job, metadata: {{name: {name}, namespace: a, ownerReferences: [{{uid: b, controller: true}}]}},
          spec: {{completions: {shards}}}}}"
    )
}

fn pod(name: &str, owner: &str, shard: u32, status: &str) -> String {
    format!(
        "{{kind: Pod, spec: {{nodeName: slow, containers: []}}, status: {{{status}}},
          metadata: {{name: {name}, namespace: a, ownerReferences: [{{uid: {owner}, controller: true}}],
            annotations: {{batch.kubernetes.io/job-completion-index: '{shard}'}}}}}}"
    )
}

/// Returns the status of a pod that exited after running for a minute.
fn exited(code: u32, message: &str) -> String {
    format!(
        "phase: {}, containerStatuses: [{{state: {{terminated: {{exitCode: {code}, message: '{message}',
          startedAt: '2030-01-01T00:00:00Z', finishedAt: '2030-01-01T00:01:00Z'}}}}}}]",
        if code == 0 { "Succeeded" } else { "Failed" }
    )
}

fn running(minutes: u32) -> String {
    format!(
        "phase: Running, conditions: [{{type: Ready, status: 'True'}}],
         containerStatuses: [{{state: {{running: {{startedAt: '2030-01-01T00:0{}:00Z'}}}}}}]",
        10 - minutes
    )
}

/// Checks the decision for these objects. The pod named `live` reports that it is half done.
fn check(documents: &[String], check: impl FnOnce(Decision)) {
    let snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    let half = ShardProgress { rows: 500, rejected: 1, rows_per_second: 10.0, share: 0.5, ..ShardProgress::default() };
    let reports = Answers::new([("live", half)]);
    let defaults = Defaults::example();
    check(decide(&Context {
        snapshot: &snapshot,
        defaults: &defaults,
        batch: &snapshot.all.batches[0],
        reports: Some(&reports),
    }));
}

#[test]
fn the_planner_decides_the_shards_or_fails_the_job_at_once() {
    let planned = |status: String| [batch(OURS, ""), job("b-plan", 1), pod("p", "b-plan", 0, &status)];
    check(&[batch(OURS, "")], |it| assert_eq!((it.stage, it.runs), (Stage::Plan, true)));
    check(&planned(exited(0, r#"{"chunks": 900}"#)), |it| assert_eq!(it.stage, Stage::Work { shards: 16 }));
    check(&planned(exited(1, "error: no such field")), |it| {
        assert_eq!((it.progress, it.runs), (JobState::Failed("WorkerFailed", "p: error: no such field".into()), false));
    });
    check(&[batch("template: {}, shards: 5", "")], |it| assert_eq!(it.stage, Stage::Work { shards: 5 }));
}

#[test]
fn a_missing_claim_fails_the_job_and_a_missing_slot_does_not() {
    let refused = |why: &str| {
        let status = format!(
            "conditions: [{{type: PodScheduled, status: 'False', lastTransitionTime: '2030-01-01T00:00:00Z', message: '{why}'}}]"
        );
        [batch(OURS, ""), job("b-plan", 1), pod("p", "b-plan", 0, &status)]
    };
    check(&refused("persistentvolumeclaim \"typo\" not found"), |it| assert!(it.progress.has_ended()));
    check(&refused("no slot"), |it| {
        assert_eq!(it.progress, JobState::Blocked("Waiting", "no worker is running yet: no slot".into()));
    });
}

#[test]
fn only_real_crashes_of_one_shard_fail_a_job() {
    let job_with = |status: &str, shard: fn(u32) -> u32| {
        let pods = (0..9).map(|index| pod(&format!("p{index}"), "b-batch", shard(index), status));
        [batch(OURS, ""), job("b-batch", 16)].into_iter().chain(pods).collect::<Vec<_>>()
    };
    let evicted = format!("{}, conditions: [{{type: DisruptionTarget, status: 'True'}}]", exited(1, "stopped"));
    for status in [evicted.as_str(), "phase: Failed, reason: UnexpectedAdmissionError"] {
        check(&job_with(status, |_| 0), |it| assert_eq!((it.runs, it.spent.len()), (true, 9)));
    }
    check(&job_with(&exited(1, "broken"), |index| index / 2), |it| assert_eq!((it.runs, it.spent.len()), (true, 0)));
    check(&job_with(&exited(137, "killed"), |_| 0), |it| assert!(matches!(it.progress, JobState::Failed(..))));
}

#[test]
fn status_adds_up_finished_and_running_shards() {
    let done = pod("done", "b-batch", 0, &exited(0, r#"{"rows": 1000, "rejected": 9}"#));
    check(&[batch(OURS, ""), job("b-batch", 3), done, pod("live", "b-batch", 1, &running(1))], |it| {
        let OfflineInferenceStatus { rows_done, rows_rejected, rows_per_second, time_left, .. } = it.status;
        assert_eq!((rows_done, rows_rejected, rows_per_second), (1490, 10, Some(10.0)));
        assert_eq!(time_left.unwrap().to_string(), "3m");
    });
}

#[test]
fn only_a_report_of_the_whole_output_lowers_the_count_of_rows() {
    for (report, rows) in [(r#"{"rows": 9}"#, (12, 2)), (r#"{"rows": 9, "rejected": 1, "isWhole": true}"#, (8, 1))] {
        let last = pod("last", "b-batch", 1, &exited(0, report));
        check(&[batch(OURS, "rowsDone: 12, rowsRejected: 2"), job("b-batch", 2), last], |it| {
            assert_eq!((it.status.rows_done, it.status.rows_rejected), rows);
        });
    }
}

#[test]
fn a_job_is_not_complete_if_no_worker_found_the_output_whole() {
    let ended = |last: &str| {
        let first = pod("first", "b-batch", 0, &exited(0, r#"{"rows": 5}"#));
        [batch(OURS, ""), job("b-batch", 2), first, pod("last", "b-batch", 1, &exited(0, last))]
    };
    check(&ended(r#"{"rows": 9, "isWhole": true}"#), |it| assert_eq!(it.progress, JobState::Complete));
    check(&ended(r#"{"rows": 4}"#), |it| assert!(matches!(it.progress, JobState::Failed("OutputIncomplete", _))));
    // A backup found the output whole, and its pod has gone since.
    let mut later = ended(r#"{"rows": 4}"#);
    later[0] =
        batch(OURS, "conditions: [{type: Complete, status: 'True', lastTransitionTime: '2030-01-01T00:05:00Z'}]");
    check(&later, |it| assert_eq!(it.progress, JobState::Complete));
}

#[test]
fn workers_that_take_several_shards_are_counted_by_their_reports() {
    let cluster = |last: &str| {
        let report = |name, index, message| pod(name, "b-batch", index, &exited(0, message));
        let busy = report("busy", 0, r#"{"rows": 500, "finishedShards": 5}"#);
        let needless = report("needless", 2, r#"{"finishedShards": 0}"#);
        [batch(OURS, ""), job("b-batch", 8), busy, needless, report("last", 1, last)]
    };
    check(&cluster(r#"{"rows": 200, "finishedShards": 2}"#), |it| {
        assert_eq!((it.status.completed_shards, it.status.rows_done, it.runs), (7, 700, true));
    });
    check(&cluster(r#"{"rows": 300, "finishedShards": 3}"#), |it| assert!(it.runs, "nobody has seen the output whole"));
    check(&cluster(r#"{"rows": 800, "finishedShards": 3, "isWhole": true}"#), |it| {
        assert_eq!((it.status.completed_shards, it.status.rows_done, it.progress), (8, 800, JobState::Complete));
    });
}

/// Returns the names of the pods that the operator starts after the Job has started none for this long.
fn replacements(spec: &str, seconds: u64) -> Vec<String> {
    let documents = [
        batch(OURS, ""),
        job("b-batch", 16).replace("completions", &format!("{spec}, template: {{}}, completions")),
        pod("done", "b-batch", 0, &exited(0, "")),
        pod("runs", "b-batch", 1, &running(1)),
        pod("b-batch-2-again-1", "b-batch", 2, &exited(137, "killed")),
    ];
    let snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    let context =
        Context { snapshot: &snapshot, defaults: &Defaults::example(), batch: &snapshot.all.batches[0], reports: None };
    let job = Some(snapshot.all.jobs[0].as_ref());
    let mut vacancies = Vacancies::default();
    let mut at = |seconds| vacancies.overdue(std::time::Duration::from_secs(seconds), job, &Workers::of(&context, job));
    assert!(at(100).is_empty());
    at(100 + seconds).iter().map(ResourceExt::name_any).collect()
}

#[test]
fn a_missing_worker_is_started_once_the_job_has_had_its_chance_and_later_after_a_crash() {
    assert!(replacements("parallelism: 3", 14).is_empty());
    assert_eq!(replacements("parallelism: 3", 15), ["b-batch-3-again-1"]);
    assert_eq!(replacements("parallelism: 3", 30), ["b-batch-2-again-2", "b-batch-3-again-1"]);
    assert!(["parallelism: 1", "parallelism: 3, suspend: true"].iter().all(|spec| replacements(spec, 999).is_empty()));
}

#[test]
fn the_deadline_does_not_run_while_the_job_is_suspended() {
    let job = |fields: &str| [batch(&format!("{OURS}, {fields}"), "startTime: '2030-01-01T00:00:00Z'")];
    check(&job("activeDeadlineSeconds: 601"), |it| assert!(it.runs));
    check(&job("activeDeadlineSeconds: 600"), |it| {
        assert!(matches!(it.progress, JobState::Failed("DeadlineExceeded", _)));
    });
    check(&job("activeDeadlineSeconds: 600, suspend: true"), |it| {
        assert!(matches!(it.progress, JobState::Blocked("Suspended", _)) && !it.runs && it.status.start_time.is_none());
    });
}

#[test]
fn the_last_slow_shard_is_raced_on_another_node_and_either_may_win() {
    let cluster = |fields: &str, shards, minutes, backup: Option<String>| {
        let done = pod("done", "b-batch", 0, &exited(0, ""));
        let slow = pod("slow", "b-batch", 1, &running(minutes));
        let backup = backup.map(|status| pod("backup", "b", 1, &status));
        [batch(fields, ""), job("b-batch", shards), SLOTS.into(), done, slow]
            .into_iter()
            .chain(backup)
            .collect::<Vec<_>>()
    };
    check(&cluster(OURS, 2, 3, None), |it| {
        let backup = it.backup.as_ref().unwrap();
        assert_eq!((workers::shard(backup), pods::intended_node(backup)), (1, Some("fast")));
    });
    let own_worker = cluster("template: {}, maxWorkers: 2", 2, 3, None);
    for documents in
        [cluster(OURS, 2, 1, None), cluster(OURS, 3, 3, None), cluster(OURS, 2, 3, Some(running(1))), own_worker]
    {
        check(&documents, |it| assert!(it.backup.is_none() && it.runs));
    }
    check(&cluster(OURS, 2, 3, Some(exited(0, ""))), |it| {
        assert_eq!((it.progress, it.runs), (JobState::Complete, false));
    });
}

#[test]
fn a_claim_is_mounted_once_and_users_text_stays_text() {
    let snapshot = Snapshot::from_yaml(
        "{kind: OfflineInference, metadata: {name: b, namespace: a}, spec: {model: {uri: 'pvc://models/minilm'},
          input: {uri: 'pvc://data/in', column: '--$(HF_TOKEN)'}, output: {uri: 'pvc://data/out'}}}",
    );
    let context =
        Context { snapshot: &snapshot, defaults: &Defaults::example(), batch: &snapshot.all.batches[0], reports: None };
    let mut worker = job::template(&context, Stage::Work { shards: 1 });
    let claims = worker.spec.volumes.iter().flatten().flat_map(|volume| &volume.persistent_volume_claim);
    let claims: Vec<_> = claims.map(|claim| (claim.claim_name.as_str(), claim.read_only)).collect();
    assert_eq!(claims, [("models", Some(true)), ("data", None)]);
    let arguments = worker.main().args.clone().unwrap();
    assert!(
        ["--model=/mnt/gleaner/models/minilm", "--column=--$$(HF_TOKEN)"]
            .iter()
            .all(|it| arguments.contains(&it.to_string()))
    );
}

/// Returns the state, and the patch for a Job with these labels and this spec.
fn against_job(fields: &str, status: &str, labels: &str, spec: &str) -> (JobState, Option<Value>) {
    let job = job("b-batch", 4).replace("name: b-batch,", &format!("name: b-batch, labels: {{{labels}}},"));
    let job = job.replace("completions", &format!("{spec}, completions"));
    let snapshot = Snapshot::from_yaml(&format!("{}\n---\n{job}", batch(&format!("{OURS}, {fields}"), status)));
    let context =
        Context { snapshot: &snapshot, defaults: &Defaults::example(), batch: &snapshot.all.batches[0], reports: None };
    let decision = decide(&context);
    let patch = patch(&context, &decision, &snapshot.all.jobs[0]);
    (decision.progress, patch)
}

/// Kueue suspends a Job that it has not admitted, and resumes one that it has, whoever last wrote the field: see
/// `ReconcileGenericJob` in its `pkg/controller/jobframework/reconciler.go`.
#[test]
fn suspend_is_left_to_kueue() {
    for (labels, cause) in [("kueue.x-k8s.io/queue-name: default", "LocalQueue default"), ("", "WithoutQueueName")] {
        let (state, patch) = against_job("", "", labels, "parallelism: 2, suspend: true");
        assert!(matches!(state, JobState::Blocked("Queued", why) if why.contains(cause)) && patch.is_none());
        let (_, patch) = against_job("suspend: true", "", labels, "parallelism: 2, suspend: false");
        assert_eq!(patch, Some(json!({"parallelism": 0})));
        assert_eq!(against_job("suspend: true", "", labels, "parallelism: 0, suspend: false").1, None);
    }
}

#[test]
fn a_job_that_an_earlier_release_suspended_resumes() {
    let status = "conditions: [{type: Complete, status: 'False', reason: Suspended, message: why,
        lastTransitionTime: '2030-01-01T00:00:00Z'}]";
    let resumed = |labels| against_job("", status, labels, "parallelism: 0, suspend: true").1.unwrap();
    assert_eq!(resumed(""), json!({"parallelism": 2, "suspend": false}));
    let after_failed_write = status.replace("Suspended", "CannotCreate");
    assert_eq!(against_job("", &after_failed_write, "", "parallelism: 0, suspend: true").1, Some(resumed("")));
    assert_eq!(resumed("kueue.x-k8s.io/queue-name: default"), json!({"parallelism": 2}));
}

/// `restricted-v2` takes only the first ID of the namespace's first block: see `getPreallocatedFSGroup` in
/// `pkg/securitycontextconstraints/sccmatching/matcher.go` of openshift/apiserver-library-go.
#[test]
fn a_claim_is_written_with_the_group_that_openshift_allots() {
    let group = |annotations: &str, fields: &str| {
        let namespace = format!("{{kind: Namespace, metadata: {{name: a, annotations: {{{annotations}}}}}}}");
        let snapshot = Snapshot::from_yaml(&format!("{}\n---\n{namespace}", batch(fields, "").replace("s3", "pvc")));
        let batch = &snapshot.all.batches[0];
        let context = Context { snapshot: &snapshot, defaults: &Defaults::example(), batch, reports: None };
        job::template(&context, Stage::Plan).spec.security_context.unwrap().fs_group.unwrap()
    };
    let users = "openshift.io/sa.scc.uid-range: 1000680000/10000";
    assert_eq!(group("", OURS), 65532);
    assert_eq!(group(users, OURS), 1_000_680_000);
    assert_eq!(group(&format!("{users}, openshift.io/sa.scc.supplemental-groups: '5000-5999,7000/10'"), OURS), 5000);
    assert_eq!(group(users, "template: {spec: {containers: [], securityContext: {fsGroup: 65532}}}"), 65532);
}

#[test]
fn the_batch_modes_settings_reach_the_worker() {
    let snapshot = Snapshot::from_yaml(
        "{kind: OfflineInference, metadata: {name: b, namespace: a}, spec: {model: {uri: 'hf://a/b'},
          input: {uri: 's3://in', queryColumn: q, encoding: latin1},
          output: {uri: 's3://out', format: OpenAI, maxRejected: 0.5%, incremental: true}}}",
    );
    let context =
        Context { snapshot: &snapshot, defaults: &Defaults::example(), batch: &snapshot.all.batches[0], reports: None };
    let words = Vec::from_iter(job::template(&context, Stage::Plan).words().map(String::from)).join(" ");
    assert!(words.contains("--query-column=q --encoding=latin1 --max-rejected=0.5% --format=openai --incremental"));
}
