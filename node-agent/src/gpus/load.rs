//! Reads one server's metrics page.

use std::net::{IpAddr, SocketAddr};

use gleaner_crds::{
    MetricsMapping, PlannedGpuServer,
    presets::{self, spellings},
};
use gleaner_node::gpus::Fault;
use gleaner_policy::clocks::{
    Histogram, Lateness, Reading, Timing, Tokens,
    profile::{Metric, Target},
    tail,
};
use gleaner_telemetry::scrape::{Page, Scraper};

pub fn address(server: &PlannedGpuServer, port: Option<i32>) -> Result<SocketAddr, Fault> {
    let port = port.and_then(|port| port.try_into().ok()).ok_or_else(|| unset("port"))?;
    Ok(SocketAddr::new(server.address.parse::<IpAddr>().map_err(no_metrics)?, port))
}

/// Fetches the series that the mapping names.
pub async fn fetch(scraper: &Scraper, server: &PlannedGpuServer) -> Result<Page, Fault> {
    let metrics = &server.metrics;
    let mut starts: Vec<_> = metrics.names().flat_map(spellings).collect();
    starts.sort();
    starts.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
    let path = metrics.path.as_deref().unwrap_or("/metrics");
    scraper.scrape_only(address(server, metrics.port)?, path, &starts).await.map_err(no_metrics)
}

/// `steps` are the models whose requests are only part of an ensemble's.
pub fn reading(page: Page, server: &PlannedGpuServer, steps: &[String], targets: &[Target]) -> Result<Reading, Fault> {
    let metrics = &server.metrics;
    // An ensemble's requests wait at its steps, and so in queues with other labels.
    let is_triton = metrics.queue.as_deref() == Some(presets::TRITON.queue);
    let of_every_model = is_triton.then(|| Series { page: &page, metrics }.sum("queue", &metrics.queue, ""));
    let page = page.with_labels(&metrics.labels).without_label("model", steps);
    let series = Series { page: &page, metrics };
    let requests = series.sum("requests", &metrics.requests, "")?;
    let latency_seconds = series.sum("latencySum", &metrics.latency_sum, "")? * series.unit();
    let timing = |target: &Target| {
        let (field, name) = match target.metric {
            Metric::Latency => ("latency", &metrics.latency),
            Metric::TimeToFirstToken => ("timeToFirstToken", &metrics.time_to_first_token),
            Metric::InterTokenLatency => ("interTokenLatency", &metrics.inter_token_latency),
        };
        let (count, seconds) = match target.metric {
            Metric::Latency => (requests, latency_seconds),
            _ => (series.sum(field, name, "_count")?, series.sum(field, name, "_sum")? * series.unit()),
        };
        match series.lateness(name, target) {
            Lateness::Unknown if server.needs_percentiles => Err(no_percentiles(field, name.as_deref())),
            // An LLM's tails are found from buckets.
            Lateness::Share(_)
                if server.needs_percentiles && series.find(&metrics.inter_token_latency, "_count") > Some(0.0) =>
            {
                Err(Fault::new(
                    "NoPercentiles",
                    format!("an LLM server needs a histogram in gpu.metrics.{field}, not a summary"),
                ))
            }
            Lateness::AtLeast(_) if server.needs_percentiles => Err(outside_the_buckets(name.as_deref(), target)),
            lateness => Ok(Timing { count, seconds, lateness }),
        }
    };
    Ok(Reading {
        requests,
        latency_seconds,
        timings: targets.iter().map(timing).collect::<Result<_, _>>()?,
        queue: of_every_model.unwrap_or_else(|| series.sum("queue", &metrics.queue, ""))?,
        tokens: series.tokens(requests, latency_seconds),
    })
}

struct Series<'a> {
    page: &'a Page,
    metrics: &'a MetricsMapping,
}

impl Series<'_> {
    fn unit(&self) -> f64 {
        self.metrics.latency_unit.map_or(1.0, |unit| unit.0.as_secs_f64())
    }

    fn find(&self, name: &Option<String>, suffix: &str) -> Option<f64> {
        spellings(name.as_ref()?).into_iter().find_map(|name| self.page.sum(&(name + suffix)).ok())
    }

    fn sum(&self, field: &str, name: &Option<String>, suffix: &str) -> Result<f64, Fault> {
        let missing =
            |name| no_metrics(format!("the metrics page has no {name}{suffix}; gpu.metrics.{field} can name another"));
        self.find(name, suffix).ok_or_else(|| name.as_ref().map_or_else(|| unset(field), missing))
    }

    /// Returns a histogram's buckets in seconds, or none if the page lacks it.
    fn buckets(&self, name: &Option<String>) -> Vec<(f64, f64)> {
        let mut found = name.iter().flat_map(|name| spellings(name)).map(|name| self.page.buckets(&name));
        let buckets = found.find(|buckets| !buckets.is_empty()).unwrap_or_default();
        buckets.into_iter().map(|(bound, count)| (bound * self.unit(), count)).collect()
    }

    fn lateness(&self, name: &Option<String>, target: &Target) -> Lateness {
        let limit = target.latency.as_secs_f64();
        let buckets = self.buckets(name);
        let is_inside = buckets.iter().any(|(bound, _)| *bound <= limit * (1.0 + 1e-9))
            && buckets.iter().any(|(bound, _)| bound.is_finite() && *bound >= limit * (1.0 - 1e-9));
        let count = tail::late_count(&buckets, limit).map(if is_inside { Lateness::Count } else { Lateness::AtLeast });
        let share = |name: String| tail::late_share(&self.page.quantiles(&name), limit / self.unit());
        count
            .or_else(|| name.iter().flat_map(|name| spellings(name)).find_map(share).map(Lateness::Share))
            .unwrap_or_default()
    }

    fn tokens(&self, requests: f64, latency_seconds: f64) -> Option<Tokens> {
        let metrics = self.metrics;
        metrics.time_to_first_token.as_ref().or(metrics.inter_token_latency.as_ref())?;
        // With no buckets, a count and a sum are a histogram of one.
        let histogram = |name, count: Option<f64>, seconds: Option<f64>| {
            let buckets = Some(self.buckets(name)).filter(|buckets| !buckets.is_empty());
            let buckets = buckets.unwrap_or_else(|| count.map(|count| (f64::INFINITY, count)).into_iter().collect());
            Histogram { seconds: seconds.unwrap_or(0.0), buckets }
        };
        let of_tokens =
            |name| histogram(name, self.find(name, "_count"), self.find(name, "_sum").map(|it| it * self.unit()));
        let cached = self.find(&metrics.cached_tokens, "").unwrap_or(0.0);
        let fullest = |name: String| self.page.values(&name).reduce(f64::max);
        Some(Tokens {
            first: of_tokens(&metrics.time_to_first_token),
            gaps: of_tokens(&metrics.inter_token_latency),
            answers: histogram(&metrics.latency, Some(requests), Some(latency_seconds)),
            prompt_tokens: self.find(&metrics.prompt_tokens, "").map(|all| all - cached),
            output_tokens: self.find(&metrics.output_tokens, ""),
            running: self.find(&metrics.running, ""),
            cache_usage: metrics.cache_usage.iter().flat_map(|name| spellings(name)).find_map(fullest),
        })
    }
}

fn no_percentiles(field: &str, name: Option<&str>) -> Fault {
    let cure = match name == Some(presets::TRITON.latency) {
        true => "turn its response cache off, and start Triton with --metrics-config summary_latencies=true".into(),
        false => format!("name a histogram or a summary in gpu.metrics.{field}"),
    };
    Fault::new("NoPercentiles", format!("the server publishes no percentiles, so its clocks are left alone; {cure}"))
}

fn outside_the_buckets(name: Option<&str>, target: &Target) -> Fault {
    let why = format!("{:?} is outside the buckets of {}", target.latency, name.unwrap_or_default());
    let cure = "give the server other buckets, or run it from gpu.template, whose routers time its answers";
    Fault::new("NoPercentiles", format!("{why}, so its clocks are left alone; {cure}"))
}

fn unset(field: &str) -> Fault {
    no_metrics(format!("this server has no preset for gpu.metrics.{field}, so set it"))
}

pub fn no_metrics(why: impl ToString) -> Fault {
    Fault::new("NoMetrics", why)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gleaner_crds::presets::{Preset, SGLANG, TEXT_EMBEDDINGS_INFERENCE, TRITON, TRITON_VLLM, VLLM};
    use gleaner_crds::{Mode, PodRef};

    use super::*;

    fn planned(preset: Preset, is_adopted: bool) -> PlannedGpuServer {
        PlannedGpuServer {
            pod: PodRef::default(),
            service: String::new(),
            address: String::new(),
            mode: Mode::Enforce,
            metrics: MetricsMapping::default().or_preset(&preset),
            triton_port: None,
            is_late: false,
            is_capped: false,
            needs_percentiles: is_adopted,
            slo: Vec::new(),
            profile: None,
            learned: None,
            stock_windows: None,
            sweep: None,
        }
    }

    fn target(metric: Metric) -> [Target; 1] {
        [Target { metric, percentile: 99.0, latency: Duration::from_millis(100) }]
    }

    fn read(preset: Preset, metric: Metric, is_adopted: bool, lines: &[&str]) -> Result<Reading, Fault> {
        reading(Page(lines.join("\n")), &planned(preset, is_adopted), &[], &target(metric))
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
        let reading = read(VLLM, Metric::InterTokenLatency, true, &page).unwrap();
        assert_eq!((reading.requests, reading.latency_seconds, reading.queue), (4.0, 8.0, 0.0));
        let gaps = Histogram { seconds: 20.0, buckets: vec![(0.1, 390.0), (f64::INFINITY, 400.0)] };
        assert_eq!(reading.tokens.unwrap().gaps, gaps);
    }

    /// These series are common to vLLM and to Triton's backend for it.
    const VLLM_PAGE: [&str; 10] = [
        "vllm:e2e_request_latency_seconds_sum 8.0",
        "vllm:e2e_request_latency_seconds_count 4.0",
        r#"vllm:e2e_request_latency_seconds_bucket{le="0.3"} 0.0"#,
        r#"vllm:e2e_request_latency_seconds_bucket{le="+Inf"} 4.0"#,
        "vllm:prompt_tokens_total 900.0",
        "vllm:prompt_tokens_cached_total 200.0",
        r#"vllm:prompt_tokens_by_source_total{source="local_compute"} 700.0"#,
        "vllm:generation_tokens_total 404.0",
        r#"vllm:kv_cache_usage_perc{engine="0"} 0.5"#,
        r#"vllm:kv_cache_usage_perc{engine="1"} 0.75"#,
    ];

    #[test]
    fn tritons_vllm_backend_is_timed_by_vllm() {
        let reading = read(TRITON_VLLM, Metric::Latency, false, &[&VLLM_PAGE[..], &TRITON_PAGE].concat()).unwrap();
        assert_eq!((reading.requests, reading.latency_seconds), (4.0, 8.0));
        let Tokens { prompt_tokens, output_tokens, cache_usage, running, .. } = reading.tokens.unwrap();
        assert_eq!([prompt_tokens, output_tokens, cache_usage, running], [Some(700.0), Some(404.0), Some(0.75), None]);
    }

    #[test]
    fn an_adopted_server_whose_buckets_cannot_show_the_target_is_left_alone() {
        let page = [&VLLM_PAGE[..], &["vllm:request_success_total 4", "vllm:num_requests_waiting 0"]].concat();
        let fault = read(VLLM, Metric::Latency, true, &page).unwrap_err();
        assert!(fault.reason == "NoPercentiles" && fault.message.starts_with("100ms is outside"), "{fault:?}");
        assert!(read(VLLM, Metric::Latency, false, &page).is_ok());
    }

    #[test]
    fn an_ensembles_request_counts_once_and_waits_at_its_steps() {
        let model = |name: &str, answered: u32, pending: u32| {
            format!(
                "nv_inference_request_success{{model=\"{name}\",version=\"1\"}} {answered}
nv_inference_request_duration_us{{model=\"{name}\",version=\"1\"}} 1000000
nv_inference_pending_request_count{{model=\"{name}\",version=\"1\"}} {pending}
"
            )
        };
        let page = || Page([model("ens", 9, 0), model("pre", 42, 1), model("net", 11, 29)].concat());
        let mut server = planned(TRITON, false);
        let by_steps = reading(page(), &server, &["pre".into(), "net".into()], &target(Metric::Latency)).unwrap();
        assert_eq!((by_steps.requests, by_steps.latency_seconds, by_steps.queue), (9.0, 1.0, 30.0));
        server.metrics.labels.insert("model".into(), "ens".into());
        assert_eq!(reading(page(), &server, &[], &target(Metric::Latency)), Ok(by_steps));
    }

    #[test]
    fn sglang_and_text_embeddings_inference_are_read_by_their_own_names() {
        let sglang = [
            r#"sglang:num_requests_total{model_name="m"} 2.0"#,
            r#"sglang:num_queue_reqs{model_name="m",tp_rank="0"} 3.0"#,
            r#"sglang:e2e_request_latency_seconds_sum{model_name="m"} 5.0"#,
            r#"sglang:time_to_first_token_seconds_sum{model_name="m"} 0.5"#,
            r#"sglang:time_to_first_token_seconds_count{model_name="m"} 2.0"#,
            r#"sglang:time_to_first_token_seconds_bucket{le="0.1",model_name="m"} 1.0"#,
            r#"sglang:time_to_first_token_seconds_bucket{le="+Inf",model_name="m"} 2.0"#,
        ];
        let tei = [
            "te_queue_size 3",
            "te_request_duration_sum 0.5",
            "te_request_duration_count 2",
            r#"te_request_duration_bucket{le="0.1"} 1"#,
            r#"te_request_duration_bucket{le="+Inf"} 2"#,
        ];
        let readings = [
            read(SGLANG, Metric::TimeToFirstToken, true, &sglang),
            read(TEXT_EMBEDDINGS_INFERENCE, Metric::Latency, true, &tei),
        ];
        for Reading { requests, queue, timings, .. } in readings.map(Result::unwrap) {
            assert_eq!((requests, queue), (2.0, 3.0));
            assert_eq!(timings, [Timing { count: 2.0, seconds: 0.5, lateness: Lateness::Count(1.0) }]);
        }
    }
}
