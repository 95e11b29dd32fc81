//! Inference yields to a power budget in order, and training never does.
//!
//! Each of the three nodes has a host of 250 W, and a trainer whose three GPUs draw 300 W each. A replica's GPU draws
//! 150 W, where its profile says 100 W. One replica carries a service's load, and the other is a standby.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::{self, Namespace, has_condition, text};
use gleaner_fleet::{Faults, GpuWatts, manifests, until};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{FLEET, NODES, config, in_namespace, operator, workloads};

const WATTS: GpuWatts = GpuWatts { trainer: 300.0, server: 150.0 };
const FIXED: u32 = 3 * (250 + 3 * 300);
const PAUSE: Duration = Duration::from_millis(300);

#[test]
fn offline_work_yields_first_then_standbys_and_clocks_and_then_services_by_priority() -> Result<()> {
    in_namespace("budget", |namespace| {
        let mut leader = operator(Faults::default())?;
        let [_, batch, ..] = workloads(namespace);
        start(namespace, [batch])?;
        let trainers = uids(namespace, "job=adopted")?;
        wait_for(namespace, [2, 2], &[])?;

        set_budget(json!({"watts": FIXED + 200, "mode": "Observe"}))?;
        let all = ["batch", "gpu-high", "gpu-low"];
        let status = wait_for(namespace, [2, 2], &all)?;
        assert_eq!(status["powerLimits"][0]["measuredWatts"], 9 * 300 + 4 * 150);
        assert_eq!(status["powerLimits"][0]["fixedWatts"], FIXED);
        assert_eq!((is_offline_paused(), capped()), (false, 0));

        set_budget(json!({"watts": FIXED + 650}))?;
        wait_for(namespace, [2, 2], &["batch"])?;
        eventually("offline work is paused", is_offline_paused)?;
        namespace.wait_for("offlineinference batch", "Complete=False/PowerLimit")?;

        set_budget(json!({"watts": FIXED + 500}))?;
        wait_for(namespace, [2, 1], &all)?;
        eventually("the clocks are capped", || capped() == 3)?;

        set_budget(json!({"watts": FIXED + 200}))?;
        let status = wait_for(namespace, [1, 0], &all)?;
        assert_eq!(
            [status["heldBack"][2]["pods"].as_f64(), status["heldBack"][2]["requestsPerSecond"].as_f64()],
            [Some(2.0), Some(100.0)]
        );
        namespace.wait_for("onlineinference gpu-low", "Planned=False/PowerLimit")?;
        namespace.wait_for("gleanerconfig default", "WithinPowerBudget=True/HoldingBack")?;
        eventually("the limit is a metric", || {
            leader.metric("gleaner_power_limit_watts{limit=\"cluster\"}").ok() == Some((FIXED + 200).into())
        })?;

        let made = || FLEET.state().ledgers[namespace.0]["gpu made"];
        let made_before = made();
        drop(leader);
        leader = operator(Faults::default())?;
        eventually("the next leader has made some passes", || {
            leader.metric("gleaner_operator_pass_duration_seconds_count{loop=\"services\"}").is_ok_and(|it| it >= 4.0)
        })?;
        wait_for(namespace, [1, 0], &all)?;
        assert_eq!((made(), is_offline_paused()), (made_before, true));

        FLEET.state().gpu_watts.trainer = 400.0;
        wait_for(namespace, [0, 0], &all)?;
        namespace.wait_for("gleanerconfig default", "WithinPowerBudget=False/TrainingOverLimit")?;
        assert_eq!(uids(namespace, "job=adopted")?, trainers);

        set_budget(Value::Null)?;
        assert_eq!(wait_for(namespace, [2, 2], &[])?["conditions"], Value::Null);
        eventually("nothing is withheld", || !is_offline_paused() && capped() == 0)
    })
}

#[test]
fn replicas_leave_a_rack_during_its_window_and_nobody_is_held_back() -> Result<()> {
    in_namespace("rack", |namespace| {
        let _operator = operator(Faults::default())?;
        let [_, _, mut on_cores, _] = workloads(namespace);
        on_cores["spec"]["cpu"]["minReplicas"] = NODES.into();
        start(namespace, [on_cores])?;
        let rack = manifests::node_name(0);
        let in_rack = |role: &str| -> Result<(usize, usize)> {
            let pods = namespace.pods(&format!("gleaner.dev/role={role}"))?;
            Ok((pods.iter().filter(|pod| text(pod, "/spec/nodeName") == rack).count(), pods.len()))
        };
        let spread = || Ok::<_, anyhow::Error>([in_rack("gpu")?, in_rack("surplus")?]);
        eventually("the rack is in use", || spread().is_ok_and(|it| it[0].0 > 0 && it[1].0 > 0))?;

        // Tokyo is always nine hours ahead of UTC.
        let in_tokyo =
            |hours: i64| (Timestamp::now() + SignedDuration::from_hours(9 + hours)).strftime("%H:%M").to_string();
        let schedule = [json!({"from": in_tokyo(-1), "until": in_tokyo(1), "watts": FIXED / 3 + 1})];
        let groups = [
            json!({"name": "a", "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": rack}}, "schedule": schedule}),
        ];
        let refusal = set_budget(json!({"timeZone": "Asia/Tokio", "groups": groups})).unwrap_err();
        assert!(format!("{refusal:#}").contains("Europe/Paris"), "{refusal:#}");
        set_budget(json!({"timeZone": "Asia/Tokyo", "groups": groups}))?;
        eventually("all replicas are elsewhere", || spread().is_ok_and(|it| it == [(0, 4), (0, NODES)]))?;
        until("the limit is kept", PAUSE, || {
            has_condition(&cluster::get("gleanerconfig default")?, "WithinPowerBudget=True/WithinLimits")
        })?;
        wait_for(namespace, [2, 2], &[]).map(drop)
    })
}

/// Starts the two GPU services, and these other workloads.
fn start(namespace: Namespace, others: impl IntoIterator<Item = Value>) -> Result<()> {
    FLEET.state().gpu_watts = WATTS;
    set_budget(Value::Null)?;
    let mut profile = manifests::profile(namespace.0);
    for (gpu, watts) in profile["spec"]["gpus"].as_array_mut().into_iter().flatten().zip(100..) {
        gpu["idleWatts"] = watts.into();
        gpu["points"] = json!([{"clockMHz": 1400, "requestsPerSecond": 250, "latency": "4ms", "watts": watts}]);
    }
    let services = [("gpu-high", 5), ("gpu-low", 0)].map(|(name, priority)| {
        let mut service = manifests::gpu_service(namespace.0, name);
        service["spec"]["priority"] = priority.into();
        service["spec"]["gpu"]["minReplicas"] = 2.into();
        service
    });
    FLEET.apply([profile])?;
    FLEET.apply(services.into_iter().chain(others))
}

fn set_budget(budget: Value) -> Result<()> {
    let mut spec = json!({"energy": {"leadTime": "6s"}, "powerBudget": budget});
    spec.as_object_mut().into_iter().for_each(|spec| spec.retain(|_, value| !value.is_null()));
    FLEET.apply([config(spec)])
}

/// Waits until `gpu-high` and `gpu-low` have so many replicas, and the current status names just these as held back.
/// Returns that status.
fn wait_for(namespace: Namespace, replicas: [usize; 2], held_back: &[&str]) -> Result<Value> {
    until(&format!("the services have {replicas:?} replicas, and {held_back:?} are held back"), PAUSE, || {
        let mut config = cluster::get("gleanerconfig default")?;
        let status = config["status"].take();
        let is_current = |it: &Value| {
            it["observedGeneration"] == config["metadata"]["generation"] && it["reason"] != "GpusUnmeasured"
        };
        ensure!(status["conditions"].as_array().into_iter().flatten().all(is_current), "{status}");
        let names: Vec<_> = status["heldBack"].as_array().into_iter().flatten().map(|it| text(it, "/name")).collect();
        ensure!(names == held_back, "{status}");
        for (service, count) in ["gpu-high", "gpu-low"].into_iter().zip(replicas) {
            let pods = uids(namespace, &format!("gleaner.dev/role=gpu,gleaner.dev/online-inference={service}"))?;
            let ready = &namespace.get(&format!("onlineinference {service}"))?["status"]["readyReplicas"];
            ensure!(pods.len() == count && *ready == count, "{service} has {}, and {status}", pods.len());
        }
        Ok(status)
    })
}

fn eventually(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    until(what, PAUSE, || if holds() { Ok(()) } else { Err(anyhow::anyhow!("not yet")) })
}

fn uids(namespace: Namespace, selector: &str) -> Result<Vec<String>> {
    Ok(namespace.pods(selector)?.iter().map(|pod| text(pod, "/metadata/uid").into()).collect())
}

/// Returns true if the agents have been told to pause every worker that there is.
fn is_offline_paused() -> bool {
    let state = FLEET.state();
    let plans = state.agents.values().map(|agent| &agent.plan.cores);
    let with_workers: Vec<_> = plans.filter(|plan| plan.borrowers.iter().any(|it| it.offline_slots > 0)).collect();
    !with_workers.is_empty()
        && with_workers.iter().flat_map(|plan| &plan.jobs).all(|job| job.regime.duty_percent == Some(0.0))
}

/// Counts the servers whose agents have been told to cap their clocks.
fn capped() -> usize {
    FLEET.state().agents.values().flat_map(|agent| &agent.plan.gpu_servers).filter(|server| server.is_capped).count()
}
