//! The chart's dashboards and alerts, and `gleaner report`, against a real Prometheus.

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, NODE, Namespace, SYSTEM, text},
    eventually,
    process::gleaner,
    prometheus::{self, Prometheus, list},
};
use serde_json::Value;

/// Sets a limit that holds nothing back, so that the budget has figures to show.
pub fn set_a_generous_power_budget() -> Result<()> {
    cluster::configure("powerBudget: {watts: 100000}")
}

/// Runs a service in `Observe` for a while, so that the figures of that mode have something to show too.
pub fn observe_a_service_for_a_while(namespace: Namespace, prometheus: &Prometheus) -> Result<()> {
    namespace.patch("onlineinference ranker", "{mode: Observe}")?;
    client::under_load(&namespace.service_url("ranker")?, Load::Low, || {
        eventually("Observe tells what it would save", || {
            ensure!(
                !prometheus.query("increase(gleaner_service_gpu_possible_saving_joules_total[1m]) > 0")?.is_empty()
            );
            Ok(())
        })
    })?;
    namespace.patch("onlineinference ranker", "{mode: Enforce}")
}

pub fn every_dashboard_query_has_data(namespace: Namespace, prometheus: &Prometheus) -> Result<()> {
    let values = [
        // This service generates no tokens, but the series that would count them must be there.
        ("[$__rate_interval])) > 0)", "[$__rate_interval])) >= 0)"),
        ("$__rate_interval", "1m"),
        ("$__range", "1h"),
        ("$node", NODE),
        ("$namespace", namespace.0),
        ("$service", "ranker"),
    ];
    let filled = |query: &str| values.iter().fold(query.to_owned(), |query, (name, value)| query.replace(name, value));
    let dashboards = SYSTEM.get("configmaps --selector grafana_dashboard=1")?;
    let files: Vec<_> =
        list(&dashboards["items"]).iter().flat_map(|it| it["data"].as_object()).flat_map(|it| it.values()).collect();
    assert_eq!(files.len(), 3);
    for file in files {
        let dashboard: Value = text(file, "").parse()?;
        for panel in list(&dashboard["panels"]) {
            assert!(!list(&panel["targets"]).is_empty(), "{} has no query", panel["title"]);
            for query in list(&panel["targets"]).iter().map(|target| filled(text(target, "/expr"))) {
                // A comparison drops NaN, which is no data.
                let series =
                    prometheus.query(&format!("count_over_time((({query}) > -Inf)[1h:5s])")).context(query.clone())?;
                assert!(!series.is_empty(), "{} in {} has no data: {query}", panel["title"], dashboard["title"]);
            }
        }
        for variable in list(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query") {
            let arguments = text(variable, "/query").trim_start_matches("label_values(").trim_end_matches(')');
            let (series, label) = arguments.rsplit_once(", ").context("not label_values")?;
            let wanted = filled(&format!("${}", text(variable, "/name")));
            assert!(prometheus.query(&filled(series))?.iter().any(|it| it["metric"][label] == wanted), "{variable}");
        }
    }
    Ok(())
}

/// promtool's tests make their own series, so this shows that the rules' series are real.
pub fn the_alerts_see_their_series_and_none_fires(prometheus: &Prometheus) -> Result<()> {
    for series in [
        r#"gleaner_training_slowdown_margin_ratio{training_job="counting", namespace="open"}"#,
        r#"gleaner_service_late_budget_ratio and on (inference_namespace, inference) gleaner_router_late_requests_total"#,
        r#"up{job="gleaner-agent-cores", endpoint="metrics", node="lab-node"}"#,
        r#"gleaner_watchdog_stale_journal{job="gleaner-agent-gpus", node="lab-node"} == 0"#,
        r#"gleaner_agent_ready{agent="agent-cores", node="lab-node"} == 1"#,
        "gleaner_operator_leader == 1",
        "gleaner_power_drawn_watts - gleaner_power_limit_watts < 0",
    ] {
        assert!(!prometheus.query(&format!("count_over_time(({series})[1h:5s])"))?.is_empty(), "{series}");
    }
    // The journey overloads a service on purpose.
    assert_eq!(prometheus.query(r#"ALERTS{alertstate="firing", alertname!="GleanerTargetMissed"}"#)?, [Value::Null; 0]);
    Ok(())
}

pub fn the_report_sums_it_up(namespace: Namespace) -> Result<()> {
    let report = |format| gleaner(&["report", "--prometheus", prometheus::URL, "--period", "1h", "-o", format], "");
    eprintln!("{}", report("table")?);
    let report: Value = report("json")?.parse()?;
    let own = &report["namespaces"][namespace.0];
    let figure = |value: &Value| value.as_f64().with_context(|| format!("a figure is missing from {report}"));
    for name in [
        "onlineCoreHours",
        "offlineCoreHours",
        "usedCoreHours",
        "gpuHours",
        "gpuKwh",
        "modelledSavingKwh",
        "wouldSaveKwh",
    ] {
        assert!(figure(&own[name])? > 0.0, "{name} in {report}");
    }
    let lent = figure(&own["onlineCoreHours"])? + figure(&own["offlineCoreHours"])?;
    assert!(
        lent <= figure(&report["surplusCoreHours"])? * 1.05 && figure(&own["gpuKwh"])? < figure(&report["allGpusKwh"])?,
        "{report}"
    );
    let credited = figure(&report["lenders"][namespace.0]["creditedCoreHours"])?;
    assert!((credited / figure(&own["usedCoreHours"])? - 1.0).abs() < 0.5, "{report}");
    figure(&report["trainingJobs"]["open/counting"]["slowdownPercent"])?;
    assert!(report["trainingJobs"]["open/trainer"]["slowdownPercent"].is_null());
    Ok(())
}
