//! Stands for a trainer. With `--rank`, it is a job of several processes that bind themselves to CPUs as NCCL does,
//! and that show their progress only in their log. Otherwise it serves a progress counter at `:9400/metrics`.

use std::{
    hint::black_box,
    io::{self, Read, Write},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use axum::{Router, routing::get};
use clap::Parser;
use gleaner_policy::cores::cpuset::CpuSet;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

const COUNTER_STEP: Duration = Duration::from_millis(50);
/// A rank sleeps for most of a step, as if it waited for its GPU, so that an emulated node has cores to lend.
const RANK_STEP: Duration = Duration::from_millis(100);
/// This takes a few milliseconds on an emulated CPU.
const MULTIPLICATIONS_PER_STEP: u64 = 100_000;

#[derive(Parser)]
struct Options {
    /// Use a third of a CPU beside serving the counter
    #[arg(long, conflicts_with = "ranks")]
    busy: bool,
    /// Run a rank that binds itself to a NUMA node, such as node0, or to CPUs, such as 0-1,4. Repeat it for each rank
    #[arg(long = "rank", value_name = "CPUS")]
    ranks: Vec<String>,
    /// The launcher sets this to tell a process which rank it is
    #[arg(long, hide = true, requires = "ranks")]
    local_rank: Option<usize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.local_rank {
        Some(rank) => train(rank, &options.ranks),
        None if options.ranks.is_empty() => serve_counter(options.busy),
        None => launch(options.ranks.len()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve_counter(is_busy: bool) -> Result<()> {
    if is_busy {
        thread::spawn(use_a_third_of_a_cpu);
    }
    let start = Instant::now();
    let page = move || async move { format!("steps_total {:.0}\n", start.elapsed().div_duration_f64(COUNTER_STEP)) };
    let routes = Router::new().route("/metrics", get(page));
    Ok(axum::serve(tokio::net::TcpListener::bind("0.0.0.0:9400").await?, routes).await?)
}

fn use_a_third_of_a_cpu() {
    loop {
        let start = Instant::now();
        while start.elapsed() < COUNTER_STEP {}
        thread::sleep(COUNTER_STEP * 2);
    }
}

/// Starts the ranks and waits unbound, as torchrun does. Their standard inputs and outputs form a ring, so when one
/// ends, they all do.
fn launch(count: usize) -> Result<()> {
    let pipes = (0..count).map(|_| io::pipe()).collect::<io::Result<Vec<_>>>()?;
    let (inputs, mut outputs): (Vec<_>, Vec<_>) = pipes.into_iter().unzip();
    outputs.rotate_left(1);
    let mut ranks = Vec::new();
    for (rank, (input, output)) in inputs.into_iter().zip(outputs).enumerate() {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args().skip(1)).arg(format!("--local-rank={rank}"));
        ranks.push(command.stdin(input).stdout(output).spawn()?);
    }
    for mut rank in ranks {
        let status = rank.wait()?;
        ensure!(status.success(), "a rank ended with {status}");
    }
    Ok(())
}

fn train(rank: usize, places: &[String]) -> Result<()> {
    bind(places.get(rank).context("there is no such rank")?)?;
    // Like NCCL's proxy thread, this one inherits the narrowed mask.
    thread::Builder::new().name("proxy".into()).spawn(|| {
        loop {
            thread::sleep(Duration::from_secs(1));
        }
    })?;
    for step in 1u64.. {
        let start = Instant::now();
        (0..MULTIPLICATIONS_PER_STEP).fold(step, |state, index| black_box(state.wrapping_mul(31) ^ index));
        wait_for_the_other_ranks(places.len()).context("another rank has ended")?;
        thread::sleep(RANK_STEP.saturating_sub(start.elapsed()));
        if rank == 0 {
            let loss = 2.0 + 8.0 / (step as f64).sqrt();
            // One write keeps the line whole.
            let line = format!("[rank0]:[titan] INFO - step: {step:2}  loss: {loss:7.4}  memory:  1.00GiB(2.50%)\n");
            io::stderr().write_all(line.as_bytes())?;
        }
    }
    Ok(())
}

/// Narrows this thread's affinity to the CPUs of `place` that it may already use.
fn bind(place: &str) -> Result<()> {
    let list = match place.starts_with("node") {
        true => std::fs::read_to_string(format!("/sys/devices/system/node/{place}/cpulist"))
            .with_context(|| format!("cannot read the CPUs of {place}"))?,
        false => place.to_owned(),
    };
    let wanted: CpuSet = list.trim().parse()?;
    let mut mask = sched_getaffinity(None)?;
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| !wanted.contains(*cpu)).for_each(|cpu| mask.unset(cpu));
    ensure!(mask.count() > 0, "this process may use none of the CPUs of {place}");
    Ok(sched_setaffinity(None, &mask)?)
}

/// Stands for an all-reduce, which makes the slowest rank set the pace.
fn wait_for_the_other_ranks(count: usize) -> io::Result<()> {
    for _ in 1..count {
        io::stdout().write_all(b"\n")?;
        io::stdin().read_exact(&mut [0])?;
    }
    Ok(())
}
