//! A schedule's jobs, from their creation to their deletion.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::{Namespace, text};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::json;

use crate::{FLEET, in_namespace, operator};

const PAUSE: Duration = Duration::from_millis(200);
const SCHEDULE: &str = "scheduledinference nightly";

fn jobs_are(namespace: Namespace, expected: &[&str]) -> Result<()> {
    until(&format!("the jobs are {expected:?}"), PAUSE, || {
        let names = namespace.kubectl("get offlineinferences --output jsonpath={.items[*].metadata.name}")?;
        ensure!(names == expected.join(" "), "they are {names}");
        Ok(())
    })
}

fn finish(namespace: Namespace, job: &str) -> Result<()> {
    let selector = format!("gleaner.dev/offline-inference={job}");
    let worker = until(&format!("{job} has a worker"), PAUSE, || namespace.ready_pod(&selector))?;
    let (name, patch) = (text(&worker, "/metadata/name"), json!({"status": {"phase": "Succeeded"}}));
    namespace.kubectl(&format!("patch pod {name} --subresource status --type merge --patch {patch}")).map(drop)
}

#[test]
fn a_schedule_runs_one_job_at_a_time_and_none_twice() -> Result<()> {
    in_namespace("scheduled", |namespace| {
        let job = json!({
            "template": {"spec": {"containers": [{"name": "main", "image": "main"}]}},
            "input": {"uri": "s3://in"}, "output": {"uri": "s3://out"}, "shards": 1,
        });
        let spec = json!({"schedule": "@yearly", "successfulJobsHistoryLimit": 1, "jobTemplate": {"spec": job}});
        FLEET.apply([manifests::object("ScheduledInference", namespace.0, "nightly", spec)])?;
        let long_ago = json!({"status": {"lastScheduleTime": "2020-01-01T00:00:00Z"}});
        namespace.kubectl(&format!("patch {SCHEDULE} --subresource status --type merge --patch {long_ago}"))?;
        let first = operator(Faults::default())?;
        let missed = until("a job makes up for the missed years", PAUSE, || {
            let name = text(&namespace.get(SCHEDULE)?, "/status/active").to_owned();
            ensure!(!name.is_empty());
            Ok(name)
        })?;
        namespace.kubectl(&format!("annotate {SCHEDULE} gleaner.dev/run=again"))?;
        namespace.wait_for(SCHEDULE, "Ready=True/Delayed")?;
        jobs_are(namespace, &[&missed])?;

        namespace.patch(SCHEDULE, "{jobTemplate: {spec: {input: {uri: 's3://other'}}}}")?;
        finish(namespace, &missed)?;
        finish(namespace, "nightly-again")?;
        jobs_are(namespace, &["nightly-again"])?;
        let again = namespace.get("offlineinference nightly-again")?;
        assert_eq!(text(&again, "/spec/input/uri"), "s3://other");
        namespace.patch("offlineinference nightly-again", "{ttlSecondsAfterFinished: 0}")?;
        jobs_are(namespace, &[])?;

        drop(first);
        let _second = operator(Faults::default())?;
        namespace.kubectl(&format!("annotate {SCHEDULE} gleaner.dev/run=No_Name --overwrite"))?;
        let schedule = namespace.wait_for(SCHEDULE, "Ready=False/CannotCreate")?;
        jobs_are(namespace, &[])?;
        assert_eq!(text(&schedule, "/status/lastSuccessfulTime"), text(&again, "/status/completionTime"));
        assert_eq!(text(&schedule, "/status/conditions/1/message"), "nightly-again completed");
        let events = namespace.kubectl("get events --field-selector involvedObject.kind=OfflineInference")?;
        assert_eq!(events.matches("the results are in s3://out").count(), 2, "{events}");

        // The API server accepts the pod that `gleaner fetch` would create.
        let described = namespace.get("configmap nightly.scheduledinference-reader")?;
        let mut pod: serde_json::Value = text(&described, "/data/pod.json").parse()?;
        pod["metadata"]["name"] = "reader".into();
        namespace.apply(&pod.to_string()).map(drop)
    })
}
