//! A fault stops borrowers, and never frees them.

use std::{fs, path::Path};

use gleaner_node::cores::{Obstacle, Plan};
use serde_json::{Value, json};

use crate::rig::{self, Rig, Version};

const LENT: [&str; 2] = ["4-5", "6-7"];

#[test]
fn a_failed_write_stops_that_borrower_alone() {
    for file in ["podoffline/memory.max", "podoffline/main/cpuset.cpus", "podoffline/pids.max"] {
        let mut rig = Rig::lending(Version::V2);
        // Neither reading nor writing works on a link to itself.
        fs::remove_file(rig.path(file)).unwrap();
        std::os::unix::fs::symlink(rig.path(file), rig.path(file)).unwrap();
        for _ in 0..120 {
            let report = rig.run(0.5);
            assert_eq!((rig.states(), rig.read("podonline/cpuset.cpus").as_str()), (["running", "frozen"], LENT[0]));
            assert!(report.obstacle.is_none() && report.borrowers[0].confined);
            assert!(report.borrowers[1].blocked_reason.as_ref().unwrap().contains(file));
        }
        assert!(rig.run(1.0).borrowers[1].starved);

        fs::remove_file(rig.path(file)).unwrap();
        rig.write(file, "max");
        rig.run(11.0);
        assert_eq!((rig.states(), rig.cpusets()), (["running"; 2], LENT.map(String::from)));
    }
}

#[test]
fn a_borrower_that_leaves_the_plan_gains_no_core() {
    let endings: [fn(&mut Plan); 3] =
        [|plan| *plan = Plan::default(), |plan| plan.borrowers.clear(), |plan| plan.enforce = false];
    for (end, version) in endings.into_iter().flat_map(|end| [(end, Version::V1), (end, Version::V2)]) {
        let mut rig = Rig::lending(version);
        end(&mut rig.plan);
        rig.run(1.0);
        assert_eq!(rig.states(), ["running", "throttled"]);
        rig.run(30.0);
        assert_eq!((rig.states(), rig.cpusets()), (["throttled"; 2], LENT.map(String::from)));
    }
}

#[test]
fn a_dead_agents_borrowers_are_throttled_where_they_are_until_the_next_agent_places_them() {
    for version in [Version::V1, Version::V2] {
        let mut rig = Rig::lending(version);
        let (quota, own) =
            if version == Version::V1 { ("main/cpu.cfs_quota_us", "200000") } else { ("cpu.max", "200000 100000") };
        rig.write(&format!("podonline/{quota}"), own);
        assert_eq!([rig.act_as_the_watchdog(), rig.act_as_the_watchdog()], [true, false]);
        assert_eq!((rig.states(), rig.cpusets()), (["throttled"; 2], LENT.map(String::from)));

        rig.restart();
        rig.run(3.0);
        assert_eq!((rig.states(), rig.read(&format!("podonline/{quota}")).as_str()), (["running"; 2], own));
        assert!(rig.act_as_the_watchdog());
    }
}

#[test]
fn an_agent_that_is_told_to_stop_leaves_only_replicas_with_cores_running_and_nothing_frozen() {
    for (load, expected) in [(0.1, ["running", "throttled"]), (4.0, ["throttled"; 2])] {
        let mut rig = Rig::lending(Version::V2);
        rig.set_load(load);
        rig.run(0.5);
        let before = rig.cpusets();
        rig.engine.leave().unwrap();
        assert!(!rig.act_as_the_watchdog());
        assert_eq!((rig.states(), rig.cpusets()), (expected, before));
    }
}

#[test]
fn with_a_damaged_journal_borrowers_are_still_stopped() {
    let damages: [fn(Vec<u8>) -> Vec<u8>; 5] = [
        |_| Vec::new(),
        |bytes| bytes[..bytes.len() / 2].into(),
        |bytes| bytes.iter().map(|byte| !byte).collect(),
        |_| br#"{"version": 1, "data": {"file": 7}}"#.into(),
        |_| br#"{"version": 3, "data": []}"#.into(),
    ];
    for damage in damages {
        let mut rig = Rig::lending(Version::V2);
        let borrowers = ["online", "offline"].map(|uid| json!({"pod": {"uid": uid}}));
        gleaner_node::stored::write(&rig.state("plan.json"), &json!({"spec": {"cores": {"borrowers": borrowers}}}))
            .unwrap();
        fs::write(rig.state("journal.json"), damage(fs::read(rig.state("journal.json")).unwrap())).unwrap();
        assert!(rig.act_as_the_watchdog());
        assert_eq!((rig.states(), rig.cpusets()), (["throttled"; 2], LENT.map(String::from)));
        assert_eq!(rig.state_of("podtrain"), "running");
        rig.restart();
        rig.run(3.0);
        assert_eq!(rig.states(), ["running"; 2]);
    }
}

#[test]
fn while_the_journal_cannot_be_written_every_borrower_is_throttled() {
    let mut rig = Rig::new(Version::V2);
    fs::create_dir(rig.state("journal.draft")).unwrap();
    for _ in 0..30 {
        let report = rig.run(0.5);
        assert!(matches!(report.obstacle, Some(Obstacle::CgroupWriteFailed(why)) if why.contains("journal.json")));
        assert!(rig.states() == ["throttled"; 2] && report.borrowers.iter().all(|borrower| !borrower.confined));
    }
    fs::remove_dir(rig.state("journal.draft")).unwrap();
    rig.run(11.0);
    assert_eq!((rig.states(), rig.cpusets()), (["running"; 2], LENT.map(String::from)));
}

/// The files are those that the first release wrote, with two trainers' cpusets narrowed and two borrowers confined.
#[test]
fn an_upgrade_undoes_the_fences_of_the_first_release() {
    let mut rig = Rig::new(Version::V2);
    for name in ["journal.json", "plan.json"] {
        fs::copy(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../e2e/released/version-1/node/cores").join(name),
            rig.state(name),
        )
        .unwrap();
    }
    let journal: Value = fs::read_to_string(rig.state("journal.json")).unwrap().parse().unwrap();
    let root = rig.folder.path().join("cgroup");
    let edits =
        || journal["data"].as_object().unwrap().iter().map(|(file, edit)| (file, edit["ours"][0].as_str().unwrap()));
    edits().for_each(|(file, ours)| rig::write(root.join(file), ours));

    rig.restart();
    for (file, ours) in edits() {
        let expected = if file.contains("besteffort") { ours } else { "0-7" };
        assert_eq!(fs::read_to_string(root.join(file)).unwrap(), expected, "{file}");
    }
    assert_eq!(edits().filter(|(_, ours)| *ours == "0-3,6-7").count(), 2);
    let migrated: Value = fs::read_to_string(rig.state("journal.json")).unwrap().parse().unwrap();
    let borrowers: Vec<_> = migrated["data"].as_object().unwrap().keys().map(|uid| &uid[..8]).collect();
    assert_eq!((migrated["version"].as_u64(), &borrowers[..]), (Some(2), &["15d3aa60", "3e058cff"][..]));
}
