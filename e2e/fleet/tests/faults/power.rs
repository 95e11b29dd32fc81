//! Node power, with the chart's own RBAC and admission policies.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, SYSTEM, has_condition, kubectl, text},
    process::run,
};
use gleaner_fleet::{Faults, manifests, until};
use serde_json::{Value, json};

use crate::{
    FLEET,
    bmcs::{Certificate, Emulator, Mock, PASSWORD, System, USERNAME, uuid},
    config, extra_node, operator, with_nodes,
};

const PAUSE: Duration = Duration::from_millis(300);

fn nodes(names: &[&str]) -> Vec<Value> {
    let node = |(number, name): (usize, &&str)| {
        let mut node = extra_node(name, if number == 0 { "Lean" } else { "Hungry" });
        node["status"]["nodeInfo"] = json!({"systemUUID": uuid(number), "bootID": "first"});
        node
    };
    names.iter().enumerate().map(node).collect()
}

fn set_secret(name: &str, password: &str, authority: &Certificate) -> Result<()> {
    let data = json!({"username": USERNAME, "password": password, "ca.crt": std::fs::read_to_string(&authority.file)?});
    let metadata = json!({"name": name, "namespace": SYSTEM.0});
    FLEET.apply([json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})])
}

fn record_of(node: &Value) -> Value {
    text(node, "/metadata/annotations/gleaner.dev~1power").parse().unwrap_or_default()
}

/// Waits until the node is in the phase, and is tainted unless that is `On`. Returns the node.
fn reaches(name: &str, phase: &str) -> Result<Value> {
    until(&format!("{name} is {phase}"), PAUSE, || {
        let node = cluster::get(&format!("node {name}"))?;
        let record = record_of(&node);
        let is_tainted = node["spec"]["taints"].to_string().contains("gleaner.dev/power");
        ensure!(record["phase"].as_str().unwrap_or("On") == phase && is_tainted == (phase != "On"), "{record}");
        Ok(node)
    })
}

fn reports(name: &str, error: &str) -> Result<()> {
    until(&format!("{name} reports {error:?}"), PAUSE, || {
        let record = record_of(&cluster::get(&format!("node {name}"))?);
        ensure!(text(&record, "/error").contains(error), "{record}");
        Ok(())
    })
}

/// Runs the body while each of the nodes is ready only when it has power, with a new boot ID each time.
fn with_kubelets(
    names: &[&str],
    is_powered: impl Fn(usize) -> Result<bool> + Sync,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let follow = || {
        for node in cluster::get("nodes")?["items"].as_array().into_iter().flatten() {
            let Some(number) = names.iter().position(|name| node["metadata"]["name"] == *name) else { continue };
            let is_on = is_powered(number)?;
            if is_on != has_condition(node, "Ready=True").is_ok() {
                let ready = json!({"type": "Ready", "status": if is_on { "True" } else { "False" }});
                let boot = text(node, if is_on { "/metadata/resourceVersion" } else { "/status/nodeInfo/bootID" });
                let patch = json!({"status": {"conditions": [ready], "nodeInfo": {"bootID": boot}}}).to_string();
                run("kubectl", &["patch", "node", names[number], "--subresource=status", "--patch", &patch], "")?;
            }
        }
        Ok(())
    };
    client::repeating(1, PAUSE, follow, body)
}

/// Starts a mock with a system for each node, and returns it with the nodes' entries.
fn mock_for(names: &[&str]) -> Result<(Mock, Vec<Value>, Certificate)> {
    let certificate = Certificate::stock()?;
    let mock = Mock::start(&certificate)?;
    let system =
        |(number, name): (usize, &&str)| ((*name).to_owned(), System { uuid: uuid(number), ..System::default() });
    mock.systems().extend(names.iter().enumerate().map(system));
    let pin = certificate.fingerprint()?;
    let entries = names.iter().map(|name| json!({"name": name, "redfish": mock.url(name), "certificateSha256": pin}));
    let entries = entries.collect();
    Ok((mock, entries, certificate))
}

fn list(entries: &[Value], min_nodes_on: usize) -> Result<()> {
    let power = json!({"secretName": "bmc", "idleFor": "0s", "minNodesOn": min_nodes_on, "nodes": entries});
    FLEET.apply([config(json!({"nodePower": power}))])
}

#[test]
fn a_bmc_that_is_wrong_untrusted_or_busy_gets_no_command_and_no_account_is_locked() -> Result<()> {
    let names = ["sound", "mistyped", "other-pin", "no-pin", "busy", "locked", "stranger"];
    with_nodes("bad-bmcs", &nodes(&names)[..6], |_| {
        let (mock, mut entries, certificate) = mock_for(&names)?;
        entries[1]["redfish"] = mock.url("stranger").into();
        entries[2]["certificateSha256"] = "ab".repeat(32).into();
        entries[3] = json!({"name": "no-pin", "redfish": mock.url("no-pin")});
        mock.systems().entry("busy".into()).or_default().is_busy = true;
        entries[5]["secretName"] = "outdated".into();
        set_secret("bmc", PASSWORD, &certificate)?;
        set_secret("outdated", "wrong", &certificate)?;
        list(&entries[..6], 0)?;
        let first = operator(Faults::default())?;

        reports("mistyped", &format!("is the machine {}, and this node is {}", uuid(6), uuid(1)))?;
        reports("other-pin", &certificate.fingerprint()?.replace(':', "").to_lowercase())?;
        reports("no-pin", "invalid peer certificate")?;
        reports("busy", "503 Service Unavailable: IDRAC.2.8.SYS518 Data sources are unavailable.")?;
        reports("locked", "the BMC refused the login")?;
        reaches("sound", "Off")?;
        drop(first);
        let second = operator(Faults::default())?;
        reports("locked", "so that the account is not locked")?;
        assert_eq!(mock.system("locked").refused_logins, 1);
        assert_eq!(["other-pin", "no-pin"].map(|name| mock.system(name).requests), [0; 2]);
        for name in &names[1..] {
            assert_eq!(mock.system(name).resets, [""; 0], "{name}");
        }
        names[1..6].iter().try_for_each(|name| reaches(name, "On").map(drop))?;

        set_secret("outdated", PASSWORD, &certificate)?;
        // A new operator has no pause to sit out.
        drop(second);
        let _third = operator(Faults::default())?;
        assert!(record_of(&reaches("locked", "Off")?)["error"].is_null());
        Ok(())
    })
}

#[test]
fn a_hung_bmc_delays_only_its_own_node() -> Result<()> {
    // More hang than the operator has slots, and they come first.
    let names = Vec::from_iter((0..20).map(|number| format!("hung-{number}")).chain(["sound".into()]));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    with_nodes("hung-bmcs", &nodes(&names), |_| {
        let (mock, entries, certificate) = mock_for(&names)?;
        mock.systems().iter_mut().for_each(|(name, system)| system.hangs = name != "sound");
        set_secret("bmc", PASSWORD, &certificate)?;
        list(&entries, 0)?;
        let _operator = operator(Faults::default())?;
        let record = |name: &str| anyhow::Ok(record_of(&cluster::get(&format!("node {name}"))?));
        until("the sound node is drained", PAUSE, || {
            ensure!(!record("sound")?.is_null());
            Ok(())
        })?;
        // Had the sound node waited for the first, that call would have timed out and left an error.
        assert_eq!(record("hung-0")?, Value::Null);
        until("it is shut down, while every other BMC has been called and hangs", PAUSE, || {
            ensure!(mock.system("sound").is_off && mock.systems().values().all(|system| system.requests > 0));
            Ok(())
        })
    })
}

#[test]
fn a_persons_cordon_and_hold_stay_and_a_node_that_leaves_the_list_is_powered_on() -> Result<()> {
    let names = ["cordoned", "hands-off", "first-release", "failed"];
    let mut nodes = nodes(&names);
    // The first release wrote these records, together with a cordon.
    for (number, phase) in [(2, "Off"), (3, "Failed")] {
        let record = json!({
            "version": 1, "phase": phase, "since": 1, "cycles": [1], "gpus": 1, "bootId": "first", "taints": [],
        });
        nodes[number]["metadata"]["annotations"] = json!({"gleaner.dev/power": record.to_string()});
        nodes[number]["spec"] = json!({"unschedulable": true});
    }
    with_nodes("held-nodes", &nodes, |_| {
        let (mock, entries, certificate) = mock_for(&names)?;
        names[2..].iter().for_each(|name| mock.systems().entry((*name).into()).or_default().is_off = true);
        set_secret("bmc", PASSWORD, &certificate)?;
        list(&entries, 0)?;
        let first = operator(Faults::default())?;
        let is_powered = |number: usize| Ok(!mock.system(names[number]).is_off);
        with_kubelets(&names, is_powered, || {
            names[..3].iter().try_for_each(|name| reaches(name, "Off").map(drop))?;
            assert_eq!(record_of(&reaches("failed", "Failed")?)["version"], 2);
            drop(first);
            kubectl("cordon cordoned")?;
            kubectl("annotate node hands-off gleaner.dev/power-hands-off=true")?;
            kubectl("delete gleanerconfig default")?;

            let _second = operator(Faults::default())?;
            for (name, is_cordoned) in names.into_iter().zip([true, false, false, false]) {
                assert_eq!(reaches(name, "On")?["spec"]["unschedulable"] == true, is_cordoned, "{name}");
            }
            let resets = names.map(|name| mock.system(name).resets.join(" "));
            assert_eq!(resets, ["GracefulShutdown On", "GracefulShutdown", "On", ""]);
            until("no address is left behind", PAUSE, || {
                ensure!(!SYSTEM.kubectl("get configmaps --output name")?.contains("gleaner-bmc-"));
                Ok(())
            })
        })
    })
}

#[test]
fn the_operator_may_set_only_its_own_taint() -> Result<()> {
    with_nodes("taints", &nodes(&["tainted"]), |_| {
        let taint = |taint: &str| {
            let account = "--as system:serviceaccount:gleaner-system:gleaner-operator";
            kubectl(&format!("{account} taint nodes --selector pool=extra {taint} --dry-run=server"))
        };
        for other in ["other:NoSchedule", "gleaner.dev/power:NoExecute"] {
            until("the admission policy refuses it", PAUSE, || {
                ensure!(taint(other).is_err_and(|error| error.to_string().contains("not change its labels or taints")));
                Ok(())
            })?;
        }
        taint("gleaner.dev/power:NoSchedule").map(drop)
    })
}

/// This pod holds up the drain of its node.
const GUARDED_POD: &str = "
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: guarded}
spec: {minAvailable: 1, selector: {matchLabels: {app: guarded}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: guarded}
spec:
  selector: {matchLabels: {app: guarded}}
  template:
    metadata: {labels: {app: guarded}, annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'true'}}
    spec: {nodeSelector: {kubernetes.io/hostname: hungry}, containers: [{name: c, image: none}]}
";
const GPU_POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: other, labels: {app: other}}, spec: {
    nodeSelector: {pool: extra}, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]}}";

#[test]
fn emulated_nodes_drain_go_off_and_return_for_the_plan_a_pending_pod_and_the_mode() -> Result<()> {
    let names = ["lean", "hungry"];
    with_nodes("emulated", &nodes(&names), |namespace| {
        let emulator = Emulator::start(names.len())?;
        set_secret("bmc", PASSWORD, &emulator.certificate)?;
        let entries = [0, 1].map(|number| json!({"name": names[number], "redfish": emulator.url(number)}));
        let are = |phases: [&str; 2]| {
            for (number, phase) in phases.into_iter().enumerate() {
                reaches(names[number], phase)?;
                assert_eq!(emulator.is_powered(number)?, phase != "Off", "{}", names[number]);
            }
            anyhow::Ok(())
        };
        let is_powered = |number| emulator.is_powered(number);
        with_kubelets(&names, is_powered, || {
            namespace.apply(GUARDED_POD)?;
            until("the guarded pod runs", PAUSE, || namespace.ready_pod("app=guarded"))?;
            list(&entries, 0)?;
            let first = operator(Faults::default())?;
            are(["Off", "Draining"])?;
            drop(first);
            let _second = operator(Faults::default())?;
            namespace.kubectl("delete poddisruptionbudget guarded")?;
            are(["Off", "Off"])?;
            namespace.kubectl("delete deployment guarded")?;

            let mut service = manifests::gpu_service(namespace.0, "gpu");
            service["spec"]["gpu"]["maxReplicas"] = 1.into();
            service["spec"]["gpu"]["template"]["spec"]["nodeSelector"] = json!({"pool": "extra"});
            FLEET.apply([service])?;
            let replica =
                until("the plan has had a node woken", PAUSE, || namespace.ready_pod("gleaner.dev/role=gpu"))?;
            assert_eq!(replica["spec"]["nodeName"], "lean");
            are(["On", "Off"])?;

            namespace.apply(GPU_POD)?;
            until("someone's pending pod has had a node woken", PAUSE, || namespace.ready_pod("app=other"))?;
            namespace.kubectl("delete pod other")?;
            are(["On", "Off"])?;
            SYSTEM.patch("gleanerconfig default", "{mode: Disabled}")?;
            are(["On", "On"])
        })
    })
}
