//! Samples from CSV that has either a row for each sample or a column for each service.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{MILLISECONDS_FROM, SERVICE, Samples};
use crate::simulate::{
    numbers::Readings,
    table::{Table, key},
};

const TIME: [&str; 6] = ["time_s", "time", "timestamp", "seconds", "datetime", "date"];
const RATE: [&str; 5] = ["requests_per_s", "requests_per_second", "rate", "rps", "value"];
/// Grafana writes these after a rate, unless told not to format it.
const UNITS: [&str; 6] = ["req/s", "reqps", "rps", "ops/s", "c/s", "/s"];
/// A cell with one of these says that its series has no sample at that time.
const ABSENT: [&str; 4] = ["", "NaN", "null", "undefined"];

/// Reads a table. The rates of a series that is not wanted cannot stop it, and are given as zero.
pub fn read(name: &str, text: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Samples> {
    let table = Table::parse(name, text, &TIME)?;
    let time = table.column(&TIME)?;
    let service = table.find(&SERVICE);
    let columns = match service {
        Some(_) => vec![table.column(&RATE)?],
        None => (0..table.header.len()).filter(|it| *it != time && !table.header[*it].is_empty()).collect(),
    };
    let wanted = columns.iter().copied().filter(|it| service.is_some() || is_wanted(&table.header[*it]));
    let used: Vec<_> = wanted.chain([time]).collect();
    let times = times(&table, time, &used)?;

    let mut traces = Samples::new();
    for column in columns {
        let is_used = used.contains(&column);
        if is_used && service.is_none() {
            table.column(&[&table.header[column]])?;
        }
        let rates = is_used.then(|| table.numbers(column, &UNITS, &used));
        for (row, time) in table.rows.iter().zip(&times) {
            let series = service.map_or(&table.header[column], |service| &row.cells[service]);
            ensure!(!series.is_empty() && !series.starts_with('#'), "{}: {series:?} is not a service", table.at(row));
            let cell = row.cells[column].as_str();
            let rate = match rates.as_ref().filter(|_| is_wanted(series)) {
                // A row that is there only for one sample has lost it if the cell is empty.
                _ if ABSENT.contains(&cell) && !(service.is_some() && cell.is_empty()) => f64::NAN,
                Some(rates) => rates.get(row)?,
                None => Readings::of(cell, &UNITS).map_or(f64::NAN, |_| 0.0),
            };
            traces.entry(series.clone()).or_default().push((*time, rate));
        }
    }
    Ok(traces)
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Seconds,
    UnixSeconds,
    UnixMilliseconds,
    DateWithZone,
    Date,
}

/// Returns the time of each row. They must all be of one kind.
fn times(table: &Table, column: usize, used: &[usize]) -> Result<Vec<f64>> {
    let numbers = table.numbers(column, &[], used);
    let mut times = Vec::new();
    let mut first = None;
    for row in &table.rows {
        let text = &row.cells[column];
        let (time, kind) = match Readings::of(text, &[]).map(|_| numbers.get(row)).transpose()? {
            Some(time) if time >= MILLISECONDS_FROM => (time, Kind::UnixMilliseconds),
            Some(time) => (time, if time >= 1e8 { Kind::UnixSeconds } else { Kind::Seconds }),
            None => date(text).with_context(|| {
                format!(
                    "{}: the time {text:?} is neither seconds nor a date such as 2030-12-31 23:59:00",
                    table.at(row)
                )
            })?,
        };
        let (first_text, first_kind) = *first.get_or_insert((text, kind));
        ensure!(kind == first_kind, "{}: the time {text:?} is not of the same kind as {first_text:?}", table.at(row));
        times.push(time);
    }
    let Some((text, kind)) = first else { return Ok(times) };
    let at = table.at(&table.rows[0]);
    if table.rows.iter().all(|row| is_run_together(&row.cells[column])) {
        bail!("{at}: the time {text} may be a date with no separators; write dates as 2030-12-31 23:59:00");
    }
    // A spreadsheet counts days from 1900.
    let says_seconds = ["times", "seconds"].contains(&key(&table.header[column]).as_str());
    let is_brief = times.iter().all(|time| (time - times[0]).abs() < 400.0);
    if kind == Kind::Seconds && !says_seconds && is_brief && (36_526.0..73_050.0).contains(&times[0]) {
        bail!("{at}: the time {text} may be a spreadsheet's days; save them as dates, or name the column time_s");
    }
    Ok(times)
}

fn date(text: &str) -> Option<(f64, Kind)> {
    let text = text.replace('/', "-");
    let text = text.strip_suffix(" UTC").map_or(text.clone(), |text| format!("{text}Z"));
    let in_utc = || text.parse::<DateTime>().ok().filter(|_| !text.contains('['))?.to_zoned(TimeZone::UTC).ok();
    let (time, kind) = match text.parse::<Timestamp>() {
        Ok(time) => (time, Kind::DateWithZone),
        Err(_) => (in_utc()?.timestamp(), Kind::Date),
    };
    Some((time.as_duration().as_secs_f64(), kind))
}

/// Returns true for a time such as 203012312359.
fn is_run_together(text: &str) -> bool {
    [8, 10, 12, 14].contains(&text.len())
        && text.starts_with("20")
        && DateTime::strptime("%Y%m%d%H%M%S", format!("{text:0<14}")).is_ok()
}
