//! The example service, with two replicas.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, Namespace, text},
    eventually, node, process,
};

use crate::account;

#[test]
fn a_standby_is_parked_and_woken_and_a_replica_is_profiled() -> Result<()> {
    cluster::in_namespace("standbys", |namespace| {
        namespace.apply_example("gpu-service")?;
        namespace.patch("onlineinference ranker", "{gpu: {minReplicas: 2, maxReplicas: 2}}")?;
        wait_for_active(namespace, 1)?;
        let url = namespace.service_url("ranker")?;
        eventually("the service answers", || client::infer(&url))?;
        client::under_load(&url, Load::Low, || clocks_are("one GPU is parked", |low, high| low < 510 && high == 510))?;
        client::under_load(&url, Load::High, || {
            wait_for_active(namespace, 2)?;
            clocks_are("both GPUs work", |low, high| low >= 510 && high > 810)
        })?;
        once_a_second(&url, || the_saving_is_measured_in_stock_windows(namespace))?;
        client::under_load(&url, Load::Low, || a_sweep_measures_the_simulated_gpu(namespace))
    })
}

/// Runs `body` under a load that no clock changes. A client that paused after each answer would send more at the stock
/// clock, and windows with unlike loads are not compared.
fn once_a_second(url: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let request = || {
        let next = Instant::now() + Duration::from_secs(1);
        client::infer(url).inspect(|()| std::thread::sleep(next.saturating_duration_since(Instant::now())))
    };
    client::repeating(1, Duration::ZERO, request, body)
}

fn wait_for_active(namespace: Namespace, count: u32) -> Result<()> {
    eventually(&format!("{count} of two replicas get traffic"), || {
        let status = namespace.get("onlineinference ranker")?["status"].take();
        ensure!(status["readyReplicas"] == 2 && status["activeGpuReplicas"] == count, "{status}");
        ensure!(namespace.pods("gleaner.dev/active=true")?.len() == count as usize);
        Ok(())
    })
}

fn clocks_are(what: &str, are_right: impl Fn(u32, u32) -> bool) -> Result<()> {
    eventually(what, || {
        let mut clocks: Vec<_> = node::clock_locks()?.into_values().chain([node::DEFAULT_MHZ; 2]).take(2).collect();
        clocks.sort_unstable();
        ensure!(are_right(clocks[0], clocks[1]), "{clocks:?}");
        Ok(())
    })
}

fn the_saving_is_measured_in_stock_windows(namespace: Namespace) -> Result<()> {
    assert_eq!(account("ranker", "stock_window_joules")?, 0.0);
    assert!(account("ranker", "modelled_saving_joules")? > 0.0);
    namespace.patch("onlineinference ranker", "{gpu: {stockWindows: {every: 40s, length: 15s}}}")?;
    eventually("governed windows have used less than stock ones", || {
        let [governed, stock] = ["governed_window_joules", "stock_window_joules"].map(|what| account("ranker", what));
        let governed = governed?;
        let stock = stock?;
        ensure!(governed < stock * 0.95, "{governed} J and {stock} J");
        Ok(())
    })?;
    namespace.patch("onlineinference ranker", "{gpu: {stockWindows: null}}")
}

fn a_sweep_measures_the_simulated_gpu(namespace: Namespace) -> Result<()> {
    let arguments =
        "profile ranker --namespace standbys --request /dev/stdin --clocks 2 --step 10s --concurrency 4 --path";
    let profile = |path| process::gleaner(&arguments.split(' ').chain([path]).collect::<Vec<_>>(), "{}");
    assert!(profile("/v2/typo").unwrap_err().to_string().contains("404"));
    eprint!("{}", profile("/v2/models/ranker/infer")?);

    let profile = namespace.get("modelprofile ranker")?;
    assert_eq!(text(&profile, "/spec/gpus/0/product"), "Tesla-V100-SXM2-16GB");
    let points = &profile["spec"]["gpus"][1]["points"];
    let figure = |point: usize, name: &str| points[point][name].as_f64().unwrap_or(f64::NAN);
    assert_eq!([figure(0, "clockMHz"), figure(1, "clockMHz")], [495.0, 1410.0]);
    // An emulated node adds its own time to each request, so only the direction is certain.
    assert!(figure(0, "requestsPerSecond") < figure(1, "requestsPerSecond") && figure(0, "watts") < figure(1, "watts"));
    assert!(
        namespace
            .pods("gleaner.dev/role=gpu")?
            .iter()
            .all(|pod| pod["metadata"]["annotations"]["gleaner.dev/sweep"].is_null())
    );
    Ok(())
}
