//! `kubectl gleaner`, on a cluster that lends and governs.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    cluster::{self, NODE, Namespace, text},
    eventually,
    process::programs,
    prometheus::list,
};
use serde_json::Value;

const DEFAULT_DENY: &str = "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: default-deny}
spec: {podSelector: {}, policyTypes: [Ingress, Egress]}
";

/// Runs `kubectl gleaner`, and returns whether it succeeded and what it printed.
fn plugin(arguments: &str) -> Result<(bool, String)> {
    let path = format!("{}:{}", programs()?.display(), std::env::var("PATH")?);
    let output = Command::new("kubectl").arg("gleaner").args(arguments.split(' ')).env("PATH", path).output()?;
    Ok((
        output.status.success(),
        String::from_utf8(if output.stdout.is_empty() { output.stderr } else { output.stdout })?,
    ))
}

/// Returns a command's JSON output. What people would see goes to the test's log.
fn json(arguments: &str) -> Result<Value> {
    eprintln!("$ kubectl gleaner {arguments}\n{}", plugin(arguments)?.1);
    let printed = plugin(&format!("{arguments} -o json"))?.1;
    printed.parse().context(printed)
}

pub fn top_and_explain_show_what_is_in_force(namespace: Namespace) -> Result<()> {
    eventually("top shows all three zones and a governed GPU", || {
        let node = json("top")?["nodes"][0].clone();
        ensure!(["training", "online", "offline"].iter().all(|zone| node["cores"][zone].as_u64() >= Some(1)), "{node}");
        let governed =
            list(&node["gpus"]).iter().find(|gpu| gpu["reason"] == "Governed").context("none is governed")?;
        ensure!(governed["watts"].as_f64() > Some(0.0) && governed["clockMhz"].as_f64() >= Some(200.0), "{governed}");
        Ok(())
    })?;
    for (object, expected) in [
        ("gon/minilm", "has 1 core to itself"),
        ("onlineinference ranker", "1 x NVIDIA"),
        ("trainingjobs.gleaner.dev/trainer", "trains; its node has"),
        ("goff/corpus", "8 rows answered"),
        (&format!("node/{NODE}"), "own-borrower"),
    ] {
        eventually(&format!("explain {object} says {expected:?}"), || {
            let told = json(&format!("explain {object} -n {}", namespace.0))?.to_string();
            ensure!(told.contains(expected), "{told}");
            Ok(())
        })?;
    }
    assert_eq!(
        plugin("explain gon/absent")?,
        (false, "error: onlineinferences.gleaner.dev \"absent\" not found\n".into())
    );
    let (has_worked, log) = plugin(&format!("logs gon/minilm --tail 1 -n {}", namespace.0))?;
    assert!(has_worked && log.starts_with("[minilm-surplus-"), "{log}");
    assert!(plugin("top --as nobody")?.1.contains("forbidden"));
    Ok(())
}

/// The lab's network enforces no policy, so this holds the chart's policies and the doctor against each other.
pub fn doctor_finds_what_is_wrong_and_sees_it_mended(namespace: Namespace) -> Result<()> {
    let found = |verdict: &str| -> Result<Vec<String>> {
        let diagnosis = json("doctor")?;
        let findings = list(&diagnosis["findings"]).iter().filter(|finding| finding["verdict"] == verdict);
        Ok(findings
            .map(|it| format!("{} {} {}", text(it, "/check"), text(it, "/subjects/0"), text(it, "/message")))
            .collect())
    };
    let has = |findings: &[String], wanted: &str| {
        assert!(findings.iter().any(|it| it.contains(wanted)), "{wanted}: {findings:?}");
    };
    let passed = found("Pass")?;
    for wanted in ["CPU policy lab-node static", "cgroups lab-node v2", "NVML lab-node", "CRDs", "Network"] {
        has(&passed, wanted);
    }
    has(&found("Warning")?, &format!("Quotas {}", namespace.0));
    assert!(plugin("doctor")?.0);

    namespace.apply(DEFAULT_DENY)?;
    let failures = found("Failure")?;
    for wanted in
        ["routers cannot reach replicas", "cannot read a server's load", "cannot see a service's load", "API server"]
    {
        has(&failures, wanted);
    }
    assert!(!plugin("doctor")?.0);
    let values = format!("networkPolicies.enabled=true,networkPolicies.namespaces={{{}}}", namespace.0);
    let policies = cluster::helm(
        "helm",
        &format!("template gleaner charts/gleaner -s templates/network-policies.yaml --set {values}"),
    )?;
    policies
        .split("\n---")
        .filter(|it| it.contains(&format!("namespace: \"{}\"", namespace.0)))
        .try_for_each(|it| namespace.apply(it).map(drop))?;
    assert_eq!(found("Failure")?, [""; 0]);
    Ok(())
}
