//! A row of the input, whatever file it came from.

use std::fmt;

use arrow_array::RecordBatch;
use bytes::Bytes;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// A row with more than this is rejected, and is never held whole.
pub const MAX_ROW_BYTES: usize = 16 << 20;
pub const NOT_UTF8: &str =
    "it is not UTF-8; save the file as UTF-8, or name its encoding, as in --encoding windows-1252";

pub type Rows<'a> = Box<dyn Iterator<Item = anyhow::Result<Row>> + 'a>;

#[derive(Debug)]
pub struct Row {
    /// From 1: the line that it starts on, or its place in a Parquet file or a list of images.
    pub line: u64,
    /// Or why it cannot be read.
    pub fields: Result<Fields, String>,
    /// What it adds to its chunk, by which chunks are cut.
    pub size: usize,
    /// The row with its own types, if it came from Parquet.
    pub typed: Option<RecordBatch>,
    /// An image's content, once it has been fetched.
    pub image: Option<Bytes>,
}

impl Row {
    pub fn new(line: u64, size: usize, fields: Result<Fields, String>) -> Self {
        Self { line, fields, size, typed: None, image: None }
    }
}

/// In their order, and each as the JSON that it was, so that no number loses digits.
#[derive(Debug, Default)]
pub struct Fields(pub Vec<(String, Box<RawValue>)>);

impl Fields {
    pub fn push(&mut self, name: &str, value: &str) {
        self.0.push((name.into(), serde_json::value::to_raw_value(value).expect("a string is valid JSON")));
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    pub fn text(&self, column: &str) -> Result<String, String> {
        let names = || self.names().take(20).collect::<Vec<_>>();
        let index = find_column(self.names(), column)
            .ok_or_else(|| format!("it has no field {column:?}, only {:?}", names()))?;
        let json = self.0[index].1.get();
        serde_json::from_str(json).map_err(|error| match json.as_bytes()[0] {
            b'"' => format!("its {column:?} is not valid text: {error}"),
            _ => format!("its {column:?} is {json:.40}, which is not text"),
        })
    }
}

/// The exact name, or else the only one that differs in letter case or in spaces around it.
pub fn find_column<'a>(names: impl Iterator<Item = &'a str> + Clone, column: &str) -> Option<usize> {
    names.clone().position(|name| name == column).or_else(|| {
        let column = column.trim().to_lowercase();
        let mut alike = names.enumerate().filter(|(_, name)| name.trim().to_lowercase() == column);
        alike.next().filter(|_| alike.next().is_none()).map(|(index, _)| index)
    })
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
