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
    lending::{Grants, Lending},
    node::{Pace, THROTTLED},
    process::{programs, run},
    stage::{self, NAMESPACE, of_both_agents},
};
use serde_json::json;

use crate::{is_held, no_clock_is_locked, on_stage, recovers, shell, with_gpu_load};

const STOPPED: &[Pace] = &[Pace::Throttled, Pace::Frozen];

fn signal_both(container: &str, signal: &str) -> Result<()> {
    of_both_agents(container)?.iter().try_for_each(|container| container.signal(signal))
}

/// The kubelet is stopped, so that no new agent can be what thaws the borrowers.
#[test]
fn a_hung_agent_leaves_borrowers_throttled_and_none_frozen() -> Result<()> {
    on_stage(|lending| {
        let agents = of_both_agents("agent")?;
        shell("systemctl stop kubelet")?;
        stage::make_training_busy(&lending)?;
        let start = Instant::now();
        agents.iter().try_for_each(|agent| agent.signal("STOP"))?;
        lending.trainer.container.set_busy(false)?;
        let grants = Grants { replica: lending.replica.cpus()?, worker: lending.worker.cpus()? };
        eventually("it has recovered", || no_clock_is_locked().and_then(|()| lending.is_throttled_on(grants)))?;
        report("both agents get SIGSTOP, with a watchdog timeout of 20 s", start.elapsed());
        shell("systemctl start kubelet")
    })
}

/// Returns a check for which the stop and the reset need each be seen only once, since new agents soon lend and lock
/// again.
fn the_worker_was_stopped_and_clocks_reset(lending: &Lending) -> impl FnMut() -> Result<()> {
    let mut was_stopped = false;
    let mut was_reset = false;
    move || {
        was_stopped = was_stopped || is_held(&lending.worker, STOPPED).is_ok();
        was_reset = was_reset || no_clock_is_locked().is_ok();
        ensure!(was_stopped && was_reset, "stopped: {was_stopped}, reset: {was_reset}");
        lending.trainer.is_untouched()
    }
}

#[test]
fn a_crash_loop_and_a_forced_deletion_free_no_borrower() -> Result<()> {
    on_stage(|lending| {
        with_gpu_load(|| {
            let kill = || signal_both("agent", "KILL");
            recovers("both agents are killed", kill, the_worker_was_stopped_and_clocks_reset(&lending))?;
            let lending = stage::in_force()?;
            let agents = of_both_agents("agent")?;
            let grants = lending.suspend_agents(&agents)?;
            // The kubelet now waits before it starts them again.
            let kill_again = || agents.iter().try_for_each(|agent| agent.signal("KILL"));
            recovers("both agents crash-loop", kill_again, || {
                no_clock_is_locked().and_then(|()| lending.is_throttled_on(grants))
            })?;

            let lending = stage::in_force()?;
            let watchdogs = of_both_agents("watchdog")?;
            let resets = driver::calls("reset")?;
            let wipe_out = || {
                watchdogs.iter().try_for_each(|watchdog| watchdog.signal("STOP"))?;
                signal_both("agent", "KILL")?;
                // Only the next agent can then take the cores back from borrowers that still run.
                NAMESPACE.patch("trainingjob llama", "{minCoresPerPod: 4}")?;
                SYSTEM.kubectl("delete pods --force --selector app.kubernetes.io/component!=operator").map(drop)
            };
            recovers("the agents' pods are force-deleted, with no watchdog", wipe_out, || {
                ensure!(driver::calls("reset")? > resets, "the clock has not been reset");
                is_held(&lending.replica, STOPPED)?;
                is_held(&lending.worker, STOPPED)?;
                lending.trainer.is_untouched()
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

/// The real programs run with their default timeout, on this machine's own CPUs, with a folder for their cgroup tree.
#[test]
fn natively_the_watchdog_throttles_for_a_dead_or_a_hung_agent() -> Result<()> {
    let uid = "0a1b2c3d-0000-4000-8000-000000000001";
    let group = format!("kubepods/besteffort/pod{uid}");
    for signal in ["KILL", "STOP"] {
        let folder = tempfile::tempdir()?;
        let root = folder.path().display().to_string();
        fs::write(folder.path().join("cgroup.controllers"), "cpuset")?;
        let start = |arguments: &[&str]| {
            let mut command = Command::new(programs()?.join("gleaner-agent"));
            command.args(arguments).args(["--state", &root, "--cgroup-root", &root, "--metrics-listen=127.0.0.1:0"]);
            anyhow::Ok(Process(command.stderr(Stdio::null()).spawn()?))
        };
        let agent = start(&["cores", "--node-name=none", "--kubelet-root", &root])?;
        let _watchdog = start(&["watchdog"])?;
        eventually("the agent runs", || Ok(fs::metadata(folder.path().join("lender.sock"))?))?;
        let pod = folder.path().join(&group);
        let files = ["cgroup.freeze", "cpu.max", "cpuset.cpus"];
        let frozen = ["1", "max 100000", "1"];
        fs::create_dir_all(&pod)?;
        files.iter().zip(frozen).try_for_each(|(file, value)| fs::write(pod.join(file), value))?;
        let values = || files.map(|file| fs::read_to_string(pod.join(file)).unwrap_or_default().trim().to_owned());
        let journal = json!({"version": 2, "data": {uid: {"group": group}}});
        fs::write(folder.path().join("journal.json"), journal.to_string())?;
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(values(), frozen);

        let start = Instant::now();
        run("sh", &["-c", &format!("kill -{signal} {}", agent.0.id())], "")?;
        while values() != ["0", THROTTLED, "1"] {
            ensure!(start.elapsed() < Duration::from_secs(60), "{files:?} stay {:?}", values());
            std::thread::sleep(Duration::from_millis(10));
        }
        report(&format!("an agent gets SIG{signal}, natively"), start.elapsed());
    }
    Ok(())
}
