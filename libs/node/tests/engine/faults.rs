use std::fs;

use crate::rig::{Rig, Version};

fn damage_the_journal(rig: &Rig, damage: impl Fn(Vec<u8>) -> Vec<u8>) {
    let path = rig.folder.path().join("state/journal.json");
    fs::write(&path, damage(fs::read(&path).unwrap())).unwrap();
}

#[test]
fn with_a_damaged_journal_everything_that_could_be_ours_is_undone() {
    let damages: [fn(Vec<u8>) -> Vec<u8>; 5] = [
        |_| Vec::new(),
        |bytes| bytes[..bytes.len() / 2].into(),
        |bytes| bytes.iter().map(|byte| !byte).collect(),
        |_| br#"{"version": 1, "data": {"file": 7}}"#.into(),
        |_| br#"{"version": 2, "data": []}"#.into(),
    ];
    for (damage, trainer_cpus) in damages.into_iter().flat_map(|damage| [(damage, 0.1), (damage, 4.0)]) {
        let mut rig = Rig::lending(Version::V2);
        rig.run(0.5, trainer_cpus);
        damage_the_journal(&rig, damage);
        rig.undo_as_the_watchdog();
        assert_eq!(rig.cpusets(), ["0-7"; 4]);
        let others =
            ["podoffline/cgroup.freeze", "podoffline/cpu.idle", "podonline/cpu.max", "podtrain/main/cpuset.cpus"];
        assert_eq!(others.map(|file| rig.read(file)), ["0", "0", "max 100000", "2-7"]);
        assert!(!gleaner_node::has_changes(&rig.folder.path().join("state")));
    }
}

#[test]
fn with_a_damaged_journal_the_kubelets_own_values_stay() {
    let mut rig = Rig::lending(Version::V2);
    rig.engine.restore().unwrap();
    rig.write("podonline/cpu.max", "5000 100000");
    fs::write(rig.folder.path().join("state/journal.json"), "{").unwrap();
    rig.undo_as_the_watchdog();
    assert_eq!([rig.read("podonline/cpu.max"), rig.read("podonline/main/cpuset.cpus")], ["5000 100000", "0-1"]);
}

#[test]
fn on_v1_a_damaged_journal_still_gives_training_its_own_cpus_back() {
    let mut rig = Rig::new(Version::V1);
    rig.write("podtrain/sandbox/cpuset.cpus", "0-7");
    rig.run(3.0, 0.1);
    assert_eq!(rig.read("podtrain/main/cpuset.cpus"), "2-3,6-7");
    damage_the_journal(&rig, |_| Vec::new());
    rig.undo_as_the_watchdog();
    assert_eq!(rig.cpusets(), ["2-7", "0-7", "0-7", "0-7"]);
}

#[test]
fn when_the_journal_cannot_be_written_training_is_unfenced_and_nothing_else_changes() {
    let mut rig = Rig::lending(Version::V2);
    fs::create_dir(rig.folder.path().join("state/journal.draft")).unwrap();
    let report = rig.run(0.5, 4.0);
    assert!(report.obstacle.unwrap().to_string().contains("journal.json"));
    assert_eq!(rig.cpusets(), ["0-7", "0-7", "0-1", "0-7"]);
    assert!(!gleaner_node::has_changes(&rig.folder.path().join("state")));
}

#[test]
fn a_borrowers_threads_are_capped_for_good_unless_the_kubelet_is_stricter() {
    let mut rig = Rig::new(Version::V2);
    rig.write("podonline/pids.max", "100");
    rig.run(3.0, 0.1);
    rig.undo_as_the_watchdog();
    assert_eq!(
        ["podtrain", "podonline", "podoffline"].map(|pod| rig.read(&format!("{pod}/pids.max"))),
        ["max", "100", "500"]
    );
}
