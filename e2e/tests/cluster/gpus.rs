use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, Namespace, text},
    eventually,
    node::{self, Container},
};

pub const LOW_MHZ: RangeInclusive<u32> = 510..=810;

pub fn the_service_lands_on_the_efficient_gpu(namespace: Namespace) -> Result<()> {
    let service = namespace.wait_for("onlineinference ranker", "Ready=True/Serving")?;
    assert_eq!(text(&service, "/status/gpuProduct"), "NVIDIA-A100-SXM4-40GB");
    assert_eq!(text(&namespace.ready_pod("gleaner.dev/role=gpu")?, "/spec/nodeName"), cluster::NODE);
    // The other type was there to be chosen.
    let other = cluster::get("node a-stand-in")?;
    assert_eq!(
        (text(&other, "/status/allocatable/nvidia.com~1gpu"), other["spec"]["taints"].as_array().map(Vec::len)),
        ("1", Some(1))
    );
    namespace.wait_for("onlineinference ranker", "ClocksGoverned=True").map(drop)
}

/// Puts the service under this load until its clock is in the range, and returns its GPU's UUID.
pub fn the_clock_comes_to(namespace: Namespace, load: Load, mhz: RangeInclusive<u32>) -> Result<String> {
    let url = namespace.service_url("ranker")?;
    let uuid = Container::of(&namespace.ready_pod("gleaner.dev/role=gpu")?)?.variable("NVIDIA_VISIBLE_DEVICES")?;
    eventually("the GPU service answers", || client::infer(&url))?;
    client::under_load(&url, load, || {
        eventually(&format!("the clock is within {mhz:?} MHz"), || {
            let locks = node::clock_locks()?;
            assert!(locks.keys().all(|locked| *locked == uuid), "a GPU that did not opt in is locked: {locks:?}");
            ensure!(mhz.contains(locks.get(&uuid).unwrap_or(&node::DEFAULT_MHZ)), "{locks:?}");
            Ok(uuid.clone())
        })
    })
}

pub fn the_clock_follows_the_load(namespace: Namespace) -> Result<()> {
    the_clock_comes_to(namespace, Load::Low, LOW_MHZ)?;
    the_clock_comes_to(namespace, Load::High, node::DEFAULT_MHZ..=node::DEFAULT_MHZ)?;
    let uuid = the_clock_comes_to(namespace, Load::Low, LOW_MHZ)?;
    let joules = client::metric(
        &cluster::component("agent-gpus")?,
        &format!("gleaner_gpu_energy_joules_total{{gpu=\"{uuid}\""),
    )?;
    assert!(joules > 0.0);
    let busy: serde_json::Value = serde_json::from_str(&node::shell("cat /run/gleaner/gpus/busy.json")?)?;
    assert!(busy["data"]["seconds"][&uuid].as_f64() > Some(0.0), "the guard would see no utilisation: {busy}");
    Ok(())
}
