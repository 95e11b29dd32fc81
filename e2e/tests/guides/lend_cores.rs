use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{Namespace, in_namespace},
    eventually,
    guide::Guide,
    node::Container,
    stage::{self, CPU_REPLICA, TRAINER},
};
use serde_json::Value;

#[test]
fn a_running_jobs_cores_answer_an_embedding() -> Result<()> {
    in_namespace("lend-cores", follow)
}

fn follow(namespace: Namespace) -> Result<()> {
    namespace.apply(&stage::bare_trainer()?)?;
    let trainer = eventually("the job runs", || namespace.ready_pod(TRAINER))?;
    let cpus = Container::of(&trainer)?.state()?.cpus;
    // The lab's CPUs are emulated.
    let guide = Guide::open("lend-cores", namespace)?.replacing("target: 200ms", "target: 30s")?;

    assert!(guide.follow(1)?.contains("Observe"));
    guide.follow(2)?;
    guide.follow(3)?;
    let replica = eventually("the only replica is on lent cores", || {
        ensure!(namespace.pods("gleaner.dev/role=reserved")?.is_empty(), "a reserved replica is left");
        namespace.ready_pod(CPU_REPLICA)
    })?;
    assert!(Container::of(&replica)?.state()?.cpus.len() < cpus.len());

    let printed = guide.follow(4)?;
    let answer: Value = printed.lines().find(|line| line.starts_with('{')).context("no answer")?.parse()?;
    assert_eq!(client::vector(&answer["data"][0]["embedding"])?.len(), 384);
    assert!(guide.follow(5)?.contains("lab-node"));

    guide.follow(6)?;
    assert_eq!(namespace.ready_pod(TRAINER)?["metadata"]["uid"], trainer["metadata"]["uid"]);
    assert_eq!(Container::of(&trainer)?.state()?.cpus, cpus);
    Ok(())
}
