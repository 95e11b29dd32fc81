//! One thread reads rows and queues them, the engine runs them in whatever order batches best, and
//! another thread collects the answers in order. Bounded channels between them bound the memory.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::{Context, Result, anyhow};
use gleaner_policy::fleet::shards::Layout;
use gleaner_telemetry::{Component, reports::ShardProgress};
use tokio::sync::watch;

use super::{
    Options,
    input::Input,
    output::{Answered, ChunkId, Output, Prediction, Rejection, Tally},
    progress::Progress,
    row::{Row, Rows},
};
use crate::{
    engine::{Engine, Pending, cores},
    failure::{self, Failure},
    model::{Answer, Item, Task},
};

/// A chunk ends at `--rows-per-part`, or with the row that takes it past this. Changing it changes
/// the output's format version.
const CHUNK_BYTES: usize = 16 << 20;
/// Rows are queued in groups, each of at most this many bytes or rows.
const GROUP_BYTES: usize = 1 << 20;
const TEXTS_PER_GROUP: usize = 128;
const IMAGES_PER_GROUP: usize = 16;
const MAX_IMAGE_BYTES: u64 = 64 << 20;

pub struct Pipeline<'a> {
    pub options: &'a Options,
    pub engine: &'a Engine,
    pub input: &'a Input<'a>,
    pub output: &'a Output<'a>,
}

enum Message {
    /// Reports a chunk that needs no work, with its size in bytes.
    Skip(Tally, f64),
    /// Carries some rows of a chunk, with the mean size of a row in bytes.
    Group(ChunkId, Vec<(Row, failure::Result<Pending>)>, f64),
    EndOfChunk(ChunkId),
}

impl Pipeline<'_> {
    pub fn run(&self, component: &Component, reports: watch::Sender<ShardProgress>) -> Result<Tally> {
        let Options { shard, shards, .. } = *self.options;
        let bytes = |table| self.input.table_bytes(table);
        let layout = Layout::new((0..self.input.tables()).map(bytes), shards);
        let tables: Vec<_> = (0..self.input.tables()).filter(|table| layout.reads(shard, *table)).collect();
        let is_ours = |chunk: ChunkId| layout.owner(chunk.table, chunk.index) == shard;
        let own_bytes = (0..self.input.tables()).map(bytes).sum::<u64>() / u64::from(shards);
        let progress = Progress::new(tables.iter().copied().map(bytes).sum(), own_bytes, component, reports)?;

        // The more rows wait, the better the engine can batch them by length.
        let (sender, receiver) = sync_channel(8 + cores() / 2);
        std::thread::scope(|scope| {
            let collector = scope.spawn(|| self.collect(receiver, progress));
            let mut is_first = true;
            let fed = tables.iter().try_for_each(|table| self.feed(*table, is_ours, &mut is_first, &sender));
            drop(sender);
            // If both failed, the collector's failure is what stopped the feeder.
            let tally = collector.join().map_err(|_| anyhow!("the collector panicked"))??;
            fed.map(|()| tally)
        })
    }

    fn feed(
        &self,
        table: usize,
        is_ours: impl Fn(ChunkId) -> bool,
        is_first: &mut bool,
        steps: &SyncSender<Message>,
    ) -> Result<()> {
        let send = |step| steps.send(step).map_err(|_| anyhow!("the collector has stopped"));
        let mut consumed = self.input.consumed();
        let mut rows = self.input.rows(table)?;
        for id in (0..).map(|index| ChunkId { table, index }) {
            let chunk = next_chunk(&mut rows, self.options)?;
            let count = chunk.len();
            let bytes = (self.input.consumed() - std::mem::replace(&mut consumed, self.input.consumed())) as f64;
            if count == 0 {
                break;
            }
            if std::mem::take(is_first) {
                self.input.check_columns(table, &chunk)?;
            }
            if !is_ours(id) {
                send(Message::Skip(Tally::default(), bytes))?;
            } else if let Some(rejected) = self.output.done_before(id, count)? {
                send(Message::Skip(Tally { rows: count as u64, rejected }, bytes))?;
            } else {
                let mut chunk = chunk.into_iter();
                let most = if self.input.is_images() { IMAGES_PER_GROUP } else { TEXTS_PER_GROUP };
                while chunk.len() > 0 {
                    send(Message::Group(
                        id,
                        self.queue(table, take(&mut chunk, most, GROUP_BYTES, |row| row.size))?,
                        bytes / count as f64,
                    ))?;
                }
                send(Message::EndOfChunk(id))?;
            }
        }
        Ok(())
    }

    fn queue(&self, table: usize, mut rows: Vec<Row>) -> Result<Vec<(Row, failure::Result<Pending>)>> {
        if self.input.is_images() {
            self.fetch_images(table, &mut rows)?;
        }
        let queued = rows.into_iter().map(|mut row| {
            let pending =
                self.item(&mut row).and_then(|item| self.engine.submit(vec![item], std::time::Instant::now()));
            (row, pending.map(|mut pending| pending.remove(0)))
        });
        Ok(queued.collect())
    }

    /// Fetches images in parallel, since each is a round trip to S3. A file that cannot be fetched is no fault of its
    /// row, so it stops the run.
    fn fetch_images(&self, table: usize, rows: &mut [Row]) -> Result<()> {
        let fetch = |row: &mut Row| {
            let file = self.input.file_of(table, row);
            if file.size <= MAX_IMAGE_BYTES {
                row.image = Some(self.input.store.read(file)?.into());
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let fetches: Vec<_> = rows.iter_mut().map(|row| scope.spawn(|| fetch(row))).collect();
            fetches.into_iter().try_for_each(|fetch| fetch.join().map_err(|_| anyhow!("a fetch panicked"))?)
        })
    }

    fn item(&self, row: &mut Row) -> failure::Result<Item> {
        let model = &self.engine.model;
        let fields = row.fields.as_ref().map_err(Failure::bad_input)?;
        if self.input.is_images() {
            return model.image(
                row.image
                    .take()
                    .ok_or_else(|| Failure::TooLarge(format!("it is over the limit of {MAX_IMAGE_BYTES} bytes")))?,
            );
        }
        let query = (model.task == Task::Reranking).then(|| fields.text(&self.options.query_column)).transpose();
        model.text(
            &fields.text(&self.options.column).map_err(Failure::BadInput)?,
            query.map_err(Failure::BadInput)?.as_deref(),
        )
    }

    fn collect(&self, steps: Receiver<Message>, mut progress: Progress) -> Result<Tally> {
        let mut answered = Vec::new();
        let mut rejections = Vec::new();
        for step in steps {
            match step {
                Message::Skip(tally, bytes) => progress.skip(tally, bytes),
                Message::Group(id, rows, bytes) => {
                    for (row, pending) in rows {
                        let outcome = self.settle(id.table, row, pending.and_then(Pending::wait_blocking))?;
                        progress.count_row(outcome.is_err(), bytes);
                        outcome.map(|row| answered.push(row)).unwrap_or_else(|rejection| rejections.push(rejection));
                    }
                }
                Message::EndOfChunk(id) => {
                    self.output.write_chunk(id, &std::mem::take(&mut answered), &std::mem::take(&mut rejections))?;
                }
            }
        }
        Ok(progress.tally)
    }

    /// Turns the engine's answer into a result or a rejection. Only a fault of the row rejects it. Any other, such as a
    /// lack of memory, stops the run, so that a rerun tries the row again.
    fn settle(&self, table: usize, row: Row, answer: failure::Result<Answer>) -> Result<Result<Answered, Rejection>> {
        let file = || self.input.store.describe(&self.input.file_of(table, &row).name);
        let reject = |reason: String| {
            Ok(Err(Rejection { file: file(), line: Some(row.line).filter(|_| !self.input.is_images()), reason }))
        };
        let values = match answer {
            Ok(answer) if answer.values.iter().all(|value| value.is_finite()) => answer.values,
            Ok(_) => return reject("the model's result is not a number".into()),
            Err(Failure::BadInput(reason) | Failure::TooLarge(reason)) => return reject(reason),
            Err(failure) => {
                return Err(failure).with_context(|| format!("the model failed on row {} of {}", row.line, file()));
            }
        };
        let prediction = match self.engine.model.task {
            Task::Embedding => Prediction::Embedding(values),
            Task::Reranking => Prediction::Score(values[0]),
            _ => {
                let (label, score) = self.engine.model.top_label(&values);
                Prediction::Label(label, score)
            }
        };
        Ok(Ok(Answered { fields: row.fields.unwrap_or_default(), typed: row.typed, prediction }))
    }
}

/// Returns the next chunk of rows, which is empty at the end of the table.
pub fn next_chunk(rows: &mut Rows, options: &Options) -> Result<Vec<Row>> {
    let size = |row: &Result<Row>| row.as_ref().map_or(usize::MAX, |row| row.size);
    take(rows, options.rows_per_part as usize, CHUNK_BYTES, size).into_iter().collect()
}

/// Takes up to `most` items, ending early with the one that brings their total size to `bytes`.
fn take<T>(things: &mut impl Iterator<Item = T>, most: usize, bytes: usize, size: impl Fn(&T) -> usize) -> Vec<T> {
    let mut taken = Vec::new();
    let mut total = 0usize;
    while taken.len() < most
        && total < bytes
        && let Some(thing) = things.next()
    {
        total = total.saturating_add(size(&thing));
        taken.push(thing);
    }
    taken
}
