//! A real Prometheus that scrapes the lab as the chart's ServiceMonitors ask. Debian's build cannot discover
//! pods, so this does that, and the Prometheus operator's part, once.

use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    client,
    cluster::{self, SYSTEM, text},
    eventually,
    process::run,
};

/// This address is in the lab's own network.
pub const URL: &str = "http://127.0.0.1:9090";

pub struct Prometheus {
    process: Child,
    _folder: TempDir,
}

impl Prometheus {
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut jobs = Vec::new();
        for monitor in list(&SYSTEM.get("servicemonitors")?["items"]) {
            for endpoint in list(&monitor["spec"]["endpoints"]) {
                jobs.push(scrape_job(monitor, endpoint)?);
            }
        }
        let config =
            json!({"global": {"evaluation_interval": "10s"}, "rule_files": ["rules.yaml"], "scrape_configs": jobs});
        std::fs::write(folder.path().join("prometheus.yaml"), config.to_string())?;
        std::fs::write(folder.path().join("rules.yaml"), SYSTEM.get("prometheusrule gleaner")?["spec"].to_string())?;
        let prometheus = Self::run_in(folder)?;
        let targets: usize = jobs.iter().map(|job| list(&job["static_configs"]).len()).sum();
        eventually("Prometheus has scraped every target", || {
            let scraped = prometheus.query("gleaner_build_info")?;
            ensure!(scraped.len() == targets, "of {targets}, only these: {scraped:?}");
            Ok(())
        })?;
        Ok(prometheus)
    }

    /// Starts a Prometheus that scrapes nothing, and has a history that is given in OpenMetrics' format.
    pub fn with_history(history: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let [file, data] = ["history", "data"].map(|name| folder.path().join(name).display().to_string());
        std::fs::write(&file, history)?;
        std::fs::write(folder.path().join("prometheus.yaml"), "")?;
        run("promtool", &["tsdb", "create-blocks-from", "--max-block-duration=60h", "openmetrics", &file, &data], "")?;
        let prometheus = Self::run_in(folder)?;
        eventually("Prometheus answers", || prometheus.query("1"))?;
        Ok(prometheus)
    }

    fn run_in(folder: TempDir) -> Result<Self> {
        let process = Command::new("prometheus")
            .args(["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"])
            .arg(format!("--web.listen-address={}", URL.trim_start_matches("http://")))
            .current_dir(&folder)
            .stdin(Stdio::null())
            .spawn()?;
        Ok(Self { process, _folder: folder })
    }

    pub fn query(&self, query: &str) -> Result<Vec<Value>> {
        let mut reply = client::agent().post(format!("{URL}/api/v1/query")).send_form([("query", query)])?;
        Ok(serde_json::from_value(reply.body_mut().read_json::<Value>()?["data"]["result"].take())?)
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn scrape_job(monitor: &Value, endpoint: &Value) -> Result<Value> {
    let spec = &monitor["spec"];
    let port = text(endpoint, "/port");
    let labels = spec["selector"]["matchLabels"].as_object().context("no selector")?;
    let selector: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={}", text(value, ""))).collect();
    let scope =
        if spec["namespaceSelector"]["any"] == true { "--all-namespaces".into() } else { format!("-n {}", SYSTEM.0) };
    // A Service's slices have its labels.
    let slices = cluster::get(&format!("endpointslices {scope} --selector {}", selector.join(",")))?;
    let targets: Vec<_> = list(&slices["items"]).iter().flat_map(|slice| targets(slice, port)).collect();
    // A cluster may have no router yet.
    let may_be_empty = spec["namespaceSelector"]["any"] == true;
    ensure!(may_be_empty || !targets.is_empty(), "{} selects nothing with a port {port}", monitor["metadata"]["name"]);
    let rules = |name: &str| -> Result<Value> {
        let rules = json!(list(&endpoint[name])).to_string();
        Ok(rules.replace("sourceLabels", "source_labels").replace("targetLabel", "target_label").parse()?)
    };
    Ok(json!({
        "job_name": format!("{}/{port}", text(monitor, "/metadata/name")),
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint["honorLabels"] == true,
        "sample_limit": spec["sampleLimit"].as_u64().unwrap_or(0),
        "static_configs": targets,
        "relabel_configs": rules("relabelings")?,
        "metric_relabel_configs": rules("metricRelabelings")?,
    }))
}

fn targets(slice: &Value, port: &str) -> Vec<Value> {
    let Some(number) = list(&slice["ports"]).iter().find(|it| it["name"] == port) else { return Vec::new() };
    let namespace = &slice["metadata"]["namespace"];
    let service = &slice["metadata"]["labels"]["kubernetes.io/service-name"];
    let target = |endpoint: &Value| {
        json!({
            "targets": [format!("{}:{}", text(endpoint, "/addresses/0"), number["port"])],
            "labels": {
                "job": service, "service": service, "namespace": namespace, "endpoint": port,
                "pod": endpoint["targetRef"]["name"],
                "__meta_kubernetes_namespace": namespace,
                "__meta_kubernetes_service_name": service,
                "__meta_kubernetes_pod_node_name": endpoint["nodeName"],
            },
        })
    };
    list(&slice["endpoints"]).iter().map(target).collect()
}
