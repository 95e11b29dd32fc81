//! Writes Parquet. Parquet input keeps its own types. For JSONL and CSV, each part's types are inferred from its rows.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::{ArrayRef, Float32Array, ListArray, RecordBatch, StringArray, types::Float32Type};
use arrow_json::{ReaderBuilder, reader::infer_json_schema_from_iterator};
use arrow_schema::{DataType, Field, Schema};
use parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties};
use serde_json::{Value, json, value::RawValue};

use super::{Answered, Prediction, kept};

type Column = (String, ArrayRef);

/// Encodes rows as a Parquet file. There must be at least one row.
pub(super) fn part(rows: &[Answered], keep: &[String]) -> Result<Vec<u8>> {
    let inputs = if rows[0].typed.is_some() { own_columns(rows)? } else { inferred_columns(rows) };
    let kept = kept(inputs.iter().map(|(name, _)| name.as_str()), keep, rows[0].prediction.names());
    let columns = kept.into_iter().map(|(index, name)| (name, inputs[index].1.clone())).chain(gained_columns(rows));
    let batch = RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true)))?;

    let properties =
        WriterProperties::builder().set_compression(Compression::SNAPPY).set_dictionary_enabled(false).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties))?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

fn own_columns(rows: &[Answered]) -> Result<Vec<Column>> {
    let slices: Vec<_> = rows.iter().flat_map(|row| &row.typed).collect();
    let batch = arrow_select::concat::concat_batches(&slices[0].schema(), slices)?;
    Ok(batch.schema().fields().iter().map(|field| field.name().clone()).zip(batch.columns().iter().cloned()).collect())
}

fn inferred_columns(rows: &[Answered]) -> Vec<Column> {
    let mut columns = Vec::<(&str, Vec<Option<&RawValue>>)>::new();
    for (index, row) in rows.iter().enumerate() {
        for (name, value) in &row.fields.0 {
            let known = columns.iter().position(|(known, _)| known == name).unwrap_or(columns.len());
            if known == columns.len() {
                columns.push((name, vec![None; rows.len()]));
            }
            columns[known].1[index] = Some(&**value).filter(|value| value.get() != "null");
        }
    }
    // Values that share no type are kept as their JSON text.
    let as_text = |values: &[Option<&RawValue>]| {
        Arc::new(values.iter().map(|value| value.map(RawValue::get)).collect::<StringArray>())
    };
    columns
        .into_iter()
        .map(|(name, values)| (name.into(), typed(&values).unwrap_or_else(|_| as_text(&values))))
        .collect()
}

fn typed(values: &[Option<&RawValue>]) -> Result<ArrayRef> {
    let is_huge = |json: &str| {
        json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) && json.parse::<i64>().is_err()
    };
    ensure!(!values.iter().flatten().any(|value| is_huge(value.get())), "a float would lose digits of this integer");
    let objects = values
        .iter()
        .map(|value| Ok(json!({"v": serde_json::from_str::<Value>(value.map_or("null", RawValue::get))?})));
    let objects = objects.collect::<Result<Vec<_>>>()?;
    let datatype = match infer_json_schema_from_iterator(objects.iter().map(Ok))?.field_with_name("v")?.data_type() {
        DataType::Null => DataType::Utf8,
        datatype => datatype.clone(),
    };
    let schema = Arc::new(Schema::new(vec![Field::new("v", datatype, true)]));
    // Parquet cannot hold everything that Arrow can, such as an object with no fields.
    parquet::arrow::ArrowSchemaConverter::new().convert(&schema)?;
    let mut decoder =
        ReaderBuilder::new(schema).with_batch_size(values.len()).with_coerce_primitive(true).build_decoder()?;
    decoder.serialize(&objects)?;
    Ok(decoder.flush()?.context("there are no rows")?.column(0).clone())
}

fn gained_columns(rows: &[Answered]) -> Vec<Column> {
    let gains = || rows.iter().map(|row| &row.prediction);
    let column = |name: &&str| -> Column {
        let values: ArrayRef = match *name {
            "embedding" => {
                Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(gains().map(
                    |prediction| match prediction {
                        Prediction::Embedding(vector) => Some(vector.iter().copied().map(Some)),
                        _ => None,
                    },
                )))
            }
            "label" => Arc::new(StringArray::from_iter(gains().map(|prediction| match prediction {
                Prediction::Label(label, _) => Some(label),
                _ => None,
            }))),
            _ => Arc::new(Float32Array::from_iter(gains().map(|prediction| match prediction {
                Prediction::Label(_, score) | Prediction::Score(score) => Some(*score),
                Prediction::Embedding(_) => None,
            }))),
        };
        (name.to_string(), values)
    };
    rows[0].prediction.names().iter().map(column).collect()
}
