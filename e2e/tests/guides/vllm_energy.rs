//! Real vLLM would take hours to start on the emulated node. So it runs beside the node, where its steps keep the
//! node's simulated GPU busy, and the pod that holds that GPU passes connections on to it.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{Namespace, in_namespace, text},
    eventually,
    guide::Guide,
    node,
    prometheus::{self, Prometheus},
    repository,
};
use serde_json::json;

const VLLM: &str = "http://10.77.0.1:8000";
const DEPLOYMENT: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  selector: {matchLabels: {app: llm}}
  template:
    metadata: {labels: {app: llm}}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: lab-node}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: relay
          image: docker.io/library/busybox:1.37
          command: [nc, -ll, -p, '8000', -e, nc, 10.77.0.1, '8000']
          resources: {limits: {nvidia.com/gpu: 1}}
";

/// vLLM stops when the standard input of its launcher closes.
struct Vllm(Child);

impl Drop for Vllm {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

#[test]
fn an_adopted_vllm_runs_at_a_lower_clock() -> Result<()> {
    in_namespace("vllm-energy", follow)
}

fn follow(namespace: Namespace) -> Result<()> {
    namespace.apply(DEPLOYMENT)?;
    let pod = eventually("the pod holds a GPU", || namespace.ready_pod("app=llm"))?;
    let gpu = namespace.exec(text(&pod, "/metadata/name"), "echo $NVIDIA_VISIBLE_DEVICES")?;
    let mut launcher = Command::new(repository().join("scripts/python-env"));
    let _vllm =
        Vllm(launcher.args(["tests", "python", "-m", "harness.beside_lab", &gpu]).stdin(Stdio::piped()).spawn()?);
    eventually("vLLM answers", chat)?;
    let prometheus = Prometheus::start()?;
    // Each step waits for the emulated node.
    let guide = Guide::open("vllm-energy", namespace)?
        .replacing("target: 100ms", "target: 750ms")?
        .with_variable("GLEANER_PROMETHEUS", prometheus::URL);

    client::repeating(1, Duration::from_millis(200), chat, || {
        guide.follow(1)?;
        assert!(node::clock_locks()?.is_empty());
        guide.follow(2)?;
        eventually("the clock is lower under load", || {
            let mhz = *node::clock_locks()?.get(&gpu).context("no lock")?;
            ensure!(mhz < node::DEFAULT_MHZ);
            // The report ends on a whole second, and would miss a saving that was scraped just after that.
            ensure!(
                !prometheus
                    .query("increase(gleaner_service_gpu_modelled_saving_joules_total[5m] offset 2s) > 0")?
                    .is_empty()
            );
            Ok(())
        })?;
        let report = guide.follow(3)?;
        assert!(report.contains("vllm-energy/llm") && report.contains("Lower clocks saved"));
        guide.follow(4)?;
        eventually("the clock is the default", || node::clock_locks()?.is_empty().then_some(()).context("it is locked"))
    })
}

fn chat() -> Result<()> {
    let prompt = format!("{:?} {}", std::time::Instant::now(), "word ".repeat(200));
    let request = json!({"model": "chat", "messages": [{"role": "user", "content": prompt}], "max_tokens": 12});
    client::agent().post(format!("{VLLM}/v1/chat/completions")).send_json(request)?;
    Ok(())
}
