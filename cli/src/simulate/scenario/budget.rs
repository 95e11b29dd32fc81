//! Checks a scenario's `powerBudget`, as the API server checks that of a `GleanerConfig`.

use anyhow::{Result, bail, ensure};
use gleaner_crds::{selects, yaml};
use serde_json::Value;

use super::file::File;

/// `at` returns the place in the scenario of the last of some words.
pub fn check(file: &File, text: &str, at: impl Fn(&[&str]) -> String) -> Result<()> {
    let Some(budget) = &file.power_budget else { return Ok(()) };
    let written: Value = yaml::from_str(text)?;
    if let Some((field, value)) = ignored_field(&written["powerBudget"], &serde_json::to_value(budget)?) {
        let place = at(&["powerBudget", field]);
        // Within braces, YAML reads 9,000 as a 9 and then a field with no value.
        ensure!(
            !value.is_null(),
            "{place}: {field} has no value in powerBudget; give it one, as a number with no commas"
        );
        bail!("{place}: powerBudget has no field named {field}");
    }
    let of_groups = budget.groups.iter().map(|group| (group.watts, &group.schedule));
    let limits = of_groups.chain([(budget.watts, &budget.schedule)]);
    let mut watts = limits.flat_map(|(watts, schedule)| schedule.iter().map(|window| window.watts).chain(watts));
    ensure!(watts.all(|it| it > 0), "{}: watts must be above 0; for no limit, leave it out", at(&["powerBudget", "0"]));
    let name = &budget.time_zone;
    ensure!(budget.zone().is_some(), "{}: {name} is not a time zone, such as Europe/Paris", at(&["timeZone"]));
    for group in &budget.groups {
        let has_limit = group.watts.is_some() || !group.schedule.is_empty();
        ensure!(has_limit, "{}: the group {} needs watts or a schedule", at(&["groups", &group.name]), group.name);
        ensure!(
            file.servers.iter().any(|servers| selects(&group.node_selector, &servers.labels)),
            "{}: the group {} selects no servers; give them labels",
            at(&["groups", &group.name]),
            group.name
        );
    }
    Ok(())
}

/// Returns a field that was written and not read, with its value. The API's types pass over unknown fields, so a mistyped limit would
/// be no limit.
fn ignored_field<'a>(written: &'a Value, read: &Value) -> Option<(&'a str, &'a Value)> {
    match written {
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| ignored_field(item, &read[index])),
        Value::Object(fields) => fields.iter().find_map(|(name, value)| match read.get(name) {
            Some(read) => ignored_field(value, read),
            None => (*value != Value::Array(Vec::new())).then_some((name.as_str(), value)),
        }),
        _ => None,
    }
}
