//! The measurements, and the loads that are made from them.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};

use crate::card::{Card, Run};

pub fn cards(folder: &Path) -> Result<Vec<Card>> {
    let mut idle_watts = rows(folder, "a100-idle-power.csv", |row| Ok((field(row, 0)?, field(row, 1)?)))?;
    idle_watts.sort_by_key(|(mhz, _)| *mhz);
    let runs = rows(folder, "a100-clock-sweep.csv", |row| {
        let seconds = field::<f64>(row, 3)? / 1e3;
        let run = Run { locked_mhz: field(row, 1)?, reached_mhz: field(row, 2)?, seconds, joules: field(row, 4)? };
        ensure!(run.locked_mhz > 0 && seconds.is_normal() && seconds > 0.0, "a clock and a time must be above zero");
        Ok((field::<String>(row, 0)?, run))
    })?;
    let mut by_workload = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (workload, run) in runs {
        by_workload.entry(workload).or_default().insert(run.locked_mhz, run);
    }
    let card = |(workload, runs): (_, BTreeMap<_, _>)| Card {
        workload,
        runs: runs.into_values().collect(),
        idle_watts: idle_watts.clone(),
        most_batched: 1,
    };
    Ok(by_workload.into_iter().map(card).collect())
}

/// Reads the arrival times, in seconds from the first.
pub fn arrivals(folder: &Path) -> Result<Vec<f64>> {
    let times = rows(folder, "arrivals-conversation.csv", |row| {
        let stamp: String = field(row, 0)?;
        let mut parts = stamp.rsplit(' ').next().unwrap_or_default().split(':');
        parts.try_fold(0.0, |seconds, part| Ok(seconds * 60.0 + part.parse::<f64>()?))
    })?;
    ensure!(times.is_sorted() && times.first() < times.last(), "the arrivals must be in order, within one day");
    Ok(times.iter().map(|time| time - times[0]).collect())
}

fn rows<T>(folder: &Path, name: &str, read: impl Fn(&csv::StringRecord) -> Result<T>) -> Result<Vec<T>> {
    let path = folder.join(name);
    let mut reader = csv::Reader::from_path(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let rows = (2..).zip(reader.records()).map(|(line, row)| {
        row.map_err(Into::into).and_then(|row| read(&row)).with_context(|| format!("{}, line {line}", path.display()))
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    ensure!(!rows.is_empty(), "{} has no rows", path.display());
    Ok(rows)
}

fn field<T: std::str::FromStr>(row: &csv::StringRecord, index: usize) -> Result<T> {
    row.get(index)
        .and_then(|text| text.trim().parse().ok())
        .with_context(|| format!("cannot read column {}", index + 1))
}

pub fn sped_up(arrivals: &[f64], speed: f64) -> Vec<f64> {
    arrivals.iter().map(|time| time / speed).collect()
}

/// Rescales the arrivals so that they keep the GPU busy at its top clock for the share `load` of the time.
pub fn at_load(arrivals: &[f64], card: &Card, load: f64) -> Vec<f64> {
    sped_up(arrivals, load * arrivals[arrivals.len() - 1] / (arrivals.len() as f64 * card.top().seconds))
}

/// Makes the arrivals five times faster for the last 30 s of every 300 s.
pub fn with_bursts(arrivals: &[f64]) -> Vec<f64> {
    const CALM: f64 = 270.0;
    const CYCLE: f64 = CALM + 5.0 * 30.0;
    let warp =
        |time: f64| (time / CYCLE).floor() * 300.0 + (time % CYCLE).min(CALM) + (time % CYCLE - CALM).max(0.0) / 5.0;
    arrivals.iter().copied().map(warp).collect()
}
