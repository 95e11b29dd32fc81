//! The input's files, and the rows in each.

mod csv;
mod jsonl;
mod parquet;
#[cfg(test)]
mod tests;
mod text;

use std::{
    io::{Read, Seek},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
pub use text::encoding;

use super::{
    Options,
    row::{Fields, Row, Rows, find_column},
};
use crate::{
    model::{Task, hex},
    storage::{Entry, Store},
};

const TABLE_EXTENSIONS: [&str; 8] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "pq", "jsonlines"];
const IMAGE_EXTENSIONS: [&str; 3] = ["jpg", "jpeg", "png"];
/// Up to this total size, local files are identified by their content, and may be copied or touched between runs.
const HASHED_BYTES: u64 = 1 << 30;

pub struct Input<'a> {
    pub store: Store,
    pub files: Vec<Entry>,
    options: &'a Options,
    /// The readers have consumed this many bytes, as stored.
    consumed: Arc<AtomicU64>,
}

impl<'a> Input<'a> {
    pub fn list(store: Store, output: &Store, options: &'a Options) -> Result<Self> {
        let files = match store.stat("")? {
            Some(file) => vec![file],
            None => wanted_files(&store, output, options.model.task)?,
        };
        Ok(Self { store, files, options, consumed: Arc::default() })
    }

    pub fn is_images(&self) -> bool {
        self.options.model.task == Task::ImageClassification
    }

    /// Returns the number of tables whose rows are cut into chunks. Each file is one, or all the images together are.
    pub fn tables(&self) -> usize {
        if self.is_images() { 1 } else { self.files.len() }
    }

    pub fn table_bytes(&self, table: usize) -> u64 {
        if self.is_images() { self.files.iter().map(|file| file.size).sum() } else { self.files[table].size }
    }

    pub fn consumed(&self) -> u64 {
        self.consumed.load(Relaxed)
    }

    /// Returns the file that a row came from.
    pub fn file_of(&self, table: usize, row: &Row) -> &Entry {
        &self.files[if self.is_images() { row.line as usize - 1 } else { table }]
    }

    pub fn rows(&self, table: usize) -> Result<Rows<'_>> {
        if self.is_images() {
            return Ok(Box::new((1..).zip(&self.files).map(|(line, file)| Ok(self.image_row(line, file)))));
        }
        let file = &self.files[table];
        let name = self.store.describe(&file.name);
        let rows = self.open_table(file, &name).with_context(|| format!("cannot read {name}"))?;
        Ok(Box::new(rows.map(move |row| row.with_context(|| format!("cannot read {name}")))))
    }

    /// Checks that the wanted columns exist, so that a mistyped one stops the run before it has rejected a whole file.
    pub fn check_columns(&self, table: usize, first_chunk: &[Row]) -> Result<()> {
        let options = self.options;
        let mut wanted: Vec<_> = options.keep.iter().map(|column| ("keep", column)).collect();
        wanted.extend((!self.is_images()).then_some(("column", &options.column)));
        wanted.extend((options.model.task == Task::Reranking).then_some(("query-column", &options.query_column)));
        let readable = || first_chunk.iter().flat_map(|row| &row.fields);
        let Some(first) = readable().next() else { return Ok(()) };
        match wanted
            .into_iter()
            .find(|(_, column)| readable().all(|fields| find_column(fields.names(), column).is_none()))
        {
            None => Ok(()),
            Some((flag, column)) => {
                let file = self.store.describe(&self.files[table].name);
                let names = Vec::from_iter(first.names().take(20));
                bail!("{file} has no field {column:?}; its first row has {names:?}. Check --{flag}")
            }
        }
    }

    /// Returns a digest that changes if any file does.
    pub fn fingerprint(&self) -> Result<String> {
        let is_small = self.files.iter().map(|file| file.size).sum::<u64>() <= HASHED_BYTES;
        let mut digest = Sha256::new();
        for file in &self.files {
            digest.update(format!("{:?} {} ", file.name, file.size));
            if is_small && self.store.local_path("").is_some() {
                std::io::copy(&mut self.store.reader(file)?, &mut digest)?;
            } else {
                digest.update(&file.version);
            }
        }
        Ok(hex(&digest.finalize()))
    }

    fn image_row(&self, line: u64, file: &Entry) -> Row {
        self.consumed.fetch_add(file.size, Relaxed);
        let mut fields = Fields::default();
        fields.push("path", if file.name.is_empty() { &self.options.input } else { &file.name });
        Row::new(line, file.size as usize, Ok(fields))
    }

    fn open_table(&self, file: &Entry, name: &str) -> Result<Rows<'_>> {
        let Options { column, encoding, .. } = self.options;
        let (magic, mut content) = text::peek(self.store.reader(file)?, 4)?;
        if magic != b"PAR1" {
            return text::rows(Counted(content, self.consumed.clone()), &extension(name), column, *encoding);
        }
        // Parquet is read from its end, so a remote file is first copied here.
        let local = match self.store.local_path(&file.name) {
            Some(path) => std::fs::File::open(path)?,
            None => {
                let folder: PathBuf = self.options.model.cache();
                let mut copy = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(folder))?;
                std::io::copy(&mut content, &mut copy).and_then(|_| copy.rewind()).map(|()| copy)?
            }
        };
        let (count, rows) = parquet::rows(local, column)?;
        let consumed = self.consumed.clone();
        let size = u128::from(file.size);
        let share = move |done: u64| (size * u128::from(done) / u128::from(count.max(1))) as u64;
        Ok(Box::new(
            (0..).zip(rows).map(move |(done, row)| (consumed.fetch_add(share(done + 1) - share(done), Relaxed), row).1),
        ))
    }
}

/// Returns the lower-case extension, ignoring any `.gz`.
fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    name.trim_end_matches(".gz").rsplit_once('.').map(|(_, extension)| extension.into()).unwrap_or_default()
}

fn wanted_files(store: &Store, output: &Store, task: Task) -> Result<Vec<Entry>> {
    match store.local_path("").map(|path| path.metadata()) {
        Some(Err(error)) => bail!("cannot read {store}: {error}"),
        Some(Ok(metadata)) => {
            ensure!(metadata.is_dir(), "{store} is a pipe or a device, which a rerun could not read again");
        }
        None => {}
    }
    let absolute = |store: &Store| {
        store.local_path("").and_then(|path| path.canonicalize().ok()).unwrap_or_else(|| store.to_string().into())
    };
    let root = absolute(store);
    let output = absolute(output);
    ensure!(root != output, "the output must not be the input's own folder");
    let mut files = store.list()?;
    // Markers such as _SUCCESS are not data, though cameras do name pictures _DSC0001.JPG.
    let is_marker = |name: &str| task != Task::ImageClassification && name.split('/').any(|part| part.starts_with('_'));
    let is_output = |name: &str| output.starts_with(&root) && root.join(name).starts_with(&output);
    files.retain(|file| !is_output(&file.name) && !is_marker(&file.name));

    let extensions: &[_] = if task == Task::ImageClassification { &IMAGE_EXTENSIONS } else { &TABLE_EXTENSIONS };
    let others: Vec<_> = files.extract_if(.., |file| !extensions.contains(&extension(&file.name).as_str())).collect();
    ensure!(!files.is_empty(), "{store} has no files that end in .{}", extensions.join(", ."));
    if let Some(first) = others.first() {
        tracing::warn!("ignoring {} files of other kinds, such as {}", others.len(), store.describe(&first.name));
    }
    Ok(files)
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|count| _ = self.1.fetch_add(*count as u64, Relaxed))
    }
}
