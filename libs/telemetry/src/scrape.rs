//! Reads a pod's metrics page. It follows no redirect, so a pod cannot send us elsewhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use http_body_util::{BodyExt, Empty, Limited};
use hyper::{StatusCode, Uri, body::Bytes};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};

const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_KEPT_BYTES: usize = 8 << 20;
const IDLE_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("the metrics page answered {0}")]
    Status(StatusCode),
    #[error("cannot read the metrics page: {0}")]
    Transport(Box<dyn std::error::Error + Send + Sync>),
    #[error("the metrics page has more than 8 MiB of the series that are needed")]
    TooLarge,
    #[error("the metrics page has no {0}")]
    Missing(String),
}

#[derive(Clone)]
pub struct Scraper {
    client: Client<HttpConnector, Empty<Bytes>>,
    timeout: Duration,
}

impl Scraper {
    pub fn new(timeout: Duration) -> Self {
        Self::closing_idle_after(IDLE_FOR, timeout)
    }

    /// Creates a scraper that closes idle connections. Without a timer, the pool would keep a connection to every pod
    /// that there ever was.
    fn closing_idle_after(idle: Duration, timeout: Duration) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        Self { client: builder.pool_timer(TokioTimer::new()).pool_idle_timeout(idle).build_http(), timeout }
    }

    pub async fn scrape(&self, address: SocketAddr, path: &str) -> Result<Page, Error> {
        self.scrape_only(address, path, &[""]).await
    }

    /// Fetches a page and keeps only the lines that begin with one of `starts`, so that a far larger page can be read.
    pub async fn scrape_only(
        &self,
        address: SocketAddr,
        path: &str,
        starts: &[impl AsRef<str>],
    ) -> Result<Page, Error> {
        let is_wanted = |line: &&[u8]| starts.iter().any(|start| line.starts_with(start.as_ref().as_bytes()));
        let fetch = async {
            let uri = Uri::builder().scheme("http").authority(address.to_string()).path_and_query(path).build();
            let response = self.client.get(uri.map_err(transport)?).await.map_err(transport)?;
            if !response.status().is_success() {
                return Err(Error::Status(response.status()));
            }
            let mut body = Limited::new(response.into_body(), MAX_PAGE_BYTES);
            let mut kept = vec![];
            let mut rest = vec![];
            while let Some(frame) = body.frame().await {
                let data = frame.map_err(Error::Transport)?.into_data().unwrap_or_default();
                let whole = data.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| rest.len() + end + 1);
                rest.extend_from_slice(&data);
                rest[..whole]
                    .split_inclusive(|byte| *byte == b'\n')
                    .filter(is_wanted)
                    .for_each(|it| kept.extend_from_slice(it));
                rest.drain(..whole);
                if kept.len() + rest.len() > MAX_KEPT_BYTES {
                    return Err(Error::TooLarge);
                }
            }
            kept.extend(Some(&rest[..]).filter(is_wanted).unwrap_or_default());
            Ok(Page(String::from_utf8_lossy(&kept).into_owned()))
        };
        tokio::time::timeout(self.timeout, fetch).await.map_err(|_| Error::Timeout(self.timeout))?
    }
}

fn transport(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Transport(Box::new(error))
}

/// Holds a page in Prometheus' text format. It is searched, not parsed: servers publish thousands of series, and we
/// read a few, many times a second.
pub struct Page(pub String);

impl Page {
    /// Keeps only the series that have all of these labels.
    pub fn with_labels(self, labels: &BTreeMap<String, String>) -> Self {
        self.keep(|line| labels.iter().all(|(name, value)| has_label(line, name, value)))
    }

    /// Leaves out the series in which this label has one of these values.
    pub fn without_label(self, name: &str, values: &[String]) -> Self {
        self.keep(|line| !values.iter().any(|value| has_label(line, name, value)))
    }

    fn keep(self, is_kept: impl Fn(&str) -> bool) -> Self {
        Self(self.0.split_inclusive('\n').filter(|line| is_kept(line)).collect())
    }

    pub fn values(&self, metric: &str) -> impl Iterator<Item = f64> {
        self.series(metric).map(|(_, value)| value)
    }

    /// Returns the sum of a metric's series.
    pub fn sum(&self, metric: &str) -> Result<f64, Error> {
        self.values(metric).reduce(|a, b| a + b).ok_or_else(|| Error::Missing(metric.into()))
    }

    pub fn label_values(&self, metric: &str, label: &str) -> BTreeSet<String> {
        self.series(metric).filter_map(|(labels, _)| label_value(labels, label).map(Into::into)).collect()
    }

    /// Returns each of a metric's series that has all these labels, with their values.
    pub fn labelled<const N: usize>(&self, metric: &str, names: [&str; N]) -> impl Iterator<Item = ([&str; N], f64)> {
        self.series(metric).filter_map(move |(labels, value)| {
            let values = names.map(|name| label_value(labels, name));
            values.iter().all(Option::is_some).then(|| (values.map(Option::unwrap_or_default), value))
        })
    }

    /// Returns a histogram's upper bounds and counts, summed over its series, or nothing if the page lacks it.
    pub fn buckets(&self, metric: &str) -> Vec<(f64, f64)> {
        self.by_label(&format!("{metric}_bucket"), "le", |a, b| a + b)
    }

    /// Returns a summary's quantiles. They cannot be merged, so each has the highest value of any series.
    pub fn quantiles(&self, metric: &str) -> Vec<(f64, f64)> {
        self.by_label(metric, "quantile", f64::max)
    }

    fn by_label(&self, metric: &str, label: &str, merge: fn(f64, f64) -> f64) -> Vec<(f64, f64)> {
        let key = |labels| label_value(labels, label)?.parse::<f64>().ok();
        let mut values: Vec<_> =
            self.series(metric).filter_map(|(labels, value)| Some((key(labels)?, value))).collect();
        values.sort_by(|a, b| a.0.total_cmp(&b.0));
        values
            .chunk_by(|a, b| a.0 == b.0)
            .map(|alike| (alike[0].0, alike[1..].iter().map(|it| it.1).fold(alike[0].1, merge)))
            .collect()
    }

    /// Returns the labels and the value of each of a metric's series.
    fn series(&self, metric: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.lines().filter_map(move |line| {
            let rest = line.strip_prefix(metric)?;
            let (labels, after) = match rest.strip_prefix('{') {
                Some(rest) => rest.rsplit_once('}')?,
                None => ("", rest.strip_prefix([' ', '\t'])?),
            };
            Some((labels, after.split_whitespace().next()?.parse().ok()?))
        })
    }
}

fn has_label(line: &str, name: &str, value: &str) -> bool {
    ['{', ','].iter().any(|before| line.contains(&format!("{before}{name}={value:?}")))
}

/// Returns a label's value, still escaped. Any character may stand in a value, so the labels are read in order.
fn label_value<'a>(mut labels: &'a str, name: &str) -> Option<&'a str> {
    loop {
        let (label, rest) = labels.split_once("=\"")?;
        let mut is_escaped = false;
        let end = rest.bytes().position(|byte| {
            let is_end = byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
            is_end
        })?;
        if label.trim_matches([',', ' ']) == name {
            return Some(&rest[..end]);
        }
        labels = &rest[end + 1..];
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use axum::{Router, response::Redirect, routing::get};

    use super::*;

    #[test]
    fn sums_one_metric_over_its_labels() {
        let page = Page(
            "# HELP vllm:queue x\nvllm:queue{model=\"a} 9\"} 2 1700000000\nvllm:queue 1.5e1\nvllm:queue_total 100\n"
                .into(),
        );
        assert_eq!(page.sum("vllm:queue").unwrap(), 17.0);
        assert_eq!(page.sum("vllm").unwrap_err().to_string(), "the metrics page has no vllm");
        assert_eq!(page.with_labels(&[("model".into(), "a} 9".into())].into()).sum("vllm:queue").unwrap(), 2.0);
    }

    #[test]
    fn a_value_may_have_commas_quotes_and_what_looks_like_a_label() {
        let labels = r#"model="a,le=", path="b\",le=\"1\\",le="2","#;
        let values = ["model", "le", "other"].map(|name| label_value(labels, name));
        assert_eq!(values, [Some("a,le="), Some("2"), None]);
    }

    #[test]
    fn merges_buckets_and_quantiles_over_their_series() {
        let lines =
            [r#"t_bucket{le="+Inf",m="a"} 5"#, r#"t_bucket{m="a",le="0.5"} 1"#, r#"t_bucket{scale="1",le="0.5"} 2"#];
        assert_eq!(Page(lines.join("\n")).buckets("t"), [(0.5, 3.0), (f64::INFINITY, 5.0)]);
        let lines = [r#"t{m="a",quantile="0.99"} Nan"#, r#"t{m="b",quantile="0.99"} 7"#, "t_sum 9"];
        assert_eq!(Page(lines.join("\n")).quantiles("t"), [(0.99, 7.0)]);
    }

    #[tokio::test]
    async fn refuses_redirects_slow_pages_and_huge_pages() {
        let routes = Router::new()
            .route("/good", get(async || "up 1\n"))
            .route("/moved", get(async || Redirect::temporary("/good")))
            .route("/slow", get(std::future::pending::<&str>))
            .route("/huge", get(async || "other 1\n".repeat(MAX_KEPT_BYTES / 7) + "up 2"));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, routes).into_future());

        let scraper = Scraper::new(Duration::from_secs(30));
        assert_eq!(scraper.scrape(address, "/good").await.unwrap().sum("up").unwrap(), 1.0);
        assert!(matches!(scraper.scrape(address, "/moved").await, Err(Error::Status(_))));
        assert!(matches!(scraper.scrape(address, "/huge").await, Err(Error::TooLarge)));
        assert_eq!(scraper.scrape_only(address, "/huge", &["up"]).await.unwrap().0, "up 2");
        let impatient = Scraper::new(Duration::from_millis(20));
        assert!(matches!(impatient.scrape(address, "/slow").await, Err(Error::Timeout(_))));
    }

    #[tokio::test]
    async fn hangs_up_on_a_pod_that_is_no_longer_read() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let pod = tokio::task::spawn_blocking(move || {
            let (mut stream, _) = listener.accept()?;
            stream.set_read_timeout(Some(Duration::from_secs(30)))?;
            stream.read_exact(&mut [0])?;
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nup 1")?;
            stream.read_to_end(&mut Vec::new())
        });
        let scraper = Scraper::closing_idle_after(Duration::from_millis(10), Duration::from_secs(30));
        assert_eq!(scraper.scrape(address, "/").await.unwrap().0, "up 1");
        pod.await.unwrap().expect("the connection is closed");
    }
}
