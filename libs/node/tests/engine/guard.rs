use std::time::Duration;

use gleaner_node::cores::JobPlan;
use gleaner_policy::guard::{Level, Phase, Regime};

use crate::rig::{Rig, Version};

/// Soaking is on trial, with a pause of 2 s in every 10.
fn trying_to_soak(slowdown: Option<f64>) -> Rig {
    let mut rig = Rig::lending(Version::V2);
    let regime = Regime { phase: Phase::Trying, window: Some(Duration::from_secs(2)), ..Regime::default() };
    rig.plan.jobs = vec![JobPlan { uid: "job".into(), budget: 0.02, regime }];
    rig.slowdown = slowdown;
    rig
}

#[test]
fn a_pause_stops_offline_work_alone_and_starves_nobody() {
    for (freezable, file, value) in [(true, "cgroup.freeze", "1"), (false, "cpu.max", "5001 100000")] {
        let mut rig = trying_to_soak(Some(0.0));
        rig.plan.borrowers[1].freezable = freezable;
        let paused = (0..100).map(|_| rig.run(0.1, 0.1)).find(|report| report.is_offline_paused).unwrap();
        assert_eq!(rig.read(&format!("podoffline/{file}")), value);
        assert_eq!([rig.read("podonline/cgroup.freeze"), rig.read("podonline/cpu.max")], ["0", "max 100000"]);
        assert!(paused.borrowers.iter().all(|borrower| borrower.confined));
        rig.run(2.0, 0.1);
        assert_ne!(rig.read(&format!("podoffline/{file}")), value);
    }
}

#[test]
fn harmless_work_soaks_and_its_cost_is_measured() {
    let mut rig = trying_to_soak(Some(0.01));
    rig.run(68.0, 0.1);
    assert_eq!(rig.cpusets(), ["0-3,6-7", "4-5", "4-5", "0-3,6-7"]);
    let (seen, regime) = ([rig.engine.observations()["job"].clone()], rig.plan.jobs[0].regime);
    assert!((regime.estimate(&seen).unwrap().slowdown - 0.01).abs() < 0.001);
    let next = regime.next(rig.progress.now, 0.02, &seen);
    assert_eq!((next.level, next.phase), (Level::Soak, Phase::Holding));
}

#[test]
fn harmful_work_is_stopped_without_the_operator() {
    let mut rig = trying_to_soak(Some(0.1));
    assert_eq!(rig.run(40.0, 0.1).level, Level::NoOffline);
    assert_eq!(rig.read("podoffline/cgroup.freeze"), "1");
    rig.progress.has_clock_jumped = true;
    assert_eq!(rig.run(5.0, 0.1).level, Level::NoOffline);
}

#[test]
fn a_node_that_sees_no_progress_soaks_only_while_the_operator_watches() {
    let mut rig = trying_to_soak(None);
    assert_eq!(rig.run(1.0, 0.1).level, Level::Apart);
    rig.progress.is_operator_watching = true;
    assert_eq!(rig.run(1.0, 0.1).level, Level::Soak);
}

#[test]
fn after_the_wall_clock_jumps_nothing_soaks_or_is_paused_on_old_evidence() {
    let mut rig = trying_to_soak(Some(0.0));
    assert_eq!(rig.run(30.0, 0.1).level, Level::Soak);
    rig.progress.has_clock_jumped = true;
    assert!((0..30).map(|_| rig.run(0.5, 0.1)).all(|report| report.level == Level::Apart && !report.is_offline_paused));
    assert_eq!(rig.engine.observations()["job"].trials, []);

    rig.progress.has_clock_jumped = false;
    rig.plan.jobs[0].regime.since = rig.progress.now + Duration::from_secs(3600);
    assert_eq!(rig.run(5.0, 0.1).level, Level::Apart);
    let next = rig.plan.jobs[0].regime.next(rig.progress.now, 0.02, &[rig.engine.observations()["job"].clone()]);
    assert_eq!((next.level_in_force(), next.since), (Level::Apart, rig.progress.now));
}
