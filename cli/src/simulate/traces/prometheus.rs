//! Samples from the reply to a Prometheus range query.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{SERVICE, Samples};

pub fn read(name: &str, text: &str) -> Result<Samples> {
    let reply: Value =
        serde_json::from_str(text).map_err(|error| anyhow::anyhow!("{name}:{}: {error}", error.line()))?;
    ensure!(reply["status"] != "error", "{name}: the query failed: {}", reply["error"]);
    let all = [&reply["data"]["result"], &reply["result"], &reply].into_iter().find_map(Value::as_array);
    let mut traces = Samples::new();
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
        let samples = samples.iter().map(sample).collect::<Result<Vec<_>>>()?;
        // A function such as rate() drops the metric's name.
        let is_counter = |metric: &str| metric.ends_with("_total") || metric.ends_with("_count");
        ensure!(
            !labels["__name__"].as_str().is_some_and(is_counter),
            "{name}: {labels} is a counter, and not a rate; query rate(...[5m])"
        );
        let service = service.unwrap_or("requests");
        ensure!(
            traces.insert(service.into(), samples).is_none(),
            "{name} has several series for {service}; query sum by (service)"
        );
    }
    Ok(with_absences(traces))
}

/// Marks where a series has no value. A reply just leaves out those steps.
fn with_absences(mut traces: Samples) -> Samples {
    for samples in traces.values_mut() {
        let intervals = || samples.windows(2).map(|pair| (pair[0].0, pair[1].0 - pair[0].0));
        let step = intervals().map(|(_, length)| length).fold(f64::INFINITY, f64::min);
        let gaps = intervals().filter(|(_, length)| *length > 1.5 * step);
        samples.extend(Vec::from_iter(gaps.map(|(start, length)| (start + length / 2.0, f64::NAN))));
    }
    traces
}
