//! Builds Arrow's arrays from JSON, in the types that the survey of the input chose.

use std::{str::FromStr, sync::Arc};

use anyhow::{Context, Result, bail};
use arrow_array::{
    ArrayRef, BooleanArray, Decimal128Array, Float64Array, Int64Array, ListArray, StringArray, StructArray,
    UInt64Array, new_null_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field};

use crate::batch::{json, schema::JSON_TEXT};

pub fn build(field: &Field, values: Vec<Option<&str>>) -> Result<ArrayRef> {
    let values: Vec<_> = values.into_iter().map(|json| json.filter(|json| *json != "null")).collect();
    let present = || Some(Vec::from_iter(values.iter().map(Option::is_some)).into());
    Ok(match field.data_type() {
        datatype if values.iter().all(Option::is_none) => new_null_array(datatype, values.len()),
        DataType::Utf8 if field.metadata().contains_key(JSON_TEXT) => Arc::new(StringArray::from(values)),
        DataType::Utf8 => {
            let texts = values.iter().map(|json| json.map(serde_json::from_str::<String>).transpose());
            Arc::new(texts.collect::<Result<StringArray, _>>()?)
        }
        DataType::Boolean => Arc::new(BooleanArray::from(parse::<bool>(&values)?)),
        DataType::Int64 => Arc::new(Int64Array::from(parse::<i64>(&values)?)),
        DataType::UInt64 => Arc::new(UInt64Array::from(parse::<u64>(&values)?)),
        DataType::Float64 => {
            // A Parquet file may have made the column one of doubles.
            let is_rounded = |json: &&&str| json.parse::<i128>().is_ok_and(|whole| whole as f64 as i128 != whole);
            if let Some(json) = values.iter().flatten().find(is_rounded) {
                bail!("other files make it Float64, which would change {json}; use --format jsonl");
            }
            Arc::new(Float64Array::from(parse::<f64>(&values)?))
        }
        DataType::Decimal128(digits, 0) => {
            Arc::new(Decimal128Array::from(parse::<i128>(&values)?).with_precision_and_scale(*digits, 0)?)
        }
        DataType::List(item) => {
            let lists =
                values.iter().map(|json| json::elements(json.unwrap_or("[]"))).collect::<Result<Vec<_>, _>>()?;
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
            let items = build(item, lists.into_iter().flatten().map(Some).collect())?;
            Arc::new(ListArray::try_new(item.clone(), offsets, items, present())?)
        }
        DataType::Struct(fields) => {
            let objects =
                values.iter().map(|json| json::members(json.unwrap_or("{}"))).collect::<Result<Vec<_>, _>>()?;
            let columns = fields.iter().map(|field| {
                let members = objects.iter().map(|members| members.iter().find(|(name, _)| name == field.name()));
                build(field, members.map(|member| member.map(|(_, json)| *json)).collect())
            });
            Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, present())?)
        }
        other => bail!("JSON cannot be stored as {other}"),
    })
}

fn parse<T: FromStr>(values: &[Option<&str>]) -> Result<Vec<Option<T>>> {
    let parse = |json: &str| json.parse().ok().with_context(|| format!("{json:.40} does not fit the column's type"));
    values.iter().map(|json| json.map(parse).transpose()).collect()
}
