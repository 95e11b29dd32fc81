//! The packaged chart, from Helm 3 to Helm 4, with two operators and a tenant who is up to no good.

mod tenants;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace, SYSTEM, Tidy, kubectl, text},
    eventually,
    node::Container,
};
use serde_json::Value;

#[test]
fn the_packaged_chart_fails_over_confines_tenants_and_upgrades() -> Result<()> {
    cluster::uninstall()?;
    kubectl("delete --ignore-not-found --filename crds/")?;
    let folder = tempfile::tempdir()?;
    cluster::helm("helm3", &format!("package charts/gleaner --destination {}", folder.path().display()))?;
    let chart = format!("{}/gleaner-{}.tgz", folder.path().display(), env!("CARGO_PKG_VERSION"));
    cluster::install_with("helm3", &format!("{chart} --set operator.replicas=2,operator.leaseDuration=45s"))?;
    let namespace = Namespace::create("platform")?;
    let mut tidy = Tidy { namespace, has_passed: false };

    a_standby_takes_over_from_a_hung_leader()?;
    tenants::an_agent_writes_only_its_own_nodes_status()?;
    tenants::stay_in_their_namespace(namespace)?;
    an_upgrade_mends_a_stale_crd(&chart)?;
    cluster::uninstall()?;
    tidy.has_passed = true;
    Ok(())
}

/// Returns the leader's pod, and then the standby's.
fn operators() -> Result<[Value; 2]> {
    let pods = SYSTEM.pods("app.kubernetes.io/component=operator")?;
    let leads: Vec<_> = pods.iter().map(|pod| client::metric(pod, "gleaner_operator_leader")).collect::<Result<_>>()?;
    assert_ne!(leads, [1.0; 2], "both lead");
    ensure!(leads.len() == 2 && leads.contains(&1.0), "who leads: {leads:?}");
    let leader = usize::from(leads[1] == 1.0);
    Ok([pods[leader].clone(), pods[1 - leader].clone()])
}

fn a_standby_takes_over_from_a_hung_leader() -> Result<()> {
    let (hung, [first, second]) = eventually("one operator leads, and one stands by", || {
        let pods = operators()?;
        Ok((Container::of(&pods[0])?.alive()?, pods))
    })?;
    hung.signal("STOP")?;
    eventually("the standby leads", || {
        ensure!(client::metric(&second, "gleaner_operator_leader")? == 1.0);
        Ok(())
    })?;
    // This fails if the kubelet has already given up on the hung operator.
    _ = hung.signal("CONT");
    eventually("the old leader has stopped, and stands by", || {
        let pod = SYSTEM.get(&format!("pod {}", text(&first, "/metadata/name")))?;
        ensure!(pod["status"]["containerStatuses"][0]["restartCount"] != 0, "it has not stopped");
        ensure!(operators()?[0]["metadata"]["name"] == second["metadata"]["name"]);
        Ok(())
    })
}

fn an_upgrade_mends_a_stale_crd(chart: &str) -> Result<()> {
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/maxRestarts";
    kubectl(&format!(
        r#"patch crd trainingjobs.gleaner.dev --field-manager helm --type json --patch [{{"op":"remove","path":"{field}"}}]"#
    ))?;
    let doctor = || gleaner_e2e::process::gleaner(&["doctor"], "");
    assert!(doctor().is_err(), "the doctor missed a stale CRD");
    cluster::install_with("helm", chart)?;
    assert!(cluster::get("crd trainingjobs.gleaner.dev")?.pointer(field).is_some());
    eventually("the doctor is content", doctor).map(drop)
}
