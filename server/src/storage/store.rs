//! A file or a folder, on disk or in a bucket.

use std::{
    fmt,
    fs::{File, Metadata},
    io::{ErrorKind, Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::{Access, DRAFT_PREFIX, Entry, bucket::Bucket, clouds::Cloud, write_draft};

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
    Bucket(Bucket),
}

impl Store {
    pub fn open(location: &str, access: Access) -> Result<Self> {
        let backend = match location.split_once("://") {
            None => Backend::Disk(location.into()),
            Some(("file", path)) => Backend::Disk(path.into()),
            Some((scheme, rest)) if let Some(cloud) = Cloud::of_scheme(scheme) => {
                Backend::Bucket(Bucket::open(cloud, rest, access).with_context(|| format!("cannot open {location}"))?)
            }
            Some(("pvc", _)) => bail!(
                "{location}: pvc:// works only in Gleaner's custom resources; give the folder where the claim is mounted"
            ),
            Some((scheme, _)) => {
                bail!("{location}: {scheme}:// is not supported here; give a path, s3://, gs:// or az://")
            }
        };
        Ok(Self { location: location.into(), backend })
    }

    /// Returns the folder that holds this one, and this one's name in it.
    pub fn parent(&self) -> Option<(Self, String)> {
        match &self.backend {
            Backend::Disk(root) => {
                let root = root.canonicalize().ok()?;
                let parent = root.parent()?;
                let store = Self { location: parent.display().to_string(), backend: Backend::Disk(parent.into()) };
                Some((store, root.file_name()?.to_string_lossy().into()))
            }
            Backend::Bucket(_) => {
                let (scheme, path) = self.location.split_once("://")?;
                let (parent, name) = path.trim_end_matches('/').rsplit_once('/')?;
                Some((self.at(&format!("{scheme}://{parent}")).ok()?, name.into()))
            }
        }
    }

    pub fn folder(&self, name: &str) -> Result<Self> {
        self.at(&self.describe(name))
    }

    /// Returns another location on the same disk, or in the same bucket.
    fn at(&self, location: &str) -> Result<Self> {
        let backend = match &self.backend {
            Backend::Disk(_) => Backend::Disk(location.trim_start_matches("file://").into()),
            Backend::Bucket(bucket) => {
                Backend::Bucket(bucket.with_prefix(location.splitn(4, '/').nth(3).unwrap_or_default())?)
            }
        };
        Ok(Self { location: location.into(), backend })
    }

    /// Returns a copy that does not wait out an outage, for a caller that has something to fall back on.
    pub fn without_waiting(&self) -> Self {
        let mut store = self.clone();
        if let Backend::Bucket(bucket) = &mut store.backend {
            bucket.outage_limit = std::time::Duration::from_secs(1);
        }
        store
    }

    /// Returns a file's full location, for messages.
    pub fn describe(&self, name: &str) -> String {
        if name.is_empty() { self.location.clone() } else { format!("{}/{name}", self.location.trim_end_matches('/')) }
    }

    /// Returns a file's path on disk, or `None` if the store is in a bucket.
    pub fn local_path(&self, name: &str) -> Option<PathBuf> {
        match &self.backend {
            Backend::Disk(root) => Some(join(root, name)),
            Backend::Bucket(_) => None,
        }
    }

    /// Returns the entry with this name, or `None` unless it is a file.
    pub fn stat(&self, name: &str) -> Result<Option<Entry>> {
        let found = match &self.backend {
            Backend::Bucket(bucket) => bucket.stat(name),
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
            Backend::Bucket(bucket) => bucket.list().map(|listed| entries = listed),
            Backend::Disk(root) if !root.exists() => Ok(()),
            Backend::Disk(root) => walk(root, "", &mut entries),
        };
        listed.with_context(|| format!("cannot list {self}"))?;
        entries.retain(|entry| !entry.name.split('/').any(|part| part.is_empty() || part.starts_with('.')));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub fn reader(&self, entry: &Entry) -> Result<Box<dyn Read + Send>> {
        self.reader_from(entry, 0)
    }

    pub fn reader_from(&self, entry: &Entry, offset: u64) -> Result<Box<dyn Read + Send>> {
        let failed = || format!("cannot read {}", self.describe(&entry.name));
        Ok(match &self.backend {
            Backend::Bucket(bucket) => Box::new(bucket.open_entry(entry, offset).with_context(failed)?),
            Backend::Disk(root) => {
                let mut file = File::open(join(root, &entry.name)).with_context(failed)?;
                file.seek(SeekFrom::Start(offset)).with_context(failed)?;
                Box::new(file)
            }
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
    pub fn write(&self, name: &str, content: Bytes) -> Result<Entry> {
        match &self.backend {
            Backend::Bucket(bucket) => {
                bucket.write(name, content).with_context(|| format!("cannot write {}", self.describe(name)))
            }
            Backend::Disk(root) => {
                let path = root.join(name);
                let metadata = write_draft(&path, &content[..], |draft| draft.persist(&path)?.metadata())?;
                Ok(disk_entry(name.into(), &metadata))
            }
        }
    }

    /// Writes a file unless it exists. Of several writers at once, only one's content is stored.
    pub fn create(&self, name: &str, content: Bytes) -> Result<()> {
        match &self.backend {
            Backend::Bucket(bucket) => {
                bucket.create(name, content).with_context(|| format!("cannot write {}", self.describe(name)))
            }
            Backend::Disk(root) => {
                let path = root.join(name);
                write_draft(&path, &content[..], |draft| match draft.persist_noclobber(&path) {
                    Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists || path.exists() => Ok(()),
                    // A mounted bucket may have neither an exclusive rename nor links.
                    Err(refusal) => Ok(refusal.file.persist(&path).map(drop)?),
                    Ok(_) => Ok(()),
                })
            }
        }
    }

    /// Removes a file, if it exists.
    pub fn remove(&self, name: &str) -> Result<()> {
        let removed = match &self.backend {
            Backend::Bucket(bucket) => bucket.remove(name),
            Backend::Disk(root) => match std::fs::remove_file(root.join(name)) {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
                _ => Ok(()),
            },
        };
        removed.with_context(|| format!("cannot remove {}", self.describe(name)))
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
    // Another worker may remove files and folders meanwhile.
    let children = match folder.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        children => children?,
    };
    for child in children {
        let child = child?;
        let name = child.file_name().into_string().map_err(|name| anyhow::anyhow!("the name {name:?} is not UTF-8"))?;
        if name.starts_with('.') || name == "lost+found" {
            continue;
        }
        let metadata = match child.path().metadata() {
            // A link that leads nowhere is an error, since it may stand for data that is not mounted.
            Err(error) if error.kind() == ErrorKind::NotFound && !child.path().is_symlink() => continue,
            metadata => metadata.with_context(|| format!("{prefix}{name}"))?,
        };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_passes_over_files_that_go_but_not_a_broken_link() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let store = Store::open(root.to_str().unwrap(), Access { purpose: "TEST", endpoint: None }).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..500 {
                    std::fs::create_dir(root.join("run")).unwrap();
                    File::create(root.join("run/part")).unwrap();
                    std::fs::remove_dir_all(root.join("run")).unwrap();
                }
            });
            while !writer.is_finished() {
                store.list().unwrap();
            }
        });
        std::os::unix::fs::symlink("nowhere", root.join("link")).unwrap();
        assert!(store.list().is_err());
    }
}
