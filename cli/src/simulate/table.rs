//! CSV as people and spreadsheets save it: any usual encoding and separator, titles, blank rows, decimal commas.

use anyhow::{Context, Result, bail};

pub struct Table {
    name: String,
    pub header: Vec<String>,
    pub rows: Vec<Row>,
    has_decimal_commas: bool,
}

pub struct Row {
    line: u64,
    cells: Vec<String>,
}

pub fn decode(bytes: &[u8]) -> String {
    let is_wide =
        |parity: usize| bytes.len() > 3 && bytes.iter().skip(parity).step_by(2).take(8).all(|byte| *byte == 0);
    let encoding = match () {
        () if is_wide(1) => encoding_rs::UTF_16LE,
        () if is_wide(0) => encoding_rs::UTF_16BE,
        () if std::str::from_utf8(bytes).is_ok() => encoding_rs::UTF_8,
        () => encoding_rs::WINDOWS_1252,
    };
    encoding.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}

/// Returns the form in which names are compared: their letters and digits alone, in lower case.
pub fn key(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl Table {
    /// Parses a table. The header is the first row with several cells, one of which is among `known_columns`.
    pub fn parse(name: &str, text: &str, known_columns: &[&str]) -> Result<Self> {
        let is_header = |row: &Row| {
            row.cells.iter().filter(|cell| !cell.is_empty()).count() > 1
                && position(&row.cells, known_columns).is_some()
        };
        for separator in [b',', b';', b'\t', b'|'] {
            let mut reader = csv::ReaderBuilder::new()
                .delimiter(separator)
                .has_headers(false)
                .flexible(true)
                .from_reader(text.as_bytes());
            let rows = reader.records().flatten().map(|record| {
                // The reader's position is that of the end of the row before, with any blank lines still to come.
                let (line, byte) = record.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
                let blank = text.as_bytes()[byte..].iter().take_while(|byte| **byte == b'\n').count() as u64;
                Row {
                    line: line + blank,
                    cells: record.iter().map(|cell| cell.trim().trim_matches('"').to_owned()).collect(),
                }
            });
            let mut rows =
                rows.filter(|row| row.cells.iter().any(|it| !it.is_empty()) && !row.cells[0].starts_with('#'));
            if let Some(header) = rows.by_ref().take(50).find(is_header) {
                let rows: Vec<_> = rows.filter(|row| row.cells != header.cells).collect();
                let mut cells = rows.iter().flat_map(|row| &row.cells);
                let has_decimal_commas = cells.any(|cell| is_decimal_comma(cell, separator != b';'));
                let table = Self { name: name.into(), header: header.cells, rows, has_decimal_commas };
                return if separator == b';' && !has_decimal_commas { table.unless_ambiguous() } else { Ok(table) };
            }
        }
        bail!("{name}: no header row has a column named {}", known_columns.join(" or "))
    }

    /// Fails if every point could be a thousands separator. Semicolons suggest a country in which it is one, so some
    /// number must show that it is not.
    fn unless_ambiguous(self) -> Result<Self> {
        let cells = self.rows.iter().flat_map(|row| row.cells.iter().map(move |cell| (row, cell)));
        let pointed: Vec<_> = cells.filter(|(_, cell)| cell.contains('.') && cell.parse::<f64>().is_ok()).collect();
        let may_group = pointed.iter().all(|(_, cell)| !is_decimal_comma(&cell.replace('.', ","), true));
        if let Some((row, cell)) = pointed.first().filter(|_| may_group) {
            bail!(
                "{}: {cell} may have a decimal point or a thousands point; save numbers without grouping",
                self.at(row)
            );
        }
        Ok(self)
    }

    pub fn find(&self, names: &[&str]) -> Option<usize> {
        position(&self.header, names)
    }

    pub fn column(&self, names: &[&str]) -> Result<usize> {
        self.find(names).with_context(|| format!("{}: no column is named {}", self.name, names.join(" or ")))
    }

    pub fn at(&self, row: &Row) -> String {
        format!("{}:{}", self.name, row.line)
    }

    pub fn text<'a>(&self, row: &'a Row, column: usize) -> Result<&'a str> {
        if row.cells.iter().skip(self.header.len()).any(|cell| !cell.is_empty()) {
            bail!("{}: the row has more cells than the header; quote any number that has a comma", self.at(row));
        }
        Ok(row.cells.get(column).map_or("", String::as_str))
    }

    /// Parses a cell as a number, which must not be negative.
    pub fn number(&self, row: &Row, column: usize) -> Result<f64> {
        let text = self.text(row, column)?;
        let (decimal, grouping) = if self.has_decimal_commas { (',', '.') } else { ('.', ',') };
        let (whole, fraction) = text.split_once(decimal).unwrap_or((text, "0"));
        let groups: Vec<_> = whole.split([grouping, ' ', '\u{a0}', '\u{202f}', '\'']).collect();
        let plain =
            if groups.len() == 1 { text.replace(decimal, ".") } else { format!("{}.{fraction}", groups.concat()) };
        let number =
            plain.parse().ok().filter(|it| groups[1..].iter().all(|it| it.len() == 3) && (0.0..1e15).contains(it));
        number.with_context(|| {
            format!("{}: {} is {text:?}, which is not a number of zero or more", self.at(row), self.header[column])
        })
    }
}

fn position(cells: &[String], names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| cells.iter().position(|cell| key(cell) == key(name)))
}

/// Returns true if a cell is a number whose last comma cannot be a thousands separator. Where semicolons separate
/// cells, no comma is one.
fn is_decimal_comma(cell: &str, commas_may_group: bool) -> bool {
    let is_digits = |text: &str| !text.is_empty() && text.chars().all(|it| it.is_ascii_digit());
    cell.rsplit_once(',').is_some_and(|(whole, fraction)| {
        let could_group = fraction.len() == 3
            && !whole.contains('.')
            && !whole.starts_with('0')
            && whole.split(',').all(|it| it.len() <= 3);
        is_digits(fraction)
            && is_digits(&whole.replace(['.', ' ', '\u{a0}', '\u{202f}'], ""))
            && !(commas_may_group && could_group)
    })
}
