//! Queries, at a URL or through the API server.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, ResourceExt, api::ListParams};
use reqwest::Url;
use serde::Deserialize;

use crate::{connection::Connection, objects};

/// The Prometheus operator makes a Service of this name in each namespace that has a Prometheus.
const SERVICE: &str = "prometheus-operated";
const TOKEN_VARIABLE: &str = "GLEANER_PROMETHEUS_TOKEN";
const MOST_REPLY_BYTES: usize = 64 << 20;

pub(super) enum Prometheus {
    Direct(reqwest::Client, Url),
    /// Prometheus is reached through the API server, at this path of its Service's proxy.
    Proxied(Client, String),
}

pub(super) struct Series {
    pub labels: BTreeMap<String, String>,
    /// Each value comes with its Unix time. Those that are not finite, such as 0 over 0, are left out.
    pub points: Vec<(i64, f64)>,
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Reply {
    Success { data: Data },
    Error { error: String },
}

#[derive(Deserialize)]
struct Data {
    result: Vec<RawSeries>,
}

#[derive(Deserialize)]
struct RawSeries {
    metric: BTreeMap<String, String>,
    value: Option<(f64, String)>,
    #[serde(default)]
    values: Vec<(f64, String)>,
}

impl From<RawSeries> for Series {
    fn from(RawSeries { metric, value, values }: RawSeries) -> Self {
        let points = value.into_iter().chain(values).filter_map(|(at, value)| Some((at as i64, value.parse().ok()?)));
        Self { labels: metric, points: points.filter(|(_, value): &(_, f64)| value.is_finite()).collect() }
    }
}

impl Prometheus {
    pub async fn find(url: Option<&Url>, connection: &Connection) -> Result<Self> {
        if let Some(url) = url {
            ensure!(["http", "https"].contains(&url.scheme()), "--prometheus must start with http:// or https://");
            let builder = reqwest::Client::builder().timeout(connection.timeout().unwrap_or(Duration::from_hours(24)));
            return Ok(Self::Direct(builder.build()?, url.clone()));
        }
        let client = connection.client().await?;
        let named = ListParams::default().fields(&format!("metadata.name={SERVICE}"));
        let found = objects::list(Api::<Service>::all(client.clone()), named).await;
        match found.context("cannot look for Prometheus; pass --prometheus URL")?.as_slice() {
            [service] => {
                let namespace = service.namespace().unwrap_or_default();
                Ok(Self::Proxied(client, format!("/api/v1/namespaces/{namespace}/services/{SERVICE}:9090/proxy")))
            }
            found => bail!("the cluster has {} Services named {SERVICE}; pass --prometheus URL", found.len()),
        }
    }

    pub async fn query(&self, query: &str, unix_seconds: i64) -> Result<Vec<Series>> {
        self.ask("query", &[("query", query.into()), ("time", unix_seconds.to_string())]).await
    }

    /// Evaluates a query at each of `times`, which are `step` seconds apart.
    pub async fn query_range(&self, query: &str, times: RangeInclusive<i64>, step: i64) -> Result<Vec<Series>> {
        let [start, end, step] = [*times.start(), *times.end(), step].map(|it| it.to_string());
        self.ask("query_range", &[("query", query.into()), ("start", start), ("end", end), ("step", step)]).await
    }

    async fn ask(&self, route: &str, pairs: &[(&str, String)]) -> Result<Vec<Series>> {
        let reply = match self {
            Self::Direct(client, base) => {
                let mut url = base.clone();
                url.path_segments_mut().ok().context("no path")?.pop_if_empty().extend(["api", "v1", route]);
                url.query_pairs_mut().extend_pairs(pairs);
                fetch(client, url)
                    .await
                    .with_context(|| format!("cannot query {}", base.host_str().unwrap_or_default()))?
            }
            Self::Proxied(client, path) => {
                let url = Url::parse_with_params("http://prometheus", pairs)?;
                let request = hyper::Request::get(format!("{path}/api/v1/{route}?{}", url.query().unwrap_or_default()));
                let text = client.request_text(request.body(Vec::new())?).await.map_err(objects::in_words);
                text.with_context(|| format!("cannot query the Service {SERVICE}; pass --prometheus URL"))?.into()
            }
        };
        match serde_json::from_slice(&reply).ok().context("the answer is not from Prometheus' query API")? {
            Reply::Error { error } => bail!("Prometheus refused a query: {error}"),
            Reply::Success { data } => Ok(data.result.into_iter().map(Series::from).collect()),
        }
    }
}

/// Fetches a reply from Prometheus. Errors leave out the URL, which may hold a password.
async fn fetch(client: &reqwest::Client, url: Url) -> Result<Vec<u8>> {
    let request = match std::env::var(TOKEN_VARIABLE) {
        Ok(token) => client.get(url).bearer_auth(token),
        Err(_) => client.get(url),
    };
    let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
    let mut reply = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        reply.extend_from_slice(&chunk);
        ensure!(reply.len() <= MOST_REPLY_BYTES, "the answer has more than 64 MiB");
    }
    let has_own_words = serde_json::from_slice::<Reply>(&reply).is_ok();
    ensure!(response.status().is_success() || has_own_words, "it answered {}", response.status());
    Ok(reply)
}
