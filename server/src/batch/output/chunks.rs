//! One pass over a shard's chunks: which of them the folder holds already, and the files for the rest.

use std::{
    collections::HashMap,
    io,
    sync::{Mutex, Once, PoisonError},
};

use anyhow::Result;
use bytes::Bytes;

use super::{Answered, ChunkId, Output, PART, REJECTED, Rejection, SUCCESS, Stamps, Tallies, Tally, stamp};
use crate::{batch::row::Row, storage::Entry};

pub struct Chunks<'a> {
    output: &'a Output<'a>,
    /// The folder held these files when this pass began.
    found: HashMap<String, Entry>,
    /// The chunks that this pass has checked or written have these files.
    stamps: Mutex<Stamps>,
    tallies: Mutex<Tallies>,
    warning: Once,
}

impl<'a> Chunks<'a> {
    pub fn open(output: &'a Output) -> Result<Self> {
        let found = output.store.list()?.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
        Ok(Self { output, found, stamps: Mutex::default(), tallies: Mutex::default(), warning: Once::new() })
    }

    pub fn finish(self) -> (Stamps, Tallies) {
        let stamps = self.stamps.into_inner().unwrap_or_else(PoisonError::into_inner);
        (stamps, self.tallies.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns the number of a chunk's rejected rows if it is done, which it is if its files have each row once.
    pub fn done_before(&self, chunk: ChunkId, rows: &[Row]) -> Result<Option<u64>> {
        let files = self.names(chunk).map(|name| self.found.get(&name));
        let [rejections, part] = files.map(|file| file.map(|file| self.output.store.read(file)).transpose());
        let answered = rejections?.map_or(Some(rows.iter().collect()), |rejections| not_rejected(rows, &rejections));
        let is_done = match (part?, &answered) {
            (None, answered) => answered.as_ref().is_some_and(Vec::is_empty),
            (Some(part), Some(rows)) if self.output.encoder.holds(&part, rows) => true,
            (Some(_), _) => {
                let part = self.output.store.describe(&self.names(chunk)[1]);
                self.warning
                    .call_once(|| tracing::warn!("writing parts again that do not match the input, such as {part}"));
                false
            }
        };
        if !is_done {
            return Ok(None);
        }
        files.into_iter().flatten().for_each(|file| self.record(&file.name, stamp(file)));
        Ok(answered.map(|answered| self.count(chunk, answered.len(), rows.len() - answered.len()).rejected))
    }

    /// Writes a chunk's rejections and results.
    pub fn write(&self, chunk: ChunkId, answered: &[Answered], rejections: &[Rejection]) -> Result<()> {
        self.count(chunk, answered.len(), rejections.len());
        let encoder = &self.output.encoder;
        let lines = rejections.iter().map(|rejection| serde_json::to_string(rejection).map(|line| line + "\n"));
        let rejections = lines.collect::<Result<String, _>>()?.into_bytes();
        let part = if answered.is_empty() { Vec::new() } else { encoder.part(answered)? };
        let contents = [rejections, part].map(Bytes::from);
        // A worker that finishes the job while this one is frozen removes its temporary file.
        self.store(chunk, contents.clone()).or_else(|error| match error.downcast_ref::<io::Error>() {
            Some(cause) if cause.kind() == io::ErrorKind::NotFound => self.store(chunk, contents),
            _ => Err(error),
        })
    }

    /// Stores a chunk's files. One that would be empty is removed.
    fn store(&self, chunk: ChunkId, contents: [Bytes; 2]) -> Result<()> {
        let Output { store, claim, .. } = self.output;
        claim.hold()?;
        if self.found.contains_key(SUCCESS) {
            store.remove(SUCCESS)?;
        }
        let mut written = Vec::new();
        for (name, content) in self.names(chunk).into_iter().zip(contents) {
            if content.is_empty() {
                self.found.get(&name).map_or(Ok(()), |_| store.remove(&name))?;
            } else if store.stat(&name)?.is_some_and(|now| self.found.get(&name).map(stamp) != Some(stamp(&now))) {
                // A second worker on this shard was quicker. With no stamp, its file will be checked before the end.
                self.record(&name, String::new());
            } else {
                self.record(&name, stamp(&store.write(&name, content)?));
                written.push(name);
            }
        }
        // The folder may have passed to another job while this one was frozen, and that job must not keep these files.
        if claim.try_hold()?.is_err() && !written.is_empty() {
            written.iter().map(String::as_str).chain([SUCCESS]).try_for_each(|name| store.remove(name))?;
            return claim.hold();
        }
        Ok(())
    }

    /// Returns the names of a chunk's rejections and of its part, in the order in which they are written.
    fn names(&self, chunk: ChunkId) -> [String; 2] {
        [format!("{REJECTED}{chunk}.jsonl"), format!("{PART}{chunk}.{}", self.output.encoder.extension())]
    }

    fn count(&self, chunk: ChunkId, answered: usize, rejected: usize) -> Tally {
        let tally = Tally { rows: (answered + rejected) as u64, rejected: rejected as u64 };
        self.tallies.lock().unwrap_or_else(PoisonError::into_inner).insert(chunk.to_string(), tally);
        tally
    }

    fn record(&self, name: &str, stamp: String) {
        self.stamps.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into(), stamp);
    }
}

/// Returns the rows that a file of rejections does not name. Returns `None` if the file is damaged or names other rows.
fn not_rejected<'a>(rows: &'a [Row], file: &[u8]) -> Option<Vec<&'a Row>> {
    let rejections = serde_json::Deserializer::from_slice(file).into_iter().collect::<Result<Vec<Rejection>, _>>();
    let mut rejections = rejections.ok()?.into_iter().peekable();
    let names = |rejection: &Rejection, row: &Row| match rejection.line {
        Some(line) => line == row.line,
        None => {
            row.readable().text("path").is_ok_and(|path| format!("/{}", rejection.file).ends_with(&format!("/{path}")))
        }
    };
    let rest = rows.iter().filter(|row| rejections.next_if(|rejection| names(rejection, row)).is_none()).collect();
    rejections.next().is_none().then_some(rest)
}
