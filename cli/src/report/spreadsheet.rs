//! A report as one CSV table, with a row for each subject and a column for each figure.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    Report,
    figures::{Cluster, Job, Lender, Usage},
};

/// The columns are the same whatever is known, so that the reports of several periods can be stacked.
pub(super) fn csv(report: &Report) -> Result<String> {
    let kinds = [json!(Cluster::default()), json!(Usage::default()), json!(Lender::default()), json!(Job::default())];
    let mut keys = Vec::new();
    for key in kinds.iter().filter_map(Value::as_object).flat_map(Map::keys) {
        keys.extend((!keys.contains(&key.as_str())).then_some(key.as_str()));
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["from", "until", "hoursWithData", "currency", "kind", "name"].iter().chain(&keys))?;
    let whole = [("cluster", String::new(), json!(report.cluster)), ("total", String::new(), json!(report.total))];
    let subjects = (whole.into_iter())
        .chain(each("namespace", &report.namespaces))
        .chain(each("service", &report.services))
        .chain(each("lender", &report.lenders))
        .chain(each("trainingJob", &report.training_jobs));
    for (kind, name, figures) in subjects {
        // Spreadsheets read this form as a time, and not the one with a T and a Z.
        let period = [report.from, report.until].map(|time| time.strftime("%F %T").to_string());
        let currency = as_text(report.prices.currency.as_deref().unwrap_or_default());
        let subject = [number(report.hours_with_data), currency, kind.into(), as_text(&name)];
        let figures = keys.iter().map(|key| figures[key].as_f64().map(number).unwrap_or_default());
        writer.write_record(period.into_iter().chain(subject).chain(figures))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn each(
    kind: &'static str,
    named: &BTreeMap<String, impl Serialize>,
) -> impl Iterator<Item = (&'static str, String, Value)> {
    named.iter().map(move |(name, figures)| (kind, name.clone(), json!(figures)))
}

fn number(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

/// Keeps a spreadsheet from running text as a formula.
fn as_text(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}") } else { text.into() }
}
