//! Request rates over time, from CSV or from the result of a Prometheus range query.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use serde_json::Value;

use super::table::{Row, Table, key};

const TIME: [&str; 6] = ["time_s", "time", "timestamp", "seconds", "datetime", "date"];
const SERVICE: [&str; 4] = ["service", "inference", "model", "name"];
const RATE: [&str; 5] = ["requests_per_s", "requests_per_second", "rate", "rps", "value"];
/// Timestamps this large are in milliseconds, since as seconds this would be the year 5138.
const MILLISECONDS_FROM: f64 = 1e11;

/// Maps each service's name to its samples: seconds from the file's first sample, and requests a second.
pub type Traces = BTreeMap<String, Vec<(f64, f64)>>;

pub fn parse(name: &str, text: &str) -> Result<Traces> {
    let mut traces =
        if text.trim_start().starts_with(['{', '[']) { from_prometheus(name, text)? } else { from_csv(name, text)? };
    let first = traces
        .values()
        .flatten()
        .map(|(time, _)| *time)
        .reduce(f64::min)
        .with_context(|| format!("{name} has no samples"))?;
    let unit = if first >= MILLISECONDS_FROM { 1e-3 } else { 1.0 };
    let mut spellings = BTreeMap::new();
    for (service, samples) in &mut traces {
        if let Some(other) = spellings.insert(key(service), service) {
            bail!("{name} has both {other:?} and {service:?}; spell a service one way");
        }
        samples.iter_mut().for_each(|(time, _)| *time = (*time - first) * unit);
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        samples.dedup();
        if let Some(pair) = samples.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            bail!(
                "{name}: {service} has two rates, {} and {}, at {} s from the start",
                pair[0].1,
                pair[1].1,
                pair[0].0
            );
        }
        let is_too_dense = samples.len() > 1 && samples.windows(2).all(|pair| pair[1].0 - pair[0].0 < 0.5);
        ensure!(
            !is_too_dense,
            "{name}: samples are under half a second apart; if times are a spreadsheet's days, save them as dates"
        );
    }
    Ok(traces)
}

/// Reads traces from CSV that has either a row for each sample or a column for each service.
fn from_csv(name: &str, text: &str) -> Result<Traces> {
    let table = Table::parse(name, text, &TIME)?;
    let time = table.column(&TIME)?;
    let mut traces = Traces::new();
    let has_numbers =
        |column: usize| table.rows.len() < 2 || table.rows.iter().any(|row| table.number(row, column).is_ok());
    let columns = match table.find(&SERVICE) {
        Some(service) => vec![(Some(service), table.column(&RATE)?)],
        None => (0..table.header.len())
            .filter(|it| *it != time && !table.header[*it].is_empty() && has_numbers(*it))
            .map(|it| (None, it))
            .collect(),
    };
    for row in &table.rows {
        for &(service, rate) in &columns {
            // Grafana leaves a cell empty where a series has no sample.
            if service.is_none() && table.text(row, rate)?.is_empty() {
                continue;
            }
            let service = service.map_or(Ok(table.header[rate].as_str()), |column| table.text(row, column))?;
            ensure!(!service.is_empty(), "{}: the row names no service", table.at(row));
            traces.entry(service.into()).or_default().push((seconds(&table, row, time)?, table.number(row, rate)?));
        }
    }
    Ok(traces)
}

fn seconds(table: &Table, row: &Row, column: usize) -> Result<f64> {
    let text = table.text(row, column)?;
    let in_utc =
        || text.replace('/', "-").parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok().map(|it| it.timestamp());
    let date = || Some(text.parse::<Timestamp>().ok().or_else(in_utc)?.as_duration().as_secs_f64());
    let seconds = table.number(row, column).ok().or_else(date);
    seconds.with_context(|| {
        format!("{}: the time {text:?} is neither seconds nor a date such as 2030-12-31 23:59:00", table.at(row))
    })
}

fn from_prometheus(name: &str, text: &str) -> Result<Traces> {
    let reply: Value =
        serde_json::from_str(text).map_err(|error| anyhow::anyhow!("{name}:{}: {error}", error.line()))?;
    ensure!(reply["status"] != "error", "{name}: the query failed: {}", reply["error"]);
    let all = [&reply["data"]["result"], &reply["result"], &reply].into_iter().find_map(Value::as_array);
    let mut traces = Traces::new();
    for series in all.with_context(|| format!("{name} has no data.result, as a Prometheus query's reply has"))? {
        let labels = &series["metric"];
        let own = || {
            labels.as_object().into_iter().flatten().filter(|(label, _)| *label != "__name__").map(|(_, value)| value)
        };
        let service = SERVICE
            .iter()
            .map(|label| &labels[label])
            .chain(own().filter(|_| own().count() == 1))
            .find_map(Value::as_str);
        let samples =
            series["values"].as_array().with_context(|| format!("{name}: {labels} has no values; use query_range"))?;
        let sample = |pair: &Value| {
            let rate = pair[1].as_str().and_then(|text| text.parse().ok()).or(pair[1].as_f64());
            let sample =
                pair[0].as_f64().zip(rate).filter(|(_, rate): &(f64, f64)| rate.is_nan() || (0.0..1e15).contains(rate));
            sample.with_context(|| format!("{name}: {labels} has the sample {pair}, which is not a time and a rate"))
        };
        let mut samples = samples.iter().map(sample).collect::<Result<Vec<_>>>()?;
        samples.retain(|(_, rate)| !rate.is_nan());
        let service = service.unwrap_or("requests");
        ensure!(
            traces.insert(service.into(), samples).is_none(),
            "{name} has several series for {service}; query sum by (service)"
        );
    }
    traces.retain(|_, samples| !samples.is_empty());
    Ok(traces)
}

#[cfg(test)]
mod tests {
    use super::{super::table::decode, *};

    #[test]
    fn one_trace_is_read_however_it_was_saved() {
        let wide: Vec<u8> =
            "\u{feff}Time\ta\r\n0\t1.5\r\n60\t1200\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let spellings: [&[u8]; 7] = [
            b"time_s,service,requests_per_s\n60,a,1200\n0,a,1.5\n",
            b"sep=;\r\nLoad \xe9t\xe9;;\r\n\r\nService;Time;Rate\r\na;0;1,5\r\n;;\r\na;60;1.200\r\n",
            b"\xef\xbb\xbf\"Time\",\"a\"\n2030-01-01 23:59:30,1.5\n2030-01-02 00:00:00,\n2030-01-02 00:00:30,\"1,200\"",
            b"timestamp,a\n2030-01-01T01:00:00+01:00,1.5\n2030-01-01T00:01:00Z,1.2e3",
            b"time,a,remarks\n1900000000000,1.5,checked\n1900000060000,1200,",
            br#"{"data":{"result":[{"metric":{"job":"a"},"values":[[100,"1.5"],[130,"NaN"],[160,"1200"]]}]}}"#,
            &wide,
        ];
        for bytes in spellings {
            assert_eq!(parse("t", &decode(bytes)).unwrap(), [("a".into(), vec![(0.0, 1.5), (60.0, 1200.0)])].into());
        }
    }

    #[test]
    fn a_bad_trace_names_the_line_and_the_cause() {
        let cases = [
            ("time,a\n0,1\n\n60,lots", "t:4: a is \"lots\""),
            ("time,a\n0,-1", "t:2: a is \"-1\""),
            ("time,a\n0,1,5", "t:2: the row has more cells"),
            ("time,a\n01/02/2030 10:00,1", "t:2: the time \"01/02/2030 10:00\""),
            ("time,a\n0,1\n0,2", "a has two rates"),
            ("time,service,rate\n0,a,1\n60,A.,1", "spell a service one way"),
            ("time,a\n46095.4,1\n46095.5,1", "save them as dates"),
            ("time;a\n0;1.200\n60;900", "t:2: 1.200 may have a decimal point or"),
            ("when,a\n0,1", "no header row has a column named time_s"),
            ("time,a\n", "t has no samples"),
            (r#"{"data":{"result":[{"metric":{},"value":[1,"1"]}]}}"#, "use query_range"),
        ];
        for (text, expected) in cases {
            let error = parse("t", text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
