//! A service's capacity and power from its `ModelProfile` and its targets, as the operator finds them.

use anyhow::{Context, Result, anyhow, ensure};
use gleaner_crds::{ModelProfile, yaml};
use gleaner_policy::clocks::profile::{Profile, Target, active_replicas};

use super::{
    Placing,
    file::{File, Servers, ServiceEntry},
};

const POINTS: u32 = 32;

pub fn placings(file: &File, written: &ServiceEntry, name: &str, text: &str) -> Result<Vec<Placing>> {
    let read = yaml::from_str::<ModelProfile>(text);
    let spec = read.map_err(|error| anyhow!("{name}:{}: {error}", error.line().unwrap_or(1)))?.spec;
    let targets = gleaner_crds::targets(&written.slo);
    ensure!(!targets.is_empty(), "a service with a profile needs an slo");
    let is_sound = |it: &Target| it.percentile > 0.0 && it.percentile < 100.0;
    ensure!(targets.iter().all(is_sound), "a percentile must be above 0 and below 100");
    let products: Vec<_> = spec.gpus.iter().map(|gpu| gpu.product.as_str()).collect();
    let is_profiled = |kind: &Servers| spec.of(&kind.gpu).is_some();
    ensure!(file.servers.iter().any(is_profiled), "no server has a GPU of {name}, which has {}", products.join(", "));

    let placing = |(servers, kind): (usize, &Servers)| {
        let profile = spec.of(&kind.gpu)?.to_policy();
        placing(servers, &profile, &targets, kind.replicas.map_or(1, |count| count.get().into()))
    };
    let placings: Vec<_> = file.servers.iter().enumerate().filter_map(placing).collect();
    placings.first().with_context(|| format!("by {name}, no server keeps its targets at any load"))?;
    Ok(placings)
}

/// Returns `None` if the targets hold at no load.
fn placing(servers: usize, profile: &Profile, targets: &[Target], replicas: usize) -> Option<Placing> {
    let each = profile.highest_rate(targets)?;
    let capacity = each * replicas as f64;
    let stock = profile.at_the_top_clock();
    // This many replicas share the rate, and the others are parked.
    let watts = |profile: &Profile, active: usize, rate: f64| {
        let watts = profile.watts(targets, each.min(rate / active as f64))?;
        Some(watts * active as f64 + profile.parked_watts() * (replicas - active) as f64)
    };
    let curve = |watts: &dyn Fn(f64) -> Option<f64>| -> Vec<_> {
        let rates = (0..=POINTS).map(|point| capacity * f64::from(point) / f64::from(POINTS));
        rates.filter_map(|rate| Some((rate, watts(rate)?))).collect()
    };
    let curves = [
        curve(&|rate| watts(&stock, replicas, rate)),
        curve(&|rate| watts(profile, replicas, rate)),
        curve(&|rate| watts(profile, active_replicas(&vec![profile; replicas], targets, rate), rate)),
    ];
    curves.iter().all(|curve| !curve.is_empty()).then_some(Placing { servers, capacity, curves })
}
