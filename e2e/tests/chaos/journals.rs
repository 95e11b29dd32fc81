use anyhow::Result;
use gleaner_e2e::{
    client,
    cluster::{has_condition, text},
    eventually,
    stage::{self, GPU_REPLICA, NAMESPACE, of_both_agents},
};

use crate::{no_clock_is_locked, on_stage, recovers, shell};

/// The agents are stopped first, so that they cannot write them anew.
#[test]
fn with_both_damaged_the_watchdogs_still_restore_the_node() -> Result<()> {
    on_stage(|lending| {
        let agents = of_both_agents("agent")?;
        shell("systemctl stop kubelet")?;
        let damage = || {
            agents.iter().try_for_each(|agent| agent.signal("STOP"))?;
            shell(
                "cd /run/gleaner && truncate --size 40 cores/journal.json && head -c 99 /dev/urandom >gpus/journal.json",
            )?;
            agents.iter().try_for_each(|agent| agent.signal("KILL"))
        };
        recovers("the agents die, with their journals damaged", damage, || lending.is_restored())?;
        assert_eq!(lending.worker.read("../cpu.idle")?, "0");
        shell("systemctl start kubelet")
    })
}

#[test]
fn on_a_full_disk_nothing_is_changed_and_the_node_is_restored() -> Result<()> {
    on_stage(|lending| {
        let server = format!("http://{}:8000", text(&NAMESPACE.ready_pod(GPU_REPLICA)?, "/status/podIP"));
        let fill =
            "for it in /run/gleaner/{cores,gpus}; do mountpoint -q $it || exit; cat /dev/zero >>$it/filler; done; true";
        let need_changes = || {
            // Second links, so that removing a file makes no room.
            shell("for it in /run/gleaner/{cores,gpus}; do mkdir $it/kept && ln $it/*.json $it/kept; done")?;
            shell(fill)?;
            NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 4}")?;
            client::get(&format!("{server}/fault/reset")).map(drop)
        };
        let outcome = recovers("the journals' disks are full", need_changes, || {
            shell(fill)?;
            has_condition(&NAMESPACE.get("trainingjob llama")?, "Lending=False/CgroupWriteFailed")?;
            has_condition(&NAMESPACE.get("onlineinference ranker")?, "ClocksGoverned=False/JournalFailed")?;
            no_clock_is_locked().and_then(|()| lending.is_undone())
        });
        shell("rm -r /run/gleaner/{cores,gpus}/{filler,kept}")?;
        NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 1}")?;
        outcome?;
        stage::in_force()?;
        eventually("the same borrowers have their cores again", || lending.is_in_force())
    })
}
