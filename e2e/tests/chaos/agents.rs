use std::{
    fs,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gleaner_e2e::{
    chaos::report,
    cluster::SYSTEM,
    driver, eventually,
    process::{programs, run},
    stage::{self, NAMESPACE, of_both_agents},
};
use serde_json::json;

use crate::{on_stage, recovers, shell, training_is_let_go, with_gpu_load};

fn signal_both(container: &str, signal: &str) -> Result<()> {
    of_both_agents(container)?.iter().try_for_each(|container| container.signal(signal))
}

/// The kubelet is stopped, so that no new agent can be what restores the node.
#[test]
fn a_hung_agent_leaves_nothing_frozen() -> Result<()> {
    on_stage(|lending| {
        let agents = of_both_agents("agent")?;
        shell("systemctl stop kubelet")?;
        stage::make_training_busy(&lending)?;
        let stop = || agents.iter().try_for_each(|agent| agent.signal("STOP"));
        lending.trainer.container.set_busy(false)?;
        recovers("both agents get SIGSTOP, with a watchdog timeout of 20 s", stop, || lending.is_restored())?;
        shell("systemctl start kubelet")
    })
}

#[test]
fn a_crash_loop_and_a_forced_deletion_leave_training_its_cores() -> Result<()> {
    on_stage(|lending| {
        with_gpu_load(|| {
            recovers("both agents are killed", || signal_both("agent", "KILL"), training_is_let_go(&lending))?;
            let lending = stage::in_force()?;
            // The kubelet now waits before it starts them again.
            recovers("both agents crash-loop", || signal_both("agent", "KILL"), || lending.is_restored())?;

            let (lending, watchdogs) = (stage::in_force()?, of_both_agents("watchdog")?);
            let resets = driver::calls("reset")?;
            let wipe_out = || {
                watchdogs.iter().try_for_each(|watchdog| watchdog.signal("STOP"))?;
                signal_both("agent", "KILL")?;
                // Or else the next agent would fence the trainer again at once.
                NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 4}")?;
                SYSTEM.kubectl("delete pods --force --selector app.kubernetes.io/component!=operator").map(drop)
            };
            recovers("the agents' pods are force-deleted, with no watchdog", wipe_out, || {
                ensure!(driver::calls("reset")? > resets, "the clock has not been reset");
                ensure!(lending.trainer.container.cpus()? == lending.trainer.own_cpus);
                Ok(())
            })?;
            NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 1}")
        })
    })
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// The real programs with their default timeout, on this machine's own CPUs, and a folder for their cgroup tree.
#[test]
fn natively_the_watchdog_undoes_for_a_dead_or_a_hung_agent() -> Result<()> {
    for signal in ["KILL", "STOP"] {
        let folder = tempfile::tempdir()?;
        let (root, freeze) = (folder.path().display().to_string(), folder.path().join("cgroup.freeze"));
        fs::write(folder.path().join("cgroup.controllers"), "cpuset")?;
        let start = |arguments: &[&str]| {
            let mut command = Command::new(programs()?.join("gleaner-agent"));
            command.args(arguments).args(["--state", &root, "--cgroup-root", &root, "--metrics-listen=127.0.0.1:0"]);
            anyhow::Ok(Process(command.stderr(Stdio::null()).spawn()?))
        };
        let (agent, _watchdog) =
            (start(&["cores", "--node-name=none", "--kubelet-root", &root])?, start(&["watchdog"])?);
        eventually("the agent runs", || Ok(fs::metadata(folder.path().join("lender.sock"))?))?;
        fs::write(&freeze, "1")?;
        let journal = json!({"version": 1, "data": {"cgroup.freeze": {"original": "0", "ours": ["1"]}}});
        fs::write(folder.path().join("journal.json"), journal.to_string())?;
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(fs::read_to_string(&freeze)?, "1");

        let start = Instant::now();
        run("sh", &["-c", &format!("kill -{signal} {}", agent.0.id())], "")?;
        while fs::read_to_string(&freeze)? != "0" {
            ensure!(start.elapsed() < Duration::from_secs(60), "it stays frozen");
            std::thread::sleep(Duration::from_millis(10));
        }
        report(&format!("an agent gets SIG{signal}, natively"), start.elapsed());
    }
    Ok(())
}
