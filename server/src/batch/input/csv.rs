//! Delimited text with a header. The name of the wanted column shows where the header is, and
//! which delimiter it uses.

use std::{
    cell::Cell,
    io::{self, BufRead, BufReader, Read},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use csv::{ByteRecord, ReaderBuilder};

use crate::batch::row::{Fields, MAX_ROW_BYTES, NOT_UTF8, Row, Rows, find_column};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// A file with one column is read with this delimiter, which text never holds.
const NO_DELIMITER: u8 = 0x1f;
const MAX_TITLE_LINES: usize = 50;
/// This sentinel record is appended to the input. If it is not read as a record, a quote was left open.
const END: &str = "\0end of input\0";

struct Header {
    /// This many lines come before the header.
    skip: usize,
    delimiter: u8,
    names: Vec<String>,
}

pub(super) fn rows<'a>(head: &[u8], text: impl Read + 'a, column: &str) -> Result<Rows<'a>> {
    let header = find_header(head, column)?;
    let mut text = BufReader::new(text);
    for _ in 0..=header.skip {
        text.skip_until(b'\n')?;
    }
    let allowance = Rc::new(Cell::new(0));
    let text = Bounded { inner: text.chain(io::Cursor::new(format!("\n{END}\n"))), allowance: allowance.clone() };
    let mut reader = builder(header.delimiter).from_reader(text);

    let mut last_line = header.skip as u64 + 1;
    let mut next = move || -> Result<Option<Row>> {
        let mut record = ByteRecord::new();
        loop {
            allowance.set(MAX_ROW_BYTES);
            if !reader.read_byte_record(&mut record).with_context(|| format!("after line {last_line}"))?
                || record.as_slice() == END.as_bytes()
            {
                return Ok(None);
            }
            let is_open = record.as_slice().ends_with(format!("{END}\n").as_bytes());
            last_line = header.skip as u64 + reader.position().line() + u64::from(is_open);
            let line = last_line - record.as_slice().iter().filter(|byte| **byte == b'\n').count() as u64;
            ensure!(
                !is_open,
                "a quote in the row at line {line} is never closed, so the rows after it cannot be told apart"
            );
            if !record.iter().all(is_blank) && !header.is_repeated_in(&record) {
                return Ok(Some(Row::new(line, record.as_slice().len(), header.fields(&record))));
            }
        }
    };
    Ok(Box::new(std::iter::from_fn(move || next().transpose())))
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

fn is_blank(cell: &[u8]) -> bool {
    matches!(cell.trim_ascii(), [] | [0x1a])
}

fn find_header(head: &[u8], column: &str) -> Result<Header> {
    let head = String::from_utf8_lossy(head);
    let lines = || head.split('\n').take(MAX_TITLE_LINES + 1);
    let candidate = |skip: usize, line: &str, delimiter: u8| {
        let record = builder(delimiter).from_reader(line.as_bytes()).into_records().next()?.ok()?;
        let names: Vec<_> = record.iter().map(|name| name.trim().trim_matches('"').to_owned()).collect();
        find_column(names.iter().map(String::as_str), column)?;
        let delimiter = if names.len() == 1 { NO_DELIMITER } else { delimiter };
        Some(Header { skip, delimiter, names })
    };
    let widest = |(skip, line)| {
        DELIMITERS
            .iter()
            .filter_map(|delimiter| candidate(skip, line, *delimiter))
            .max_by_key(|header| header.names.len())
    };
    let mut found = lines().enumerate().filter_map(widest);
    let first = found.next().with_context(|| {
        let first_line = lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
        format!(
            "it has no header with a column {column:?}; it starts with {:?}. Name the column with --column",
            format!("{first_line:.120}")
        )
    })?;
    // A title can be just the column's name. A real header then follows it closely.
    let named = |header: &Header| header.names.iter().filter(|name| !name.is_empty()).count();
    let is_better = |next: &Header| {
        named(&first) == 1
            && named(next) > 1
            && next.skip <= first.skip + 3
            && next.names.iter().all(|name| !name.contains(' '))
    };
    let header = found.next().filter(is_better).unwrap_or(first);
    for (index, name) in header.names.iter().enumerate() {
        ensure!(!name.contains('\u{fffd}'), "in its header, {NOT_UTF8}");
        ensure!(name.is_empty() || !header.names[..index].contains(name), "its header has two columns named {name:?}");
    }
    Ok(header)
}

impl Header {
    /// Returns true if a record repeats the header, as it does in the middle of files joined with `cat`.
    fn is_repeated_in(&self, record: &ByteRecord) -> bool {
        let cells = record.iter().map(|cell| cell.strip_prefix("\u{feff}".as_bytes()).unwrap_or(cell).trim_ascii());
        self.names.len() > 1 && cells.eq(self.names.iter().map(String::as_bytes))
    }

    fn fields(&self, record: &ByteRecord) -> Result<Fields, String> {
        let cells = record.len();
        let columns = self.names.len();
        if !record.iter().skip(columns).all(is_blank) {
            return Err(format!(
                "it has {cells} cells, and the header has {columns}; a cell that holds the delimiter needs quotes"
            ));
        }
        // Tab-separated files are often written with no quoting, so a text may just start with a quote.
        let holds_rows = |cell: &[u8]| cell.iter().skip_while(|byte| **byte != b'\n').any(|byte| *byte == b'\t');
        if self.delimiter == b'\t' && record.iter().any(holds_rows) {
            return Err(
                "a quote here seems to run on over the rows that follow; quote the cell, and double its quotes".into(),
            );
        }
        let mut fields = Fields::default();
        for (index, (name, cell)) in self.names.iter().zip(record).enumerate() {
            let cell = std::str::from_utf8(cell).map_err(|_| NOT_UTF8)?;
            match name.as_str() {
                "" if cell.is_empty() => {}
                "" => fields.push(&format!("column_{}", index + 1), cell),
                name => fields.push(name, cell),
            }
        }
        Ok(fields)
    }
}

/// Keeps an open quote from reading a whole file into memory.
struct Bounded<R> {
    inner: R,
    allowance: Rc<Cell<usize>>,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let too_long =
            || io::Error::other(format!("a row is over the limit of {MAX_ROW_BYTES} bytes; is a quote left open?"));
        self.allowance.set(self.allowance.get().checked_sub(count).ok_or_else(too_long)?);
        Ok(count)
    }
}
