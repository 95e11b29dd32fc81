//! A folder on a web server, such as one revision of a Hugging Face repository.

use std::{fs::File, io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use reqwest::{
    Client, RequestBuilder, Response, StatusCode, Url,
    header::{self, HeaderMap},
    redirect::Policy,
};
use tokio::runtime::Handle;

const ATTEMPTS: u32 = 3;
const RATE_LIMITED_ATTEMPTS: u32 = 8;
/// The hub counts requests in windows of five minutes. A server that asks for a longer wait is given up on.
const LONGEST_WAIT: Duration = Duration::from_secs(360);
const MAX_REDIRECTS: usize = 5;

pub struct Site {
    client: Client,
    /// This client follows no redirect.
    direct_client: Client,
    folder: Url,
    token: Option<String>,
    runtime: Handle,
}

pub enum Presence {
    Missing,
    /// Servers give this answer both for files that need credentials and for files that do not exist.
    Forbidden,
    /// The file exists. The text is a version that changes when the file does, if the server gives one.
    Present(Option<String>),
}

impl Site {
    pub fn new(folder: Url, token: Option<String>) -> Result<Self> {
        let client = |redirects| {
            Client::builder()
                .user_agent(concat!("gleaner-server/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(Duration::from_secs(10))
                .read_timeout(Duration::from_secs(300))
                .redirect(redirects)
                .build()
        };
        let runtime = Handle::current();
        Ok(Self { client: client(Policy::default())?, direct_client: client(Policy::none())?, folder, token, runtime })
    }

    pub fn probe(&self, file: &str) -> Result<Presence> {
        let url = self.url(file)?;
        let mut response = self.send(|| self.client.head(url.clone()))?;
        // A signed URL is often good only for GET. The body is never read.
        if !response.status().is_success() && response.status() != StatusCode::NOT_FOUND {
            response = self.send(|| self.client.get(url.clone()))?;
        }
        Ok(match response.status() {
            status if status.is_success() => Presence::Present(version(response.headers())),
            StatusCode::NOT_FOUND => Presence::Missing,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Presence::Forbidden,
            status => bail!("the server answered {status}"),
        })
    }

    /// Returns a header that the site itself sends for a file, even if it then redirects to another host.
    pub fn header(&self, file: &str, name: &str) -> Result<Option<String>> {
        let mut url = self.url(file)?;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(|| self.direct_client.head(url.clone()))?;
            let found = text(response.headers(), name);
            let next = text(response.headers(), "location").and_then(|location| url.join(location).ok());
            match next.filter(|next| found.is_none() && next.origin() == url.origin()) {
                Some(next) => url = next,
                None => return Ok(found.map(Into::into)),
            }
        }
        bail!("the server redirects too often")
    }

    /// Downloads a file to `partial`, going on from whatever an earlier try at the same version left there.
    pub fn download(&self, file: &str, version: Option<&str>, partial: &Path) -> Result<()> {
        let mut out = File::options().create(true).append(true).open(partial)?;
        let bar = super::progress_bar(file)?;
        let mut furthest = out.metadata()?.len();
        let mut failures = 0;
        while let Err(error) = self.append_rest(file, version, &mut out, &bar) {
            let reached = out.metadata()?.len();
            failures = if reached > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(reached);
            if failures == ATTEMPTS {
                return Err(error);
            }
            tracing::info!("the download of {file} stopped at {reached} bytes, and is tried again: {error:#}");
        }
        Ok(out.sync_all()?)
    }

    fn append_rest(&self, file: &str, expected: Option<&str>, out: &mut File, bar: &ProgressBar) -> Result<()> {
        let url = self.url(file)?;
        let mut start = if expected.is_some() { out.metadata()?.len() } else { 0 };
        let mut response = self.send(|| match start {
            0 => self.client.get(url.clone()),
            _ => self.client.get(url.clone()).header(header::RANGE, format!("bytes={start}-")),
        })?;
        let range = text(response.headers(), "content-range").unwrap_or_default();
        let is_the_rest =
            range.starts_with(&format!("bytes {start}-")) && version(response.headers()).as_deref() == expected;
        match response.status() {
            StatusCode::OK => start = 0,
            StatusCode::PARTIAL_CONTENT if is_the_rest => {}
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                out.set_len(0)?;
                bail!("the file changed while it was downloaded");
            }
            status => bail!("the server answered {status}"),
        }
        out.set_len(start)?;
        let size = size(response.headers());
        size.into_iter().for_each(|size| bar.set_length(size));
        bar.set_position(start);
        while let Some(chunk) = self.runtime.block_on(response.chunk()).map_err(reqwest::Error::without_url)? {
            out.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        ensure!(size.is_none_or(|size| size == bar.position()), "the server sent only a part of the file");
        Ok(())
    }

    fn url(&self, file: &str) -> Result<Url> {
        let mut url = self.folder.clone();
        url.path_segments_mut().map_err(|()| anyhow!("the URL has no path"))?.pop_if_empty().extend(file.split('/'));
        Ok(url)
    }

    /// Sends a request, with retries. Errors leave out the URL, which may hold a signature.
    fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        let host = self.folder.host_str().unwrap_or_default();
        let mut attempt = 0;
        loop {
            attempt += 1;
            let request = self.token.iter().fold(request(), RequestBuilder::bearer_auth);
            let wait = match self.runtime.block_on(async { request.send().await }) {
                Ok(response) if is_final(response.status()) => return Ok(response),
                Ok(response) => {
                    let status = response.status();
                    let wait = wait_before_retry(status, response.headers(), attempt)
                        .with_context(|| format!("{host} answered {status}"))?;
                    tracing::info!("{host} answered {status}; trying again in {wait:?}");
                    wait
                }
                Err(_) if attempt < ATTEMPTS => Duration::from_millis(300) * attempt,
                Err(error) => return Err(error.without_url()).with_context(|| format!("cannot reach {host}")),
            };
            std::thread::sleep(wait);
        }
    }
}

fn is_final(status: StatusCode) -> bool {
    !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS
}

/// Returns how long to wait after this attempt was turned away, or `None` to give up.
fn wait_before_retry(status: StatusCode, headers: &HeaderMap, attempt: u32) -> Option<Duration> {
    let is_rate_limited = status == StatusCode::TOO_MANY_REQUESTS;
    // The hub's header has the form `"resolvers";r=0;t=55`, where `t` is the seconds until its limit is reset.
    let reset = text(headers, "ratelimit").filter(|_| is_rate_limited);
    let reset = reset.and_then(|limit| limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    let asked = text(headers, "retry-after").or(reset).and_then(|seconds| seconds.parse().ok());
    let wait = asked.map_or(Duration::ZERO, Duration::from_secs).max(Duration::from_millis(300) * (1 << attempt));
    let attempts = if is_rate_limited || asked.is_some() { RATE_LIMITED_ATTEMPTS } else { ATTEMPTS };
    (attempt < attempts && wait <= LONGEST_WAIT).then_some(wait)
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns the size of the whole file, even if the response has only a range of it.
fn size(headers: &HeaderMap) -> Option<u64> {
    let whole = text(headers, "content-range").and_then(|range| range.rsplit('/').next());
    whole.or(text(headers, "content-length"))?.parse().ok()
}

fn version(headers: &HeaderMap) -> Option<String> {
    let dated = || Some(format!("{} {}", text(headers, "last-modified")?, size(headers)?));
    text(headers, "etag").map(Into::into).or_else(dated)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_left_alone_for_as_long_as_it_asks() {
        let seconds = |status, name: &str, value: &str, attempt| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            wait_before_retry(StatusCode::from_u16(status).unwrap(), &headers, attempt).map(|wait| wait.as_secs())
        };
        assert_eq!(seconds(429, "retry-after", "40", 1), Some(40));
        assert_eq!(seconds(429, "ratelimit", "\"resolvers\";r=0;t=55", 5), Some(55));
        assert_eq!(seconds(500, "ratelimit", "\"resolvers\";r=99;t=55", 1), Some(0));
        assert_eq!(seconds(429, "server", "any", 6), Some(19));
        assert_eq!(seconds(429, "retry-after", "86400", 1), None);
        assert_eq!(seconds(500, "server", "any", 3), None);
    }
}
