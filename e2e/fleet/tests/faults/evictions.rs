//! Many of a job's workers are evicted at once, under the real Job controller.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_e2e::{
    chaos::report,
    cluster::{Namespace, text},
};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::{Value, json};

use crate::{FLEET, in_namespace, operator};

/// After this many failures the Job controller waits for 10 minutes, which is longer than `until` does.
const WORKERS: usize = 8;
const SELECTOR: &str = "gleaner.dev/offline-inference=batch";
const PAUSE: Duration = Duration::from_millis(200);

fn at_full_speed(namespace: Namespace, evicted: &[Value]) -> Result<Vec<Value>> {
    until("every worker runs", PAUSE, || {
        let mut pods = namespace.pods(SELECTOR)?;
        pods.retain(|pod| pod["status"]["phase"] == "Running");
        pods.retain(|pod| evicted.iter().all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]));
        ensure!(pods.len() == WORKERS, "{} do", pods.len());
        Ok(pods)
    })
}

#[test]
fn a_job_is_back_at_full_speed_long_before_its_backoff_ends() -> Result<()> {
    in_namespace("evicted", |namespace| {
        let _operator = operator(Faults::default())?;
        let spec = json!({
            "template": {"spec": {"containers": [{"name": "main", "image": "main"}]}},
            "input": {"uri": "s3://in"}, "output": {"uri": "s3://out"}, "maxWorkers": WORKERS, "shards": WORKERS,
        });
        FLEET.apply([manifests::object("OfflineInference", namespace.0, "batch", spec)])?;
        let evicted = at_full_speed(namespace, &[])?;
        let start = Instant::now();
        namespace.kubectl(&format!("delete pods --wait=false --selector {SELECTOR}"))?;
        let replacements = at_full_speed(namespace, &evicted)?;
        report("all of a job's workers are evicted at once", start.elapsed());

        for name in replacements.iter().map(|pod| text(pod, "/metadata/name")) {
            let patch = json!({"status": {"phase": "Succeeded"}});
            namespace.kubectl(&format!("patch pod {name} --subresource status --type merge --patch {patch}"))?;
        }
        let job = namespace.wait_for("job batch-batch", "Complete=True")?;
        assert_eq!((&job["status"]["failed"], &job["status"]["succeeded"]), (&json!(WORKERS), &json!(WORKERS)));
        assert_eq!(namespace.pods(SELECTOR)?.len(), WORKERS, "a shard was run again");
        Ok(())
    })
}
