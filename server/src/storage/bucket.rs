//! A prefix in a bucket of S3 or Cloud Storage, or in a container of Azure Blob Storage.

use std::{
    io::Read,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use object_store::{Error, GetOptions, ObjectMeta, ObjectStoreExt, PutMode, list::PaginatedListOptions, path::Path};
use tokio::runtime::Handle;

use super::{
    Access, ChunkReader, Entry,
    clouds::{Client, Cloud},
    retry::{self, Backoff, OUTAGE_LIMIT},
};

/// A file is read in ranges, since one response would time out while the model works.
const RANGE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct Bucket {
    cloud: Cloud,
    client: Arc<dyn Client>,
    prefix: Path,
    runtime: Handle,
    /// A model is loaded by the names of its files, so its role need not be able to list them.
    may_lack_listing: bool,
    pub outage_limit: Duration,
}

impl Bucket {
    /// Opens `location`, which has the form `bucket/prefix`.
    pub fn open(cloud: Cloud, location: &str, access: Access) -> Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        Ok(Self {
            cloud,
            client: cloud.connect(bucket, access)?,
            prefix: Path::parse(prefix)?,
            runtime: Handle::current(),
            may_lack_listing: access.purpose == "MODEL",
            outage_limit: OUTAGE_LIMIT,
        })
    }

    pub fn with_prefix(&self, prefix: &str) -> Result<Self> {
        Ok(Self { prefix: Path::parse(prefix)?, ..self.clone() })
    }

    /// Returns the path of an object. An empty name is the prefix itself.
    fn path(&self, name: &str) -> Result<Path> {
        Ok(Path::parse(format!("{}/{name}", self.prefix).trim_matches('/'))?)
    }

    /// Makes a request, and makes it anew for as long as that may help.
    fn send<T>(&self, request: impl AsyncFn() -> object_store::Result<T>) -> object_store::Result<T> {
        let mut backoff = Backoff::new(self.outage_limit);
        let mut has_warned = false;
        loop {
            let start = Instant::now();
            let error = match self.runtime.block_on(request()) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let Some(pause) = backoff.after(retry::is_transient(self.cloud, &error), start.elapsed()) else {
                return Err(error);
            };
            if pause >= Duration::from_secs(1) && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("waiting up to {} s for the store: {}", self.outage_limit.as_secs(), explain(error));
            }
            std::thread::sleep(pause);
        }
    }

    pub fn stat(&self, name: &str) -> Result<Option<Entry>> {
        let path = self.path(name)?;
        if path.as_ref().is_empty() {
            return Ok(None);
        }
        match self.send(async || self.client.head(&path).await) {
            Ok(meta) => Ok(Some(entry(name.into(), meta))),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(denial @ Error::PermissionDenied { .. }) if self.may_lack_listing => self.check_absent(&path, denial),
            Err(error) => Err(explain(error)),
        }
    }

    /// S3 and Cloud Storage deny a missing object to a role that may not list. So a denial means that the object is
    /// absent, if the credentials are good and the role may indeed not list.
    fn check_absent(&self, path: &Path, denial: Error) -> Result<Option<Entry>> {
        let one = || PaginatedListOptions { max_keys: Some(1), ..PaginatedListOptions::default() };
        match self.send(async || self.client.list_paginated(Some(path.as_ref()), one()).await) {
            Ok(page) if page.result.objects.iter().any(|object| object.location == *path) => Err(explain(denial)),
            Err(error) if !error.to_string().contains("<Code>AccessDenied</Code>") => Err(explain(error)),
            _ => {
                tracing::info!("{path} is denied, so it is taken to be absent; if it exists, let the role read it");
                Ok(None)
            }
        }
    }

    /// Lists the objects in a folder, a page at a time, so that a failure repeats only one page.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let prefix = if self.prefix.as_ref().is_empty() { String::new() } else { format!("{}/", self.prefix) };
        let mut entries = Vec::new();
        let mut page_token = None;
        loop {
            let options = || PaginatedListOptions { page_token: page_token.clone(), ..PaginatedListOptions::default() };
            let page =
                self.send(async || self.client.list_paginated(Some(&prefix), options()).await).map_err(explain)?;
            let name = |meta: &ObjectMeta| meta.location.as_ref().strip_prefix(&prefix).unwrap_or_default().to_owned();
            entries.extend(page.result.objects.into_iter().map(|meta| entry(name(&meta), meta)));
            page_token = page.page_token.filter(|token| !token.is_empty());
            if page_token.is_none() {
                return Ok(entries);
            }
        }
    }

    /// Opens an object at an offset. Reading fails if it is no longer the one that was listed.
    pub fn open_entry(&self, entry: &Entry, offset: u64) -> Result<impl Read + Send + use<>> {
        let bucket = self.clone();
        let path = self.path(&entry.name)?;
        let size = entry.size;
        let version = entry.version.clone();
        let mut starts = (offset..size).step_by(RANGE_BYTES as usize);
        let next_chunk = move || {
            let Some(start) = starts.next() else { return Ok(None) };
            let options = GetOptions {
                range: Some((start..size.min(start + RANGE_BYTES)).into()),
                if_match: Some(version.clone()).filter(|tag| !tag.is_empty()),
                ..GetOptions::default()
            };
            match bucket.send(async || bucket.client.get_opts(&path, options.clone()).await?.bytes().await) {
                Ok(chunk) => Ok(Some(chunk)),
                Err(Error::Precondition { .. }) => Err(std::io::Error::other("it has changed since it was listed")),
                Err(error) => Err(std::io::Error::other(explain(error))),
            }
        };
        Ok(ChunkReader { next_chunk, chunk: Bytes::new() })
    }

    pub fn write(&self, name: &str, content: Bytes) -> Result<Entry> {
        let path = self.path(name)?;
        let answer = self.send(async || self.client.put(&path, content.clone().into()).await).map_err(explain)?;
        Ok(Entry { name: name.into(), size: content.len() as u64, version: answer.e_tag.unwrap_or_default() })
    }

    /// Writes an object, unless it exists.
    pub fn create(&self, name: &str, content: Bytes) -> Result<()> {
        let path = self.path(name)?;
        match self.send(async || self.client.put_opts(&path, content.clone().into(), PutMode::Create.into()).await) {
            Ok(_) | Err(Error::AlreadyExists { .. }) => Ok(()),
            // Some servers that imitate S3 have no conditional writes.
            Err(error) if retry::status(&error) == Some(501) => match self.stat(name)? {
                Some(_) => Ok(()),
                None => self.write(name, content).map(drop),
            },
            Err(error) => Err(explain(error)),
        }
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.path(name)?;
        match self.send(async || self.client.delete(&path).await) {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(explain(error)),
        }
    }
}

/// Returns an error that says each thing once. The client's messages include all of their causes but the last.
fn explain(error: Error) -> anyhow::Error {
    let message = error.to_string();
    let cause = anyhow::Error::new(error).root_cause().to_string();
    if message.contains(&cause) { anyhow!(message) } else { anyhow!("{message}: {cause}") }
}

fn entry(name: String, meta: ObjectMeta) -> Entry {
    Entry { name, size: meta.size, version: meta.e_tag.unwrap_or_default() }
}
