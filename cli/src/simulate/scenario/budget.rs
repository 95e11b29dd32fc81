//! Checks a scenario's `powerBudget`, as the API server checks that of a `GleanerConfig`.

use anyhow::{Result, bail, ensure};
use gleaner_crds::{selects, yaml};
use serde_json::Value;

use super::file::File;

/// `at` returns the place in the scenario of the last of some words.
pub fn check(file: &File, text: &str, at: impl Fn(&[&str]) -> String) -> Result<()> {
    let Some(budget) = &file.power_budget else { return Ok(()) };
    let written: Value = yaml::from_str(text)?;
    if let Some(field) = ignored_field(&written["powerBudget"], &serde_json::to_value(budget)?) {
        bail!("{}: powerBudget has no field named {field}", at(&["powerBudget", field]));
    }
    let name = &budget.time_zone;
    ensure!(budget.zone().is_some(), "{}: {name} is not a time zone, such as Europe/Paris", at(&["timeZone"]));
    for group in &budget.groups {
        ensure!(
            file.servers.iter().any(|servers| selects(&group.node_selector, &servers.labels)),
            "{}: the group {} selects no servers; give them labels",
            at(&["groups", &group.name]),
            group.name
        );
    }
    Ok(())
}

/// Returns a field that was written and not read. The API's types pass over unknown fields, so a mistyped limit would
/// be no limit.
fn ignored_field<'a>(written: &'a Value, read: &Value) -> Option<&'a str> {
    match written {
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| ignored_field(item, &read[index])),
        Value::Object(fields) => fields.iter().find_map(|(name, value)| match read.get(name) {
            Some(read) => ignored_field(value, read),
            None => (!value.is_null() && *value != Value::Array(Vec::new())).then_some(name.as_str()),
        }),
        _ => None,
    }
}
