//! Faults on a real node. `make chaos` runs these one at a time, in the order of their names, on one stage.
//! The node's CPUs may be emulated, so the times are those of a very slow machine.

mod agents;
mod api_server;
mod borrowers;
mod gpus;
mod journals;
mod kubelets;
mod power_budget;
mod releases;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_e2e::{
    chaos::report,
    client::{self, Load},
    cluster::{show_evidence, text},
    eventually,
    lending::Lending,
    node::{self, Container, Pace},
    stage::{self, NAMESPACE, TRAINER},
};

const SERVICE: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata: {name: own}
spec:
  slo: [{target: 3s}]
  cpu:
    coresPerReplica: {max: 1}
    maxReplicas: 1
    memory: 64Mi
    template:
      spec:
        containers:
          - name: server
            image: localhost/gleaner-doubles:latest
            imagePullPolicy: Never
            command: [server-double]
            env: [{name: VERSION, value: one}]
            ports: [{containerPort: 8080}]
";

/// Runs a case on the stage, and checks that the same training pod still runs afterwards, whatever the fault.
fn on_stage(case: impl FnOnce(Lending) -> Result<()>) -> Result<()> {
    // The agents get small disks of their own, which a case can fill.
    node::shell(
        "for it in /run/gleaner/{cores,gpus}; do test -d $it || mount -m -t tmpfs -o size=256k none $it; done",
    )?;
    node::shell("systemctl start kubelet")?;
    let lending = stage::set_up(SERVICE)?;
    let trainer = || eventually("the trainer runs", || Ok(NAMESPACE.ready_pod(TRAINER)?["metadata"]["uid"].take()));
    let before = trainer()?;
    case(lending).inspect_err(|_| show_evidence(NAMESPACE))?;
    assert_eq!(trainer()?, before);
    Ok(())
}

/// Reports the time from `cause` until `is_recovered`.
fn recovers(fault: &str, cause: impl FnOnce() -> Result<()>, is_recovered: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    cause()?;
    eventually("it has recovered", is_recovered)?;
    report(fault, start.elapsed());
    Ok(())
}

fn shell(script: &str) -> Result<()> {
    node::shell(script).map(drop)
}

/// Runs `body` with load on the GPU service. No request may fail.
fn with_gpu_load<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    client::under_load(&NAMESPACE.service_url("ranker")?, Load::Low, body)
}

/// Runs `body` with load on both services. No request may fail.
fn with_load<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let url = NAMESPACE.service_url("own")?;
    eventually("the service on lent cores answers", || client::get(&url))?;
    with_gpu_load(|| client::repeating(1, Duration::from_secs(1), || client::get(&url).map(drop), body))
}

fn no_clock_is_locked() -> Result<()> {
    let locks = node::clock_locks()?;
    ensure!(locks.is_empty(), "{locks:?}");
    Ok(())
}

/// Succeeds if a borrower has one of these paces, and has not been given all of the node's CPUs.
fn is_held(borrower: &Container, paces: &[Pace]) -> Result<()> {
    let state = borrower.state()?;
    ensure!(paces.contains(&state.pace) && state.cpus.len() < 8, "a borrower is {state}");
    Ok(())
}

fn no_rejected_pod_is_left() -> Result<()> {
    let pods = NAMESPACE.get("pods --field-selector status.phase=Failed")?;
    ensure!(pods["items"][0].is_null(), "{} is left", text(&pods, "/items/0/metadata/name"));
    Ok(())
}
