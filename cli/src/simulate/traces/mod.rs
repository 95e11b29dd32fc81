//! Request rates over time, from CSV or from the result of a Prometheus range query.

mod csv;
mod gaps;
mod prometheus;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::table::key;

const SERVICE: [&str; 4] = ["service", "inference", "model", "name"];
/// Timestamps this large are in milliseconds, since as seconds this would be the year 5138.
const MILLISECONDS_FROM: f64 = 1e11;

/// Maps each service's name to its samples: seconds from the file's first sample, and requests a second. A series that
/// was not asked for has only its name.
pub type Traces = BTreeMap<String, Vec<(f64, f64)>>;
/// Holds the samples as a file has them. A rate of NaN says that the series is absent at that time.
type Samples = BTreeMap<String, Vec<(f64, f64)>>;

/// Returns the traces with these names, and a warning for each one that has gaps.
pub fn parse(name: &str, text: &str, wanted: &[&str]) -> Result<(Traces, Vec<String>)> {
    let is_wanted = |series: &str| wanted.iter().any(|name| name.eq_ignore_ascii_case(series));
    let is_json = text.trim_start().starts_with(['{', '[']);
    let mut traces = if is_json { prometheus::read(name, text)? } else { csv::read(name, text, is_wanted)? };
    let times = |samples: &[(f64, f64)]| Vec::from_iter(samples.iter().filter(|it| !it.1.is_nan()).map(|it| it.0));
    traces.retain(|_, samples| !times(samples).is_empty());
    let first = traces.values().flat_map(|samples| times(samples)).reduce(f64::min);
    let first = first.with_context(|| format!("{name} has no samples"))?;
    let unit = if first >= MILLISECONDS_FROM { 1e-3 } else { 1.0 };

    let mut spellings = BTreeMap::new();
    for (service, samples) in &mut traces {
        if let Some(other) = spellings.insert(key(service), service) {
            bail!("{name} has both {other:?} and {service:?}; spell a service one way");
        }
        samples.retain(|_| is_wanted(service));
        samples.iter_mut().for_each(|(time, _)| *time = (*time - first) * unit);
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
    let end = traces.values().flat_map(|samples| times(samples)).fold(0.0, f64::max);
    let mut warnings = Vec::new();
    for (service, samples) in traces.iter_mut().filter(|(_, samples)| !samples.is_empty()) {
        let absences: Vec<_> = samples.extract_if(.., |(_, rate)| rate.is_nan()).map(|(time, _)| time).collect();
        samples.dedup();
        check(samples).with_context(|| format!("{name}: {service}"))?;
        if let Some(time) = absences.first().filter(|time| **time < 0.0) {
            let lead = -time;
            warnings
                .push(format!("{name}: {service} has no samples from the first {lead} s, so time starts after them"));
        }
        let gaps = gaps::find(samples, &absences, end);
        gaps::empty(samples, &gaps);
        for (is_bridged, outcome) in [(false, "it has no load there"), (true, "its load there is interpolated")] {
            let gaps: Vec<_> = gaps.iter().filter(|gap| gap.is_bridged == is_bridged).collect();
            let Some(gaps::Gap { from, until, .. }) = gaps.first() else { continue };
            let others = if gaps.len() > 1 { format!(", nor in {} more gaps", gaps.len() - 1) } else { String::new() };
            warnings.push(format!("{name}: {service} has no samples from {from} s to {until} s{others}, so {outcome}"));
        }
    }
    Ok((traces, warnings))
}

fn check(samples: &[(f64, f64)]) -> Result<()> {
    if let Some([(time, one), (_, other)]) = samples.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!("it has two rates, {one} and {other}, at {time} s from the start");
    }
    let is_too_dense = samples.len() > 1 && samples.windows(2).all(|pair| pair[1].0 - pair[0].0 < 0.5);
    ensure!(
        !is_too_dense,
        "samples are under half a second apart; if times are a spreadsheet's days, save them as dates"
    );
    Ok(())
}
