//! One thread reads rows and queues them, the engine runs them in whatever order batches best, and
//! another thread collects the answers in order. Bounded channels between them bound the memory.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::{Context, Result, anyhow};
use gleaner_policy::fleet::shards::Layout;
use gleaner_telemetry::reports::ShardProgress;
use prometheus::CounterVec;
use tokio::sync::watch;

use super::{
    Options,
    input::Input,
    manifest::Format,
    openai::{self, Request},
    output::{Answered, ChunkId, Chunks, Output, Prediction, Rejection, ShardRecord, Tally},
    progress::Progress,
    row::{Row, Rows},
    schema,
};
use crate::{
    engine::{Engine, Pending, cores},
    failure::{self, Failure, require},
    model::{Item, Task},
};

/// A chunk ends at `--rows-per-part`, or with the row that takes it past this. Changing it changes
/// the output's format version.
const CHUNK_BYTES: usize = 16 << 20;
/// Rows are queued in groups, each of at most this many bytes or rows.
const GROUP_BYTES: usize = 1 << 20;
const TEXTS_PER_GROUP: usize = 128;
const IMAGES_PER_GROUP: usize = 16;
/// Each value of a chunk's embeddings takes about this much memory, as a number and then in the part.
const RESULT_VALUE_BYTES: usize = 16;
const MAX_IMAGE_BYTES: u64 = 64 << 20;

pub struct Pipeline<'a> {
    pub options: &'a Options,
    pub engine: &'a Engine,
    pub input: &'a Input<'a>,
    pub output: &'a Output<'a>,
    pub counter: CounterVec,
}

/// Holds the answers that a row waits for. Only one of OpenAI's requests can have several.
struct Queued {
    answers: Vec<Pending>,
    tokens: usize,
    dimensions: Option<usize>,
}

enum Message {
    /// Reports a chunk that needs no work, with its size in bytes.
    Skip(Tally, f64),
    /// Carries some rows of a chunk, with the mean size of a row in bytes.
    Group(ChunkId, Vec<(Row, failure::Result<Queued>)>, f64),
    EndOfChunk(ChunkId),
}

impl Pipeline<'_> {
    /// Does whatever is left to do of a shard, and records it as finished.
    pub fn run(&self, shard: u32, reports: watch::Sender<ShardProgress>) -> Result<ShardRecord> {
        let shards = self.options.shards;
        let chunks = Chunks::open(self.output)?;
        let bytes = |table| self.input.table_bytes(table);
        let layout = Layout::new((0..self.input.tables()).map(bytes), shards);
        let tables: Vec<_> = (0..self.input.tables()).filter(|table| layout.reads(shard, *table)).collect();
        let is_ours = |chunk: ChunkId| layout.owner(chunk.table, chunk.index) == shard;
        let own_bytes = (0..self.input.tables()).map(bytes).sum::<u64>() / u64::from(shards);
        let progress =
            Progress::new(tables.iter().copied().map(bytes).sum(), own_bytes, self.counter.clone(), reports)?;

        // The more rows wait, the better the engine can batch them by length.
        let (sender, receiver) = sync_channel(8 + cores() / 2);
        let tally = std::thread::scope(|scope| {
            let collector = scope.spawn(|| self.collect(&chunks, receiver, progress));
            let mut is_first = true;
            let fed = tables.iter().try_for_each(|table| self.feed(&chunks, *table, is_ours, &mut is_first, &sender));
            drop(sender);
            // If both failed, the collector's failure is what stopped the feeder.
            let tally = collector.join().map_err(|_| anyhow!("the collector panicked"))??;
            fed.map(|()| tally)
        })?;
        self.output.record_shard(shard, shards, tally, chunks)
    }

    fn feed(
        &self,
        chunks: &Chunks,
        table: usize,
        is_ours: impl Fn(ChunkId) -> bool,
        is_first: &mut bool,
        steps: &SyncSender<Message>,
    ) -> Result<()> {
        let send = |step| steps.send(step).map_err(|_| anyhow!("the collector has stopped"));
        let mut consumed = self.input.consumed();
        // A change is looked for after each read, and before any error of that read, which the change may have caused.
        let file = self.input.files.get(table).filter(|_| !self.input.is_images());
        let check_unchanged = || file.map_or(Ok(()), |file| self.input.check_unchanged(file));
        let rows = self.input.rows(table);
        let mut rows = check_unchanged().and(rows)?;
        for id in (0..).map(|index| ChunkId { table, index }) {
            let chunk = next_chunk(&mut rows, self.options);
            let chunk = check_unchanged().and(chunk)?;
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
            } else if let Some(rejected) = chunks.done_before(id, &chunk)? {
                send(Message::Skip(Tally { rows: count as u64, rejected }, bytes))?;
            } else {
                self.check_room_for(count)?;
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

    /// Fails if a chunk's results would not fit in memory. They are all held until its part is written.
    fn check_room_for(&self, rows: usize) -> Result<()> {
        let model = &self.engine.model;
        let values = if model.task == Task::Embedding { rows * model.width } else { rows };
        let fits = model.memory.check(values * RESULT_VALUE_BYTES, || format!("a part of {rows} rows"));
        fits.map_err(|failure| anyhow!("{failure}, or lower --rows-per-part"))
    }

    fn queue(&self, table: usize, mut rows: Vec<Row>) -> Result<Vec<(Row, failure::Result<Queued>)>> {
        if self.input.is_images() {
            self.fetch_images(table, &mut rows)?;
        }
        let queued = rows.into_iter().map(|mut row| {
            let queued = self.submit(&mut row);
            (row, queued)
        });
        Ok(queued.collect())
    }

    fn submit(&self, row: &mut Row) -> failure::Result<Queued> {
        let fields = row.fields.as_ref().map_err(Failure::bad_input)?;
        if self.input.format == Format::Parquet {
            schema::check_row(fields, self.input.columns).map_err(Failure::BadInput)?;
        }
        let (items, dimensions) = if self.input.format == Format::Openai {
            let Request { texts, dimensions, .. } = Request::parse(fields).map_err(Failure::BadInput)?;
            dimensions.map_or(Ok(()), |dimensions| self.engine.model.check_dimensions(dimensions))?;
            (texts.iter().map(|text| self.engine.model.text(text, None)).collect::<failure::Result<_>>()?, dimensions)
        } else {
            (vec![self.item(row)?], None)
        };
        let tokens = items.iter().map(Item::length).sum();
        Ok(Queued { answers: self.engine.submit(items, std::time::Instant::now())?, tokens, dimensions })
    }

    /// Fetches images in parallel, since each is a round trip to S3. A file that cannot be fetched is no fault of its
    /// row, so it stops the run.
    fn fetch_images(&self, table: usize, rows: &mut [Row]) -> Result<()> {
        let fetch = |row: &mut Row| {
            let file = self.input.file_of(table, row);
            if file.size <= MAX_IMAGE_BYTES {
                row.image = Some(self.input.store.read(file)?.into());
            }
            self.input.check_unchanged(file)
        };
        std::thread::scope(|scope| {
            let fetches: Vec<_> = rows.iter_mut().map(|row| scope.spawn(|| fetch(row))).collect();
            fetches.into_iter().try_for_each(|fetch| fetch.join().map_err(|_| anyhow!("a fetch panicked"))?)
        })
    }

    fn item(&self, row: &mut Row) -> failure::Result<Item> {
        let model = &self.engine.model;
        if self.input.is_images() {
            return model.image(
                row.image
                    .take()
                    .ok_or_else(|| Failure::TooLarge(format!("it is over the limit of {MAX_IMAGE_BYTES} bytes")))?,
            );
        }
        let fields = row.readable();
        let query = self.input.columns.query.map(|column| fields.text(column)).transpose();
        model.text(
            &fields.text(&self.options.column).map_err(Failure::BadInput)?,
            query.map_err(Failure::BadInput)?.as_deref(),
        )
    }

    fn collect(&self, chunks: &Chunks, steps: Receiver<Message>, mut progress: Progress) -> Result<Tally> {
        let mut answered = Vec::new();
        let mut rejections = Vec::new();
        for step in steps {
            match step {
                Message::Skip(tally, bytes) => progress.skip(tally, bytes),
                Message::Group(id, rows, bytes) => {
                    for (row, queued) in rows {
                        let outcome = queued.and_then(|queued| self.predict(queued));
                        let is_rejected = outcome.is_err();
                        match outcome {
                            Ok(prediction) => answered.push(Answered { row, prediction }),
                            Err(failure) => rejections.push(self.reject(id.table, &row, failure)?),
                        }
                        progress.count_row(is_rejected, bytes);
                    }
                }
                Message::EndOfChunk(id) => {
                    chunks.write(id, &std::mem::take(&mut answered), &std::mem::take(&mut rejections))?;
                }
            }
        }
        Ok(progress.tally)
    }

    fn predict(&self, Queued { answers, tokens, dimensions }: Queued) -> failure::Result<Prediction> {
        let answers = answers.into_iter().map(|answer| answer.wait_blocking().map(|answer| answer.values));
        let mut vectors = answers.collect::<failure::Result<Vec<_>>>()?;
        require!(vectors.iter().flatten().all(|value| value.is_finite()), "the model's result is not a number");
        if self.input.format == Format::Openai {
            if let Some(dimensions) = dimensions {
                vectors.iter_mut().for_each(|vector| self.engine.model.shorten(vector, dimensions));
            }
            return Ok(Prediction::Response { vectors, tokens });
        }
        let values = vectors.remove(0);
        Ok(match self.engine.model.task {
            Task::Embedding => Prediction::Embedding(values),
            Task::Reranking => Prediction::Score(values[0]),
            _ => {
                let (label, score) = self.engine.model.top_label(&values);
                Prediction::Label(label, score)
            }
        })
    }

    /// Turns a row's failure into its rejection. Only a fault of the row rejects it. Any other, such as a lack of
    /// memory, stops the run, so that a rerun tries the row again.
    fn reject(&self, table: usize, row: &Row, failure: Failure) -> Result<Rejection> {
        let file = self.input.store.describe(&self.input.file_of(table, row).name);
        match failure {
            Failure::BadInput(reason) | Failure::TooLarge(reason) => {
                let openai = (self.input.format == Format::Openai).then(|| openai::refusal(row, &reason));
                Ok(Rejection { file, line: Some(row.line).filter(|_| !self.input.is_images()), reason, openai })
            }
            failure => Err(failure).with_context(|| format!("the model failed on row {} of {file}", row.line)),
        }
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
