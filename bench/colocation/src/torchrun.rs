//! `make test-torchrun`. An emulated guest is too slow for PyTorch, so the job, the worker, the agent and the
//! operator run natively, beside the lab's control plane. This program stands for the kubelet.

use std::{
    collections::BTreeSet,
    os::unix::fs::symlink,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use gleaner_bench::Figures;
use gleaner_e2e::{
    cluster::{self, Namespace, text},
    eventually,
    process::run as run_program,
};
use gleaner_fleet::until;
use serde_json::{Value, json};

use crate::{
    Setup, agent, ddp,
    node::{TRAINER_SHARES, start_worker, two_cores},
    sibling,
    trainers::StepLog,
    tree::Tree,
};

const NAMESPACE: Namespace = Namespace("default");
const NODE: &str = "native";
/// The lab's own network namespace answers at this address.
const AGENT_IP: &str = "10.78.0.1";
const GPU_SECONDS: f64 = 0.04;
const TRIALS: u64 = 6;

pub fn run(setup: &Setup) -> Result<()> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let (folder, tree) = (folder.path(), Tree::create(folder.path(), &two_cores()?)?);
    cluster::kubectl("apply --server-side --filename crds")?;
    cluster::kubectl("wait --for condition=Established customresourcedefinitions --all")?;
    eventually("pods can be made", || NAMESPACE.get("serviceaccount default"))?;
    NAMESPACE.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}).to_string())?;

    let uid = place("trainer", json!({"job": "ddp"}), json!({"resources": {"requests": {"cpu": 2}}}))?;
    let trainer = format!("kubepods/pod{uid}");
    let mut steps = StepLog::create(&folder.join("steps"))?;
    ddp::start(setup, &tree, &trainer, folder, GPU_SECONDS)?;
    tree.set_shares(&trainer, TRAINER_SHARES)?;
    symlink("logs", folder.join(format!("default_trainer_{uid}")))?;
    eventually("the job trains", || {
        steps.catch_up()?;
        ensure!(steps.steps.len() > 20);
        Ok(())
    })?;
    let before = tree.masks(&trainer)?;
    ensure!(before.values().collect::<BTreeSet<_>>().len() == 3, "two ranks and a launcher have the masks {before:?}");

    let labels = json!({"app.kubernetes.io/name": "gleaner", "app.kubernetes.io/component": "agent-cores"});
    place("agent", labels, json!({"ports": [{"name": "metrics", "containerPort": 9090}]}))?;
    agent::command(&tree, folder, NODE, format!("{AGENT_IP}:9090").parse()?)?.arg("--progress-period=100ms").spawn()?;
    let mut operator = tree.command("operator", &sibling("gleaner-operator")?)?;
    operator.args(["--image=unused", "--metrics-listen=127.0.0.1:0"]).env("RUST_LOG", "warn").spawn()?;
    NAMESPACE.apply(
        "{apiVersion: gleaner.dev/v1alpha1, kind: TrainingJob, metadata: {name: ddp},
          spec: {selector: {matchLabels: {job: ddp}}, warmup: 1s}}",
    )?;
    NAMESPACE.wait_for("trainingjob ddp", "WithinBudget=Unknown/TooFewTrials")?;

    // The worker is tuned before its pod is made, and then moves to the pod's cgroup.
    let worker = start_worker(setup, &tree, "kubepods/besteffort/podtuning", folder)?;
    let uid = place("worker", json!({}), json!({"resources": {"limits": {"gleaner.dev/offline-slots": 1}}}))?;
    let borrower = format!("kubepods/besteffort/pod{uid}");
    tree.adopt(&borrower, worker.id())?;
    tree.set_shares("kubepods/besteffort", 2)?;
    // Once the dose holds, the status is written only when the trials have doubled, which takes minutes.
    for trials in 1..=TRIALS {
        until(&format!("the job's status counts {trials} trials"), Duration::from_secs(2), || {
            setup.sleep(Duration::from_secs(2))?;
            let guard = NAMESPACE.get("trainingjob ddp")?["status"]["guard"].take();
            ensure!(guard["trials"].as_u64() >= Some(trials), "{guard}");
            Ok(())
        })?;
    }

    let guard = NAMESPACE.get("trainingjob ddp")?["status"]["guard"].take();
    println!("{}", run_program(sibling("gleaner")?, &["explain", "trainingjob/ddp"], "")?);
    let lent = tree.cpu_seconds(&borrower)?;
    let during = tree.masks(&trainer)?;
    println!("MiniLM has had {lent:.0} s of CPU time, and the job has {} threads", during.len());
    ensure!(guard["signal"] == "Log" && guard["slowdownPercent"].is_number() && lent > 5.0, "{guard}");
    ensure!(during == before, "the masks were {before:?}, and are {during:?}");
    let mut figures = Figures::default();
    figures.set("lent_cpu_seconds", lent);
    for (key, field) in [("slowdown_pct", "slowdownPercent"), ("margin_pct", "marginPercent"), ("trials", "trials")] {
        figures.set(key, guard[field].as_f64().unwrap_or(f64::NAN));
    }
    figures.finish(&[], &setup.options.output)
}

/// Makes a pod that runs on the node, and returns its UID.
fn place(name: &str, labels: Value, mut container: Value) -> Result<String> {
    container["name"] = "main".into();
    container["image"] = "unused".into();
    let metadata = json!({"name": name, "labels": labels});
    let spec = json!({"nodeName": NODE, "containers": [container], "tolerations": [{"operator": "Exists"}]});
    NAMESPACE.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}).to_string())?;
    let state = json!({"running": {"startedAt": humantime::format_rfc3339_seconds(SystemTime::now()).to_string()}});
    let running =
        json!({"name": "main", "image": "unused", "imageID": "", "ready": true, "restartCount": 0, "state": state});
    let patch = json!({"status": {"phase": "Running", "podIP": AGENT_IP, "containerStatuses": [running]}});
    NAMESPACE.kubectl(&format!("patch pod {name} --subresource=status --type=merge --patch={patch}"))?;
    Ok(text(&NAMESPACE.get(&format!("pod {name}"))?, "/metadata/uid").into())
}
