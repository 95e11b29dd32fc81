//! Writes Arrow's values as JSON. Arrow's own encoders are used, except where they would lose a value or refuse it.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{
    Array, ArrayRef,
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_cast::{
    cast,
    display::{ArrayFormatter, FormatOptions},
};
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow_schema::{ArrowError, DataType, FieldRef};

use crate::{batch::json, model::hex};

/// Returns each value as JSON, or the reason to reject its row. In a column of text, bytes are taken to be UTF-8.
pub fn column(field: &FieldRef, values: &ArrayRef, is_text: bool) -> Result<Vec<Result<String, String>>> {
    let name = field.name();
    if is_text && is_bytes(values.data_type()) {
        let text = |bytes| std::str::from_utf8(bytes).map_err(|_| format!("its {name:?} is bytes that are not UTF-8"));
        let values = cast(values, &DataType::LargeBinary)?;
        let values = values.as_binary::<i64>().iter();
        return Ok(values.map(|bytes| bytes.map_or(Ok("null".into()), |it| text(it).map(json::string))).collect());
    }
    let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Lossless));
    let mut encoder = make_encoder(field, values, &options).with_context(|| format!("in its column {name:?}"))?;
    Ok((0..values.len()).map(|index| Ok(encode(&mut encoder, index))).collect())
}

pub fn is_bytes(datatype: &DataType) -> bool {
    match datatype {
        DataType::Dictionary(_, values) => is_bytes(values),
        other => other.is_binary(),
    }
}

fn encode(encoder: &mut NullableEncoder, index: usize) -> String {
    if encoder.is_null(index) {
        return "null".into();
    }
    let mut json = Vec::new();
    encoder.encode(index, &mut json);
    String::from_utf8_lossy(&json).into_owned()
}

struct Encoding<F>(F);

impl<F: FnMut(usize) -> String> Encoder for Encoding<F> {
    fn encode(&mut self, index: usize, json: &mut Vec<u8>) {
        json.extend(self.0(index).as_bytes());
    }
}

type Encode<'a> = Box<dyn FnMut(usize) -> String + 'a>;

#[derive(Debug)]
struct Lossless;

impl EncoderFactory for Lossless {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encode = match array.data_type() {
            DataType::Float16 | DataType::Float32 | DataType::Float64 => floats(array)?,
            DataType::Map(..) => maps(field, array, options)?,
            DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 | DataType::Duration(_) => times(array)?,
            DataType::Time32(_) | DataType::Time64(_) => times(array)?,
            DataType::FixedSizeBinary(16) if field.extension_type_name() == Some("arrow.uuid") => Box::new(|index| {
                let bytes = array.as_fixed_size_binary().value(index);
                json::string(&[0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&bytes[group])).join("-"))
            }),
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(Box::new(Encoding(encode)), array.nulls().cloned())))
    }
}

/// Numbers that are not finite are spelled as Python, Spark and DuckDB read them.
fn floats(array: &dyn Array) -> Result<Encode<'_>, ArrowError> {
    let is_double = *array.data_type() == DataType::Float64;
    let doubles = cast(array, &DataType::Float64)?;
    Ok(Box::new(move |index| match doubles.as_primitive::<Float64Type>().value(index) {
        value if value.is_infinite() => value.to_string().replace("inf", "Infinity"),
        value if is_double => format!("{value:?}"),
        value => format!("{:?}", value as f32),
    }))
}

/// A key that is not text becomes the text of its JSON.
fn maps<'a>(field: &'a FieldRef, array: &'a dyn Array, options: &'a EncoderOptions) -> Result<Encode<'a>, ArrowError> {
    let maps = array.as_map();
    let mut keys = make_encoder(field, maps.keys(), options)?;
    let mut values = make_encoder(field, maps.values(), options)?;
    Ok(Box::new(move |index| {
        let entries = (maps.value_offsets()[index]..maps.value_offsets()[index + 1]).map(|entry| {
            let key = encode(&mut keys, entry as usize);
            let key = if key.starts_with('"') { key } else { json::string(&key) };
            format!("{key}:{}", encode(&mut values, entry as usize))
        });
        format!("{{{}}}", Vec::from_iter(entries).join(","))
    }))
}

/// A time that no calendar holds, such as DuckDB's `infinity`, is written as the number that stores it.
fn times(array: &dyn Array) -> Result<Encode<'_>, ArrowError> {
    static OPTIONS: FormatOptions = FormatOptions::new();
    let formatter = ArrayFormatter::try_new(array, &OPTIONS)?;
    let numbers = cast(array, &DataType::Int64)?;
    Ok(Box::new(move |index| match formatter.value(index).try_to_string() {
        Ok(text) if text != "<invalid>" => json::string(&text),
        _ => numbers.as_primitive::<Int64Type>().value(index).to_string(),
    }))
}
