use std::fs::File;

use anyhow::{Result, ensure};
use arrow_array::RecordBatch;
use arrow_json::{WriterBuilder, writer::LineDelimited};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::jsonl;
use crate::batch::row::{Row, Rows, find_column};

const ROWS_AT_ONCE: usize = 256;

/// Returns the number of rows in a Parquet file, and the rows.
pub(super) fn rows(file: File, column: &str) -> Result<(u64, Rows<'static>)> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let names: Vec<_> = builder.schema().fields().iter().map(|field| field.name().as_str()).collect();
    ensure!(
        find_column(names.iter().copied(), column).is_some(),
        "it has no column {column:?}, only {names:?}. Name the column with --column"
    );
    let count = builder.metadata().file_metadata().num_rows().unsigned_abs();
    let mut done = 0;
    let rows = builder.with_batch_size(ROWS_AT_ONCE).build()?.flat_map(move |batch| {
        match batch.map_err(Into::into).and_then(|batch| rows_of(&batch, &mut done)) {
            Ok(rows) => rows.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    });
    Ok((count, Box::new(rows)))
}

fn rows_of(batch: &RecordBatch, done: &mut u64) -> Result<Vec<Row>> {
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
    writer.write(batch)?;
    writer.finish()?;
    let json = String::from_utf8(writer.into_inner())?;
    let rows = json.lines().enumerate().map(|(index, line)| {
        *done += 1;
        Row { typed: Some(batch.slice(index, 1)), ..Row::new(*done, line.len(), jsonl::parse(line)) }
    });
    Ok(rows.collect())
}
