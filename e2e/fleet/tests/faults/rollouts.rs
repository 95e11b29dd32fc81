//! Rollouts and scaling, as a pipeline drives them: with kubectl and the plugin.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{Namespace, has_condition, text},
    process::{gleaner, run},
};
use gleaner_fleet::{Agent, Faults, manifests, until};
use serde_json::{Value, json};

use crate::{FLEET, in_namespace, operator};

const PAUSE: Duration = Duration::from_millis(100);
/// A model at a commit needs no resolving.
const COMMIT: &str = "0123456789012345678901234567890123456789";

fn plugin(namespace: Namespace, arguments: &str) -> Result<String> {
    gleaner(&arguments.split(' ').chain(["--namespace", namespace.0]).collect::<Vec<_>>(), "")
}

fn rolled_out(namespace: Namespace, name: &str) -> Result<Value> {
    plugin(namespace, &format!("rollout status gon/{name} --timeout 2m"))?;
    namespace.get(&format!("gon {name}"))
}

fn set_model(namespace: Namespace, model: &str) -> Result<()> {
    namespace.patch("gon cpu", &format!("{{model: {{uri: 'hf://a/{model}@{COMMIT}'}}}}"))
}

/// Waits until the service has just these many replicas, all ready and with `part` in their specs. Returns them.
fn replicas_are(namespace: Namespace, name: &str, count: usize, part: &str) -> Result<Vec<Value>> {
    until(&format!("{name} has {count} replicas with {part}"), PAUSE, || {
        let pods = namespace.pods(&format!("gleaner.dev/online-inference={name},gleaner.dev/role!=router"))?;
        ensure!(pods.len() == count, "it has {}", pods.len());
        for pod in &pods {
            ensure!(pod["spec"].to_string().contains(part), "{}", pod["spec"]);
            has_condition(pod, "Ready=True")?;
        }
        Ok(pods)
    })
}

/// Waits until the service's Events, other than its plan's, have these reasons.
fn events_are(namespace: Namespace, name: &str, reasons: &str) -> Result<()> {
    until("the Events are recorded", PAUSE, || {
        let events =
            namespace.get(&format!("events --field-selector involvedObject.name={name} --sort-by .eventTime"))?;
        let found = events["items"].as_array().into_iter().flatten().map(|event| text(event, "/reason"));
        let found = found.collect::<Vec<_>>().join(" ");
        ensure!(found == reasons, found);
        Ok(())
    })
}

fn cpu_service(namespace: Namespace, cpu: Value) -> Value {
    let mut service = manifests::cpu_service(namespace.0, "cpu");
    service["spec"]["model"]["uri"] = format!("hf://a/first@{COMMIT}").into();
    service["spec"]["cpu"] = cpu;
    service["spec"]["scaling"] = json!({"downAfter": "1s"});
    service
}

#[test]
fn a_failed_rollout_is_told_gives_its_cores_back_and_can_be_undone() -> Result<()> {
    in_namespace("rolled", |namespace| {
        FLEET.apply([cpu_service(namespace, json!({"maxReplicas": 1}))])?;
        // Without this, kstatus would take a service that the operator has not seen for a finished one.
        assert_eq!(namespace.get("gon cpu")?["status"]["observedGeneration"], -1);
        let first_operator = operator(Faults::default())?;
        let good = rolled_out(namespace, "cpu")?["status"]["currentRevision"].take();
        assert!(plugin(namespace, "rollout undo gon/cpu").unwrap_err().to_string().contains("no earlier revision"));

        set_model(namespace, "no-such-model")?;
        let failure = rolled_out(namespace, "cpu").unwrap_err().to_string();
        assert!(failure.contains("check spec.model.uri") && failure.contains("runs until"), "{failure}");
        assert!(namespace.kubectl("wait gon/cpu --for condition=Ready --timeout 1s").is_err());
        let old = replicas_are(namespace, "cpu", 1, "first")?.remove(0);
        let service = namespace.wait_for("gon cpu", "Available=True/Serving")?;
        has_condition(&service, "Ready=False/RolloutFailed")
            .and(has_condition(&service, "Stalled=True/ReplicaFailed"))?;
        assert!(has_condition(&service, "Reconciling").is_err());
        let status = &service["status"];
        assert_eq!([&status["replicas"], &status["readyReplicas"], &status["updatedReplicas"]], [1, 1, 0]);
        assert!(status["currentRevision"] == good && status["updateRevision"] != good);
        events_are(namespace, "cpu", "RolloutStarted RolloutComplete RolloutStarted RolloutFailed")?;

        drop(first_operator);
        let _operator = operator(Faults::default())?;
        let set_surplus =
            |cores| FLEET.state().agents.get_mut(text(&old, "/spec/nodeName")).unwrap().set_surplus(cores);
        set_surplus(0);
        let moved = until("the last good revision is made again elsewhere", PAUSE, || {
            ensure!(replicas_are(namespace, "cpu", 1, "first")?[0]["spec"]["nodeName"] != old["spec"]["nodeName"]);
            Ok(())
        });
        set_surplus(Agent::USUAL_SURPLUS);
        moved?;

        plugin(namespace, "rollout undo gon/cpu")?;
        assert_eq!(rolled_out(namespace, "cpu")?["status"]["updateRevision"], good);
        let story = "RolloutStarted RolloutComplete RolloutStarted RolloutFailed Reclaimed RolloutComplete";
        events_are(namespace, "cpu", story)?;

        set_model(namespace, "second")?;
        namespace.kubectl("wait gon/cpu --for condition=Ready --timeout 2m")?;
        namespace.ready_pod(&format!(
            "gleaner.dev/revision={}",
            text(&namespace.get("gon cpu")?, "/status/currentRevision")
        ))?;
        replicas_are(namespace, "cpu", 1, "second")?;
        plugin(namespace, "rollout undo gon/cpu")?;
        replicas_are(namespace, "cpu", 1, "first")?;
        plugin(namespace, "rollout restart gon/cpu")?;
        assert_ne!(rolled_out(namespace, "cpu")?["status"]["currentRevision"], good);
        Ok(())
    })
}

#[test]
fn an_edit_that_fits_nowhere_fails_at_its_deadline_and_is_tried_again() -> Result<()> {
    in_namespace("unplaced", |namespace| {
        let _operator = operator(Faults::default())?;
        FLEET.apply([cpu_service(namespace, json!({"maxReplicas": 1}))])?;
        rolled_out(namespace, "cpu")?;
        namespace.patch("gon cpu", "{pod: {nodeSelector: {disk: fast}}}")?;
        has_condition(&namespace.wait_for("gon cpu", "Reconciling=True/RollingOut")?, "Ready=Unknown")?;
        namespace.patch("gon cpu", "{progressDeadline: 1s}")?;
        namespace.wait_for("gon cpu", "Stalled=True/ProgressDeadlineExceeded")?;

        namespace.patch("gon cpu", "{progressDeadline: 2m}")?;
        namespace.kubectl("label nodes --all disk=fast")?;
        let pause_is_over = json!({"status": {"rollout": {"retryTime": "2020-01-01T00:00:00Z"}}}).to_string();
        let patch =
            ["patch", "gon/cpu", "-n", namespace.0, "--subresource=status", "--type=merge", "-p", &pause_is_over];
        let outcome = until("the next attempt succeeds", PAUSE * 10, || {
            let service = namespace.get("gon cpu")?;
            if !service["status"]["rollout"]["retryTime"].is_null() {
                run("kubectl", &patch, "")?;
            }
            has_condition(&service, "Ready=True/Serving")
        });
        namespace.kubectl("label nodes --all disk-").and(outcome)
    })
}

#[test]
fn kubectl_scale_fixes_the_size_of_either_kind_of_service() -> Result<()> {
    in_namespace("scaled", |namespace| {
        let _operator = operator(Faults::default())?;
        FLEET.apply([cpu_service(namespace, json!({"maxReplicas": 1})), manifests::gpu_service(namespace.0, "gpu")])?;
        for name in ["cpu", "gpu"] {
            rolled_out(namespace, name)?;
            for count in [3, 0, 2] {
                namespace.kubectl(&format!("scale gon/{name} --replicas {count}"))?;
                replicas_are(namespace, name, count, "")?;
                has_condition(
                    &rolled_out(namespace, name)?,
                    if count == 0 { "Ready=True/ScaledToZero" } else { "Ready" },
                )?;
            }
            let scale = namespace.get(&format!("gon/{name} --subresource scale"))?;
            assert_eq!([&scale["spec"]["replicas"], &scale["status"]["replicas"]], [2, 2]);
            assert_eq!(namespace.pods(text(&scale, "/status/selector"))?.len(), 2);
        }
        namespace.patch("gon cpu", "{replicas: null}")?;
        replicas_are(namespace, "cpu", 1, "")?;
        events_are(namespace, "cpu", "RolloutStarted RolloutComplete ScaledUp ScaledDown ScaledUp ScaledDown")?;

        namespace
            .patch("gon gpu", "{gpu: {template: {spec: {containers: [{name: triton, image: no-such-model}]}}}}")?;
        assert!(rolled_out(namespace, "gpu").unwrap_err().to_string().contains("check --model"));
        replicas_are(namespace, "gpu", 2, "\"image\":\"triton\"").map(drop)
    })
}
