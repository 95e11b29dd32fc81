//! The lab's GPU driver: what it was asked, and making it misbehave.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    cluster::{self, text},
    eventually, node,
};

const ROOT: &str = "/run/nvidia/driver";

/// Replaces the driver's faults. Each is a question, such as `lock 1`, and the reply that it now gets: `ok VALUE`, `err
/// CODE` or `hang`. GPUs are numbered from 1.
pub fn set_faults(faults: &[(&str, &str)]) -> Result<()> {
    let faults = Value::from_iter(faults.iter().copied());
    node::shell(&format!("echo '{faults}' >{ROOT}/faults.draft && mv {ROOT}/faults.draft {ROOT}/faults.json")).map(drop)
}

/// Returns how often the driver has been asked to `lock`, `reset`, `init` or `shutdown`.
pub fn calls(command: &str) -> Result<u64> {
    let counts: Value = serde_json::from_str(&node::shell(&format!("echo \"$(<{ROOT}/calls.json)\""))?)?;
    Ok(counts[command].as_u64().unwrap_or(0))
}

/// Waits for the agent to give these reasons for the GPUs, in order.
pub fn wait_for_reasons(wanted: [&str; 3]) -> Result<()> {
    eventually(&format!("the GPUs are {wanted:?}"), || {
        let plan = cluster::get(&format!("nodeplan {}", cluster::NODE))?;
        let devices = plan["status"]["gpus"]["devices"].as_array().into_iter().flatten();
        let reasons: Vec<_> = devices.map(|gpu| text(gpu, "/reason")).collect();
        ensure!(reasons == wanted, "{}", plan["status"]["gpus"]);
        Ok(())
    })
}
