//! A folder on a web server, such as one revision of a Hugging Face repository.

use std::{io::Read, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use reqwest::{Client, Method, Response, StatusCode, Url, header};
use tokio::runtime::Handle;

use super::ChunkReader;

const ATTEMPTS: u32 = 3;

pub struct Site {
    client: Client,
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
        let client = Client::builder()
            .user_agent(concat!("gleaner-server/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(300))
            .build()?;
        Ok(Self { client, folder, token, runtime: Handle::current() })
    }

    pub fn probe(&self, file: &str) -> Result<Presence> {
        let mut response = self.request(Method::HEAD, file)?;
        // A signed URL is often good only for GET. The body is never read.
        if !response.status().is_success() && response.status() != StatusCode::NOT_FOUND {
            response = self.request(Method::GET, file)?;
        }
        let header = |name| response.headers().get(name)?.to_str().ok();
        let dated = || Some(format!("{} {}", header(header::LAST_MODIFIED)?, header(header::CONTENT_LENGTH)?));
        Ok(match response.status() {
            status if status.is_success() => Presence::Present(header(header::ETAG).map(Into::into).or_else(dated)),
            StatusCode::NOT_FOUND => Presence::Missing,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Presence::Forbidden,
            status => bail!("the server answered {status}"),
        })
    }

    /// Returns a file's content, and its size if the server reports it.
    pub fn open(&self, file: &str) -> Result<(impl Read + use<>, Option<u64>)> {
        let mut response = self.request(Method::GET, file)?;
        anyhow::ensure!(response.status().is_success(), "the server answered {}", response.status());
        let size = response.content_length();
        let runtime = self.runtime.clone();
        let next_chunk =
            move || runtime.block_on(response.chunk()).map_err(|error| std::io::Error::other(error.without_url()));
        Ok((ChunkReader { next_chunk, chunk: Bytes::new() }, size))
    }

    /// Sends a request, with retries. Errors leave out the URL, which may hold a signature.
    fn request(&self, method: Method, file: &str) -> Result<Response> {
        let mut url = self.folder.clone();
        url.path_segments_mut().map_err(|()| anyhow!("the URL has no path"))?.pop_if_empty().extend(file.split('/'));
        let send = || {
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            self.runtime.block_on(async { request.send().await })
        };
        let is_final = |response: &Response| {
            !response.status().is_server_error() && response.status() != StatusCode::TOO_MANY_REQUESTS
        };
        for attempt in 1..ATTEMPTS {
            match send() {
                Ok(response) if is_final(&response) => return Ok(response),
                _ => std::thread::sleep(Duration::from_millis(300) * attempt),
            }
        }
        send()
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {}", url.host_str().unwrap_or_default()))
    }
}
