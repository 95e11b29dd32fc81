//! `gleaner report` against a real Prometheus, whose history is made up so that every figure is known.

use std::{collections::HashMap, fmt::Write};

use anyhow::Result;
use gleaner_e2e::{
    process::gleaner,
    prometheus::{self, Prometheus},
};
use serde_json::Value;

const UNTIL: (&str, i64) = ("2026-06-08T00:00:00Z", 1_780_876_800);
const HOUR: i64 = 3600;
const PRICES: &str =
    "--price-per-kwh 0.25 --price-per-core-hour 0.05 --price-per-gpu-hour 2 --co2-grams-per-kwh 400 --currency =<EUR>";

/// Each counter grows by this much a second, and each gauge has this value.
const SERIES: [(&str, f64); 21] = [
    (r#"build_info{job="a"}"#, 1.0),
    (r#"surplus_core_seconds_total{mode="Enforce"}"#, 20.0),
    (r#"surplus_core_seconds_total{mode="Observe"}"#, 30.0),
    (r#"lent_core_seconds_total{borrower_namespace="search",zone="online"}"#, 4.0),
    (r#"lent_core_seconds_total{borrower_namespace="search",zone="offline"}"#, 12.0),
    (r#"used_core_seconds_total{borrower_namespace="search"}"#, 10.0),
    (r#"offline_rows_total{borrower_namespace="search"}"#, 500.0),
    (r#"router_lent_core_answers_total{inference_namespace="search",inference="embed"}"#, 50.0),
    (r#"credited_core_seconds_total{training_namespace="research",mode="Enforce"}"#, 10.0),
    (r#"training_gpus{namespace="research",training_job="llama"}"#, 8.0),
    (r#"training_gpus{namespace="research",training_job="unmeasured"}"#, 2.0),
    (r#"training_slowdown_ratio{namespace="research",training_job="llama"}"#, 0.25),
    (r#"gpu_energy_joules_total{gpu="0"}"#, 4000.0),
    (r#"gpu_holder_info{gpu="0",inference_namespace="chat",inference="vllm"}"#, 1.0),
    (r#"gpu_holder_info{gpu="1",inference_namespace="chat",inference="vllm"}"#, 1.0),
    (r#"service_gpu_energy_joules_total{inference_namespace="chat",inference="vllm"}"#, 500.0),
    (r#"service_gpu_energy_joules_total{inference_namespace="search",inference="rank"}"#, 100.0),
    (r#"service_gpu_modelled_saving_joules_total{inference_namespace="chat",inference="vllm"}"#, 250.0),
    (r#"service_gpu_possible_saving_joules_total{inference_namespace="search",inference="rank"}"#, 25.0),
    (r#"service_gpu_governed_window_joules_total{inference_namespace="chat",inference="vllm"}"#, 3.0),
    (r#"service_gpu_stock_window_joules_total{inference_namespace="chat",inference="vllm"}"#, 4.0),
];

/// Returns 40 hours of scrapes, two minutes apart: 30 at the end of the week, and 10 before an outage of two days.
fn history() -> Result<String> {
    let mut text = String::new();
    for (series, value) in SERIES {
        for (start, end) in [(88, 78), (30, 0)].map(|(start, end)| (UNTIL.1 - start * HOUR, UNTIL.1 - end * HOUR)) {
            for at in (start..=end).step_by(120) {
                let value = if series.contains("_total{") { value * (at - start) as f64 } else { value };
                writeln!(text, "gleaner_{series} {value} {at}")?;
            }
        }
    }
    Ok(text + "# EOF\n")
}

fn report(options: &str) -> Result<String> {
    let command = format!("report --prometheus {} --until {} {options}", prometheus::URL, UNTIL.0);
    gleaner(&command.split_whitespace().collect::<Vec<_>>(), "")
}

#[track_caller]
fn assert_near(report: &Value, pointer: &str, right: f64) {
    let figure = report.pointer(pointer).and_then(Value::as_f64);
    assert!(figure.is_some_and(|it| (it / right - 1.0).abs() < 0.005), "{pointer} is {figure:?}, not {right}");
}

#[test]
fn a_report_gives_each_figure_for_the_time_that_has_data() -> Result<()> {
    let _prometheus = Prometheus::with_history(&history()?)?;
    let week: Value = report(&format!("--period 7d -o json {PRICES}"))?.parse()?;
    for (pointer, right) in [
        ("/hoursWithData", 40.0),
        ("/surplusCoreHours", 800.0),
        ("/wouldLendWorth", 60.0),
        ("/allGpusCo2Kg", 64.0),
        ("/total/gpuKwh", 24.0),
        ("/total/measuredSavingPercent", 25.0),
        ("/namespaces/search/onlineCoreHours", 160.0),
        ("/namespaces/search/usedCoreHours", 400.0),
        ("/namespaces/search/usedCoresWorth", 20.0),
        ("/namespaces/search/rows", 72e6),
        ("/services/search~1embed/lentCoreRequests", 7.2e6),
        ("/services/search~1rank/wouldSaveMoney", 0.25),
        ("/services/chat~1vllm/gpuHoursCost", 160.0),
        ("/services/chat~1vllm/energyCost", 5.0),
        ("/services/chat~1vllm/modelledSavingCo2Kg", 4.0),
        ("/lenders/research/credit", 20.0),
        ("/lenders/research/gpuHours", 400.0),
        ("/lenders/research/measuredGpuHours", 320.0),
        ("/lenders/research/cost", 128.0),
        ("/trainingJobs/research~1llama/slowdownPercent", 25.0),
    ] {
        assert_near(&week, pointer, right);
    }

    let chat: Value = report("--period 10h -n chat -o json")?.parse()?;
    assert_near(&chat, "/total/gpuKwh", 5.0);
    assert_eq!(chat["hoursWithData"].as_f64().map(f64::round), Some(10.0));
    assert!(chat["total"]["energyCost"].is_null() && chat["total"]["usedCoreHours"].is_null(), "{chat}");
    assert!(report("--period 10h")?.contains("data for the whole period"));

    let csv = report(&format!("--period 7d -o csv {PRICES}"))?;
    let cells = |line| str::split(line, ',');
    let row = csv.lines().find(|line| line.contains("chat/vllm")).unwrap_or_default();
    let row: HashMap<_, _> = csv.lines().take(1).flat_map(cells).zip(cells(row)).collect();
    assert_eq!(
        [row["kind"], row["currency"], row["measuredSavingPercent"], row["rows"]],
        ["service", "'=<EUR>", "25", ""]
    );

    let file = tempfile::NamedTempFile::new()?;
    let text = report(&format!("--period 7d {PRICES} --report {}", file.path().display()))?;
    assert!(text.contains("of these 168 hours (23.8%)"), "{text}");
    let page = std::fs::read_to_string(&file)?;
    assert!(page.contains("=&lt;EUR&gt;") && !page.contains("<EUR>") && !page.contains("http"), "{page}");
    let lines: Vec<_> = page.split("<path class=line").skip(1).filter_map(|it| it.split('>').next()).collect();
    // Each of the seven lines breaks at the outage.
    assert_eq!(lines.iter().map(|line| line.matches('M').count()).collect::<Vec<_>>(), [2; 7]);
    Ok(())
}
