//! Objects that are broken, that clash, or that someone else has meddled with.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_crds::Mode;
use gleaner_e2e::{
    chaos::report,
    cluster::{self, Namespace, kubectl},
};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::json;

use crate::{FLEET, NODES, in_namespace, operator, workloads, world::World};

/// Sets a mode that the operator does not know. A later release's CRD might allow one, and an operator that was rolled
/// back would find it.
fn set_mode_to_one_unknown(namespace: Namespace, kind: &str, name: &str) -> Result<()> {
    let modes = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/mode/enum/-";
    kubectl(&format!(
        "patch crd {kind}.gleaner.dev --type json --patch {}",
        json!([{"op": "add", "path": modes, "value": "Turbo"}])
    ))?;
    until("the CRD allows it", Duration::from_millis(200), || {
        namespace.patch(&format!("{kind} {name}"), "{mode: Turbo}")
    })
}

fn every_trainer_is_planned_with(wanted: Option<(Mode, i32)>) -> Result<()> {
    until(&format!("the trainers are planned with {wanted:?}"), Duration::from_millis(100), || {
        let state = FLEET.state();
        let found =
            state.agents.values().map(|agent| agent.plan.cores.trainers.first().map(|it| (it.mode, it.min_cores)));
        ensure!(found.eq([wanted; NODES]));
        Ok(())
    })
}

#[test]
fn an_object_that_cannot_be_decoded_holds_up_no_other() -> Result<()> {
    in_namespace("undecodable", |namespace| {
        let first = operator(Faults::default())?;
        FLEET.apply([manifests::cpu_service(namespace.0, "odd")])?;
        let before = World::at_rest(namespace)?;
        let replica = namespace.ready_pod("gleaner.dev/role=surplus")?;

        // The operator meets an undecodable object once in a list, and once, for GleanerConfig, in a watch.
        drop(first);
        set_mode_to_one_unknown(namespace, "onlineinferences", "odd")?;
        let _second = operator(Faults::default())?;
        let start = Instant::now();
        FLEET.apply([manifests::cpu_service(namespace.0, "sound")])?;
        namespace.wait_for("onlineinference sound", "Ready=True/Serving")?;
        let odd = namespace.wait_for("onlineinference odd", "Readable=False/Undecodable")?;
        report("one object cannot be decoded", start.elapsed());
        assert!(odd["status"].to_string().contains("Turbo") && odd["status"]["readyReplicas"] == 1, "{odd}");
        assert_eq!(namespace.ready_pod("gleaner.dev/role=surplus,gleaner.dev/online-inference=odd")?, replica);

        namespace.kubectl("delete onlineinference sound")?;
        namespace.patch("onlineinference odd", "{mode: Enforce}")?;
        before.wait_for(namespace, "the mended service is as it was")?;

        cluster::configure("")?;
        set_mode_to_one_unknown(namespace, "gleanerconfigs", "default")?;
        every_trainer_is_planned_with(None)?;
        until("an Event says why", Duration::from_millis(200), || {
            let events = kubectl("get events --all-namespaces --field-selector reason=Undecodable")?;
            ensure!(events.contains("taken to be Disabled"), "{events}");
            Ok(())
        })
    })
}

#[test]
fn of_two_jobs_that_select_one_pod_the_stricter_holds_and_both_say_so() -> Result<()> {
    in_namespace("overlap", |namespace| {
        let _operator = operator(Faults::default())?;
        let before = World::at_rest(namespace)?;
        let spec = json!({"selector": {"matchLabels": {"job": "adopted"}}, "minCoresPerPod": 7, "mode": "Observe"});
        let start = Instant::now();
        FLEET.apply([manifests::object("TrainingJob", namespace.0, "strict", spec)])?;
        every_trainer_is_planned_with(Some((Mode::Observe, 7)))?;
        report("two TrainingJobs select one pod", start.elapsed());
        for (job, other) in [("adopted", "strict"), ("strict", "adopted")] {
            let job = namespace.wait_for(&format!("trainingjob {job}"), "Overlapping=True/SharedPod")?;
            assert!(job["status"].to_string().contains(&format!("{other} also selects adopted-0")), "{job}");
        }
        namespace.kubectl("delete trainingjob strict")?;
        before.wait_for(namespace, "the other job is as it was")
    })
}

#[test]
fn what_is_deleted_or_edited_is_put_right_and_nothing_else_is_written() -> Result<()> {
    in_namespace("meddled", |namespace| {
        let first = operator(Faults::default())?;
        FLEET.apply(workloads(namespace))?;
        let before = World::at_rest(namespace)?;
        let start = Instant::now();
        namespace.kubectl("delete service/cpu service/run-train configmap/gpu-router role/cpu-router")?;
        namespace.patch("deployment cpu-router", "{replicas: 0}")?;
        namespace.patch("nodeplan node-0000", "{cores: {trainers: []}}")?;
        before.wait_for(namespace, "everything is back")?;
        report("the operator's children are deleted and edited", start.elapsed());

        drop(first);
        namespace.patch("service gpu", "{selector: {gleaner.dev/role: nobody}}")?;
        let second = operator(Faults::default())?;
        assert_eq!(World::at_rest(namespace)?, before);
        assert_eq!(namespace.get("service gpu")?["spec"]["selector"]["gleaner.dev/role"], "router");
        // The new leader writes that Service, and perhaps the GPU service's status and its Event, as the energy plan is
        // held.
        assert!(second.writes() <= 4, "a new leader made {} writes", second.writes());
        Ok(())
    })
}
