//! Which metric gives which figure.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{
    Report,
    figures::{Cluster, Job, Lender, Usage},
    prometheus::Series,
    source::Source,
};
use crate::page::Line;

const HOUR: f64 = 3600.0;
const KILOWATT_HOUR: f64 = 3.6e6;
const PLOTTED_POINTS: i64 = 500;

type Field<T> = fn(&mut T) -> &mut Option<f64>;

/// Each entry has a counter, its unit and its figure.
type Counters<T, const N: usize> = [(&'static str, f64, Field<T>); N];

const OF_CLUSTER: Counters<Cluster, 3> = [
    (r#"gleaner_surplus_core_seconds_total{mode="Enforce"}"#, HOUR, |it| &mut it.surplus_core_hours),
    (r#"gleaner_surplus_core_seconds_total{mode="Observe"}"#, HOUR, |it| &mut it.would_lend_core_hours),
    ("gleaner_gpu_energy_joules_total", KILOWATT_HOUR, |it| &mut it.all_gpus_kwh),
];
const OF_BORROWERS: Counters<Usage, 4> = [
    (r#"gleaner_lent_core_seconds_total{zone="online"}"#, HOUR, |it| &mut it.online_core_hours),
    (r#"gleaner_lent_core_seconds_total{zone="offline"}"#, HOUR, |it| &mut it.offline_core_hours),
    ("gleaner_used_core_seconds_total", HOUR, |it| &mut it.used_core_hours),
    ("gleaner_offline_rows_total", 1.0, |it| &mut it.rows),
];
const OF_SERVICES: Counters<Usage, 8> = [
    ("gleaner_router_lent_core_answers_total", 1.0, |it| &mut it.lent_core_requests),
    ("gleaner_service_gpu_requests_total", 1.0, |it| &mut it.gpu_requests),
    ("gleaner_service_gpu_output_tokens_total", 1.0, |it| &mut it.gpu_output_tokens),
    ("gleaner_service_gpu_energy_joules_total", KILOWATT_HOUR, |it| &mut it.gpu_kwh),
    ("gleaner_service_gpu_modelled_saving_joules_total", KILOWATT_HOUR, |it| &mut it.modelled_saving_kwh),
    ("gleaner_service_gpu_possible_saving_joules_total", KILOWATT_HOUR, |it| &mut it.would_save_kwh),
    ("gleaner_service_gpu_governed_window_joules_total", KILOWATT_HOUR, |it| &mut it.governed_window_kwh),
    ("gleaner_service_gpu_stock_window_joules_total", KILOWATT_HOUR, |it| &mut it.stock_window_kwh),
];
const OF_LENDERS: Counters<Lender, 2> = [
    (r#"gleaner_credited_core_seconds_total{mode="Enforce"}"#, HOUR, |it| &mut it.credited_core_hours),
    (r#"gleaner_credited_core_seconds_total{mode="Observe"}"#, HOUR, |it| &mut it.would_lend_core_hours),
];

pub(super) struct Plot {
    pub title: &'static str,
    pub lines: Vec<Line>,
    /// A line's points are this many hours apart, unless data is missing.
    pub spacing: f64,
}

pub(super) async fn report(source: &Source<'_>) -> Result<Report> {
    let mut report = Report { from: source.from, until: source.until, ..Report::default() };
    report.hours_with_data = source.hours_of("vector(1)").await?.iter().filter_map(sum).sum();
    ensure!(
        report.hours_with_data > 0.0,
        "Prometheus has no metric of Gleaner's from that period; see the chart's monitoring.serviceMonitors"
    );
    for (counter, unit, field) in OF_CLUSTER {
        *field(&mut report.cluster) = source.growth(counter, "", unit).await?.first().and_then(sum);
    }
    measure_usage(source, &mut report).await?;
    report.lenders = lenders(source).await?;
    report.training_jobs = jobs(source).await?;
    Ok(report)
}

async fn measure_usage(source: &Source<'_>, Report { total, namespaces, services, .. }: &mut Report) -> Result<()> {
    let mut enter = |all: Vec<Series>, label: &str, field: Field<Usage>| {
        for (series, value) in all.iter().filter_map(|series| Some((series, sum(series)?))) {
            let Some(namespace) = source.namespace_of(series, label) else { continue };
            add(field(total), value);
            add(field(namespaces.entry(namespace.clone()).or_default()), value);
            if let Some(service) = series.labels.get("inference") {
                add(field(services.entry(format!("{namespace}/{service}")).or_default()), value);
            }
        }
    };
    for (counter, unit, field) in OF_BORROWERS {
        enter(source.growth(counter, "borrower_namespace", unit).await?, "borrower_namespace", field);
    }
    for (counter, unit, field) in OF_SERVICES {
        enter(source.growth(counter, "inference_namespace, inference", unit).await?, "inference_namespace", field);
    }
    let held = "count by (inference_namespace, inference) \
        (group by (inference_namespace, inference, gpu) (gleaner_gpu_holder_info))";
    enter(source.hours_of(held).await?, "inference_namespace", |it| &mut it.gpu_hours);

    for usage in namespaces.values_mut().chain(services.values_mut()).chain([total]) {
        let windows = usage.governed_window_kwh.zip(usage.stock_window_kwh.filter(|stock| *stock > 0.0));
        usage.measured_saving_percent = windows.map(|(governed, stock)| 100.0 * (1.0 - governed / stock));
    }
    Ok(())
}

async fn lenders(source: &Source<'_>) -> Result<BTreeMap<String, Lender>> {
    let mut lenders = BTreeMap::<_, Lender>::new();
    let mut enter = |all: Vec<Series>, label: &str, field: Field<Lender>| {
        for (namespace, value) in all.iter().filter_map(|series| source.namespace_of(series, label).zip(sum(series))) {
            add(field(lenders.entry(namespace.clone()).or_default()), value);
        }
    };
    for (counter, unit, field) in OF_LENDERS {
        enter(source.growth(counter, "training_namespace", unit).await?, "training_namespace", field);
    }
    // Two leaders' series overlap for a moment at a failover.
    let [gpus, slowdown, margin] = ["gpus", "slowdown_ratio", "slowdown_margin_ratio"]
        .map(|name| format!("max by (namespace, training_job) (gleaner_training_{name})"));
    // Steps that take a tenth longer lose an eleventh of the time.
    let hours: [(String, Field<Lender>); 4] = [
        (gpus.clone(), |it| &mut it.gpu_hours),
        (format!("{gpus} and {slowdown}"), |it| &mut it.measured_gpu_hours),
        (format!("{gpus} * {slowdown} / (1 + {slowdown})"), |it| &mut it.lost_gpu_hours),
        (format!("{gpus} * {margin}"), |it| &mut it.lost_gpu_hours_margin),
    ];
    for (gauge, field) in hours {
        enter(source.hours_of(&format!("sum by (namespace) ({gauge})")).await?, "namespace", field);
    }
    Ok(lenders)
}

/// Returns each job's mean slowdown. Each leader of the operator has series of its own, so samples are pooled before
/// they are averaged.
async fn jobs(source: &Source<'_>) -> Result<BTreeMap<String, Job>> {
    let gauges: [(&str, Field<Job>); 3] = [
        ("slowdown", |it| &mut it.slowdown_percent),
        ("slowdown_margin", |it| &mut it.margin_percent),
        ("slowdown_budget", |it| &mut it.budget_percent),
    ];
    let mut jobs = BTreeMap::<_, Job>::new();
    for (name, field) in gauges {
        let [total, count] = ["sum", "count"].map(|of| {
            let seconds = source.seconds();
            format!("sum by (namespace, training_job) ({of}_over_time(gleaner_training_{name}_ratio[{seconds}s]))")
        });
        for series in source.at_the_end(&format!("100 * {total} / {count}")).await? {
            if let Some((namespace, job)) =
                source.namespace_of(&series, "namespace").zip(series.labels.get("training_job"))
            {
                *field(jobs.entry(format!("{namespace}/{job}")).or_default()) = sum(&series);
            }
        }
    }
    Ok(jobs)
}

/// Returns the plots that have anything to show.
pub(super) async fn plots(source: &Source<'_>) -> Result<Vec<Plot>> {
    let cores = [
        ("On offer", r#"gleaner_surplus_core_seconds_total{mode="Enforce"}"#, None),
        ("Would be on offer under Enforce", r#"gleaner_surplus_core_seconds_total{mode="Observe"}"#, None),
        ("Granted", "gleaner_lent_core_seconds_total", Some("borrower_namespace")),
        ("Used", "gleaner_used_core_seconds_total", Some("borrower_namespace")),
    ];
    let service = Some("inference_namespace");
    let power = [
        ("Drawn", "gleaner_service_gpu_energy_joules_total", service),
        ("Saved, by the model", "gleaner_service_gpu_modelled_saving_joules_total", service),
        ("Would be saved under Enforce, by the model", "gleaner_service_gpu_possible_saving_joules_total", service),
    ];
    let step = (source.seconds() / PLOTTED_POINTS).max(60);
    let mut plots = Vec::new();
    for (title, counters) in [("Cores", &cores[..]), ("Services' GPUs, in watts", &power)] {
        let mut lines = Vec::new();
        for &(name, counter, label) in counters {
            let points = rate_over_time(source, counter, label, step).await?;
            lines.extend(points.iter().any(|(_, rate)| *rate > 0.0).then(|| (name.into(), points)));
        }
        plots.extend((!lines.is_empty()).then(|| Plot { title, lines, spacing: step as f64 / HOUR }));
    }
    Ok(plots)
}

/// Returns a counter's rate against the hours since the period began. `label` holds its namespace, if it has one.
async fn rate_over_time(source: &Source<'_>, counter: &str, label: Option<&str>, step: i64) -> Result<Vec<(f64, f64)>> {
    let by = label.unwrap_or_default();
    let window = step.max(300);
    // A window that begins or ends in an outage would show a dip.
    let is_whole = format!("(group(gleaner_build_info) and group(gleaner_build_info offset {window}s))");
    let query = format!("sum by ({by}) (rate({counter}[{window}s])) and on () {is_whole}");
    let all = source.over_time(&query, step).await?;
    let wanted = all.iter().filter(|series| label.is_none_or(|label| source.namespace_of(series, label).is_some()));
    let mut rates = BTreeMap::<_, f64>::new();
    wanted.flat_map(|series| &series.points).for_each(|(at, rate)| *rates.entry(*at).or_default() += rate);
    Ok(rates.into_iter().map(|(at, rate)| ((at - source.from.as_second()) as f64 / HOUR, rate)).collect())
}

fn sum(series: &Series) -> Option<f64> {
    series.points.iter().map(|(_, value)| *value).reduce(|sum, value| sum + value)
}

fn add(figure: &mut Option<f64>, value: f64) {
    *figure.get_or_insert(0.0) += value;
}
