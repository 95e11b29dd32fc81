//! Follows the guide "Embed a bucket every night", with the commands and the manifest on its page.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{cluster::Namespace, eventually, guide::Guide};
use serde_json::{Value, json};

use crate::{
    in_namespace,
    s3::{ENDPOINT, KEY, S3},
    start_lender,
};

/// Opens the guide with the lab's bucket and server, and a model and waits that suit its emulated CPUs.
fn guide(namespace: Namespace) -> Result<Guide> {
    let guide = Guide::open("nightly-embeddings", namespace)?
        .replacing("my-bucket", "data")?
        .replacing("secretRef:", &format!("endpoint: '{ENDPOINT}', secretRef:"))?
        .replacing("task: Embedding", "task: Embedding, file: onnx/model_quantized.onnx")?
        .replacing("--for=condition=Ready", "--for=condition=Ready --timeout=3m")?
        .replacing("--for=create", "--for=create --timeout=3m")?
        .replacing("--timeout=1h", "--timeout=10m")?;
    Ok(KEY.into_iter().fold(guide, |guide, (name, value)| guide.with_variable(name, value)))
}

fn put(s3: &S3, name: &str, rows: usize) -> Result<()> {
    let row = |index| format!("{}\n", json!({"id": format!("{name}-{index}"), "text": "Gleaners gather grain."}));
    s3.write(&format!("data/articles/{name}.jsonl"), &String::from_iter((0..rows).map(row)))
}

/// Checks that a snapshot has these files and rows, and that the fetched folder holds its parts. Returns their paths.
fn check_results(s3: &S3, number: u32, expected: Value, fetched: &Path) -> Result<Vec<String>> {
    let snapshot: Value = s3.read(&format!("data/embeddings/_snapshots/{number:010}.json"))?.parse()?;
    let sources = snapshot["sources"].as_array().context("the snapshot has no sources")?;
    assert_eq!(Value::from_iter(sources.iter().map(|it| json!([it["files"][0]["name"], it["rows"]]))), expected);
    let parts: Vec<String> = serde_json::from_value(snapshot["parts"].clone())?;
    assert_eq!((fetched.read_dir()?.count(), parts.len()), (sources.len(), sources.len()));
    for (index, part) in parts.iter().enumerate() {
        let copy = std::fs::read(fetched.join(format!("part-{index:08}.parquet")))?;
        assert!(copy.starts_with(b"PAR1") && copy == s3.read_bytes(&format!("data/embeddings/{part}"))?, "{part}");
    }
    Ok(parts)
}

fn check_job(namespace: Namespace, name: &str, rows: u64, reused: u64) -> Result<()> {
    let status = namespace.get(&format!("offlineinference {name}"))?["status"].take();
    assert_eq!(["rowsDone", "rowsTotal", "rowsReused"].map(|it| status[it].as_u64()), [rows, rows, reused].map(Some));
    assert!(status["completionTime"].is_string(), "{status}");
    eventually(&format!("an Event tells of the end of {name}"), || {
        let events = namespace.kubectl(&format!("get events --field-selector involvedObject.name={name}"))?;
        ensure!(events.contains(&format!("{rows} rows were answered")), "{events}");
        Ok(())
    })
}

#[test]
fn the_guide_to_nightly_embeddings_works_as_written() -> Result<()> {
    in_namespace("nightly", |namespace| {
        let s3 = S3::start()?;
        [("changed", 3), ("deleted", 2), ("kept", 4)].into_iter().try_for_each(|(name, rows)| put(&s3, name, rows))?;
        start_lender(namespace)?;
        let guide = guide(namespace)?;
        guide.follow(1)?;
        guide.follow(2)?;
        // The schedule itself must not add a job, at whatever time this runs.
        namespace.patch("scheduledinference articles", "{suspend: true}")?;
        guide.follow(3)?;
        check_job(namespace, "articles-first", 9, 0)?;
        guide.follow(4)?;
        let fetched = guide.folder.path().join("embeddings");
        let expected = json!([["changed.jsonl", 3], ["deleted.jsonl", 2], ["kept.jsonl", 4]]);
        let first = check_results(&s3, 1, expected, &fetched)?;

        put(&s3, "added", 1)?;
        put(&s3, "changed", 2)?;
        s3.remove("data/articles/deleted.jsonl")?;
        assert!(guide.follow(5)?.contains("REUSED"));
        check_job(namespace, "articles-second", 3, 4)?;
        std::fs::remove_dir_all(&fetched)?;
        guide.follow(4)?;
        let expected = json!([["added.jsonl", 1], ["changed.jsonl", 2], ["kept.jsonl", 4]]);
        assert_eq!(check_results(&s3, 2, expected, &fetched)?[2], first[2], "an unchanged file was embedded again");
        eventually("the pods that read the results have gone", || {
            let pods = namespace.kubectl("get pods --output name")?;
            ensure!(!pods.contains("-fetch-"), "{pods}");
            Ok(())
        })
    })
}
