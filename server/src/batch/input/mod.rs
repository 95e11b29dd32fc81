//! The input's files, and the rows in each.

mod csv;
mod files;
mod jsonl;
mod parquet;
mod partitions;
#[cfg(test)]
mod tests;
mod text;
mod to_json;

use std::{
    fs::File,
    io::{Read, Seek},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, bail, ensure};
use arrow_schema::Schema;
use gleaner_table::peek;
use sha2::{Digest, Sha256};
pub use text::encoding;

pub use self::partitions::Partitions;
use super::{
    Options,
    columns::Columns,
    json,
    manifest::{Format, Listing},
    openai,
    row::{Fields, Row, Rows, find_column},
};
use crate::{
    model::{Task, hex},
    storage::{Entry, Store},
};

/// Up to this total size, local files are identified by their content, and may be copied or touched between runs.
const HASHED_BYTES: u64 = 1 << 30;
const PARQUET_MAGIC: &[u8] = b"PAR1";

pub struct Input<'a> {
    pub store: Store,
    pub files: Vec<Entry>,
    pub columns: Columns<'a>,
    /// The output has this format. Unless it was named, it follows from the input's first row.
    pub format: Format,
    pub partitions: Partitions,
    /// The kept columns have these types in Parquet parts, if the files are part of a larger input that decides them.
    pub schema: Option<Schema>,
    options: &'a Options,
    /// The readers have consumed this many bytes, as stored.
    consumed: Arc<AtomicU64>,
}

impl<'a> Input<'a> {
    /// Lists the input's files. With a listing, those that have come since are left out.
    pub fn list(store: Store, output: &Store, listing: Option<&Listing>, options: &'a Options) -> Result<Self> {
        let mut files = match store.stat("")? {
            Some(file) => vec![file],
            None => files::list(&store, output, options.model.task)?,
        };
        if let Some(listing) = listing {
            listing.narrow(&mut files, &options.input)?;
        }
        let partitions = Partitions::of(&files);
        let format = options.format.unwrap_or(Format::Jsonl);
        let columns = Columns::of(options);
        let mut input =
            Self { store, files, columns, format, options, partitions, schema: None, consumed: Arc::default() };
        if options.format.is_none() && input.starts_with_request()? {
            input.format = Format::Openai;
        }
        if input.format == Format::Openai {
            ensure!(options.model.task == Task::Embedding, "OpenAI's batch requests need --task embedding");
            ensure!(
                options.keep.is_empty(),
                "answers to OpenAI's batch requests have only custom_id; leave out --keep"
            );
        }
        input.consumed.store(0, Relaxed);
        Ok(input)
    }

    /// Returns a part of the input, whose rows stay as they are in the whole.
    pub fn only(&self, is_wanted: impl Fn(&Entry) -> bool) -> Self {
        Self {
            store: self.store.clone(),
            files: self.files.iter().filter(|file| is_wanted(file)).cloned().collect(),
            partitions: self.partitions.clone(),
            schema: self.schema.clone(),
            consumed: Arc::default(),
            ..*self
        }
    }

    fn starts_with_request(&self) -> Result<bool> {
        let Some(table) = self.files.iter().position(|file| file.size > 0) else { return Ok(false) };
        if self.is_images() || self.is_parquet(&self.files[table])? {
            return Ok(false);
        }
        let first = self.rows(table)?.take(16).map_while(Result::ok).find_map(|row| row.fields.ok());
        Ok(first.is_some_and(|fields| openai::is_request(&fields, self.columns.text)))
    }

    pub fn is_images(&self) -> bool {
        self.options.model.task == Task::ImageClassification
    }

    /// Returns the number of tables whose rows are cut into chunks. Each file is one, or all the images together are.
    pub fn tables(&self) -> usize {
        if self.is_images() { self.files.len().min(1) } else { self.files.len() }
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

    pub fn partition_fields(&self, table: usize) -> Fields {
        self.partitions.fields(&self.files[table])
    }

    pub fn rows(&self, table: usize) -> Result<Rows<'_>> {
        if self.is_images() {
            return Ok(Box::new((1..).zip(&self.files).map(|(line, file)| Ok(self.image_row(line, file)))));
        }
        let file = &self.files[table];
        let name = self.store.describe(&file.name);
        let rows = self.open_table(file, &name).with_context(|| format!("cannot read {name}"))?;
        let partitions = self.partition_fields(table);
        let id_prefix = openai::id_prefix(table, &file.name, self.options.incremental);
        Ok(Box::new(rows.map(move |row| {
            let mut row = row.with_context(|| format!("cannot read {name}"))?;
            if let Ok(fields) = &mut row.fields {
                for partition in &partitions.0 {
                    if fields.get(&partition.0).is_none() {
                        fields.0.push(partition.clone());
                    }
                }
            }
            if self.format == Format::Openai {
                row.id = format!("{id_prefix}{}", row.line);
                row.size += openai::result_bytes(&row);
            }
            Ok(row)
        })))
    }

    /// Reads a table's footer, if it is Parquet.
    pub fn parquet(&self, table: usize) -> Result<Option<parquet::Table>> {
        let file = &self.files[table];
        if self.is_images() || !self.is_parquet(file)? {
            return Ok(None);
        }
        let table = parquet::Table::open(&parquet::Stored(&self.store, file), || self.local_copy(file), self.columns);
        table.map(Some).with_context(|| format!("cannot read {}", self.store.describe(&file.name)))
    }

    /// Checks that the wanted columns exist, so that a mistyped one stops the run before it has rejected a whole file.
    pub fn check_columns(&self, table: usize, first_chunk: &[Row]) -> Result<()> {
        let Columns { text, query, keep, .. } = self.columns;
        let mut wanted: Vec<_> = keep.iter().map(|column| ("keep", column.as_str())).collect();
        match self.format {
            Format::Openai => wanted.push(("format", "custom_id")),
            _ => wanted.extend((!self.is_images()).then_some(("column", text))),
        }
        wanted.extend(query.map(|column| ("query-column", column)));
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

    /// Returns true if the files are told apart by their content, and not by their versions.
    pub fn is_known_by_content(&self) -> bool {
        self.store.local_path("").is_some() && self.files.iter().map(|file| file.size).sum::<u64>() <= HASHED_BYTES
    }

    pub fn sha256(&self, file: &Entry) -> Result<String> {
        let mut digest = Sha256::new();
        std::io::copy(&mut self.store.reader(file)?, &mut digest)?;
        self.check_unchanged(file).map(|()| hex(&digest.finalize()))
    }

    /// Returns a digest that changes if any file does.
    pub fn fingerprint(&self) -> Result<String> {
        let is_known_by_content = self.is_known_by_content();
        let mut digest = Sha256::new();
        for file in &self.files {
            digest.update(format!("{:?} {} ", file.name, file.size));
            if is_known_by_content {
                std::io::copy(&mut self.store.reader(file)?, &mut digest)?;
            } else {
                digest.update(&file.version);
            }
            self.check_unchanged(file)?;
        }
        Ok(hex(&digest.finalize()))
    }

    /// Fails unless what has been read of a file is from the version that was listed. A bucket checks each read.
    pub fn check_unchanged(&self, file: &Entry) -> Result<()> {
        let is_same = self.store.local_path("").is_none() || self.store.stat(&file.name)?.as_ref() == Some(file);
        ensure!(is_same, "{}", self.changed(&self.store.describe(&file.name)));
        Ok(())
    }

    /// Fails if the content has changed, even under the same size and time.
    pub fn check_fingerprint(&self, sha256: &str) -> Result<()> {
        ensure!(self.fingerprint()? == sha256, "{}", self.changed(&self.options.input));
        Ok(())
    }

    fn changed(&self, name: &str) -> String {
        let remedy = match self.options.incremental {
            true => "the next run will take it as it is then",
            false => "restore it and run the same command, or start anew in an empty folder",
        };
        format!("{name} changed while the job ran; {remedy}")
    }

    fn image_row(&self, line: u64, file: &Entry) -> Row {
        self.consumed.fetch_add(file.size, Relaxed);
        let path = json::string(if file.name.is_empty() { &self.options.input } else { &file.name });
        Row::new(line, file.size as usize, Ok(Fields(vec![("path".into(), path)])))
    }

    fn is_parquet(&self, file: &Entry) -> Result<bool> {
        let start = Entry { size: file.size.min(PARQUET_MAGIC.len() as u64), ..file.clone() };
        let magic = peek(self.store.reader(&start)?, start.size);
        Ok(magic.with_context(|| format!("cannot read {}", self.store.describe(&file.name)))?.0 == PARQUET_MAGIC)
    }

    fn open_table(&self, file: &Entry, name: &str) -> Result<Rows<'_>> {
        if !self.is_parquet(file)? {
            let content = Counted(self.store.reader(file)?, self.consumed.clone());
            return text::rows(content, &files::extension(name), self.columns, self.options.encoding);
        }
        let local = self.local_copy(file)?;
        let table = parquet::Table::open(&local, || Ok(local.try_clone()?), self.columns)?;
        let count = u128::from(table.row_count().max(1));
        let size = u128::from(file.size);
        let share = move |done: u64| (size * u128::from(done) / count) as u64;
        Ok(Box::new((0..).zip(table.rows(local)?).map(move |(done, row)| {
            self.consumed.fetch_add(share(done + 1) - share(done), Relaxed);
            row
        })))
    }

    /// Opens a file for reads at any offset, for which a remote one is first copied here.
    fn local_copy(&self, file: &Entry) -> Result<File> {
        if let Some(path) = self.store.local_path(&file.name) {
            return Ok(File::open(path)?);
        }
        let folder = self.options.model.cache();
        let mut copy = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(folder))?;
        std::io::copy(&mut self.store.reader(file)?, &mut copy)?;
        copy.rewind()?;
        Ok(copy)
    }
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|count| _ = self.1.fetch_add(*count as u64, Relaxed))
    }
}
