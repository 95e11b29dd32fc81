//! The files of measurements.

use std::{collections::HashMap, path::Path, str::FromStr};

use anyhow::{Context, Result, ensure};
use jiff::civil::DateTime;

use crate::{
    card::{Card, Pass, Shape},
    traces::{Request, Trace},
};

/// Idle power was measured on the card with 40 GB. At two clocks, the one with 80 GB drew this many times as much.
const IDLE_FACTOR: f64 = 1.19;
/// A trace's energy is counted for this many seconds after its last arrival.
const AFTER_THE_LAST: f64 = 60.0;

type Row = HashMap<String, String>;

/// Returns a card for each GPU, model and split of it that has been measured, with its name.
pub fn cards(folder: &Path) -> Result<Vec<(String, Card)>> {
    let point = |row: &Row| Ok((field(row, "mhz")?, IDLE_FACTOR * field::<f64>(row, "idle_watts")?));
    let mut idle_watts: Vec<(f64, f64)> = rows(&folder.join("a100-idle-power.csv"), point)?;
    idle_watts.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut passes = rows(&folder.join("llm-iterations.csv"), |row| {
        let tokens = field::<u32>(row, "decode_tokens")? + field::<u32>(row, "prefill_tokens")?;
        let pass = Pass {
            shape: Shape { tokens, context: field(row, "context_tokens")? },
            mhz: field(row, "locked_mhz")?,
            seconds: field::<f64>(row, "stage_ms")? / 1e3,
            joules: field(row, "stage_joules")?,
        };
        ensure!(
            pass.mhz > 0 && pass.seconds.is_normal() && pass.seconds > 0.0,
            "a clock and a time must be above zero"
        );
        let [gpu, model, tp, pp] = ["gpu", "model", "tp", "pp"].map(|name| field::<String>(row, name));
        Ok((format!("{} on {}, split {}x{}", model?, gpu?, tp?, pp?), pass))
    })?;
    let first = passes[0].0.clone();
    passes.sort_by_cached_key(|(name, _)| (*name != first, name.clone()));
    let card = |alike: &[(String, Pass)]| {
        let name = alike[0].0.clone();
        let card = Card::new(&alike.iter().map(|(_, pass)| *pass).collect::<Vec<_>>(), &idle_watts);
        Ok((name.clone(), card.context(name)?))
    };
    passes.chunk_by(|a, b| a.0 == b.0).map(card).collect()
}

pub fn trace(folder: &Path, name: &str) -> Result<Trace> {
    let mut rows = rows(&folder.join(format!("arrivals-{name}.csv")), |row| {
        let stamp: String = field(row, "TIMESTAMP")?;
        let time: DateTime = stamp.parse().with_context(|| format!("{stamp:?} is not a date and time"))?;
        Ok((time, field::<u32>(row, "ContextTokens")?.max(1), field::<u32>(row, "GeneratedTokens")?.max(1)))
    })?;
    rows.sort_by_key(|(time, ..)| *time);
    let start = rows[0].0;
    let request = |(time, prompt, output): (DateTime, _, _)| Request {
        at: time.duration_since(start).as_secs_f64(),
        prompt,
        output,
    };
    let requests: Vec<_> = rows.into_iter().map(request).collect();
    Ok(Trace { end: requests[requests.len() - 1].at + AFTER_THE_LAST, requests })
}

/// Returns the names of the traces in the folder.
pub fn trace_names(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
    let name = |file: String| Some(file.strip_prefix("arrivals-")?.strip_suffix(".csv")?.to_owned());
    let mut names: Vec<_> = entries.flatten().filter_map(|entry| name(entry.file_name().into_string().ok()?)).collect();
    names.sort();
    Ok(names)
}

fn rows<T>(path: &Path, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
    let mut reader = csv::Reader::from_path(path).with_context(|| format!("cannot read {}", path.display()))?;
    let rows = (2..).zip(reader.deserialize()).map(|(line, row)| {
        row.map_err(Into::into).and_then(|row| read(&row)).with_context(|| format!("{}, line {line}", path.display()))
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    ensure!(!rows.is_empty(), "{} has no rows", path.display());
    Ok(rows)
}

fn field<T: FromStr>(row: &Row, name: &str) -> Result<T> {
    let text = row.get(name).with_context(|| format!("there is no column {name}"))?;
    text.trim().parse().ok().with_context(|| format!("cannot read {text:?} as {name}"))
}
