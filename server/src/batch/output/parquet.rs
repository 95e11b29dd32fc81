//! Parts as Parquet, all with one schema.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::{Array, ArrayRef, Float32Array, ListArray, RecordBatch, StringArray, types::Float32Type};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::concat::{concat, concat_batches};
use bytes::Bytes;
use parquet::{
    arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReaderBuilder},
    basic::Compression,
    file::properties::WriterProperties,
};

use super::{Answered, Prediction, arrays};
use crate::batch::{columns::Columns, row::Row};

/// Encodes rows as a Parquet file. `kept` is the schema of the columns that are copied from the input.
pub fn part(answered: &[Answered], kept: &Schema, columns: Columns) -> Result<Vec<u8>> {
    let rows: Vec<_> = answered.iter().map(|it| &it.row).collect();
    let gained = columns.gained.iter().map(|name| {
        let values = gained_column(answered, name);
        (Field::new(*name, values.data_type().clone(), true), values)
    });
    let (fields, values): (Vec<_>, Vec<_>) = kept_columns(&rows, kept, columns)?.into_iter().chain(gained).unzip();
    encode(&RecordBatch::try_new(Schema::new_with_metadata(fields, kept.metadata().clone()).into(), values)?)
}

/// Returns true if a part is whole, and has these rows with the types that they would be given now.
pub fn holds(part: Bytes, rows: &[&Row], kept: &Schema, columns: Columns) -> bool {
    let (Ok(found), Ok(expected)) = (decode(part), kept_columns(rows, kept, columns)) else { return false };
    let is_same = |(index, (field, values)): (usize, &(Field, ArrayRef))| {
        found.schema_ref().field(index).name() == field.name() && found.column(index) == values
    };
    found.num_rows() == rows.len()
        && found.num_columns() == expected.len() + columns.gained.len()
        && expected.iter().enumerate().all(is_same)
}

pub fn encode(batch: &RecordBatch) -> Result<Vec<u8>> {
    let properties =
        WriterProperties::builder().set_compression(Compression::SNAPPY).set_dictionary_enabled(false).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties))?;
    writer.write(batch)?;
    Ok(writer.into_inner()?)
}

pub fn decode(file: Bytes) -> Result<RecordBatch> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let schema: SchemaRef = builder.schema().clone();
    let batches = builder.with_batch_size(1 << 16).build()?.collect::<Result<Vec<_>, _>>()?;
    Ok(concat_batches(&schema, &batches)?)
}

fn kept_columns(rows: &[&Row], kept: &Schema, columns: Columns) -> Result<Vec<(Field, ArrayRef)>> {
    let names = kept.fields().iter().map(|field| field.name().as_str());
    let column = |field: &Field| {
        let name = field.name();
        let typed = rows.iter().map(|row| Some(row.typed.as_ref()?.column_by_name(name)?.as_ref()));
        let values = match typed.collect::<Option<Vec<_>>>() {
            Some(slices) => concat(&slices).map_err(Into::into).and_then(|values| convert(values, field.data_type())),
            None => arrays::build(field, rows.iter().map(|row| row.readable().get(name)).collect()),
        };
        let values = values.with_context(|| format!("cannot keep the column {name:?}"))?;
        Ok((field.clone().with_name(columns.output_name(name, names.clone())), values))
    };
    kept.fields().iter().map(|field| column(field)).collect()
}

/// Converts a file's column to the type that it shares with other files, and fails if that would change a value.
fn convert(values: ArrayRef, datatype: &DataType) -> Result<ArrayRef> {
    if values.data_type() == datatype {
        return Ok(values);
    }
    let strictly = CastOptions { safe: false, ..CastOptions::default() };
    let converted = cast_with_options(&values, datatype, &strictly)?;
    // Types that cannot be cast back, such as that of a column of nulls, have nothing to lose.
    let is_exact = cast_with_options(&converted, values.data_type(), &CastOptions::default())
        .map_or(true, |back| *back == *values);
    ensure!(is_exact, "other files make it {datatype}, which would change some of its values; use --format jsonl");
    Ok(converted)
}

fn gained_column(answered: &[Answered], name: &str) -> ArrayRef {
    let predictions = answered.iter().map(|it| &it.prediction);
    match name {
        "embedding" => Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(predictions.map(|it| match it {
            Prediction::Embedding(vector) => Some(vector.iter().copied().map(Some)),
            _ => None,
        }))),
        "label" => Arc::new(StringArray::from_iter(predictions.map(|it| match it {
            Prediction::Label(label, _) => Some(label),
            _ => None,
        }))),
        _ => Arc::new(Float32Array::from_iter(predictions.map(|it| match it {
            Prediction::Label(_, score) | Prediction::Score(score) => Some(*score),
            _ => None,
        }))),
    }
}
