//! Finds the header. It is the first line that names a wanted column, provided that the lines above it are titles, and
//! not the start of a table in which it is a row.

use crate::{
    Error,
    records::{Record, Records, is_blank, lines},
};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// A table with one column is read with this delimiter, which text does not hold.
const NO_DELIMITER: u8 = 0x1f;
const MAX_TITLE_LINES: usize = 50;
/// This many rows below a possible header are looked at.
const SAMPLE_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub struct Header {
    pub offset: usize,
    pub line: u64,
    pub delimiter: u8,
}

/// A candidate is a line that names a wanted column.
struct Candidate<'a> {
    header: Header,
    record: Record,
    above: Vec<&'a [u8]>,
    /// The text starts at this line.
    text: &'a [u8],
    below: Vec<Record>,
}

pub fn find(head: &[u8], has_column: &dyn Fn(&[String]) -> bool) -> Result<Header, Error> {
    let lines: Vec<_> = lines(head).take(MAX_TITLE_LINES + 1).collect();
    let start = lines.iter().map(|(_, line)| *line).find(|line| !is_empty_row(line)).unwrap_or_default();
    let start = format!("{:.200}", String::from_utf8_lossy(start));
    let unclear = |candidate: &Candidate| Error::UnclearHeader { line: candidate.header.line, start: start.clone() };

    let mut candidates = (0..lines.len()).filter_map(|index| Candidate::at(head, &lines[..=index], has_column));
    let first = candidates.next().ok_or_else(|| Error::NoHeader(start.clone()))?;
    // A title may name the column too.
    if first.may_be_title()
        && let Some(next) = candidates.find(|next| !next.may_be_title()).filter(Candidate::is_under_titles)
    {
        if next.is_set_apart() || next.heads_values() {
            return Ok(next.header);
        }
        if width(&first.record) == 1 {
            return Err(unclear(&next));
        }
    }
    let lacks_header = is_value(&first.record.cells[0]) && !first.heads_values();
    if lacks_header || !first.is_under_titles() { Err(unclear(&first)) } else { Ok(first.header) }
}

impl<'a> Candidate<'a> {
    /// Returns the last of `lines` as a candidate, with the delimiter that gives it the most columns.
    fn at(head: &'a [u8], lines: &[(usize, &'a [u8])], has_column: &dyn Fn(&[String]) -> bool) -> Option<Self> {
        let ((offset, _), above) = lines.split_last().filter(|((_, line), _)| !line.is_empty())?;
        let text = &head[*offset..];
        let readings = DELIMITERS.into_iter().filter_map(|delimiter| Some((delimiter, first_record(text, delimiter)?)));
        let (delimiter, record) =
            readings.filter(|(_, record)| has_column(&record.names())).max_by_key(|(_, record)| record.cells.len())?;
        let delimiter = if record.cells.len() == 1 { NO_DELIMITER } else { delimiter };
        Some(Self {
            header: Header { offset: *offset, line: lines.len() as u64, delimiter },
            record,
            above: above.iter().map(|(_, line)| *line).collect(),
            text,
            below: sample(text, delimiter).skip(1).collect(),
        })
    }

    fn may_be_title(&self) -> bool {
        width(&self.record) == 1 || is_comment(self.text) || has_values(&self.record) || is_prose(&self.record)
    }

    /// Returns true if a blank line or a comment comes just before this line, and not between the rows as well.
    fn is_set_apart(&self) -> bool {
        let is_spaced = lines(self.text).take(4).skip(1).step_by(2).filter(|(_, it)| is_empty_row(it)).count() == 2;
        self.above.last().is_some_and(|line| is_comment(line) || (is_empty_row(line) && !is_spaced))
    }

    /// Returns true if some column has a name here, and only numbers or dates below.
    fn heads_values(&self) -> bool {
        let heads = |(column, name): (usize, &Vec<u8>)| {
            let mut cells = self.below.iter().map(|row| row.cells.get(column));
            !is_blank(name) && !is_value(name) && cells.all(|cell| cell.is_some_and(|cell| is_value(cell)))
        };
        !self.below.is_empty() && self.record.cells.iter().enumerate().any(heads)
    }

    fn is_under_titles(&self) -> bool {
        let titles: Vec<_> = self.above.iter().filter(|line| !is_empty_row(line) && !is_comment(line)).collect();
        let fitting = self.below.iter().filter(|row| row.cells.len() >= width(&self.record)).count();
        let starts_table = match width(&self.record) {
            1 => self.is_set_apart(),
            _ if self.below.is_empty() => self.is_set_apart(),
            _ => fitting * 2 > self.below.len() || self.is_set_apart(),
        };
        titles.is_empty() || (starts_table && titles.iter().all(|line| self.is_title(line)))
    }

    /// Returns true unless a line above could be the header, or a row, of a table that this line is in.
    fn is_title(&self, line: &[u8]) -> bool {
        DELIMITERS.into_iter().all(|delimiter| {
            let Some(title) = first_record(line, delimiter) else { return true };
            let is_like = |row: &Record| row.cells.len() == title.cells.len();
            if title.cells.iter().filter(|cell| !is_blank(cell)).count() < 2 {
                return true;
            }
            if delimiter != self.header.delimiter && width(&self.record) > 1 {
                return !sample(self.text, delimiter).all(|row| is_like(&row));
            }
            let is_as_wide =
                width(&title) >= width(&self.record) || (!is_like(&self.record) && self.below.iter().any(is_like));
            let is_remark = has_values(&title) || (is_prose(&title) && !is_prose(&self.record));
            let is_plainly_header = self.is_set_apart() && self.heads_values();
            is_plainly_header || (!has_values(&self.record) && (is_remark || !is_as_wide))
        })
    }
}

fn first_record(text: &[u8], delimiter: u8) -> Option<Record> {
    Records::new(text, delimiter, 1).next()?.ok()
}

fn sample(text: &[u8], delimiter: u8) -> impl Iterator<Item = Record> {
    Records::new(text, delimiter, 1).flatten().filter(|record| !record.is_blank()).take(1 + SAMPLE_ROWS)
}

/// Returns the number of cells, less the empty ones with which a spreadsheet pads a row.
fn width(record: &Record) -> usize {
    record.cells.iter().rposition(|cell| !is_blank(cell)).map_or(0, |last| last + 1)
}

fn is_empty_row(line: &[u8]) -> bool {
    line.iter().all(|byte| byte.is_ascii_whitespace() || *byte == b'"' || DELIMITERS.contains(byte))
}

/// Returns true for a comment, or for the line that tells Excel the delimiter. `#,name` is neither.
fn is_comment(line: &[u8]) -> bool {
    line.starts_with(b"# ") || line.starts_with(b"sep=")
}

/// Returns true if a cell is a number, a date or a time.
fn is_value(cell: &[u8]) -> bool {
    cell.iter().any(u8::is_ascii_digit) && cell.iter().all(|byte| byte.is_ascii_digit() || b" +-.,:/TZ".contains(byte))
}

fn has_values(record: &Record) -> bool {
    record.cells.iter().any(|cell| is_value(cell))
}

/// Returns true for a line such as `Reviews, March` or `Source:,the shop`.
fn is_prose(record: &Record) -> bool {
    record.cells[0].ends_with(b":") || record.cells[1..].iter().any(|cell| cell.starts_with(b" "))
}
