//! A row of the input, whatever file it came from.

use arrow_array::RecordBatch;
use bytes::Bytes;

pub const NOT_UTF8: &str =
    "it is not UTF-8; save the file as UTF-8, or name its encoding, as in --encoding windows-1252";

pub type Rows<'a> = Box<dyn Iterator<Item = anyhow::Result<Row>> + 'a>;

#[derive(Debug)]
pub struct Row {
    /// The number counts from 1. It is the line that the row starts on, or its place in a Parquet file
    /// or a list of images.
    pub line: u64,
    /// An error says why the row cannot be read.
    pub fields: Result<Fields, String>,
    /// The row adds this many bytes to its chunk, which decides where chunks are cut.
    pub size: usize,
    /// A row that came from Parquet is also kept with its own types.
    pub typed: Option<RecordBatch>,
    /// An image's content is kept here once it has been fetched.
    pub image: Option<Bytes>,
    /// The answer to one of OpenAI's requests has this ID. It is empty in other formats.
    pub id: String,
}

impl Row {
    pub fn new(line: u64, size: usize, fields: Result<Fields, String>) -> Self {
        Self { line, fields, size, typed: None, image: None, id: String::new() }
    }

    /// Returns the fields, of which a row that cannot be read has none.
    pub fn readable(&self) -> &Fields {
        static NONE: Fields = Fields(Vec::new());
        self.fields.as_ref().unwrap_or(&NONE)
    }
}

/// Holds a row's fields in their order, each as a name and JSON. A field that the job does not use may be left null.
#[derive(Debug, Default)]
pub struct Fields(pub Vec<(String, String)>);

impl Fields {
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Returns the JSON of the field that has exactly this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, json)| json.as_str())
    }

    pub fn text(&self, column: &str) -> Result<String, String> {
        let names = || self.names().take(20).collect::<Vec<_>>();
        let index = find_column(self.names(), column)
            .ok_or_else(|| format!("it has no field {column:?}, only {:?}", names()))?;
        let json = &self.0[index].1;
        serde_json::from_str(json).map_err(|error| match json.as_bytes()[0] {
            b'"' => format!("its {column:?} is not valid text: {error}"),
            _ => format!("its {column:?} is {json:.40}, which is not text"),
        })
    }
}

/// Returns the index of the exact name, or else of the only one that differs just in letter case or surrounding spaces.
pub fn find_column<'a>(names: impl Iterator<Item = &'a str> + Clone, column: &str) -> Option<usize> {
    names.clone().position(|name| name == column).or_else(|| {
        let column = column.trim().to_lowercase();
        let mut alike = names.enumerate().filter(|(_, name)| name.trim().to_lowercase() == column);
        alike.next().filter(|_| alike.next().is_none()).map(|(index, _)| index)
    })
}
