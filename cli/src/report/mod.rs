//! `gleaner report`: what was lent, what it cost training, and the energy used and saved.

mod prometheus;

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use k8s_openapi::jiff::Timestamp;
use reqwest::Url;
use serde::Serialize;

use self::prometheus::{Prometheus, Sample};
use crate::{
    connection::Connection,
    output::{Format, figure, table},
};

const HOUR: f64 = 3600.0;
const KILOWATT_HOUR: f64 = 3.6e6;

#[derive(Args)]
pub struct Options {
    /// Its URL. By default, the Service prometheus-operated. $GLEANER_PROMETHEUS_TOKEN may hold a bearer token
    #[arg(long, env = "GLEANER_PROMETHEUS", hide_env_values = true, value_name = "URL")]
    prometheus: Option<Url>,
    /// How far to look back
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    period: Duration,
    /// The period's end, such as 2027-01-01T00:00:00Z. By default, now
    #[arg(long)]
    until: Option<Timestamp>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    from: Timestamp,
    until: Timestamp,
    /// These three figures cover the whole cluster, since they belong to nodes.
    surplus_core_hours: Option<f64>,
    would_lend_core_hours: Option<f64>,
    all_gpus_kwh: Option<f64>,
    total: Usage,
    namespaces: BTreeMap<String, Usage>,
    training_jobs: BTreeMap<String, Slowdown>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Usage {
    online_core_hours: Option<f64>,
    offline_core_hours: Option<f64>,
    gpu_kwh: Option<f64>,
    modelled_saving_kwh: Option<f64>,
    /// Services in Observe mode would have saved this much under Enforce.
    would_save_kwh: Option<f64>,
    governed_window_kwh: Option<f64>,
    stock_window_kwh: Option<f64>,
    measured_saving_percent: Option<f64>,
}

/// Holds a training job's means over the period.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Slowdown {
    slowdown_percent: Option<f64>,
    margin_percent: Option<f64>,
    budget_percent: Option<f64>,
}

type Field<T> = fn(&mut T) -> &mut Option<f64>;

const OF_BORROWERS: [(&str, Field<Usage>); 2] =
    [("online", |it| &mut it.online_core_hours), ("offline", |it| &mut it.offline_core_hours)];
const OF_SERVICES: [(&str, Field<Usage>); 5] = [
    ("energy", |it| &mut it.gpu_kwh),
    ("modelled_saving", |it| &mut it.modelled_saving_kwh),
    ("possible_saving", |it| &mut it.would_save_kwh),
    ("governed_window", |it| &mut it.governed_window_kwh),
    ("stock_window", |it| &mut it.stock_window_kwh),
];
const OF_JOBS: [(&str, Field<Slowdown>); 3] = [
    ("slowdown", |it| &mut it.slowdown_percent),
    ("slowdown_margin", |it| &mut it.margin_percent),
    ("slowdown_budget", |it| &mut it.budget_percent),
];

pub async fn run(options: &Options, connection: &Connection) -> Result<()> {
    ensure!(options.period >= Duration::from_secs(60), "--period must be at least a minute");
    let until = options.until.map_or_else(|| Timestamp::from_second(Timestamp::now().as_second()), Ok)?;
    let from = until.checked_sub(options.period).ok().context("--period is too long")?;
    let prometheus = Prometheus::find(options.prometheus.as_ref(), connection).await?;
    let source =
        Source { prometheus, seconds: options.period.as_secs(), until, namespace: connection.namespace.as_deref() };
    let scraped = source.query(&format!("count(count_over_time(gleaner_build_info[{}s]))", source.seconds)).await?;
    ensure!(
        !scraped.is_empty(),
        "Prometheus has no metric of Gleaner's from that period; see the chart's monitoring.serviceMonitors"
    );

    let (total, namespaces) = source.usage().await?;
    options.output.print(&Report {
        from,
        until,
        surplus_core_hours: source.sum(r#"gleaner_surplus_core_seconds_total{mode="Enforce"}"#, HOUR).await?,
        would_lend_core_hours: source.sum(r#"gleaner_surplus_core_seconds_total{mode="Observe"}"#, HOUR).await?,
        all_gpus_kwh: source.sum("gleaner_gpu_energy_joules_total", KILOWATT_HOUR).await?,
        total,
        namespaces,
        training_jobs: source.slowdowns().await?,
    })
}

struct Source<'a> {
    prometheus: Prometheus,
    seconds: u64,
    until: Timestamp,
    /// The namespace filters the answers, so that no text of the user's goes into a query.
    namespace: Option<&'a str>,
}

impl Source<'_> {
    async fn query(&self, query: &str) -> Result<Vec<Sample>> {
        self.prometheus.query(query, self.until.as_second()).await
    }

    async fn growth(&self, counter: &str, by: &str, unit: f64) -> Result<Vec<Sample>> {
        self.query(&format!("sum by ({by}) (increase({counter}[{}s])) / {unit}", self.seconds)).await
    }

    async fn sum(&self, counter: &str, unit: f64) -> Result<Option<f64>> {
        Ok(self.growth(counter, "", unit).await?.first().map(|sample| sample.value))
    }

    fn wanted_namespace<'s>(&self, sample: &'s Sample, label: &str) -> Option<&'s String> {
        sample.labels.get(label).filter(|namespace| self.namespace.is_none_or(|wanted| wanted == *namespace))
    }

    /// Returns the usage in all, and by namespace.
    async fn usage(&self) -> Result<(Usage, BTreeMap<String, Usage>)> {
        let lent = OF_BORROWERS.map(|(zone, field)| {
            (format!(r#"gleaner_lent_core_seconds_total{{zone="{zone}"}}"#), "borrower_namespace", HOUR, field)
        });
        let energy = OF_SERVICES.map(|(name, field)| {
            (format!("gleaner_service_gpu_{name}_joules_total"), "inference_namespace", KILOWATT_HOUR, field)
        });
        let (mut total, mut namespaces) = (Usage::default(), BTreeMap::<_, Usage>::new());
        for (counter, label, unit, field) in lent.into_iter().chain(energy) {
            for sample in self.growth(&counter, label, unit).await? {
                let Some(namespace) = self.wanted_namespace(&sample, label) else { continue };
                *field(namespaces.entry(namespace.clone()).or_default()) = Some(sample.value);
                *field(&mut total).get_or_insert(0.0) += sample.value;
            }
        }
        for usage in namespaces.values_mut().chain([&mut total]) {
            let windows = usage.governed_window_kwh.zip(usage.stock_window_kwh.filter(|stock| *stock > 0.0));
            usage.measured_saving_percent = windows.map(|(governed, stock)| 100.0 * (1.0 - governed / stock));
        }
        Ok((total, namespaces))
    }

    /// Returns each job's mean slowdown. Each leader of the operator has series of its own, so samples are pooled
    /// before they are averaged.
    async fn slowdowns(&self) -> Result<BTreeMap<String, Slowdown>> {
        let mut jobs = BTreeMap::<_, Slowdown>::new();
        for (name, field) in OF_JOBS {
            let [sum, count] = ["sum", "count"].map(|of| {
                format!(
                    "sum by (namespace, training_job) ({of}_over_time(gleaner_training_{name}_ratio[{}s]))",
                    self.seconds
                )
            });
            for sample in self.query(&format!("100 * {sum} / {count}")).await? {
                if let Some((namespace, job)) =
                    self.wanted_namespace(&sample, "namespace").zip(sample.labels.get("training_job"))
                {
                    *field(jobs.entry(format!("{namespace}/{job}")).or_default()) = Some(sample.value);
                }
            }
        }
        Ok(jobs)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "From {} to {}", self.from, self.until)?;
        let [surplus, observed] = [self.surplus_core_hours, self.would_lend_core_hours].map(|hours| figure(hours, 2));
        writeln!(
            f,
            "Core-hours that training left idle: {surplus} on offer, and {observed} that Observe would have offered"
        )?;
        writeln!(f, "Energy of all GPUs, training's included: {} kWh", figure(self.all_gpus_kwh, 3))?;

        let rows =
            || self.namespaces.iter().map(|(name, usage)| (name.as_str(), usage)).chain([("(total)", &self.total)]);
        let cores = rows().filter(|(_, it)| it.online_core_hours.or(it.offline_core_hours).is_some());
        let cores =
            cores.map(|(name, it)| [name.into(), figure(it.online_core_hours, 2), figure(it.offline_core_hours, 2)]);
        let energy = rows().filter(|(_, it)| it.gpu_kwh.is_some()).map(|(name, it)| {
            let [used, saved, possible] =
                [it.gpu_kwh, it.modelled_saving_kwh, it.would_save_kwh].map(|kwh| figure(kwh, 3));
            [name.into(), used, saved, possible, figure(it.measured_saving_percent, 1)]
        });
        let jobs = self.training_jobs.iter().map(|(name, it)| {
            let measured =
                it.slowdown_percent.map(|slowdown| format!("{slowdown:.1} ± {}", figure(it.margin_percent, 1)));
            [name.clone(), measured.unwrap_or("not measured".into()), figure(it.budget_percent, 1)]
        });
        let sections = [
            ("Core-hours lent", table(["NAMESPACE", "ONLINE", "OFFLINE"], cores)),
            ("Mean slowdown from offline work, in percent", table(["TRAINING JOB", "SLOWDOWN", "BUDGET"], jobs)),
            (
                "Services' GPU energy. kWh saved are modelled, against the highest clock; % is measured, against stock windows",
                table(["NAMESPACE", "KWH USED", "KWH SAVED", "KWH OBSERVE WOULD SAVE", "% SAVED"], energy),
            ),
        ];
        sections
            .iter()
            .filter(|(_, table)| !table.is_empty())
            .try_for_each(|(title, table)| write!(f, "\n{title}\n{table}"))
    }
}
