use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{self, SYSTEM, kubectl, show_evidence, text},
    eventually,
    lending::is_one_whole_core,
    node::Pace,
    stage::{self, CPU_REPLICA, NAMESPACE, WORKER},
};

use crate::{is_held, kubelets::held_devices, no_clock_is_locked, on_stage, recovers, shell, with_gpu_load, with_load};

const NEXT_IMAGE: &str = "localhost/gleaner:next";

#[test]
fn an_upgrade_under_load_fails_no_request() -> Result<()> {
    on_stage(|lending| {
        let image = text(&cluster::component("operator")?, "/spec/containers/0/image").to_owned();
        shell(&format!("ctr --namespace k8s.io images tag --force {image} {NEXT_IMAGE}"))?;
        let held = eventually("the devices are registered", held_devices)?;
        let upgrade = || cluster::install_with("helm", "charts/gleaner --set image.tag=next");
        with_load(|| {
            recovers("helm upgrade replaces every program", upgrade, || {
                for pod in [SYSTEM.pods("app.kubernetes.io/name")?, NAMESPACE.pods("gleaner.dev/role=router")?].concat()
                {
                    ensure!(text(&pod, "/spec/containers/0/image") == NEXT_IMAGE, "{} is old", pod["metadata"]["name"]);
                    cluster::has_condition(&pod, "Ready=True")?;
                }
                ensure!(held_devices()? == held);
                lending.is_in_force()
            })
        })
    })
}

#[test]
fn disabled_leaves_the_node_as_it_was_found() -> Result<()> {
    on_stage(|lending| {
        let outcome = with_gpu_load(|| {
            recovers(
                "the mode becomes Disabled",
                || cluster::configure("mode: Disabled"),
                || {
                    ensure!(NAMESPACE.pods(CPU_REPLICA)?.is_empty() && NAMESPACE.ready_pod(WORKER).is_err());
                    shell("! ls /run/gleaner/*/journal.json")?;
                    no_clock_is_locked().and_then(|()| lending.trainer.is_untouched())
                },
            )
        });
        kubectl("delete gleanerconfig default").and(outcome)
    })
}

/// No hook runs, and the agents lose their rights and their operator before they are told to stop.
#[test]
fn pruning_in_the_worst_order_frees_no_borrower_and_leaves_nothing_stuck() -> Result<()> {
    on_stage(|lending| {
        kubectl("delete clusterrolebindings,clusterroles --selector app.kubernetes.io/name=gleaner")?;
        SYSTEM.kubectl("delete serviceaccounts,deployments --all")?;
        eventually("the agents go on with their last plan", || lending.is_in_force())?;
        let prune = || kubectl(&format!("delete namespace {} --wait=false", SYSTEM.0)).map(drop);
        recovers("the chart's objects are deleted, rights first", prune, || {
            no_clock_is_locked().and_then(|()| is_held(&lending.worker, &[Pace::Throttled]))
        })?;
        eventually("its namespace has gone", || {
            kubectl(&format!("wait --for delete namespace/{} --timeout 5s", SYSTEM.0))
        })?;
        is_held(&lending.worker, &[Pace::Throttled])?;
        // The work of stopping pods can take the replica's core just before the agent ends, and then it is
        // throttled too.
        let replica = lending.replica.state()?;
        if replica.pace != Pace::Running || !is_one_whole_core(replica.cpus) {
            is_held(&lending.replica, &[Pace::Throttled])?;
        }
        lending.trainer.is_untouched()
    })?;
    // While the real node was down, a GPU replica may have gone to this one, where no kubelet would ever end it.
    kubectl("delete node a-stand-in")?;
    let delete = || kubectl(&format!("delete namespace {} --wait=false", stage::NAMESPACE.0)).map(drop);
    recovers("a namespace with live objects is deleted, with no operator", delete, || cluster::has_gone(NAMESPACE))
        .inspect_err(|_| show_evidence(NAMESPACE))
}
