//! What one tenant does, or waits for, must not hold up another.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_crds::Mode;
use gleaner_e2e::{chaos::report, cluster::delete_namespaces};
use gleaner_fleet::{
    Faults, manifests,
    stuck::{self, Stuck},
    until,
};
use serde_json::json;

use crate::{FLEET, NODES, config, in_namespace, operator};

const PAUSE: Duration = Duration::from_millis(100);

fn every_node_has(mode: Mode) -> Result<()> {
    until(&format!("every plan is in mode {mode:?}"), PAUSE, || {
        let state = FLEET.state();
        ensure!((0..NODES).all(|node| state.agents[&manifests::node_name(node)].plan.cores.mode == mode));
        Ok(())
    })
}

#[test]
fn a_budget_a_hung_webhook_and_dead_routers_delay_only_their_own_objects() -> Result<()> {
    in_namespace("bystander", |namespace| {
        let _operator = operator(Faults::default())?;
        let stuck = Stuck::create(&FLEET)?;
        let outcome = (|| {
            until("each borrower is told why it stays", PAUSE, || {
                let events = stuck::BUDGETED.kubectl("get events --field-selector reason=EvictionRefused")?;
                ensure!(events.matches("disruption budget").count() == stuck::BORROWERS, "{events}");
                Ok(())
            })?;
            FLEET.apply([manifests::cpu_service(namespace.0, "sound")])?;
            namespace.wait_for("onlineinference sound", "Ready=True/Serving")?;
            until("a hung service names the webhook", PAUSE * 5, || {
                let status = stuck::HUNG.get("onlineinference hung-0")?["status"].to_string();
                ensure!(status.contains("hung.example.com"), "{status}");
                Ok(())
            })?;

            let start = Instant::now();
            FLEET.apply([config(json!({"mode": "Disabled"}))])?;
            every_node_has(Mode::Disabled)?;
            report("Gleaner is disabled while 50 objects are stuck", start.elapsed());
            ensure!(stuck::BUDGETED.pods("app=borrower")?.len() == stuck::BORROWERS, "the budget was broken");

            stuck::BUDGETED.kubectl("delete pdb all")?;
            until("the evictions go through", PAUSE, || {
                ensure!(stuck::BUDGETED.pods("app=borrower")?.is_empty());
                Ok(())
            })
        })();
        stuck.remove().and(outcome)
    })
}

#[test]
fn a_pod_that_never_schedules_holds_no_room_by_its_annotation() -> Result<()> {
    in_namespace("allowed", |namespace| {
        let _operator = operator(Faults::default())?;
        let allowed = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.0}}});
        FLEET.apply([config(json!({"borrowers": [allowed]}))])?;
        manifests::namespace("squatters").into_iter().try_for_each(|object| FLEET.apply([object]))?;
        let squatter = |node| {
            let limits = json!({"gleaner.dev/surplus-cores": 999, "nvidia.com/gpu": 8});
            let metadata = json!({
                "name": format!("squatter-{node}"), "namespace": "squatters", "labels": {"gleaner.dev/role": "surplus"},
                "annotations": {"gleaner.dev/planned-node": manifests::node_name(node)},
            });
            let spec = json!({
                "schedulingGates": [{"name": "example.com/never"}],
                "containers": [{"name": "main", "image": "main", "resources": {"limits": limits}}],
            });
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        };
        FLEET.apply((0..NODES).map(squatter))?;
        FLEET.apply([manifests::cpu_service(namespace.0, "cpu"), manifests::gpu_service(namespace.0, "gpu")])?;
        let outcome = until("replicas are sent to the squatters' nodes", PAUSE, || {
            for role in ["surplus", "gpu"] {
                let replica = namespace.ready_pod(&format!("gleaner.dev/role={role}"))?;
                ensure!(replica["metadata"]["annotations"]["gleaner.dev/planned-node"].is_string(), "{replica}");
            }
            Ok(())
        });
        delete_namespaces(&["squatters"]).and(outcome)
    })
}

#[test]
fn a_loop_that_waits_on_a_watch_that_has_stopped_reports_a_stall() -> Result<()> {
    in_namespace("stalled", |_| {
        let operator = operator(Faults { lags: &[("nodeplans", 600)], ..Faults::default() })?;
        let stalled = |name: &str| operator.metric(&format!("gleaner_operator_loop_stalled{{loop=\"{name}\"}}"));
        until("the plans' loop has stalled", PAUSE * 5, || {
            ensure!(stalled("plans")? == 1.0 && !operator.is_ready());
            Ok(())
        })?;
        assert_eq!(stalled("jobs")?, 0.0);
        Ok(())
    })
}
