use anyhow::Result;
use gleaner_e2e::{
    client,
    cluster::{has_condition, text},
    node::Pace,
    stage::{self, GPU_REPLICA, NAMESPACE, WORKER, of_both_agents},
};

use crate::{is_held, no_clock_is_locked, on_stage, recovers, shell};

/// The agents are suspended first, so that they cannot write the journals anew.
#[test]
fn with_both_damaged_the_watchdogs_still_throttle_borrowers_and_reset_clocks() -> Result<()> {
    on_stage(|lending| {
        let agents = of_both_agents("agent")?;
        shell("systemctl stop kubelet")?;
        let grants = lending.suspend_agents(&agents)?;
        let damage = || {
            shell(
                "cd /run/gleaner && truncate --size 40 cores/journal.json && head -c 99 /dev/urandom >gpus/journal.json",
            )?;
            agents.iter().try_for_each(|agent| agent.signal("KILL"))
        };
        recovers("the agents die, with their journals damaged", damage, || {
            no_clock_is_locked().and_then(|()| lending.is_throttled_on(grants))
        })?;
        shell("systemctl start kubelet")
    })
}

#[test]
fn on_a_full_disk_borrowers_are_throttled_and_clocks_reset_until_there_is_room() -> Result<()> {
    on_stage(|lending| {
        let server = format!("http://{}:8000", text(&NAMESPACE.ready_pod(GPU_REPLICA)?, "/status/podIP"));
        let fill =
            "for it in /run/gleaner/{cores,gpus}; do mountpoint -q $it || exit; cat /dev/zero >>$it/filler; done; true";
        let need_changes = || {
            // Each file gets a second link, so that removing it makes no room.
            shell("for it in /run/gleaner/{cores,gpus}; do mkdir $it/kept && ln $it/*.json $it/kept; done")?;
            shell(fill)?;
            // The cores journal is written when a borrower leaves, and when its replacement arrives.
            NAMESPACE.kubectl(&format!("delete pod --wait=false --selector {WORKER}"))?;
            client::get(&format!("{server}/fault/reset")).map(drop)
        };
        let outcome = recovers("the journals' disks are full", need_changes, || {
            shell(fill)?;
            has_condition(&NAMESPACE.get("trainingjob llama")?, "Lending=False/CgroupWriteFailed")?;
            has_condition(&NAMESPACE.get("onlineinference ranker")?, "ClocksGoverned=False/JournalFailed")?;
            no_clock_is_locked()?;
            is_held(&lending.replica, &[Pace::Throttled])?;
            lending.trainer.is_untouched()
        });
        shell("rm -r /run/gleaner/{cores,gpus}/{filler,kept}")?;
        outcome?;
        let now = stage::in_force()?;
        assert_eq!(now.replica.unit(), lending.replica.unit(), "the replica was replaced");
        Ok(())
    })
}
