//! A service's replicas all get the commit that one resolver has told.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::cluster::text;
use gleaner_fleet::{Faults, manifests, until};

use crate::{FLEET, in_namespace, operator};

#[test]
fn a_later_replica_under_another_leader_gets_the_first_ones_commit() -> Result<()> {
    in_namespace("pinned", |namespace| {
        let replicas = |count: usize| {
            until("the replicas run", Duration::from_millis(200), || {
                let pods = namespace.pods("gleaner.dev/role=surplus")?;
                ensure!(pods.len() == count && pods.iter().all(|pod| pod["status"]["phase"] == "Running"));
                Ok(pods)
            })
        };
        let mut service = manifests::cpu_service(namespace.0, "cpu");
        let first_leader = operator(Faults::default())?;
        service["spec"]["cpu"]["maxReplicas"] = 1.into();
        FLEET.apply([service])?;
        replicas(1)?;
        drop(first_leader);

        let _second_leader = operator(Faults::default())?;
        namespace.patch("onlineinference cpu", "{cpu: {minReplicas: 2, maxReplicas: 2}}")?;
        let pods = replicas(2)?;
        let model =
            format!("--model=hf://a/b@{}", text(&namespace.get("onlineinference cpu")?, "/status/models/0/commit"));
        assert!(pods.iter().all(|pod| text(pod, "/spec/containers/0/args/1") == model), "{model}");
        let ledger = FLEET.state().ledgers[namespace.0].clone();
        assert_eq!(["resolver made", "resolver gone", "surplus made"].map(|entry| ledger[entry]), [1, 1, 2]);
        Ok(())
    })
}
