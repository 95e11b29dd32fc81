//! Splits text into records with `csv-core`, and keeps what that parser forgives, so that it can be judged.

use std::io::{BufRead, Chain};

use csv_core::{ReadFieldResult, ReaderBuilder};

use crate::{
    Error, MAX_ROW_BYTES,
    quotes::{self, Quoting},
};

#[derive(Default)]
pub struct Record {
    pub line: u64,
    /// This is the record as it was written, without its line ending.
    pub raw: Vec<u8>,
    pub cells: Vec<Vec<u8>>,
    pub has_lone_quote: bool,
}

impl Record {
    pub fn is_blank(&self) -> bool {
        self.cells.iter().all(|cell| is_blank(cell))
    }

    pub fn names(&self) -> Vec<String> {
        self.cells.iter().map(|cell| name(cell)).collect()
    }
}

/// Returns true if a cell holds only spaces, or the Ctrl-Z with which old editors end a file.
pub fn is_blank(cell: &[u8]) -> bool {
    matches!(cell.trim_ascii(), [] | [0x1a])
}

/// Returns a cell as the name of a column.
pub fn name(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell).trim_start_matches('\u{feff}').trim().trim_matches('"').to_owned()
}

/// Returns each line with its offset. A line ends in LF, CRLF or CR.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let start = next?;
        let end = text[start..].iter().position(is_line_end).map(|length| start + length);
        next = end.map(|end| end + if text[end..].starts_with(b"\r\n") { 2 } else { 1 });
        Some((start, &text[start..end.unwrap_or(text.len())]))
    })
}

pub fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

pub struct Records<R> {
    /// A line ending is added, so that only an open quote can reach the end of the text.
    text: Chain<R, &'static [u8]>,
    parser: csv_core::Reader,
    delimiter: u8,
    /// If true, a space after the delimiter is not part of the next cell.
    pub skips_space: bool,
    line: u64,
    is_after_return: bool,
    has_failed: bool,
}

impl<R: BufRead> Records<R> {
    /// Starts to read text whose first line has the number `line`.
    pub fn new(text: R, delimiter: u8, line: u64) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter).build();
        Self {
            text: text.chain(&b"\n"[..]),
            parser,
            delimiter,
            skips_space: false,
            line,
            is_after_return: false,
            has_failed: false,
        }
    }

    fn read(&mut self) -> Result<Option<Record>, Error> {
        while let Some(byte) = self.text.fill_buf()?.first().copied().filter(is_line_end) {
            self.count_lines(&[byte]);
            self.text.consume(1);
        }
        if self.text.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut record = Record { line: self.line, ..Record::default() };
        while !self.read_cell(&mut record)? {}
        self.count_lines(&record.raw);
        record.raw.pop();
        Ok(Some(record))
    }

    /// Adds a cell to a record, and returns true if it was the last.
    fn read_cell(&mut self, record: &mut Record) -> Result<bool, Error> {
        if self.skips_space && !record.cells.is_empty() && self.text.fill_buf()?.starts_with(b" ") {
            record.raw.push(b' ');
            self.text.consume(1);
        }
        let start = record.raw.len();
        let mut cell = Vec::new();
        let mut buffer = [0; 1024];
        let is_last = loop {
            let input = self.text.fill_buf()?;
            if input.is_empty() {
                return Err(Error::OpenQuote(record.line));
            }
            let (result, read, written) = self.parser.read_field(input, &mut buffer);
            record.raw.extend_from_slice(&input[..read]);
            cell.extend_from_slice(&buffer[..written]);
            self.text.consume(read);
            // An empty cell takes memory too.
            if record.raw.len() + record.cells.len() * size_of::<Vec<u8>>() > MAX_ROW_BYTES {
                return Err(Error::LongRow(record.line));
            }
            if let ReadFieldResult::Field { record_end } = result {
                break record_end;
            }
        };
        let written = &record.raw[start..record.raw.len() - 1];
        match quotes::quoting(written, self.delimiter) {
            Quoting::Regular => {}
            Quoting::Literal => cell = written.to_vec(),
            Quoting::Broken => record.has_lone_quote = true,
        }
        record.cells.push(cell);
        Ok(is_last)
    }

    fn count_lines(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.line += u64::from(*byte == b'\r' || (*byte == b'\n' && !self.is_after_return));
            self.is_after_return = *byte == b'\r';
        }
    }
}

impl<R: BufRead> Iterator for Records<R> {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        self.read().inspect_err(|_| self.has_failed = true).transpose()
    }
}
