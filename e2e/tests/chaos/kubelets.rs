use anyhow::{Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster, eventually, node,
    process::lab,
    stage::{self, NAMESPACE},
};
use serde_json::Value;

use crate::{no_rejected_pod_is_left, on_stage, recovers, shell};

/// Returns the Gleaner devices that pods hold. Fails unless the kubelet also has each as registered.
pub fn held_devices() -> Result<Vec<String>> {
    let checkpoint: Value = node::shell("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")?.parse()?;
    let entries = checkpoint["Data"]["PodDeviceEntries"].as_array().into_iter().flatten();
    let ours = entries.filter(|entry| cluster::text(entry, "/ResourceName").starts_with("gleaner.dev/"));
    let mut held: Vec<_> = ours.map(|entry| entry["DeviceIDs"]["-1"][0].to_string()).collect();
    let registered = checkpoint["Data"]["RegisteredDevices"].to_string();
    ensure!(held.len() == 2 && held.iter().all(|id| registered.contains(id)), "{held:?} of {registered}");
    ensure!(cluster::allocatable("gleaner.dev/surplus-cores")? >= 2, "the surplus is not on offer");
    held.sort();
    Ok(held)
}

#[test]
fn after_three_restarts_the_same_pods_hold_the_same_devices() -> Result<()> {
    on_stage(|lending| {
        let held = eventually("the devices are registered", held_devices)?;
        let sockets = || node::shell("ls /var/lib/kubelet/device-plugins/gleaner*");
        // Before Kubernetes 1.35, a kubelet that starts marks its pods unready for a moment, so a Service whose only router
        // is on its node refuses connections. The router itself must go on answering.
        let router = NAMESPACE.ready_pod("gleaner.dev/role=router,gleaner.dev/online-inference=ranker")?;
        let url = format!("http://{}:8000", cluster::text(&router, "/status/podIP"));
        client::under_load(&url, Load::Low, || {
            for _ in 0..2 {
                shell("systemctl restart kubelet && sleep 10")?;
            }
            shell("systemctl stop kubelet")?;
            let before = sockets().unwrap_or_default();
            recovers(
                "the kubelet restarts three times",
                || shell("systemctl start kubelet"),
                || {
                    ensure!(sockets()? != before, "the plugin has not registered again");
                    cluster::component("agent-cores")?;
                    ensure!(held_devices()? == held);
                    lending.is_in_force().and_then(|()| no_rejected_pod_is_left())
                },
            )
        })
    })
}

/// The kubelet admits every pod again before any agent runs, and so rejects the borrowers.
#[test]
fn after_a_reboot_training_returns_and_no_rejected_pod_is_left() -> Result<()> {
    on_stage(|_| {
        let worker = NAMESPACE.ready_pod(stage::WORKER)?;
        recovers(
            "the node reboots",
            || lab(&["reboot"]).map(drop),
            || {
                ensure!(NAMESPACE.ready_pod(stage::WORKER)?["metadata"]["uid"] != worker["metadata"]["uid"]);
                stage::in_force().and_then(|_| no_rejected_pod_is_left())
            },
        )
    })
}
