//! Demand by thread, by container and outside all pods.

use std::time::Duration;

use gleaner_node::cores::PERIOD;

use crate::rig::{Rig, Thread, Version};

/// Returns a shared-pool trainer with a rank on each socket. Each has a main thread and a loader that sleeps.
fn two_ranks() -> Rig {
    let mut rig = Rig::new(Version::V2);
    rig.plan.trainers[0].exclusive = Default::default();
    rig.write("podtrain/main/cpuset.cpus.effective", "0-7");
    let rank = |mask| [0.3, 0.0].map(|running| Thread { mask, running, waiting: 0.0 });
    rig.threads = [rank("0-3"), rank("4-7")].concat();
    assert_eq!(rig.run(3.0).partition.training.to_string(), "0-1,4-5");
    rig
}

/// Samples threads as the agent does, and returns how many samples it took until cores were given back.
fn looks_until_reclaimed(rig: &mut Rig) -> Option<u32> {
    (1..=5).find(|_| {
        rig.advance(PERIOD);
        rig.engine.watch(rig.progress.now) && rig.turn_after(Duration::ZERO).reclaims.iter().any(|it| it.uid == "train")
    })
}

#[test]
fn one_rank_that_waits_for_a_cpu_gets_a_core_inside_its_own_mask() {
    let mut rig = two_ranks();
    assert_eq!(looks_until_reclaimed(&mut rig), None);
    rig.threads[2].waiting = 0.7;
    assert_eq!(looks_until_reclaimed(&mut rig), Some(2));
    assert_eq!(rig.run(0.05).partition.training.to_string(), "0-1,4-7");
    rig.run(30.0);
    let ranks = rig.engine.ranks(&rig.plan.jobs[0]);
    let tenths =
        ranks.iter().map(|it| (it.mask.to_string(), (it.used_cpus * 10.0).round(), (it.waiting_cpus * 10.0).round()));
    assert_eq!(tenths.collect::<Vec<_>>(), [("0-3".into(), 3.0, 0.0), ("4-7".into(), 3.0, 7.0)]);
}

#[test]
fn a_thread_that_wakes_or_is_born_counts_at_once_and_for_its_own_rank() {
    for (is_new, mask, training) in [(false, "0-3", "0-5"), (true, "4-7", "0-1,4-7")] {
        let mut rig = two_ranks();
        rig.run(0.5);
        let busy = Thread { mask, running: 1.0, waiting: 0.0 };
        if is_new {
            rig.threads.push(busy);
        } else {
            rig.threads[1] = busy;
        }
        assert_eq!(looks_until_reclaimed(&mut rig), Some(2));
        assert_eq!(rig.run(0.05).partition.training.to_string(), training);
    }
}

#[test]
fn a_rank_that_binds_itself_later_takes_its_cores_with_it() {
    let mut rig = two_ranks();
    rig.threads[2].mask = "6-7";
    assert!(rig.run(1.5).partition.training.contains(6));
}

#[test]
fn waiting_for_its_own_quota_wins_a_rank_no_cores() {
    let mut rig = two_ranks();
    rig.write("podtrain/main/cpu.max", "60000 100000");
    rig.run(1.0);
    rig.threads[2].waiting = 0.7;
    assert_eq!(rig.run(1.0).partition.training.to_string(), "0-1,4-5");
}

#[test]
fn where_threads_cannot_be_seen_the_containers_use_still_counts() {
    let mut rig = Rig::new(Version::V2);
    rig.threads.clear();
    let mut surplus_at = |cpus| {
        let step = Duration::from_millis(50);
        let turn = |_| {
            rig.use_cpus("podtrain/main", step, cpus);
            rig.turn_after(step)
        };
        (0..60).map(turn).last().unwrap().partition.surplus().len()
    };
    assert_eq!([0.1, 1.2].map(&mut surplus_at), [4, 2]);
}

#[test]
fn the_hosts_daemons_and_its_interrupts_keep_their_cores() {
    let training_beside = |of_cpu_7: fn(u32) -> String| {
        let mut rig = two_ranks();
        let second = |second| {
            rig.write_proc(
                "stat",
                &format!(
                    "cpu  1 2 3 4 5 6 7\ncpu0 {} 0 0 0 0 0 0 0\ncpu7 {}\nintr 1\n",
                    160 * second,
                    of_cpu_7(second)
                ),
            );
            rig.run(1.0)
        };
        (0..40).map(second).last().unwrap().partition.training
    };
    assert_eq!(training_beside(|second| format!("0 0 0 {} 0 0 0 0", 100 * second)).len(), 4);
    assert_eq!(training_beside(|second| format!("0 0 {} 0 0 0 0 0", 400 * second)).len(), 6);
    assert_eq!(training_beside(|second| format!("0 0 0 0 0 10 {} 0", 80 * second)).to_string(), "0-1,4-7");
}
