//! A prefix in an S3 bucket.

use std::{io::Read, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::{
    GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use tokio::runtime::Handle;

use super::{Access, ChunkReader, Entry};

/// A file is read in ranges, since one response would time out while the model works.
const RANGE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct Bucket {
    client: Arc<AmazonS3>,
    prefix: Path,
    runtime: Handle,
}

impl Bucket {
    /// Opens `location`, which has the form `bucket/prefix`.
    pub fn open(location: &str, access: Access) -> anyhow::Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let has_own_key = access.own_variable("AWS_ACCESS_KEY_ID").is_some();
        // Another key's session token must not be mixed in.
        let mut builder = if has_own_key { AmazonS3Builder::new() } else { AmazonS3Builder::from_env() };
        let credentials = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
            .map(|name| (name, access.own_variable(name)));
        let settings =
            ["AWS_DEFAULT_REGION", "AWS_REGION", "AWS_ENDPOINT_URL"].map(|name| (name, access.variable(name)));
        for (name, value) in credentials.into_iter().chain(settings).filter_map(|(name, value)| Some((name, value?))) {
            builder = builder.with_config(name.to_lowercase().parse()?, value);
        }
        if let Some(endpoint) = access.endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        let has_identity = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some()
            || ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"]
                .iter()
                .any(|name| access.variable(name).is_some());
        if !has_identity
            && access.variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        {
            builder = builder.with_skip_signature(true);
        }
        let retry = RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
        let client = builder.with_bucket_name(bucket).with_allow_http(true).with_retry(retry).build()?;
        Ok(Self { client: client.into(), prefix: Path::parse(prefix)?, runtime: Handle::current() })
    }

    /// Returns the path of an object. An empty name is the prefix itself.
    fn path(&self, name: &str) -> anyhow::Result<Path> {
        Ok(Path::parse(format!("{}/{name}", self.prefix).trim_matches('/'))?)
    }

    pub fn stat(&self, name: &str) -> anyhow::Result<Option<Entry>> {
        let path = self.path(name)?;
        if path.as_ref().is_empty() {
            return Ok(None);
        }
        match self.runtime.block_on(self.client.head(&path)) {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            meta => Ok(Some(entry(name.into(), meta?))),
        }
    }

    pub fn list(&self) -> anyhow::Result<Vec<Entry>> {
        let objects = self.client.list(Some(&self.prefix)).map_ok(|meta| {
            let name =
                meta.location.as_ref().strip_prefix(self.prefix.as_ref()).unwrap_or_default().trim_start_matches('/');
            entry(name.into(), meta)
        });
        Ok(self.runtime.block_on(objects.try_collect())?)
    }

    /// Opens an object. Reading fails if it is no longer the one that was listed.
    pub fn open_entry(&self, entry: &Entry) -> anyhow::Result<impl Read + Send + use<>> {
        let bucket = self.clone();
        let path = self.path(&entry.name)?;
        let size = entry.size;
        let version = entry.version.clone();
        let mut starts = (0..size).step_by(RANGE_BYTES as usize);
        let next_chunk = move || {
            let Some(start) = starts.next() else { return Ok(None) };
            let range = Some((start..size.min(start + RANGE_BYTES)).into());
            let options = GetOptions {
                range,
                if_match: Some(version.clone()).filter(|tag| !tag.is_empty()),
                ..GetOptions::default()
            };
            let chunk = bucket.runtime.block_on(async { bucket.client.get_opts(&path, options).await?.bytes().await });
            chunk.map(Some).map_err(std::io::Error::other)
        };
        Ok(ChunkReader { next_chunk, chunk: Bytes::new() })
    }

    pub fn write(&self, name: &str, content: Bytes) -> anyhow::Result<()> {
        self.runtime
            .block_on(self.client.put(&self.path(name)?, content.into()))
            .map(drop)
            .context("S3 refused the write")
    }
}

fn entry(name: String, meta: ObjectMeta) -> Entry {
    Entry { name, size: meta.size, version: meta.e_tag.unwrap_or_default() }
}
