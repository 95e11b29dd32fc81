//! Reads one server's metrics page.

use std::net::SocketAddr;

use gleaner_crds::{MetricsMapping, PlannedGpuServer};
use gleaner_node::gpus::Fault;
use gleaner_policy::clocks::{
    Lateness, Reading, Timing,
    profile::{Metric, Target},
    tail,
};
use gleaner_telemetry::{
    presets::{self, spellings},
    scrape::{Page, Scraper},
};

pub async fn read(scraper: &Scraper, server: &PlannedGpuServer, targets: &[Target]) -> Result<Reading, Fault> {
    let metrics = &server.metrics;
    let port = metrics.port.and_then(|port| port.try_into().ok()).ok_or_else(|| unset("port"))?;
    let address = SocketAddr::new(server.address.parse().map_err(no_metrics)?, port);
    let MetricsMapping { requests, queue, latency_sum, latency, time_to_first_token, inter_token_latency, .. } =
        metrics;
    let wanted = [requests, queue, latency_sum, latency, time_to_first_token, inter_token_latency];
    let mut starts: Vec<_> = wanted.into_iter().flatten().flat_map(|name| spellings(name)).collect();
    starts.sort();
    starts.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
    let page = scraper.scrape_only(address, metrics.path.as_deref().unwrap_or("/metrics"), &starts).await;
    reading(&page.map_err(no_metrics)?.with_labels(&metrics.labels), metrics, targets, server.needs_percentiles)
}

fn reading(
    page: &Page,
    metrics: &MetricsMapping,
    targets: &[Target],
    needs_percentiles: bool,
) -> Result<Reading, Fault> {
    let unit = metrics.latency_unit.map_or(1.0, |unit| unit.0.as_secs_f64());
    let sum = |field: &str, name: &Option<String>, suffix: &str| {
        let name = name.as_ref().ok_or_else(|| unset(field))?;
        let found = spellings(name).into_iter().find_map(|name| page.sum(&(name + suffix)).ok());
        found.ok_or_else(|| {
            no_metrics(format!("the metrics page has no {name}{suffix}; gpu.metrics.{field} can name another"))
        })
    };
    let requests = sum("requests", &metrics.requests, "")?;
    let latency_seconds = sum("latencySum", &metrics.latency_sum, "")? * unit;
    let timing = |target: &Target| {
        let (field, name) = match target.metric {
            Metric::Latency => ("latency", &metrics.latency),
            Metric::TimeToFirstToken => ("timeToFirstToken", &metrics.time_to_first_token),
            Metric::InterTokenLatency => ("interTokenLatency", &metrics.inter_token_latency),
        };
        let (count, seconds) = match target.metric {
            Metric::Latency => (requests, latency_seconds),
            _ => (sum(field, name, "_count")?, sum(field, name, "_sum")? * unit),
        };
        match name.as_ref().and_then(|name| lateness(page, name, target.latency.as_secs_f64() / unit)) {
            None if needs_percentiles => Err(no_percentiles(field, name.as_deref())),
            lateness => Ok(Timing { count, seconds, lateness: lateness.unwrap_or_default() }),
        }
    };
    let timings = targets.iter().map(timing).collect::<Result<_, _>>()?;
    Ok(Reading { requests, latency_seconds, queue: sum("queue", &metrics.queue, "")?, timings })
}

fn lateness(page: &Page, metric: &str, limit: f64) -> Option<Lateness> {
    spellings(metric).iter().find_map(|name| {
        let buckets = page.buckets(name);
        let is_coarse = buckets.first().is_some_and(|(bound, _)| *bound > limit);
        let count = tail::late_count(&buckets, limit).map(if is_coarse { Lateness::AtLeast } else { Lateness::Count });
        count.or_else(|| tail::late_share(&page.quantiles(name), limit).map(Lateness::Share))
    })
}

fn no_percentiles(field: &str, name: Option<&str>) -> Fault {
    let cure = match name == Some(presets::TRITON.latency) {
        true => "start Triton with --metrics-config summary_latencies=true".into(),
        false => format!("name a histogram or a summary in gpu.metrics.{field}"),
    };
    Fault::new("NoPercentiles", format!("the server publishes no percentiles, so its clocks are left alone; {cure}"))
}

fn unset(field: &str) -> Fault {
    no_metrics(format!("this server has no preset for gpu.metrics.{field}, so set it"))
}

fn no_metrics(why: impl ToString) -> Fault {
    Fault::new("NoMetrics", why)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gleaner_crds::Span;
    use gleaner_telemetry::presets::{Preset, TRITON, VLLM};

    use super::*;

    fn read(preset: Preset, metric: Metric, is_adopted: bool, lines: &[&str]) -> Result<Reading, Fault> {
        let metrics = MetricsMapping {
            requests: Some(preset.requests.into()),
            queue: Some(preset.queue.into()),
            latency_sum: Some(preset.latency_sum.into()),
            latency: Some(preset.latency.into()),
            inter_token_latency: preset.tokens.map(|it| it.inter_token_latency.into()),
            latency_unit: Some(Span(preset.latency_unit)),
            ..MetricsMapping::default()
        };
        let target = Target { metric, percentile: 99.0, latency: Duration::from_millis(100) };
        reading(&Page(lines.join("\n")), &metrics, &[target], is_adopted)
    }

    const TRITON_PAGE: [&str; 5] = [
        r#"nv_inference_request_success{model="m",version="1"} 10"#,
        r#"nv_inference_request_duration_us{model="m",version="1"} 500000"#,
        r#"nv_inference_pending_request_count{model="m",version="1"} 2"#,
        r#"nv_inference_request_summary_us{model="m",version="1",quantile="0.5"} 200000"#,
        r#"nv_inference_request_summary_us{model="m",version="1",quantile="0.99"} 900000"#,
    ];

    #[test]
    fn an_adopted_triton_is_told_what_to_switch_on() {
        let timing = |lateness| vec![Timing { count: 10.0, seconds: 0.5, lateness }];
        assert_eq!(read(TRITON, Metric::Latency, true, &TRITON_PAGE).unwrap().timings, timing(Lateness::Share(0.5)));
        assert_eq!(read(TRITON, Metric::Latency, false, &TRITON_PAGE[..3]).unwrap().timings, timing(Lateness::Unknown));
        let fault = read(TRITON, Metric::Latency, true, &TRITON_PAGE[..3]).unwrap_err();
        assert!(fault.reason == "NoPercentiles" && fault.message.ends_with("summary_latencies=true"), "{fault:?}");
        let fault = read(TRITON, Metric::InterTokenLatency, false, &TRITON_PAGE).unwrap_err();
        assert!(fault.message.contains("gpu.metrics.interTokenLatency"), "{fault:?}");
    }

    #[test]
    fn vllm_is_read_under_its_former_and_rewritten_names() {
        let page = [
            r#"vllm_request_success{finished_reason="stop"} 3"#,
            r#"vllm_request_success{finished_reason="length"} 1"#,
            "vllm:num_requests_waiting 0.0",
            "vllm:e2e_request_latency_seconds_sum 8.0",
            "vllm:time_per_output_token_seconds_sum 20.0",
            "vllm:time_per_output_token_seconds_count 400.0",
            r#"vllm:time_per_output_token_seconds_bucket{le="0.1"} 390.0"#,
            r#"vllm:time_per_output_token_seconds_bucket{le="+Inf"} 400.0"#,
        ];
        let timings = vec![Timing { count: 400.0, seconds: 20.0, lateness: Lateness::Count(10.0) }];
        let expected = Reading { requests: 4.0, latency_seconds: 8.0, queue: 0.0, timings };
        assert_eq!(read(VLLM, Metric::InterTokenLatency, true, &page), Ok(expected));
    }
}
