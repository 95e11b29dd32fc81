//! Reads the columns of a Parquet file that a job uses.

use std::{fs::File, io::Read, sync::Arc};

use anyhow::{Result, bail, ensure};
use arrow_array::{Array, RecordBatch, cast::AsArray, make_array, types::Int64Type};
use arrow_schema::{DataType, FieldRef, Schema, TimeUnit};
use bytes::Bytes;
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{
            ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
        },
    },
    basic::{ConvertedType, Type},
    errors::ParquetError,
    file::{
        metadata::RowGroupMetaData,
        reader::{ChunkReader, Length},
    },
    schema::types::ColumnDescPtr,
};

use super::to_json;
use crate::{
    batch::{
        columns::Columns,
        row::{Fields, Row, Rows, find_column},
    },
    storage::{Entry, Store},
};

/// Rows are decoded this many at a time, or fewer if they would take more than this many bytes.
const ROWS_AT_ONCE: i64 = 256;
const BYTES_AT_ONCE: i64 = 4 << 20;

pub struct Table {
    metadata: ArrowReaderMetadata,
    /// The job uses the columns with these indexes.
    used: Vec<usize>,
    /// The model reads these.
    read: Vec<usize>,
}

impl Table {
    /// Reads a file's footer. `whole` is called only if the values are needed to settle a type.
    pub fn open(file: &impl ChunkReader, whole: impl FnOnce() -> Result<File>, columns: Columns) -> Result<Self> {
        let metadata = ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?;
        let names = metadata.schema().fields().iter().map(|field| field.name().as_str());
        ensure!(
            find_column(names.clone(), columns.text).is_some(),
            "it has no column {:?}, only {:?}. Name the column with --column",
            columns.text,
            Vec::from_iter(names)
        );
        if let Some(name) = columns.repeated(names.clone()) {
            bail!("it has two columns named {name:?}");
        }
        let used = (0..).zip(columns.used(names.clone())).filter_map(|(index, is_used)| is_used.then_some(index));
        let mut table = Self { used: used.collect(), read: columns.read(names), metadata };

        // The reader would drop an interval's months.
        if let Some(root) = table.roots(|leaf| leaf.converted_type() == ConvertedType::INTERVAL).first() {
            let name = table.metadata.schema().field(*root).name();
            bail!("its column {name:?} has the type INTERVAL, which cannot be kept; name the others with --keep");
        }
        let unit = table.unit_of_int96(whole)?;
        table.metadata = table.retyped(unit)?;
        Ok(table)
    }

    pub fn schema(&self) -> &Schema {
        self.metadata.schema()
    }

    pub fn row_count(&self) -> u64 {
        self.metadata.metadata().file_metadata().num_rows().unsigned_abs()
    }

    /// Returns true if a column that the model reads is bytes, as older writers store text.
    pub fn has_text_as_bytes(&self) -> bool {
        self.read.iter().any(|index| to_json::is_bytes(self.schema().field(*index).data_type()))
    }

    pub fn rows(self, file: File) -> Result<Rows<'static>> {
        let mut done = 0;
        Ok(Box::new(batches(file, self.metadata.clone(), &self.used)?.flat_map(move |batch| {
            match batch.map_err(Into::into).and_then(|batch| self.rows_of(&batch, &mut done)) {
                Ok(rows) => rows.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        })))
    }

    fn rows_of(&self, batch: &RecordBatch, done: &mut u64) -> Result<Vec<Row>> {
        let mut columns = Vec::new();
        for (index, field) in self.schema().fields().iter().enumerate() {
            let values = self.used.binary_search(&index).map(|at| batch.column(at));
            let values = values.ok().map(|values| to_json::column(field, values, self.read.contains(&index)));
            columns.push((field.name(), values.transpose()?.unwrap_or_default().into_iter()));
        }
        let row = |index| {
            *done += 1;
            let fields = columns
                .iter_mut()
                .map(|(name, values)| Ok(((*name).clone(), values.next().unwrap_or_else(|| Ok("null".into()))?)));
            // Every column must advance, even past one that spoils this row.
            let fields: Result<Vec<_>, String> = Vec::from_iter(fields).into_iter().collect();
            let size =
                fields.iter().flatten().map(|(name, json)| name.len() + json.len() + r#""":,"#.len()).sum::<usize>();
            Row { typed: Some(batch.slice(index, 1)), ..Row::new(*done, size + 1, fields.map(Fields)) }
        };
        Ok((0..batch.num_rows()).map(row).collect())
    }

    /// Returns the indexes of the used columns that have such a leaf.
    fn roots(&self, is_wanted: impl Fn(&ColumnDescPtr) -> bool) -> Vec<usize> {
        let schema = self.metadata.parquet_schema();
        let leaves = schema.columns().iter().enumerate().filter(|(_, leaf)| is_wanted(leaf));
        leaves.map(|(index, _)| schema.get_column_root_idx(index)).filter(|root| self.used.contains(root)).collect()
    }

    /// Returns the unit that holds every INT96 timestamp. Nanoseconds reach only from the year 1677 to 2262, and Spark
    /// cannot read them back, so they are used only if some value needs them.
    fn unit_of_int96(&self, whole: impl FnOnce() -> Result<File>) -> Result<TimeUnit> {
        let roots = self.roots(|leaf| leaf.physical_type() == Type::INT96);
        if roots.is_empty() {
            return Ok(TimeUnit::Microsecond);
        }
        let file = whole()?;
        let read = |unit| batches(file.try_clone()?, self.retyped(unit)?, &roots);
        let mut needs_nanoseconds = false;
        let mut needs_range = false;
        for (fine, coarse) in read(TimeUnit::Nanosecond)?.zip(read(TimeUnit::Microsecond)?) {
            for (fine, coarse) in fine?.columns().iter().zip(coarse?.columns()) {
                for (nanoseconds, microseconds) in timestamp_pairs(fine, coarse)? {
                    needs_nanoseconds |= nanoseconds != microseconds.wrapping_mul(1000);
                    needs_range |= microseconds.checked_mul(1000).is_none();
                }
            }
        }
        ensure!(
            !(needs_nanoseconds && needs_range),
            "its INT96 timestamps have both nanoseconds and years outside 1677 to 2262, which no other type holds; \
             name the other columns with --keep"
        );
        Ok(if needs_nanoseconds { TimeUnit::Nanosecond } else { TimeUnit::Microsecond })
    }

    /// Returns metadata with which INT96 is read in this unit, and ENUM as text.
    fn retyped(&self, unit: TimeUnit) -> Result<ArrowReaderMetadata> {
        let mut leaves = self.metadata.parquet_schema().columns().iter();
        // Spark's INT96 is an instant, which it would read back as a local time unless the zone is named.
        let zone = self.schema().metadata().contains_key("org.apache.spark.version").then_some("UTC");
        let has_several_groups = self.metadata.metadata().num_row_groups() > 1;
        let fields = self.schema().fields().iter().map(|field| retype(field, &mut leaves, unit, zone));
        let fields = fields.map(|field| if has_several_groups { with_wide_keys(field) } else { field });
        let schema = Schema::new_with_metadata(Vec::from_iter(fields), self.schema().metadata().clone());
        if schema == *self.schema() {
            return Ok(self.metadata.clone());
        }
        let options = ArrowReaderOptions::new().with_schema(schema.into());
        Ok(ArrowReaderMetadata::try_new(self.metadata.metadata().clone(), options)?)
    }
}

fn batches(file: File, metadata: ArrowReaderMetadata, roots: &[usize]) -> Result<ParquetRecordBatchReader> {
    let projection = ProjectionMask::roots(metadata.parquet_schema(), roots.iter().copied());
    let row_bytes = |group: &RowGroupMetaData| {
        let used = group.columns().iter().enumerate().filter(|(leaf, _)| projection.leaf_included(*leaf));
        // A dictionary stores a repeated value once, and only newer writers record the size that it expands to.
        let sizes = used.map(|(_, it)| it.uncompressed_size().max(it.unencoded_byte_array_data_bytes().unwrap_or(0)));
        sizes.fold(0, i64::saturating_add) / group.num_rows().max(1)
    };
    let widest = metadata.metadata().row_groups().iter().map(row_bytes).fold(1, i64::max);
    let rows = (BYTES_AT_ONCE / widest).clamp(1, ROWS_AT_ONCE) as usize;
    let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata);
    Ok(builder.with_projection(projection).with_batch_size(rows).build()?)
}

fn retype(
    field: &FieldRef,
    leaves: &mut std::slice::Iter<ColumnDescPtr>,
    unit: TimeUnit,
    zone: Option<&str>,
) -> FieldRef {
    let mut inner = |field| retype(field, leaves, unit, zone);
    let datatype = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        DataType::List(item) => DataType::List(inner(item)),
        DataType::LargeList(item) => DataType::LargeList(inner(item)),
        DataType::ListView(item) => DataType::ListView(inner(item)),
        DataType::LargeListView(item) => DataType::LargeListView(inner(item)),
        DataType::FixedSizeList(item, length) => DataType::FixedSizeList(inner(item), *length),
        DataType::Map(entries, is_sorted) => DataType::Map(inner(entries), *is_sorted),
        other => match (other, leaves.next().map(|leaf| (leaf.physical_type(), leaf.converted_type()))) {
            (DataType::Timestamp(TimeUnit::Nanosecond, own_zone), Some((Type::INT96, _))) => {
                DataType::Timestamp(unit, own_zone.clone().or(zone.map(Into::into)))
            }
            (DataType::Binary, Some((_, ConvertedType::ENUM))) => DataType::Utf8,
            _ => other.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(datatype))
}

/// Each row group has a dictionary of its own, and the narrow keys of pandas' categories may not cover two of them.
fn with_wide_keys(field: FieldRef) -> FieldRef {
    match field.data_type() {
        DataType::Dictionary(keys, values) if keys.primitive_width() < Some(4) => Arc::new(
            field.as_ref().clone().with_data_type(DataType::Dictionary(DataType::Int32.into(), values.clone())),
        ),
        _ => field,
    }
}

/// Returns each timestamp, at any depth, that two readings of a column give in different units.
fn timestamp_pairs(fine: &dyn Array, coarse: &dyn Array) -> Result<Vec<(i64, i64)>> {
    let mut pairs = Vec::new();
    if fine.data_type().is_temporal() && fine.data_type() != coarse.data_type() {
        let fine = arrow_cast::cast(fine, &DataType::Int64)?;
        let coarse = arrow_cast::cast(coarse, &DataType::Int64)?;
        let values = fine.as_primitive::<Int64Type>().iter().zip(coarse.as_primitive::<Int64Type>());
        pairs.extend(values.filter_map(|(fine, coarse)| fine.zip(coarse)));
    }
    for (fine, coarse) in fine.to_data().child_data().iter().zip(coarse.to_data().child_data()) {
        pairs.extend(timestamp_pairs(&make_array(fine.clone()), &make_array(coarse.clone()))?);
    }
    Ok(pairs)
}

/// Reads parts of a stored file, so that its footer can be had without the rest.
pub struct Stored<'a>(pub &'a Store, pub &'a Entry);

impl Length for Stored<'_> {
    fn len(&self) -> u64 {
        self.1.size
    }
}

impl ChunkReader for Stored<'_> {
    type T = Box<dyn Read + Send>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.0.reader_from(self.1, start).map_err(|error| ParquetError::External(error.into()))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let mut bytes = Vec::new();
        self.get_read(start)?.take(length as u64).read_to_end(&mut bytes)?;
        Ok(bytes.into())
    }
}
