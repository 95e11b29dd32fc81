//! Files on disk, in buckets and on web servers. Everything here blocks, so call it only on threads that may block.

mod bucket;
mod clouds;
mod retry;
mod store;
pub mod web;

use std::{fs::File, io::Read, path::Path};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub use store::Store;
use tempfile::NamedTempFile;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The name is the file's path within the store, and is empty if the store is this one file.
    pub name: String,
    pub size: u64,
    /// The version changes when the file does. It is an ETag, or the time of the last change.
    pub version: String,
}

/// Says how to reach the model, the input or the output.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    /// The purpose is `MODEL`, `INPUT` or `OUTPUT`.
    pub purpose: &'a str,
    pub endpoint: Option<&'a str>,
}

impl Access<'_> {
    /// Reads `GLEANER_<PURPOSE>_<NAME>` or else `<NAME>`, so that each purpose can have credentials of its own.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.own_variable(name).or_else(|| variable(name))
    }

    fn own_variable(&self, name: &str) -> Option<String> {
        variable(&format!("GLEANER_{}_{name}", self.purpose))
    }
}

/// Reads an environment variable and trims it, since a Secret made with `echo` ends in a newline.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The names of unfinished files start with this prefix.
pub const DRAFT_PREFIX: &str = ".draft-";

/// Writes a file so that it appears whole and on disk, or not at all.
pub fn write_atomically(path: &Path, content: impl Read) -> anyhow::Result<()> {
    write_draft(path, content, |draft| Ok(draft.persist(path)?)).map(drop)
}

/// Writes a file under a temporary name, which `publish` changes to `path`.
fn write_draft<T>(
    path: &Path,
    mut content: impl Read,
    publish: impl FnOnce(NamedTempFile) -> std::io::Result<T>,
) -> anyhow::Result<T> {
    let write = || {
        use std::os::unix::fs::PermissionsExt;
        let folder = path.parent().unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let readable = std::fs::Permissions::from_mode(0o666);
        let mut draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).permissions(readable).tempfile_in(folder)?;
        std::io::copy(&mut content, &mut draft)?;
        draft.as_file().sync_all()?;
        let published = publish(draft)?;
        File::open(folder)?.sync_all().map(|()| published)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Downloads a file to `partial`, going on from whatever an earlier try at the same version left there.
pub fn download(store: &Store, entry: &Entry, partial: &Path) -> anyhow::Result<()> {
    let mut out = File::options().create(true).append(true).open(partial)?;
    let held = out.metadata()?.len();
    let start = if held <= entry.size && !entry.version.is_empty() { held } else { 0 };
    out.set_len(start)?;
    let bar = progress_bar(&entry.name)?.with_position(start);
    bar.set_length(entry.size);
    std::io::copy(&mut bar.wrap_read(store.reader_from(entry, start)?), &mut out)?;
    Ok(out.sync_all()?)
}

fn progress_bar(file: &str) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    Ok(ProgressBar::no_length().with_style(style).with_message(file.to_owned()).with_finish(ProgressFinish::AndClear))
}

/// Reads an asynchronous source of chunks from a thread that may block.
struct ChunkReader<F> {
    next_chunk: F,
    chunk: bytes::Bytes,
}

impl<F: FnMut() -> std::io::Result<Option<bytes::Bytes>>> Read for ChunkReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = (self.next_chunk)()? else { return Ok(0) };
            self.chunk = chunk;
        }
        let part = self.chunk.split_to(buffer.len().min(self.chunk.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}
