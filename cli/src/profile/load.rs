//! The sample request, sent to one pod through the API server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gleaner_policy::clocks::sweep::{Pass, Sweep};
use hyper::{Request, header::CONTENT_TYPE};
use indicatif::{ProgressBar, ProgressStyle};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};

use super::{Options, samples::Samples, unix_time};

const TIMEOUT: Duration = Duration::from_secs(120);
const LOOK_PERIOD: Duration = Duration::from_millis(50);

pub struct Sender {
    client: Client,
    uri: String,
    content_type: String,
    samples: Samples,
}

impl Sender {
    pub fn new(client: Client, pod: &Pod, options: &Options, samples: Samples) -> Self {
        let port = pod.spec.as_ref().and_then(gleaner_crds::request_port).unwrap_or(gleaner_crds::DEFAULT_PORT);
        let namespace = client.default_namespace();
        let path = options.path.trim_start_matches('/');
        let uri = format!("/api/v1/namespaces/{namespace}/pods/{}:{port}/proxy/{path}", pod.name_any());
        Self { client, uri, content_type: options.content_type.clone(), samples }
    }

    pub async fn send(&self) -> Result<()> {
        let request =
            Request::post(&self.uri).header(CONTENT_TYPE, &self.content_type).body(self.samples.next().into())?;
        let exchange = async {
            let (head, body) = self.client.send(request).await?.into_parts();
            let answer = body.collect_bytes().await?;
            let start = String::from_utf8_lossy(&answer[..answer.len().min(300)]);
            ensure!(head.status.is_success(), "{}: {}", head.status, start.escape_debug());
            Ok(())
        };
        tokio::time::timeout(TIMEOUT, exchange).await.context("no answer within two minutes")?
    }
}

/// Sends the load that each pass needs, until the sweep ends or a request fails.
pub async fn drive(sender: &Sender, sweep: Sweep, concurrency: u16) -> Result<()> {
    let client = async |number: u16| {
        while unix_time() < sweep.end() {
            match sweep.pass_at(unix_time()) {
                Some(Pass::Saturated) => sender.send().await?,
                Some(Pass::OneAtATime) if number == 0 => sender.send().await?,
                _ => tokio::time::sleep(LOOK_PERIOD).await,
            }
        }
        anyhow::Ok(())
    };
    let bar = ProgressBar::new(sweep.length().as_secs())
        .with_style(ProgressStyle::with_template("{msg:22} {wide_bar} {pos}/{len} s")?);
    let show_progress = async {
        while unix_time() < sweep.end() {
            bar.set_position(unix_time().saturating_sub(sweep.start).as_secs());
            bar.set_message(match sweep.pass_at(unix_time()) {
                None => "waiting for the agent",
                Some(Pass::OneAtATime) => "measuring latency",
                Some(Pass::Saturated) => "measuring capacity",
                Some(Pass::Idle) => "measuring idle power",
            });
            tokio::time::sleep(LOOK_PERIOD * 5).await;
        }
        Ok(())
    };
    let outcome = tokio::try_join!(futures::future::try_join_all((0..concurrency).map(client)), show_progress);
    bar.finish_and_clear();
    outcome.map(drop).context("a request failed")
}
