use std::time::Duration;

use gleaner_node::cores::{JobPlan, Report};
use gleaner_policy::cores::guard::{Dose, Evidence, Level, Reach, Regime};

use crate::rig::{Rig, Version};

const WINDOW: Duration = Duration::from_millis(1024);

/// Returns a rig whose job the operator has given these shares of running and of soaking windows.
fn dosed(duty: f64, soak: f64, slowdown: Option<f64>) -> Rig {
    let mut rig = Rig::lending(Version::V2);
    rig.plan.jobs[0].regime =
        Regime { window: Some(WINDOW), is_measured: true, dose: Dose { duty, soak }, ..Regime::default() };
    rig.progress.is_operator_watching = true;
    rig.slowdown = slowdown;
    rig
}

fn run_until(rig: &mut Rig, reach: Reach) -> Report {
    (0..400).map(|_| rig.run(0.05)).find(|report| report.restraint.reach == reach).unwrap()
}

/// Runs for this many seconds, and returns the share of them for which the worker ran.
fn duty(rig: &mut Rig, seconds: u32) -> f64 {
    let runs = |_: &u32| {
        rig.run(0.25);
        rig.state_of("podoffline") == "running"
    };
    (0..seconds * 4).filter(runs).count() as f64 / f64::from(seconds * 4)
}

#[test]
fn a_pause_stops_offline_work_alone_and_starves_nobody() {
    for (freezable, stopped) in [(true, "frozen"), (false, "throttled")] {
        let mut rig = dosed(0.5, 0.0, None);
        rig.plan.borrowers[1].freezable = freezable;
        assert!(run_until(&mut rig, Reach::Paused).borrowers.iter().all(|borrower| borrower.confined));
        assert_eq!(rig.states(), ["running", stopped]);
        run_until(&mut rig, Reach::Apart);
        assert_eq!(rig.states(), ["running"; 2]);
    }
}

#[test]
fn a_worker_is_on_trainings_cores_and_looks_idle_only_while_it_soaks() {
    let mut rig = dosed(0.9, 0.4, None);
    for (reach, cpus, is_idle) in [(Reach::Soak, "2-3,6-7", "1"), (Reach::Apart, "6-7", "0")] {
        run_until(&mut rig, reach);
        assert_eq!(
            [&rig.cpusets()[1], &rig.read("podoffline/cpu.idle"), &rig.read("podonline/cpu.idle")],
            [cpus, is_idle, "0"]
        );
    }
}

#[test]
fn its_windows_give_the_operator_the_cost() {
    let mut rig = dosed(0.5, 0.0, Some(0.03));
    rig.run(60.0);
    let mut evidence = Evidence::default();
    let seen = [rig.engine.observations()["job"].clone()];
    let next = rig.plan.jobs[0].regime.next(rig.progress.now, 0.02, &mut evidence, &seen);
    let slowdown = next.slowdown(&evidence).unwrap();
    assert!((slowdown.mean / next.dose.duty - 0.03).abs() < 0.002 && slowdown.mean <= 0.02, "{slowdown:?} of {next:?}");
}

#[test]
fn harmful_work_is_cut_without_the_operator_and_stays_so_when_the_clock_jumps() {
    let mut rig = dosed(0.8, 0.0, Some(0.2));
    rig.run(12.0);
    assert!(duty(&mut rig, 40) < 0.15);
    rig.progress.has_clock_jumped = true;
    assert!(duty(&mut rig, 20) < 0.2);
}

#[test]
fn a_node_that_sees_no_progress_soaks_only_while_the_operator_watches() {
    let mut rig = dosed(0.9, 0.9, None);
    assert_eq!(rig.run(1.0).restraint.level, Level::Soak);
    rig.progress.is_operator_watching = false;
    let restraint = rig.run(1.0).restraint;
    assert_eq!((restraint.level, restraint.is_cautious), (Level::Apart, true));
}

#[test]
fn a_second_job_limits_the_node_while_it_is_there_and_costs_the_first_none_of_its_evidence() {
    let mut rig = dosed(0.9, 0.0, Some(0.0));
    rig.run(20.0);
    let before = rig.engine.observations()["job"].windows.clone();
    let regime = Regime { dose: Dose { duty: 0.2, soak: 0.0 }, ..rig.plan.jobs[0].regime };
    rig.plan.jobs.push(JobPlan { uid: "second".into(), budget: 0.02, regime, ..JobPlan::default() });
    assert!((0.15..0.25).contains(&duty(&mut rig, 30)));
    assert!(before.len() > 10 && rig.engine.observations()["job"].windows.starts_with(&before));
    rig.plan.jobs.pop();
    assert!(duty(&mut rig, 20) > 0.8);
}
