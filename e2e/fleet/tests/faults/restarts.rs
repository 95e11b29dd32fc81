//! One story, told undisturbed and then under each fault. Each telling must end alike, with the same pods
//! made and gone.

use std::{
    collections::BTreeMap,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gleaner_e2e::{
    chaos::report,
    client::{metric_in, repeating},
    cluster::{Namespace, kubectl, text},
};
use gleaner_fleet::{Faults, Operator, until};
use rustix::process::Signal;
use serde_json::json;

use crate::{FLEET, in_namespace, operator, workloads, world::World};

type Chapter = fn(Namespace) -> Result<()>;

const CHAPTERS: [Chapter; 4] = [
    |_| Ok(()),
    |namespace| FLEET.apply(workloads(namespace)),
    |namespace| {
        crash_a_trainer(namespace)?;
        namespace.patch("onlineinference cpu", "{model: {uri: 'hf://a/b@next'}}")?;
        namespace.patch("onlineinference gpu", "{pod: {labels: {version: next}}}")
    },
    // The load now calls for more replicas than the least.
    |namespace| namespace.patch("onlineinference cpu", "{cpu: {coresPerReplica: {max: 1}}}"),
];

static UNDISTURBED: LazyLock<(Vec<World>, BTreeMap<String, u32>)> = LazyLock::new(|| {
    let tell = |namespace: Namespace| {
        let _operator = operator(Faults::default())?;
        let worlds = CHAPTERS.iter().map(|chapter| chapter(namespace).and_then(|()| World::at_rest(namespace)));
        Ok((worlds.collect::<Result<Vec<_>>>()?, ledger(namespace)))
    };
    let (worlds, ledger) = in_namespace("undisturbed", tell).unwrap();
    let made = ["surplus", "gpu", "gleaner.dev/training-job"].map(|role| ledger[&format!("{role} made")]);
    assert_eq!((made, worlds[3].has("\"Serving\""), worlds[3].has("\"restarts\":1")), ([7, 4, 4], 2, 1), "{ledger:?}");
    (worlds, ledger)
});

fn ledger(namespace: Namespace) -> BTreeMap<String, u32> {
    FLEET.state().ledgers[namespace.0].clone()
}

fn crash_a_trainer(namespace: Namespace) -> Result<()> {
    let pod = namespace.ready_pod("gleaner.dev/training-job=run")?;
    let mut container = pod["status"]["containerStatuses"][0].clone();
    (container["state"], container["ready"]) = (json!({"terminated": {"exitCode": 1}}), false.into());
    let patch = json!({"status": {"phase": "Failed", "containerStatuses": [container]}});
    namespace
        .kubectl(&format!(
            "patch pod {} --subresource status --type merge --patch {patch}",
            text(&pod, "/metadata/name")
        ))
        .map(drop)
}

/// Runs every chapter through `tell`, which is given its number. Returns the time that the slowest took.
fn retell(namespace: Namespace, mut tell: impl FnMut(usize, Chapter) -> Result<()>) -> Result<Duration> {
    let mut slowest = Duration::ZERO;
    for (number, (chapter, world)) in CHAPTERS.iter().zip(&UNDISTURBED.0).enumerate() {
        let start = Instant::now();
        tell(number, *chapter)?;
        world.wait_for(namespace, &format!("chapter {number} ends as it did undisturbed"))?;
        slowest = slowest.max(start.elapsed());
    }
    assert_eq!((&World::at_rest(namespace)?, &ledger(namespace)), (&UNDISTURBED.0[3], &UNDISTURBED.1));
    Ok(slowest)
}

#[test]
fn an_operator_killed_after_every_write_ends_as_an_undisturbed_one() -> Result<()> {
    LazyLock::force(&UNDISTURBED);
    let deaths = AtomicUsize::new(0);
    let one_life = || {
        let operator = operator(Faults { allows_one_write: true, ..Faults::default() })?;
        let born = Instant::now();
        while !operator.has_made_its_one_write() && born.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(10));
        }
        deaths.fetch_add(operator.has_made_its_one_write().into(), Relaxed);
        Ok(())
    };
    let slowest = in_namespace("killed", |namespace| {
        repeating(1, Duration::ZERO, one_life, || retell(namespace, |_, chapter| chapter(namespace)))
    })?;
    assert!(deaths.load(Relaxed) > 40);
    report(&format!("the operator is killed after each of {} writes", deaths.into_inner()), slowest);
    Ok(())
}

#[test]
fn an_operator_with_stale_caches_ends_as_an_undisturbed_one() -> Result<()> {
    LazyLock::force(&UNDISTURBED);
    let lags = &[("/pods", 2), ("/onlineinferences", 1), ("/trainingjobs", 3), ("/configmaps", 1)];
    in_namespace("lagging", |namespace| {
        let _operator = operator(Faults { lags, ..Faults::default() })?;
        report("the operator's watches run up to 3 s late", retell(namespace, |_, chapter| chapter(namespace))?);
        Ok(())
    })
}

#[test]
fn of_two_operators_one_that_was_paused_writes_nothing_more() -> Result<()> {
    LazyLock::force(&UNDISTURBED);
    in_namespace("rivals", |namespace| {
        let mut first = operator(Faults::default())?;
        let leads = |operator: &Operator| {
            until("it leads", Duration::from_millis(100), || {
                ensure!(operator.metric("gleaner_operator_leader")? == 1.0);
                Ok(())
            })
        };
        leads(&first)?;
        let second = Operator::start(&FLEET, "rival", Faults::default())?;
        let slowest = retell(namespace, |number, chapter| {
            if number != 2 {
                return chapter(namespace);
            }
            // No leader can call back a write that is on its way, so this one is paused at rest and wakes to much work.
            World::at_rest(namespace)?;
            first.signal(Signal::STOP)?;
            chapter(namespace)?;
            assert_eq!(second.writes(), 0);
            leads(&second)?;
            let writes = first.writes();
            first.signal(Signal::CONT)?;
            until("the old leader has stopped", Duration::from_millis(100), || {
                ensure!(first.has_exited()?);
                Ok(())
            })?;
            assert_eq!(first.writes(), writes);
            Ok(())
        })?;
        report("the leader is paused, and wakes to find another", slowest);
        // The leader resigns, which spares the next test the wait.
        second.signal(Signal::TERM)?;
        std::thread::sleep(Duration::from_millis(500));
        Ok(())
    })
}

#[test]
fn the_lease_is_renewed_outside_the_queue_of_the_operators_other_requests() -> Result<()> {
    const SERIES: &str = "apiserver_flowcontrol_dispatched_requests_total\
        {flow_schema=\"gleaner-operator-lease\",priority_level=\"leader-election\"} ";
    let renewals = || metric_in(&kubectl("get --raw /metrics")?, SERIES);
    let _operator = operator(Faults::default())?;
    let before = until("the operator has written its Lease", Duration::from_millis(500), renewals)?;
    until("the API server has given two renewals the priority of an election", Duration::from_millis(500), || {
        ensure!(renewals()? >= before + 2.0);
        Ok(())
    })
}
