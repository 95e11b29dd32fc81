//! `make bench-router`. docs/benchmarks.md gives the method.

mod http;
mod proxies;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Parser;
use gleaner_bench::{Bound::*, Figures, Target, mean, percentile};

use self::proxies::{Kind, Proxy};

const TARGETS: [Target; 3] =
    [("added_p99_ms", AtMost(1.0)), ("vs_nginx", AtLeast(0.7)), ("on_time_mixed", AtLeast(0.99))];
const LATENCY_TARGET: Duration = Duration::from_millis(100);
const SERVICE_TIMES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(5)];

#[derive(Parser)]
struct Options {
    #[arg(long)]
    output: PathBuf,
    #[arg(long)]
    nginx: PathBuf,
    /// Interleaved runs of each contender
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: u64,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let mut figures = Figures::default();
    let outcome = overhead(&options, &mut figures).and_then(|()| mixed(&options, &mut figures));
    gleaner_telemetry::exit_code(outcome.and_then(|()| figures.finish(&TARGETS, &options.output)))
}

fn overhead(options: &Options, figures: &mut Figures) -> Result<()> {
    let backend = http::backend(Duration::ZERO)?;
    let start = |kind| Proxy::start(kind, &options.nginx, &[backend], LATENCY_TARGET);
    let router = start(Kind::Router)?;
    let nginx = start(Kind::RoundRobin)?;
    let contenders = [("direct", None), ("router", Some(&router)), ("nginx", Some(&nginx))];
    let mut runs = BTreeMap::<_, Vec<Run>>::new();
    for (round, (name, proxy)) in (0..4 * options.rounds).flat_map(|round| contenders.map(|it| (round, it))) {
        runs.entry(name).or_default().push(Run::measure(backend, proxy, round)?);
    }

    // Figures are medians over short rounds, since one pause of a shared machine would decide a pooled p99.
    let median = |of: &dyn Fn(usize) -> f64| percentile((0..runs["direct"].len()).map(of).collect(), 0.5);
    let added_ms = |name: &str, share| {
        let at = |name: &str, round: usize| percentile(runs[name][round].latencies.clone(), share) * 1e3;
        median(&|round| at(name, round) - at("direct", round))
    };
    println!("{:<8} {:>14} {:>14} {:>24}", "", "added p50, ms", "added p99, ms", "requests per CPU-second");
    for (name, prefix) in [("router", ""), ("nginx", "nginx_")] {
        let p50 = added_ms(name, 0.5);
        let p99 = added_ms(name, 0.99);
        let rate = median(&|it| runs[name][it].saturated);
        println!("{name:<8} {p50:>14.3} {p99:>14.3} {rate:>24.0}");
        figures.set(format!("{prefix}added_p50_ms"), p50);
        figures.set(format!("{prefix}added_p99_ms"), p99);
        figures.set(format!("{prefix}requests_per_cpu_second"), rate);
    }
    for (name, runs) in &runs {
        let pooled = runs.iter().flat_map(|run| run.latencies.iter().copied()).collect();
        figures.set(format!("{name}_pooled_p99_ms"), percentile(pooled, 0.99) * 1e3);
    }
    figures.set("vs_nginx", median(&|it| runs["router"][it].saturated / runs["nginx"][it].saturated));
    figures.set("vs_nginx_at_2000", median(&|it| runs["router"][it].paced / runs["nginx"][it].paced));
    Ok(())
}

struct Run {
    /// Latencies are measured at 2,000 requests a second.
    latencies: Vec<f64>,
    /// The proxy answers this many requests per CPU-second: `paced` at that rate, and `saturated` at its highest.
    paced: f64,
    saturated: f64,
}

impl Run {
    fn measure(backend: SocketAddr, proxy: Option<&Proxy>, seed: u64) -> Result<Self> {
        let address = proxy.map_or(backend, |proxy| proxy.address);
        let cpu_seconds = || proxy.map_or(Ok(0.0), Proxy::cpu_seconds);
        let before = cpu_seconds()?;
        let latencies = http::open_loop(&[address], &arrivals(2000.0, 1.0, seed), 32)?;
        ensure!(latencies.iter().all(|time| time.is_finite()), "a request failed");
        let between = cpu_seconds()?;
        let count = http::closed_loop(address, 32, Instant::now() + Duration::from_millis(500))?;
        let paced = latencies.len() as f64 / (between - before);
        let saturated = count as f64 / (cpu_seconds()? - between);
        Ok(Self { latencies, paced, saturated })
    }
}

/// Measures backends of mixed speeds behind two proxies that know nothing of each other, as a service has.
fn mixed(options: &Options, figures: &mut Figures) -> Result<()> {
    let backends = SERVICE_TIMES.into_iter().map(http::backend).collect::<Result<Vec<_>>>()?;
    let capacity: f64 = SERVICE_TIMES.iter().map(|time| 1.0 / time.as_secs_f64()).sum();
    let contenders = [
        ("on_time_mixed", Kind::Router),
        ("on_time_round_robin", Kind::RoundRobin),
        ("on_time_least_connections", Kind::LeastConnections),
    ];
    let mut shares = BTreeMap::<_, Vec<f64>>::new();
    for (round, (key, kind)) in (0..options.rounds).flat_map(|round| contenders.map(|it| (round, it))) {
        let start = || Proxy::start(kind, &options.nginx, &backends, LATENCY_TARGET);
        let proxies = [start()?, start()?];
        let addresses: [SocketAddr; 2] = proxies.each_ref().map(|proxy| proxy.address);
        let times = http::open_loop(&addresses, &arrivals(0.8 * capacity, 8.0, round), 480)?;
        shares
            .entry(key)
            .or_default()
            .extend(times.iter().map(|time| f64::from(*time <= LATENCY_TARGET.as_secs_f64())));
    }
    for (key, shares) in shares {
        println!("{key:<28} {:.4}", mean(shares.iter().copied()));
        figures.set(key, mean(shares));
    }
    Ok(())
}

/// Returns the times of Poisson arrivals.
fn arrivals(rate: f64, seconds: f64, seed: u64) -> Vec<Duration> {
    let mut random = fastrand::Rng::with_seed(seed);
    let times = std::iter::successors(Some(0.0), |time| Some(time - (1.0 - random.f64()).ln() / rate));
    times.take_while(|time| *time < seconds).map(Duration::from_secs_f64).collect()
}
