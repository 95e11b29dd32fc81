use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{Namespace, text},
    eventually,
    node::Container,
};
use serde_json::{Value, json};

use crate::{
    in_namespace,
    s3::{ACCESS, S3, SECRET},
    start_lender,
};

const ROWS: u64 = 120;
const WORKERS: &str = "batch.kubernetes.io/job-name=corpus-batch";

fn job(name: &str, input: &str, column: &str, output: &str) -> String {
    format!(
        "apiVersion: gleaner.dev/v1alpha1
kind: OfflineInference
metadata: {{name: {name}}}
spec:
  model: {{uri: 'hf://Xenova/all-MiniLM-L6-v2', file: onnx/model_quantized.onnx}}
  input: {{uri: 's3://{input}', column: {column}, {ACCESS}}}
  output: {{uri: 's3://{output}', keepColumns: [id], rowsPerPart: 2, {ACCESS}}}
  shards: 2
  memory: 512Mi"
    )
}

fn own_worker(name: &str, script: &str, fields: &str) -> String {
    format!(
        "apiVersion: gleaner.dev/v1alpha1
kind: OfflineInference
metadata: {{name: {name}}}
spec:
  input: {{uri: 's3://data/in'}}
  output: {{uri: 's3://data/own'}}
  {fields}
  template:
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{{name: worker, image: 'docker.io/library/busybox:1.37', command: [sh, -c, '{script}']}}]"
    )
}

fn rows(ids: std::ops::Range<u64>) -> String {
    let text = "Gleaners gather the grain that the harvest leaves behind. ".repeat(3);
    ids.map(|id| format!("{}\n", json!({"id": id, "text": text}))).collect()
}

#[test]
fn every_row_is_answered_once_however_workers_are_stopped() -> Result<()> {
    in_namespace("harvest", |namespace| {
        let s3 = S3::start()?;
        start_lender(namespace)?;
        s3.write("data/in/a.jsonl", &rows(0..ROWS / 2))?;
        s3.write("data/in/b.jsonl", &(rows(ROWS / 2..ROWS) + "not JSON\n"))?;
        namespace.apply(SECRET)?;
        mistakes_fail_with_their_reason(namespace)?;

        namespace.apply(&job("corpus", "data/in", "text", "data/out"))?;
        eventually("the job is planned", || namespace.get("job corpus-batch"))?;
        s3.write("data/in/a-latecomer.jsonl", &rows(ROWS..ROWS + 1))?;
        let written = || anyhow::Ok(s3.read_all("data/out", "part-")?.lines().count());
        let next_worker = || {
            let before = written()?;
            eventually("a worker has written more", || {
                let worker = namespace.ready_pod(WORKERS)?;
                ensure!(written()? > before + 2);
                Container::of(&worker)?.alive()
            })
        };
        next_worker()?.signal("KILL")?;
        next_worker()?;
        namespace.patch("offlineinference corpus", "{suspend: true}")?;
        namespace.wait_for("offlineinference corpus", "Complete=False/Suspended")?;
        eventually("no worker runs", || {
            ensure!(namespace.pods(WORKERS)?.iter().all(|it| it["status"]["phase"] != "Running"));
            Ok(())
        })?;
        assert!(s3.read("data/out/_SUCCESS").is_err());
        namespace.patch("offlineinference corpus", "{suspend: false}")?;
        next_worker()?.signal("KILL")?;
        eventually("the status shows a rate and the time left", || {
            let status = namespace.get("offlineinference corpus")?["status"].take();
            ensure!(status["rowsPerSecond"].is_number() && status["timeLeft"].is_string(), "{status}");
            Ok(())
        })?;

        wait_for_the_rows(namespace)?;
        let status = namespace.wait_for("offlineinference corpus", "Complete=True")?["status"].take();
        assert_eq!((status["rowsDone"].as_u64(), status["rowsRejected"].as_u64()), (Some(ROWS), Some(1)));
        let id = |line| serde_json::from_str::<Value>(line).ok()?["id"].as_u64();
        let output = s3.read_all("data/out", "part-")?;
        assert_eq!(output.lines().map(id).collect::<Option<Vec<_>>>(), Some(Vec::from_iter(0..ROWS)));
        s3.read("data/out/_SUCCESS").map(drop)
    })
}

/// Gives every ten rows a wait of their own. An emulated CPU can take seconds over one row, so a single wait for them
/// all would mistake slowness for a hang.
fn wait_for_the_rows(namespace: Namespace) -> Result<()> {
    (10..=ROWS).step_by(10).try_for_each(|rows| {
        eventually(&format!("{rows} of {ROWS} rows are done"), || {
            let status = namespace.get("offlineinference corpus")?["status"].take();
            ensure!(status["rowsDone"].as_u64() >= Some(rows), "{status}");
            Ok(())
        })
    })
}

fn mistakes_fail_with_their_reason(namespace: Namespace) -> Result<()> {
    let mistakes = [
        ("missing", ["data/nowhere", "text", "data/x"], "s3://data/nowhere has no files"),
        ("column", ["data/in", "body", "data/y"], "has no field \"body\""),
        ("locked", ["data/in", "text", "locked/z"], "cannot write s3://locked/z"),
    ];
    for (name, [input, column, output], _) in mistakes {
        namespace.apply(&job(name, input, column, output))?;
    }
    for (name, _, reason) in mistakes {
        let job = namespace.wait_for(&format!("offlineinference {name}"), "Failed=True/WorkerFailed")?;
        assert!(text(&job, "/status/conditions/0/message").contains(reason), "{job}");
    }
    Ok(())
}

#[test]
fn a_users_worker_is_told_its_shard_and_stopped_at_the_deadline() -> Result<()> {
    in_namespace("own-worker", |namespace| {
        start_lender(namespace)?;
        namespace.apply(&own_worker("told", "echo $GLEANER_SHARD/$GLEANER_SHARDS $GLEANER_INPUT", "shards: 2"))?;
        namespace.apply(&own_worker("endless", "sleep 100000", "activeDeadlineSeconds: 30"))?;
        namespace.wait_for("offlineinference told", "Complete=True")?;
        let logs = namespace.kubectl("logs --selector gleaner.dev/offline-inference=told")?;
        assert_eq!(logs, "0/2 s3://data/in\n1/2 s3://data/in");
        namespace.wait_for("offlineinference endless", "Failed=True/DeadlineExceeded")?;
        eventually("its worker has gone", || {
            ensure!(namespace.pods("gleaner.dev/offline-inference=endless")?.is_empty());
            Ok(())
        })
    })
}
