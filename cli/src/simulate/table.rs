//! A whole table in memory, with columns that are found by name.

use anyhow::{Context, Result, anyhow, bail};
use gleaner_table::{Error, Reader};

use super::numbers::{Mark, Readings};

pub struct Table {
    name: String,
    pub header: Vec<String>,
    pub rows: Vec<Row>,
    delimiter: u8,
}

pub struct Row {
    line: u64,
    pub cells: Vec<String>,
}

/// Decodes a file. One that is neither UTF-8 nor UTF-16 is taken to be Windows-1252, which can spoil only names.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let encoding = std::str::from_utf8(bytes).is_err().then_some(encoding_rs::WINDOWS_1252);
    Ok(std::io::read_to_string(gleaner_table::decode(bytes, encoding)?)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Returns the form in which names are compared: their letters and digits alone, in lower case.
pub fn key(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl Table {
    /// Parses a table whose header has several columns, one of which is among `known_columns`.
    pub fn parse(name: &str, text: &str, known_columns: &[&str]) -> Result<Self> {
        let is_header = |names: &[String]| {
            names.iter().filter(|name| !name.is_empty()).count() > 1 && position(names, known_columns).is_some()
        };
        let mut reader = Reader::new(text.as_bytes(), is_header).map_err(|error| match error {
            Error::NoHeader(_) => anyhow!("{name}: no header row has a column named {}", known_columns.join(" or ")),
            error => anyhow!("{name}: {error}"),
        })?;
        let mut rows = Vec::new();
        for row in &mut reader {
            let gleaner_table::Row { line, cells, fault } = row.context(name.to_owned())?;
            let cells = cells.iter().map(|cell| String::from_utf8_lossy(cell).trim().trim_matches('"').to_owned());
            let cells: Vec<_> = cells.collect();
            match fault {
                _ if is_comment(&cells) => {}
                Some(fault) => bail!("{name}:{line}: {fault}"),
                None => rows.push(Row { line, cells }),
            }
        }
        Ok(Self { name: name.into(), header: reader.names, rows, delimiter: reader.delimiter })
    }

    pub fn find(&self, names: &[&str]) -> Option<usize> {
        position(&self.header, names)
    }

    pub fn column(&self, names: &[&str]) -> Result<usize> {
        let column = self.find(names);
        let column = column.with_context(|| format!("{}: no column is named {}", self.name, names.join(" or ")))?;
        let name = &self.header[column];
        if self.header.iter().filter(|other| key(other) == key(name)).count() > 1 {
            bail!("{}: two columns are named {name}", self.name);
        }
        Ok(column)
    }

    pub fn at(&self, row: &Row) -> String {
        format!("{}:{}", self.name, row.line)
    }

    /// Prepares to read a column of numbers, which may have one of `units` after them. Where `1,500` could be either of
    /// two numbers, the column's other cells decide, and failing them, those of the columns `beside`.
    pub fn numbers<'a>(&'a self, column: usize, units: &'a [&'a str], beside: &[usize]) -> Numbers<'a> {
        let readings = |column: usize| self.rows.iter().filter_map(move |row| Readings::of(&row.cells[column], units));
        let shown = |columns: &[usize]| {
            let marks = columns.iter().flat_map(|column| readings(*column)).filter_map(|it| it.shown_mark());
            Vec::from_iter(marks.collect::<std::collections::BTreeSet<_>>())
        };
        let marks = Some(shown(&[column])).filter(|marks| !marks.is_empty()).unwrap_or_else(|| shown(beside));
        // Semicolons come from countries that group thousands with a point. A spreadsheet there writes 950 and 1.500.
        let is_point_usual = match self.delimiter {
            b',' => true,
            b';' => false,
            _ => readings(column)
                .all(|it| it.with(Mark::Point) != it.with(Mark::Comma) || it.with(Mark::Point) == Some(0.0)),
        };
        let mark = if let [mark] = marks[..] { Some(mark) } else { None };
        Numbers { table: self, column, units, mark, is_point_usual: is_point_usual && marks.is_empty() }
    }
}

/// Reads one column's numbers, none of which may be negative.
pub struct Numbers<'a> {
    table: &'a Table,
    column: usize,
    units: &'a [&'a str],
    /// The table shows that this is its decimal mark.
    mark: Option<Mark>,
    is_point_usual: bool,
}

impl Numbers<'_> {
    pub fn get(&self, row: &Row) -> Result<f64> {
        let text = &row.cells[self.column];
        let describe = || format!("{}: {} is {text:?}", self.table.at(row), self.table.header[self.column]);
        let readings = Readings::of(text, self.units);
        let readings = readings.with_context(|| format!("{}, which is not a number of zero or more", describe()))?;
        let usual = (self.is_point_usual && !text.contains(',')).then_some(Mark::Point);
        readings.only().or_else(|| readings.with(self.mark.or(usual)?)).with_context(|| {
            format!(
                "{}, which may have a decimal mark or a thousands separator; save numbers without grouping",
                describe()
            )
        })
    }
}

/// Returns true for a row such as `# the night`. A spreadsheet's error, such as `#REF!` or `#N/A`, is not a comment.
fn is_comment(cells: &[String]) -> bool {
    let Some(remark) = cells.first().and_then(|cell| cell.strip_prefix('#')) else { return false };
    remark.starts_with(|it: char| it == ' ' || it.is_ascii_digit()) || cells[1..].iter().all(String::is_empty)
}

fn position(cells: &[String], names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| cells.iter().position(|cell| key(cell) == key(name)))
}
