//! The engine against a folder laid out like a cgroup tree. The lab and the benchmark use real ones.

mod faults;
mod guard;
mod rig;

use std::fs;

use gleaner_node::cores::{Obstacle, TrainerPlan};
use rig::{Rig, Version};

#[test]
fn a_busy_trainer_gets_every_core_back_and_borrowers_stop() {
    let mut rig = Rig::lending(Version::V2);
    let report = rig.run(0.5, 4.0);
    assert_eq!(rig.cpusets(), ["0-7", "0", "0", "0"]);
    assert_eq!(
        (rig.read("podonline/cpu.max"), rig.read("podoffline/cgroup.freeze")),
        ("5001 100000".into(), "1".into())
    );
    assert!(report.borrowers.iter().all(|borrower| !borrower.confined && !borrower.starved));
    assert!(rig.run(60.0, 4.0).borrowers.iter().all(|borrower| borrower.starved));

    assert!(rig.run(4.0, 0.1).borrowers.iter().all(|borrower| borrower.confined && !borrower.starved));
    assert_eq!(
        (rig.read("podonline/cpu.max"), rig.read("podoffline/cgroup.freeze")),
        ("max 100000".into(), "0".into())
    );
}

#[test]
fn another_process_can_undo_everything_but_the_memory_caps() {
    let mut rig = Rig::lending(Version::V2);
    rig.run(0.5, 4.0);
    rig.undo_as_the_watchdog();
    assert_eq!(rig.cpusets(), ["0-7", "0-7", "0-1", "0-7"]);
    assert_eq!(rig.read("podoffline/cgroup.freeze"), "0");
    assert_eq!(rig.read("podoffline/memory.max"), "1073741824");
}

#[test]
fn an_overwritten_value_is_repaired_and_becomes_the_one_to_restore() {
    let mut rig = Rig::lending(Version::V2);
    rig.write("podonline/main/cpuset.cpus", "0-3");
    rig.run(1.0, 0.1);
    assert_eq!((rig.read("podonline/main/cpuset.cpus"), rig.engine.repairs()), ("4-5".into(), 1));
    rig.engine.restore().unwrap();
    assert_eq!(rig.read("podonline/main/cpuset.cpus"), "0-3");
}

#[test]
fn undoing_leaves_a_value_that_someone_else_wrote_since() {
    let rig = Rig::lending(Version::V2);
    rig.write("podonline/main/cpuset.cpus", "0-3");
    rig.undo_as_the_watchdog();
    assert_eq!(rig.read("podonline/main/cpuset.cpus"), "0-3");
}

#[test]
fn observing_reports_the_surplus_and_writes_nothing() {
    let mut rig = Rig::new(Version::V2);
    rig.plan.enforce = false;
    assert_eq!(rig.run(3.0, 0.1).partition.surplus().to_string(), "4-7");
    assert_eq!(rig.cpusets(), ["", "", "0-1", ""]);
    assert_eq!(rig.read("podoffline/memory.max"), "max");
}

#[test]
fn a_pod_that_ends_is_forgotten() {
    let mut rig = Rig::lending(Version::V2);
    fs::remove_dir_all(rig.path("podonline")).unwrap();
    rig.plan.borrowers.remove(0);
    assert_eq!(rig.run(1.0, 0.1).obstacle, None);
    assert!(!fs::read_to_string(rig.folder.path().join("state/journal.json")).unwrap().contains("podonline"));
}

#[test]
fn on_v1_only_leaves_are_written_and_a_trainers_are_narrowed() {
    let mut rig = Rig::lending(Version::V1);
    rig.run(0.5, 4.0);
    assert_eq!(rig.cpusets(), ["2-7", "0-7", "0", "0"]);
    let stopped =
        |rig: &Rig| ["podonline/main/cpu.cfs_quota_us", "podoffline/main/freezer.state"].map(|file| rig.read(file));
    assert_eq!(stopped(&rig), ["5001", "FROZEN"]);
    assert_eq!(rig.read("podoffline/memory.limit_in_bytes"), "1073741824");

    rig.write("podoffline/main/freezer.state", "FREEZING");
    rig.undo_as_the_watchdog();
    assert_eq!(stopped(&rig), ["-1", "THAWED"]);
    assert_eq!(rig.cpusets(), ["2-7", "0-7", "0-1", "0-1"]);
}

#[test]
fn offline_work_is_marked_idle_and_gets_its_weight_back() {
    let rig = Rig::lending(Version::V2);
    assert_eq!([rig.read("podoffline/cpu.idle"), rig.read("podonline/cpu.idle")], ["1", "0"]);
    rig.write("podoffline/cpu.weight", "100");
    rig.undo_as_the_watchdog();
    assert_eq!([rig.read("podoffline/cpu.idle"), rig.read("podoffline/cpu.weight")], ["0", "1"]);
}

#[test]
fn a_rival_gets_the_cpusets_and_borrowers_stop() {
    for (file, value) in [("podonline/main/cpuset.cpus", "0-3"), ("podonline/cpuset.cpus.effective", "1")] {
        let mut rig = Rig::lending(Version::V2);
        for _ in 0..12 {
            rig.write(file, value);
            rig.run(1.0, 0.1);
        }
        let report = rig.run(1.0, 0.1);
        assert!(matches!(report.obstacle, Some(Obstacle::CpusetContention(named)) if named.ends_with(file)));
        assert_eq!([rig.read("podtrain/cpuset.cpus"), rig.read("podoffline/cgroup.freeze")], ["0-7", "1"]);
        assert!(report.partition.surplus().is_empty() && rig.read(file) == value);
    }
}

#[test]
fn nothing_is_lent_in_a_layout_that_hides_the_trainer() {
    let mut rig = Rig::lending(Version::V2);
    rig.plan.trainers[0].uid = "elsewhere".into();
    let report = rig.run(20.0, 0.1);
    assert_eq!(report.obstacle, Some(Obstacle::UnknownLayout("elsewhere".into())));
    assert!(report.partition.surplus().is_empty());
}

#[test]
fn a_new_trainer_finds_its_cores_free_before_it_has_a_cgroup() {
    let mut rig = Rig::lending(Version::V2);
    let old = rig.plan.trainers[0].clone();
    rig.plan.trainers.push(TrainerPlan { uid: "new".into(), is_warming_up: true, exclusive: vec![], ..old });
    rig.plan.trainers[0].exclusive.clear();
    let report = rig.run(0.05, 0.1);
    assert_eq!((report.partition.training.len(), report.obstacle), (8, None));
}

#[test]
fn nothing_is_lent_while_memory_is_short() {
    let mut rig = Rig::lending(Version::V2);
    rig.set_available_memory(4);
    assert_eq!(rig.run(1.0, 0.1).obstacle, Some(Obstacle::MemoryShort));
    assert_eq!([rig.read("podtrain/cpuset.cpus"), rig.read("podoffline/cgroup.freeze")], ["0-7", "1"]);
    rig.set_available_memory(20);
    assert!(rig.run(1.0, 0.1).borrowers.iter().all(|borrower| borrower.confined));
}

#[test]
fn a_burstable_borrower_is_the_first_to_be_killed() {
    let mut rig = Rig::lending(Version::V2);
    let score = rig.folder.path().join("proc/77/oom_score_adj");
    fs::create_dir(score.parent().unwrap()).unwrap();
    fs::write(&score, "900").unwrap();
    rig.write("podonline/main/cgroup.procs", "77\n78\n");
    rig.run(1.0, 0.1);
    assert_eq!(fs::read_to_string(score).unwrap(), "1000");
}

#[test]
fn a_turn_is_due_at_once_when_training_waits_and_otherwise_soon() {
    let mut rig = Rig::new(Version::V2);
    let wait = |rig: &Rig, micros: u32| rig.write("podtrain/cpu.pressure", &format!("some avg10=0 total={micros}\n"));
    wait(&rig, 0);
    rig.run(1.0, 0.1);
    let is_due = |millis| rig.engine.is_due(rig.progress.now + std::time::Duration::from_millis(millis));
    assert!(!is_due(10) && is_due(50));
    wait(&rig, 5000);
    assert!(is_due(10));
}
