//! The engine against folders laid out like a cgroup tree and procfs. The lab and the benchmark use real ones.

mod faults;
mod guard;
mod memory;
mod ranks;
mod rig;

use std::{fs, path::Path, time::SystemTime};

use gleaner_node::cores::{Obstacle, TrainerPlan};
use rig::{Rig, Version};

#[test]
fn a_busy_trainer_gets_every_core_back_and_borrowers_stop() {
    for version in [Version::V1, Version::V2] {
        let mut rig = Rig::lending(version);
        rig.set_load(4.0);
        let report = rig.run(0.1);
        assert_eq!((rig.cpusets(), rig.states()), (["0".into(), "0".into()], ["throttled", "frozen"]));
        assert!(report.borrowers.iter().all(|borrower| !borrower.confined && !borrower.starved));
        assert!(rig.run(60.0).borrowers.iter().all(|borrower| borrower.starved));

        rig.set_load(0.1);
        assert!(rig.run(4.0).borrowers.iter().all(|borrower| borrower.confined && !borrower.starved));
        assert_eq!(rig.states(), ["running"; 2]);
    }
}

#[test]
fn nothing_of_a_trainers_is_ever_written() {
    for version in [Version::V1, Version::V2] {
        let mut rig = Rig::new(version);
        let knobs = [
            "cpuset.cpus",
            "cpu.max",
            "cpu.cfs_quota_us",
            "cpu.idle",
            "cpu.weight",
            "cgroup.freeze",
            "freezer.state",
            "memory.max",
        ];
        let files = knobs.iter().flat_map(|knob| ["", "/main"].map(|leaf| rig.path(&format!("podtrain{leaf}/{knob}"))));
        let files: Vec<_> = files.filter(|file| file.exists()).collect();
        files.iter().for_each(|file| fs::File::open(file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap());
        for load in [0.1, 4.0, 0.1] {
            rig.set_load(load);
            rig.run(4.0);
        }
        assert_eq!(rig.states(), ["running"; 2]);
        assert!(rig.act_as_the_watchdog());
        let is_untouched = |file: &Path| file.metadata().unwrap().modified().unwrap() == SystemTime::UNIX_EPOCH;
        assert!(files.len() >= 6 && files.iter().all(|file| is_untouched(file)));
    }
}

#[test]
fn an_overwritten_cpuset_is_repaired() {
    let mut rig = Rig::lending(Version::V2);
    rig.write("podonline/main/cpuset.cpus", "0-3");
    rig.run(1.0);
    assert_eq!((rig.read("podonline/main/cpuset.cpus"), rig.engine.repairs()), ("4-5".into(), 1));
}

#[test]
fn observing_reports_the_surplus_and_writes_nothing() {
    let mut rig = Rig::new(Version::V2);
    rig.plan.enforce = false;
    assert_eq!(rig.run(3.0).partition.surplus().to_string(), "4-7");
    assert_eq!([rig.read("podonline/cpuset.cpus"), rig.read("podoffline/memory.max")], ["", "max"]);
    assert!(!rig.state("journal.json").exists());
}

#[test]
fn the_journal_goes_with_the_last_borrower() {
    let mut rig = Rig::lending(Version::V2);
    for (pod, remains) in [("podonline", true), ("podoffline", false)] {
        fs::remove_dir_all(rig.path(pod)).unwrap();
        rig.plan.borrowers.remove(0);
        assert_eq!(rig.run(1.0).obstacle, None);
        assert_eq!(
            fs::read_to_string(rig.state("journal.json")).ok().map(|text| text.contains(pod)),
            remains.then_some(false)
        );
    }
}

#[test]
fn every_borrower_gives_way_to_a_best_effort_trainer_and_gets_its_own_weight_back() {
    let mut rig = Rig::lending(Version::V2);
    let flags = |rig: &Rig| ["podonline/cpu.idle", "podoffline/cpu.idle"].map(|file| rig.read(file));
    assert_eq!(flags(&rig), ["0", "0"]);
    rig.add_pod("podweak", "0-1");
    rig.plan.trainers.push(TrainerPlan { uid: "weak".into(), ..TrainerPlan::default() });
    rig.run(0.1);
    assert_eq!(flags(&rig), ["1", "1"]);

    // The kernel does this when the flag is cleared.
    rig.write("podonline/cpu.weight", "100");
    rig.plan.trainers.pop();
    rig.run(0.1);
    assert_eq!((flags(&rig), rig.read("podonline/cpu.weight")), (["0".into(), "0".into()], "2".into()));
}

#[test]
fn a_rival_gets_the_cpusets_and_borrowers_stop() {
    for (file, value) in [("podonline/main/cpuset.cpus", "0-3"), ("podonline/cpuset.cpus.effective", "1")] {
        let mut rig = Rig::lending(Version::V2);
        for _ in 0..12 {
            rig.write(file, value);
            rig.run(1.0);
        }
        let report = rig.run(1.0);
        assert!(matches!(report.obstacle, Some(Obstacle::CpusetContention(named)) if named.ends_with(file)));
        assert_eq!(rig.states(), ["throttled", "frozen"]);
        assert!(report.partition.surplus().is_empty() && rig.read(file) == value);
    }
}

#[test]
fn nothing_is_lent_in_a_layout_that_hides_the_trainer() {
    let mut rig = Rig::lending(Version::V2);
    rig.plan.trainers[0].uid = "elsewhere".into();
    let report = rig.run(20.0);
    assert_eq!(report.obstacle, Some(Obstacle::UnknownLayout("elsewhere".into())));
    assert!(report.partition.surplus().is_empty());
}

#[test]
fn a_new_trainer_finds_its_cores_free_before_it_has_a_cgroup() {
    let mut rig = Rig::lending(Version::V2);
    rig.plan.trainers[0].exclusive = Default::default();
    rig.plan.trainers.push(TrainerPlan { uid: "new".into(), is_warming_up: true, ..rig.plan.trainers[0].clone() });
    let report = rig.run(0.05);
    assert_eq!((report.partition.training.len(), report.obstacle), (8, None));
}
