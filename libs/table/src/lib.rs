//! Reads delimited text as people and spreadsheets save it, for batch jobs and the simulator.
//!
//! Every line below the header ends up in a [`Row`], unless it is blank or repeats the header. A row that could be
//! read in two ways carries a [`Fault`], and the caller decides whether that stops it.

mod header;
mod quotes;
mod records;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, BufReader, Cursor, Read};

use self::records::{Record, Records};
pub use self::text::{decode, peek};

/// A longer row stops the reader, so that an open quote cannot read a whole file into memory.
pub const MAX_ROW_BYTES: usize = 16 << 20;
/// The header must start within this many bytes.
const HEAD_BYTES: u64 = 256 << 10;

/// Says why a file cannot be read any further.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is {0}")]
    NotText(&'static str),
    /// No line has a wanted column. The text is the first line.
    #[error("it starts with {0:?}")]
    NoHeader(String),
    #[error(
        "line {line} has the column's name, but may be a row of data, since the file starts with {start:?}; \
         if line {line} is the header, remove any lines above it"
    )]
    UnclearHeader { line: u64, start: String },
    #[error("line {0} is the header in another order, so the rows after it may have their cells in other columns")]
    ReorderedHeader(u64),
    #[error("a quote in the row at line {0} is never closed, so the rows after it cannot be told apart")]
    OpenQuote(u64),
    #[error("the row at line {0} is over the limit of {MAX_ROW_BYTES} bytes; is a quote left open?")]
    LongRow(u64),
}

/// Says why a row's cells cannot be trusted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("it has {cells} cells, and the header has {columns}; a cell that holds the delimiter needs quotes")]
    TooManyCells { cells: usize, columns: usize },
    #[error("it has only {cells} of the header's {columns} cells, so some may be in the wrong column")]
    TooFewCells { cells: usize, columns: usize },
    #[error("a quoted cell has a quote inside it that is not doubled")]
    LoneQuote,
    #[error(
        "a quote at line {first} seems to run on over the rows up to line {last}; quote that cell, and double its quotes"
    )]
    RunOnQuote { first: u64, last: u64 },
}

#[derive(Debug)]
pub struct Row {
    /// The row starts on this line, counted from 1.
    pub line: u64,
    /// The cells are as they were written, less their quoting. They need not be UTF-8.
    pub cells: Vec<Vec<u8>>,
    pub fault: Option<Fault>,
}

/// Yields the rows of a table, in bounded memory.
pub struct Reader<'a> {
    /// The columns' names are trimmed. They may be empty, or occur twice.
    pub names: Vec<String>,
    pub delimiter: u8,
    pub header_line: u64,
    records: Records<BufReader<Box<dyn Read + 'a>>>,
    pending: std::vec::IntoIter<Row>,
}

impl<'a> Reader<'a> {
    /// Finds the header of [decoded](decode) text. `has_column` says whether some names include a wanted one, which
    /// shows where the header is, and which delimiter it uses.
    pub fn new(mut text: impl Read + 'a, has_column: impl Fn(&[String]) -> bool) -> Result<Self, Error> {
        let mut head = Vec::new();
        text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let header::Header { offset, line, delimiter } = header::find(&head, &has_column)?;
        let text: Box<dyn Read> = Box::new(Cursor::new(head.split_off(offset)).chain(text));
        let mut records = Records::new(BufReader::new(text), delimiter, line);
        let header = records.next().transpose()?.unwrap_or_default();
        // A header such as `id, text` shows that the file was typed with a space after each delimiter.
        records.skips_space = header.cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        Ok(Self { names: header.names(), delimiter, header_line: line, records, pending: Vec::new().into_iter() })
    }

    /// Returns true if a record has the header's names in another order, as where unlike files were joined.
    fn reorders_header(&self, record: &Record) -> bool {
        let sorted = |mut names: Vec<String>| {
            names.sort();
            names
        };
        record.cells.iter().map(|cell| records::name(cell)).all(|name| !name.is_empty() && self.names.contains(&name))
            && record.names() != self.names
            && sorted(record.names()) == sorted(self.names.clone())
    }

    fn rows_of(&self, record: Record) -> Vec<Row> {
        let columns = self.names.len();
        // A table with one column writes an empty cell as "", to tell it from a blank line.
        let is_empty_line = record.is_blank() && (columns > 1 || !record.raw.starts_with(b"\""));
        // Files that were joined with `cat` repeat their header.
        let is_header =
            columns > 1 && record.cells.iter().map(|cell| records::name(cell)).eq(self.names.iter().cloned());
        if is_empty_line || is_header {
            return Vec::new();
        }
        if quotes::runs_on(&record, self.delimiter, columns) {
            // Each line counts as a row, so that the number of faults is the number of rows that may be lost.
            let lines = || (record.line..).zip(records::lines(&record.raw)).filter(|(_, (_, text))| !text.is_empty());
            let last = lines().last().map_or(record.line, |(line, _)| line);
            let fault = Some(Fault::RunOnQuote { first: record.line, last });
            return lines().map(|(line, _)| Row { line, cells: Vec::new(), fault: fault.clone() }).collect();
        }
        let cells = record.cells.len();
        let fault = if record.has_lone_quote {
            Some(Fault::LoneQuote)
        } else if !record.cells.iter().skip(columns).all(|cell| records::is_blank(cell)) {
            Some(Fault::TooManyCells { cells, columns })
        } else if !self.names.iter().skip(cells).all(String::is_empty) {
            Some(Fault::TooFewCells { cells, columns })
        } else {
            None
        };
        vec![Row { line: record.line, cells: record.cells, fault }]
    }
}

impl Iterator for Reader<'_> {
    type Item = Result<Row, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(row) = self.pending.next() {
                return Some(Ok(row));
            }
            match self.records.next()? {
                Ok(record) if self.reorders_header(&record) => return Some(Err(Error::ReorderedHeader(record.line))),
                Ok(record) => self.pending = self.rows_of(record).into_iter(),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
