use std::fs;

use gleaner_node::cores::{Obstacle, Report};

use crate::rig::{GIBIBYTE, Rig, Version};

fn confined(report: &Report) -> Vec<bool> {
    report.borrowers.iter().map(|borrower| borrower.confined).collect()
}

#[test]
fn a_borrower_whose_cap_does_not_fit_never_starts_and_is_told_why() {
    let mut rig = Rig::new(Version::V2);
    rig.plan.borrowers.iter_mut().for_each(|borrower| borrower.memory_bytes = 20 * GIBIBYTE);
    let report = rig.run(3.0);
    assert_eq!((confined(&report), report.free_memory), (vec![true, false], 18 * GIBIBYTE));
    assert!(
        report.borrowers[1].blocked_reason.as_ref().unwrap().contains("memory")
            && rig.state_of("podoffline") == "frozen"
    );
}

#[test]
fn a_trainers_page_cache_and_its_request_push_borrowers_out() {
    for version in [Version::V1, Version::V2] {
        let mut rig = Rig::lending(version);
        let (usage, prefix) = if version == Version::V1 { ("usage_in_bytes", "total_") } else { ("current", "") };
        rig.write(&format!("podtrain/memory.{usage}"), &(45 * GIBIBYTE).to_string());
        let stat = format!("anon 1\n{prefix}inactive_file {}\n{prefix}active_file {}\n", 30 * GIBIBYTE, 9 * GIBIBYTE);
        rig.write("podtrain/memory.stat", &stat);
        let report = rig.run(2.5);
        assert!(confined(&report) == [true, false] && report.borrowers[1].starved);

        rig.plan.trainers[0].memory_bytes = 46 * GIBIBYTE;
        assert!(rig.run(0.05).borrowers.iter().all(|borrower| borrower.starved));
    }
}

#[test]
fn as_memory_runs_out_borrowers_are_stopped_and_evicted_and_then_killed() {
    let mut rig = Rig::lending(Version::V2);
    let killed = |rig: &Rig| ["podtrain", "podonline", "podoffline"].map(|pod| rig.read(&format!("{pod}/cgroup.kill")));
    rig.set_available_memory(4);
    let report = rig.run(0.05);
    assert!(report.obstacle == Some(Obstacle::MemoryShort) && report.borrowers.iter().all(|it| it.starved));
    assert_eq!((rig.states(), killed(&rig)), (["throttled", "frozen"], [""; 3].map(String::from)));
    rig.set_available_memory(2);
    rig.run(0.05);
    assert_eq!(killed(&rig), ["", "1", "1"]);
    rig.set_available_memory(20);
    assert_eq!(confined(&rig.run(2.5)), [true; 2]);
}

#[test]
fn a_borrower_that_has_left_the_plan_is_killed_too() {
    let mut rig = Rig::lending(Version::V2);
    rig.plan.borrowers.remove(0);
    rig.run(0.05);
    rig.set_available_memory(2);
    rig.run(0.05);
    assert_eq!(["podtrain", "podonline"].map(|pod| rig.read(&format!("{pod}/cgroup.kill"))), ["", "1"]);
}

#[test]
fn a_burstable_borrower_is_the_first_to_be_killed() {
    let mut rig = Rig::lending(Version::V2);
    rig.write_proc("77/oom_score_adj", "900");
    rig.write("podonline/main/cgroup.procs", "77\n78\n");
    rig.run(1.0);
    assert_eq!(fs::read_to_string(rig.folder.path().join("proc/77/oom_score_adj")).unwrap(), "1000");
}

#[test]
fn a_borrower_is_capped_for_good_unless_the_kubelet_is_stricter() {
    let mut rig = Rig::new(Version::V2);
    rig.write("podonline/pids.max", "100");
    rig.run(3.0);
    rig.act_as_the_watchdog();
    assert_eq!(
        ["podtrain", "podonline", "podoffline"].map(|pod| rig.read(&format!("{pod}/pids.max"))),
        ["max", "100", "500"]
    );
    assert_eq!(rig.read("podoffline/memory.max"), "1073741824");
}
