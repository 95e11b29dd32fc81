//! A real two-rank `torchrun` job, and how well its rate is read from outside it.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Stdio},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use gleaner_bench::{Figures, percentile};
use gleaner_node::progress::{LogFollower, network_bytes};
use gleaner_policy::cores::guard::{Reading, rate};

use crate::{
    Setup,
    node::{Node, TRAINER},
    tree::Tree,
    unix_time,
};

const SPAN_STEPS: usize = 40;
const GPU_SECONDS: f64 = 0.3;
/// The agent reads progress this often by default.
const READING_PERIOD: Duration = Duration::from_millis(500);
const READINGS: usize = 180;

/// Starts the job in a network namespace of its own, as a pod has, with each rank bound to one of the first two cores.
/// Its output goes to `folder/logs/main/0.log`, in the form that a container runtime gives it.
pub fn start(setup: &Setup, tree: &Tree, pod: &str, folder: &Path, gpu_seconds: f64) -> Result<Child> {
    let script = folder.join("ddp.py");
    fs::write(&script, include_str!("../ddp.py"))?;
    let cpus: Vec<_> = tree.first_cpus().iter().map(usize::to_string).collect();
    let bind = format!(r#"exec taskset --cpu-list "$((LOCAL_RANK ? {} : {}))" "$@""#, cpus[1], cpus[0]);
    let mut command = tree.command(pod, "unshare".as_ref())?;
    command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]).arg(&setup.options.python);
    command.args(["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]);
    command.args(["sh", "-c", &bind, "sh"]).arg(&setup.options.python).arg(script).arg(folder.join("steps"));
    command.arg(gpu_seconds.to_string()).envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
    let mut child = command.stdout(Stdio::piped()).spawn()?;

    fs::create_dir_all(folder.join("logs/main"))?;
    let mut log = File::create(folder.join("logs/main/0.log"))?;
    let lines = BufReader::new(child.stdout.take().context("no output")?).lines().map_while(Result::ok);
    let record = |line| format!("{} stdout F {line}\n", humantime::format_rfc3339_nanos(SystemTime::now()));
    std::thread::spawn(move || lines.map(record).try_for_each(|record| log.write_all(record.as_bytes())));
    Ok(child)
}

/// Reads both signals as the agent does, beside a BestEffort worker that makes the steps uneven.
pub fn signal_error(setup: &Setup, figures: &mut Figures) -> Result<()> {
    let mut node = Node::create(setup, false)?;
    let job = start(setup, &node.tree, TRAINER, &node.path(""), GPU_SECONDS)?;
    let pid = job.id();
    node.await_steps(job, 10)?;
    node.start_offline()?;
    let mut follower = LogFollower::new(node.path("logs"), None);
    let mut by_log = Vec::new();
    let mut by_bytes = Vec::new();
    for _ in 0..READINGS {
        let total = network_bytes("/proc".as_ref(), pid).context("the job has stopped")?;
        by_bytes.push(Reading { at: Duration::from_secs_f64(unix_time()), total });
        by_log.extend(follower.read());
        setup.sleep(READING_PERIOD)?;
    }
    by_log.dedup();

    // Bytes are in no unit that the guard needs, so a step's worth is taken from the whole run.
    let first = by_bytes[0];
    let last = by_bytes[READINGS - 1];
    let start = first.at.as_secs_f64();
    let end = last.at.as_secs_f64();
    let ends: Vec<_> = node.log.ends_since(start)?.into_iter().filter(|at| *at < end).collect();
    let step = (ends[ends.len() - 1] - ends[0]) / (ends.len() - 1) as f64;
    let bytes_per_step = rate(&by_bytes, READING_PERIOD, Duration::ZERO).context("no bytes were sent")? * step;
    for (name, readings, per_step) in [("network", &by_bytes, bytes_per_step), ("log", &by_log, 1.0)] {
        let error = |span: &[f64]| {
            let within = readings.iter().filter(|it| (span[0]..=span[SPAN_STEPS]).contains(&it.at.as_secs_f64()));
            let read = rate(&within.copied().collect::<Vec<_>>(), READING_PERIOD, Duration::ZERO).unwrap_or(0.0);
            100.0 * (read / per_step * (span[SPAN_STEPS] - span[0]) / SPAN_STEPS as f64 - 1.0).abs()
        };
        let errors: Vec<_> = ends.windows(SPAN_STEPS + 1).map(error).collect();
        let median = percentile(errors.clone(), 0.5);
        let high = percentile(errors, 0.95);
        println!("by its {name}, the rate is out by {median:.2}% at the median and {high:.2}% at p95");
        figures.set(format!("signal_{name}_error_pct"), high);
        figures.keep(f64::max, "signal_error_pct", high);
    }
    Ok(())
}
