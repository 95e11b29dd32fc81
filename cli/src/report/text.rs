//! A report in words and tables, which the terminal and the page share.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::{
    Report,
    figures::{Job, Lender, Usage},
};
use crate::output::{columns, count, figure};

pub(super) const TOTAL: &str = "(total)";

pub(super) struct Table {
    pub title: &'static str,
    pub note: &'static str,
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// Each column has a heading, a number of decimals and a figure. A `$` in the heading stands for the currency.
type Columns<'a, T> = &'a [(&'a str, usize, fn(&T) -> Option<f64>)];

const BORROWED: Columns<Usage> = &[
    ("Granted online", 2, |it| it.online_core_hours),
    ("Granted offline", 2, |it| it.offline_core_hours),
    ("Used", 2, |it| it.used_core_hours),
    ("Worth$", 2, |it| it.used_cores_worth),
    ("Requests", 0, |it| it.lent_core_requests),
    ("Rows", 0, |it| it.rows),
];
const LENT: Columns<Lender> = &[
    ("Core-hours used", 2, |it| it.credited_core_hours),
    ("Credit$", 2, |it| it.credit),
    ("Would lend", 2, |it| it.would_lend_core_hours.filter(|hours| *hours > 0.0)),
    ("GPU-hours", 1, |it| it.gpu_hours),
    ("GPU-hours measured", 1, |it| it.measured_gpu_hours),
    ("GPU-hours lost", 2, |it| it.lost_gpu_hours),
    ("Margin", 2, |it| it.lost_gpu_hours_margin),
    ("Cost$", 2, |it| it.cost),
];
const SLOWED: Columns<Job> = &[
    ("Slowdown", 1, |it| it.slowdown_percent),
    ("Margin", 1, |it| it.margin_percent),
    ("Budget", 1, |it| it.budget_percent),
];
const DRAWN: Columns<Usage> = &[
    ("GPU-hours", 1, |it| it.gpu_hours),
    ("GPU cost$", 2, |it| it.gpu_hours_cost),
    ("kWh", 3, |it| it.gpu_kwh),
    ("Energy cost$", 2, |it| it.energy_cost),
    ("kg CO2", 1, |it| it.co2_kg),
    ("Requests", 0, |it| it.gpu_requests),
    ("Tokens", 0, |it| it.gpu_output_tokens.filter(|tokens| *tokens > 0.0)),
];
const SAVED: Columns<Usage> = &[
    ("kWh", 3, |it| it.modelled_saving_kwh),
    ("Money$", 2, |it| it.modelled_saving_money),
    ("kg CO2", 1, |it| it.modelled_saving_co2_kg),
    ("Measured %", 1, |it| it.measured_saving_percent),
    ("Would save kWh", 3, |it| it.would_save_kwh.filter(|kwh| *kwh > 0.0)),
];

impl Report {
    pub fn coverage(&self) -> String {
        let period = self.until.duration_since(self.from).unsigned_abs();
        let with_data = Duration::from_mins((self.hours_with_data * 60.0).round() as u64);
        if with_data + Duration::from_mins(1) > period {
            return "Prometheus has data for the whole period.".into();
        }
        let [part, whole] = [with_data, period].map(|time| match time.as_secs() / 60 {
            minutes @ ..120 => count(minutes as i32, "minute"),
            minutes => format!("{} hours", (minutes as f64 / 6.0).round() / 10.0),
        });
        let percent = (1e3 * with_data.div_duration_f64(period)).floor() / 10.0;
        let percent = if percent > 0.0 { percent.to_string() } else { "under 0.1".into() };
        format!("Prometheus has data for only {part} of these {whole} ({percent}%). Nothing is scaled up to the rest.")
    }

    /// Returns the sentences that sum the report up. Each is left out if nothing happened.
    pub fn summary(&self) -> Vec<String> {
        let Self { cluster, total, .. } = self;
        let some = |amount: Option<f64>| amount.filter(|amount| *amount > 0.0);
        let energy = |kwh: f64, money: Option<f64>, co2: Option<f64>| {
            let worth = [money.map(|it| self.money(it)), co2.map(|kg| format!("{kg:.1} kg of CO2"))];
            let worth = worth.into_iter().flatten().collect::<Vec<_>>().join(", ");
            format!("{kwh:.3} kWh ({worth})").replace(" ()", "")
        };
        let worth = |before: &str, money: Option<f64>, after: &str| {
            money.map(|money| format!(", {before} {}{after}", self.money(money))).unwrap_or_default()
        };
        let sentences = [
            some(cluster.surplus_core_hours)
                .map(|hours| format!("The cluster's training left {hours:.2} core-hours on offer.")),
            some(total.used_core_hours).map(|hours| {
                format!("Inference used {hours:.2} lent core-hours{}.", worth("worth", total.used_cores_worth, ""))
            }),
            some(cluster.all_gpus_kwh).map(|kwh| {
                let used = energy(kwh, cluster.all_gpus_energy_cost, cluster.all_gpus_co2_kg);
                format!("All GPUs, training's included, used {used}.")
            }),
            some(total.modelled_saving_kwh).map(|kwh| {
                let saved = energy(kwh, total.modelled_saving_money, total.modelled_saving_co2_kg);
                format!("Lower clocks saved {saved}, by the model.")
            }),
            some(cluster.would_lend_core_hours).map(|hours| {
                let worth = worth("worth", cluster.would_lend_worth, " if all were used");
                format!("Enforce would have offered up to {hours:.2} core-hours that were only observed{worth}.")
            }),
            some(total.would_save_kwh).map(|kwh| {
                let saved = energy(kwh, total.would_save_money, total.would_save_co2_kg);
                format!("Enforce would have saved {saved} on services that were only observed, by the model.")
            }),
        ];
        sentences.into_iter().flatten().collect()
    }

    pub fn tables(&self) -> Vec<Table> {
        let tables = [
            Table {
                title: "Core-hours borrowed",
                note: "Use includes the gaps on training's own cores, which are not granted.",
                ..self.table("Namespace", &self.namespaces, Some(&self.total), BORROWED)
            },
            Table {
                title: "Lenders' credit and cost",
                note: "Lost GPU-hours cover only the measured ones, and only offline work's slowdown.",
                ..self.table("Namespace", &self.lenders, None, LENT)
            },
            Table {
                title: "Mean slowdown from offline work, in percent",
                note: "A dash means that it was not measured.",
                ..self.table("Training job", &self.training_jobs, None, SLOWED)
            },
            Table {
                title: "Services' GPUs",
                note: "Energy is measured, on the GPUs alone.",
                ..self.table("Service", &self.services, Some(&self.total), DRAWN)
            },
            Table {
                title: "Energy saved",
                note: "kWh are modelled, against the highest clock. The percent is measured, against stock windows.",
                ..self.table("Service", &self.services, Some(&self.total), SAVED)
            },
        ];
        tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
    }

    /// Lays out figures, without the rows and columns that have none.
    fn table<T>(&self, kind: &str, named: &BTreeMap<String, T>, total: Option<&T>, columns: Columns<T>) -> Table {
        let rows = named.iter().map(|(name, it)| (name.as_str(), it));
        let mut rows: Vec<_> = rows.filter(|(_, it)| columns.iter().any(|(.., of)| of(it).is_some())).collect();
        rows.extend(total.filter(|_| rows.len() > 1).map(|total| (TOTAL, total)));
        let columns: Vec<_> = columns.iter().filter(|(.., of)| rows.iter().any(|(_, it)| of(it).is_some())).collect();
        let currency = self.prices.currency.as_ref().map(|currency| format!(" ({currency})")).unwrap_or_default();
        let headings = columns.iter().map(|(heading, ..)| heading.replace('$', &currency));
        let row = |(name, it): &(&str, &T)| {
            let figures = columns.iter().map(|(_, decimals, of)| figure(of(it), *decimals));
            [name.to_string()].into_iter().chain(figures).collect()
        };
        let headings = [kind.into()].into_iter().chain(headings).collect();
        Table { title: "", note: "", headings, rows: rows.iter().map(row).collect() }
    }

    fn money(&self, amount: f64) -> String {
        format!("{amount:.2} {}", self.prices.currency.as_deref().unwrap_or("at your prices"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "From {} to {}\n{}\n", self.from, self.until, self.coverage())?;
        self.summary().iter().try_for_each(|sentence| writeln!(f, "{sentence}"))?;
        for Table { title, note, headings, rows } in self.tables() {
            let headings = headings.iter().map(|heading| heading.to_uppercase()).collect();
            write!(f, "\n{title}. {note}\n{}", columns(headings, rows))?;
        }
        Ok(())
    }
}
