//! A report as one page.

use k8s_openapi::jiff::SignedDuration;

use super::{
    Report,
    measure::Plot,
    text::{TOTAL, Table},
};
use crate::page::{self, escape};

pub(super) fn page(report: &Report, plots: &[Plot]) -> String {
    let [from, until] = [report.from, report.until].map(|time| time.strftime("%Y-%m-%d %H:%M"));
    let period = format!("{from} to {until} UTC");
    let mut body = format!("<h1>Gleaner, from {period}</h1><p><b>{}</b>\n", report.coverage());
    body.extend(report.summary().iter().map(|sentence| format!("<p>{}\n", escape(sentence))));
    let time = |hours: f64| {
        let time = report.from + SignedDuration::from_secs_f64(hours * 3600.0);
        time.strftime("%b %-d %H:%M").to_string()
    };
    for Plot { title, lines, spacing } in plots {
        body += &format!("<h2>{title}</h2>{}\n", page::plot(lines, 1.5 * spacing, time));
    }
    body.extend(report.tables().iter().map(table));
    body += &prices(report);
    page::document(&period, &body)
}

fn table(Table { title, note, headings, rows }: &Table) -> String {
    let cells =
        |tag: &str, cells: &[String]| cells.iter().map(|it| format!("<{tag}>{}", escape(it))).collect::<String>();
    let row = |row: &Vec<String>| {
        let class = if row[0] == TOTAL { " class=total" } else { "" };
        format!("<tr{class}>{}{}", cells("th", &row[..1]), cells("td", &row[1..]))
    };
    let rows: String = rows.iter().map(row).collect();
    let headings = cells("th", headings);
    format!("<h2>{title}</h2><p class=note>{note}<div class=wide><table><tr>{headings}{rows}</table></div>\n")
}

/// States the prices, since the page is read by people who did not choose them.
fn prices(Report { prices, .. }: &Report) -> String {
    let currency = escape(prices.currency.as_deref().unwrap_or_default());
    let given = [
        prices.per_kwh.map(|price| format!("{price} {currency} for a kWh")),
        prices.per_core_hour.map(|price| format!("{price} {currency} for a core-hour")),
        prices.per_gpu_hour.map(|price| format!("{price} {currency} for a GPU-hour")),
        prices.co2_grams_per_kwh.map(|grams| format!("{grams} g of CO2 for a kWh")),
    ];
    let given: Vec<_> = given.into_iter().flatten().collect();
    if given.is_empty() { String::new() } else { format!("<h2>Prices</h2><p>As given: {}.", given.join(", ")) }
}
