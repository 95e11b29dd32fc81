//! A file or a folder, on disk or on S3.

use std::{
    fmt,
    fs::{File, Metadata},
    io::{ErrorKind, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::{Access, DRAFT_PREFIX, Entry, s3::Bucket, write_atomically};

/// A tree deeper than this is taken to be a loop of symbolic links.
const MAX_DEPTH: usize = 32;

#[derive(Clone)]
pub struct Store {
    location: String,
    backend: Backend,
}

#[derive(Clone)]
enum Backend {
    Disk(PathBuf),
    S3(Bucket),
}

impl Store {
    pub fn open(location: &str, access: Access) -> Result<Self> {
        let backend = match location.split_once("://") {
            None => Backend::Disk(location.into()),
            Some(("file", path)) => Backend::Disk(path.into()),
            Some(("s3", rest)) => {
                Backend::S3(Bucket::open(rest, access).with_context(|| format!("cannot open {location}"))?)
            }
            Some(("pvc", _)) => bail!(
                "{location}: pvc:// works only in Gleaner's custom resources; give the folder where the claim is mounted"
            ),
            Some((scheme, _)) => bail!("{location}: {scheme}:// is not supported here; give a path or s3://"),
        };
        Ok(Self { location: location.into(), backend })
    }

    /// Returns a file's full location, for messages.
    pub fn describe(&self, name: &str) -> String {
        if name.is_empty() { self.location.clone() } else { format!("{}/{name}", self.location.trim_end_matches('/')) }
    }

    /// Returns a file's path on disk, or `None` if the store is on S3.
    pub fn local_path(&self, name: &str) -> Option<PathBuf> {
        match &self.backend {
            Backend::Disk(root) => Some(join(root, name)),
            Backend::S3(_) => None,
        }
    }

    /// Returns the entry with this name, or `None` unless it is a file.
    pub fn stat(&self, name: &str) -> Result<Option<Entry>> {
        let found = match &self.backend {
            Backend::S3(bucket) => bucket.stat(name),
            Backend::Disk(root) => match join(root, name).metadata() {
                Ok(metadata) => Ok(metadata.is_file().then(|| disk_entry(name.into(), &metadata))),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
                Err(error) => Err(error.into()),
            },
        };
        found.with_context(|| format!("cannot reach {}", self.describe(name)))
    }

    /// Lists every file in the store, sorted by name, except those that a leading dot hides. A missing folder is empty.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let listed = match &self.backend {
            Backend::S3(bucket) => bucket.list().map(|listed| entries = listed),
            Backend::Disk(root) if !root.exists() => Ok(()),
            Backend::Disk(root) => walk(root, "", &mut entries),
        };
        listed.with_context(|| format!("cannot list {self}"))?;
        entries.retain(|entry| !entry.name.split('/').any(|part| part.is_empty() || part.starts_with('.')));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub fn reader(&self, entry: &Entry) -> Result<Box<dyn Read + Send>> {
        let failed = || format!("cannot read {}", self.describe(&entry.name));
        Ok(match &self.backend {
            Backend::S3(bucket) => Box::new(bucket.open_entry(entry).with_context(failed)?),
            Backend::Disk(root) => Box::new(File::open(join(root, &entry.name)).with_context(failed)?),
        })
    }

    pub fn read(&self, entry: &Entry) -> Result<Vec<u8>> {
        let mut content = Vec::with_capacity(entry.size as usize);
        self.reader(entry)?
            .read_to_end(&mut content)
            .with_context(|| format!("cannot read {}", self.describe(&entry.name)))?;
        Ok(content)
    }

    /// Writes a file so that it appears whole, or not at all.
    pub fn write(&self, name: &str, content: Bytes) -> Result<()> {
        match &self.backend {
            Backend::S3(bucket) => {
                bucket.write(name, content).with_context(|| format!("cannot write {}", self.describe(name)))
            }
            Backend::Disk(root) => write_atomically(&root.join(name), &content[..]),
        }
    }

    /// Removes the temporary files that killed writers left. This is safe only once nobody is writing.
    pub fn sweep(&self, folder: &str) {
        let entries = self.local_path(folder).into_iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
        for draft in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX)) {
            _ = std::fs::remove_file(draft.path());
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.location)
    }
}

fn join(root: &Path, name: &str) -> PathBuf {
    if name.is_empty() { root.into() } else { root.join(name) }
}

fn walk(folder: &Path, prefix: &str, entries: &mut Vec<Entry>) -> Result<()> {
    anyhow::ensure!(prefix.matches('/').count() < MAX_DEPTH, "{prefix} is over {MAX_DEPTH} folders deep");
    for child in folder.read_dir()? {
        let child = child?;
        let name = child.file_name().into_string().map_err(|name| anyhow::anyhow!("the name {name:?} is not UTF-8"))?;
        if name.starts_with('.') || name == "lost+found" {
            continue;
        }
        let metadata = child.path().metadata().with_context(|| format!("{prefix}{name}"))?;
        if metadata.is_dir() {
            walk(&child.path(), &format!("{prefix}{name}/"), entries)?;
        } else if metadata.is_file() {
            entries.push(disk_entry(format!("{prefix}{name}"), &metadata));
        }
    }
    Ok(())
}

fn disk_entry(name: String, metadata: &Metadata) -> Entry {
    Entry { name, size: metadata.len(), version: format!("{}.{}", metadata.mtime(), metadata.mtime_nsec()) }
}
