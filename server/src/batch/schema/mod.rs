//! The one schema that the kept columns have in every Parquet part. It comes from the whole input, so that no part's own
//! rows decide it.

mod shape;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use arrow_schema::{DataType, Field, FieldRef, Schema};

pub use self::shape::JSON_TEXT;
use self::shape::Shape;
use super::{columns::Columns, input::Input, row::Fields};

/// Rows whose fields have more names than this between them are refused.
const MAX_COLUMNS: usize = 4096;
/// pandas restores its own types, such as integers with gaps, from this key of a file's metadata.
const PANDAS: &str = "pandas";

struct Column {
    name: String,
    /// Parquet files give the column this type.
    stored: Option<Field>,
    /// Its values in other files, and in the names of folders, have this shape.
    shape: Shape,
}

#[derive(Default)]
struct Survey {
    columns: Vec<Column>,
    indexes: HashMap<String, usize>,
    first_file: Option<Schema>,
}

/// Reads the footer of each Parquet file and all of every other file, and returns the kept columns under their own names.
pub fn survey(input: &Input) -> Result<Schema> {
    let mut survey = Survey::default();
    for table in 0..input.tables() {
        let failed = || format!("cannot keep the columns of {}", input.store.describe(&input.files[table].name));
        if let Some(file) = input.parquet(table)? {
            survey.add_file(file.schema(), input.columns).with_context(failed)?;
            let mut partitions = input.partition_fields(table);
            partitions.0.retain(|(name, _)| file.schema().index_of(name).is_err());
            survey.add_row(&partitions, input.columns)?;
            continue;
        }
        for row in input.rows(table)? {
            let row = row?;
            let fields = row.readable();
            if input.is_images() || fields.text(input.columns.text).is_ok() {
                survey.add_row(fields, input.columns).with_context(failed)?;
            }
        }
    }
    survey.finish(input.columns)
}

/// Fails with the reason to reject a row whose kept fields Parquet cannot hold.
pub fn check_row(fields: &Fields, columns: Columns) -> Result<(), String> {
    let kept = columns.kept(fields.names()).into_iter().map(|index| &fields.0[index]);
    kept.filter(|(_, json)| json.contains("\\u")).try_for_each(|(name, json)| {
        Shape::of(json).map(drop).map_err(|error| format!("its {name:?} is not valid text: {error}"))
    })
}

impl Survey {
    fn column(&mut self, name: &str) -> Result<&mut Column> {
        if !self.indexes.contains_key(name) {
            ensure!(self.columns.len() < MAX_COLUMNS, "there are over {MAX_COLUMNS}; name some with --keep");
            self.indexes.insert(name.into(), self.columns.len());
            self.columns.push(Column { name: name.into(), stored: None, shape: Shape::Null });
        }
        Ok(&mut self.columns[self.indexes[name]])
    }

    fn add_row(&mut self, fields: &Fields, columns: Columns) -> Result<()> {
        for (name, json) in columns.kept(fields.names()).into_iter().map(|index| &fields.0[index]) {
            self.column(name)?.shape.widen(Shape::of(json).unwrap_or_default());
        }
        Ok(())
    }

    fn add_file(&mut self, schema: &Schema, columns: Columns) -> Result<()> {
        self.first_file.get_or_insert_with(|| schema.clone());
        for index in columns.kept(schema.fields().iter().map(|field| field.name().as_str())) {
            let field = schema.field(index);
            let stored = &mut self.column(field.name())?.stored;
            *stored = Some(merge(stored.as_ref().unwrap_or(field), field)?);
        }
        Ok(())
    }

    fn finish(self, columns: Columns) -> Result<Schema> {
        let field = |Column { name, stored, shape }| match stored {
            None => Ok(shape.field(&name)),
            Some(stored) if shape == Shape::Null => Ok(stored),
            Some(stored) => merge(&stored, &shape.field(&name)),
        };
        let mut schema = Schema::new(self.columns.into_iter().map(field).collect::<Result<Vec<_>>>()?);
        let first = self.first_file.unwrap_or_else(Schema::empty);
        let is_as_it_was = |field: &FieldRef| {
            let old = first.field_with_name(field.name());
            !old.is_ok_and(|old| old.data_type() != field.data_type())
        };
        let is_renamed = first.fields().iter().any(|field| columns.is_gained(field.name()));
        if let Some(types) = first.metadata().get(PANDAS)
            && !is_renamed
            && schema.fields().iter().all(is_as_it_was)
        {
            schema.metadata.insert(PANDAS, types);
        }
        Ok(schema)
    }
}

fn merge(a: &Field, b: &Field) -> Result<Field> {
    common_field(a, b).map(|field| field.with_nullable(true)).with_context(|| {
        format!(
            "the column {:?} is {} in one file and {} in another, and Parquet parts must share one type; \
             name the other columns with --keep, or use --format jsonl",
            a.name(),
            a.data_type(),
            b.data_type()
        )
    })
}

fn common_field(a: &Field, b: &Field) -> Option<Field> {
    let [a_is_json, b_is_json] = [a, b].map(|field| field.metadata().contains_key(JSON_TEXT));
    let field = if a.data_type().is_null() { b.clone().with_name(a.name()) } else { a.clone() };
    let datatype = common_type(a.data_type(), b.data_type()).filter(|_| a_is_json == b_is_json)?;
    Some(field.with_data_type(datatype).with_nullable(a.is_nullable() || b.is_nullable()))
}

/// Returns a type for the values of two others. The writer checks that each number fits.
fn common_type(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let inner = |a: &FieldRef, b: &FieldRef| common_field(a, b).map(Arc::new);
    let are_both = |is: fn(&DataType) -> bool| is(a) && is(b);
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Dictionary(_, a), Dictionary(_, b)) if a == b => Dictionary(Int32.into(), a.clone()),
        (Dictionary(_, values), other) | (other, Dictionary(_, values)) => common_type(values, other)?,
        _ if are_both(DataType::is_string) => Utf8,
        _ if are_both(DataType::is_binary) => Binary,
        _ if are_both(DataType::is_unsigned_integer) => UInt64,
        (UInt64, other) | (other, UInt64) if other.is_integer() => Decimal128(38, 0),
        _ if are_both(DataType::is_integer) => Int64,
        _ if are_both(|it| it.is_integer() || it.is_floating()) => Float64,
        (Timestamp(a, zone), Timestamp(b, other)) if zone == other => Timestamp(*a.max(b), zone.clone()),
        (List(a) | LargeList(a), List(b) | LargeList(b)) => List(inner(a, b)?),
        (Map(a, _), Map(b, _)) => Map(inner(a, b)?, false),
        (Struct(a), Struct(b)) if a.iter().map(|it| it.name()).eq(b.iter().map(|it| it.name())) => {
            Struct(a.iter().zip(b).map(|(a, b)| inner(a, b)).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}
