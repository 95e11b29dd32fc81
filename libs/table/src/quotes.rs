//! Tells quotes that enclose a cell from quotes that are only part of its text.

use crate::records::{Record, is_line_end, lines};

pub enum Quoting {
    /// The cell has no quote at its start, or follows RFC 4180.
    Regular,
    /// The cell only starts with a quotation, as in `"Yes" she said`, and is meant as it stands.
    Literal,
    Broken,
}

/// Judges a cell as it was written.
pub fn quoting(cell: &[u8], delimiter: u8) -> Quoting {
    let Some(rest) = cell.strip_prefix(b"\"") else { return Quoting::Regular };
    let has_only_pairs = |inner: &[u8]| inner.split(|byte| *byte != b'"').all(|quotes| quotes.len() % 2 == 0);
    if rest.trim_ascii_end().strip_suffix(b"\"").is_some_and(has_only_pairs) {
        return Quoting::Regular;
    }
    let needs_quotes = rest.iter().any(|byte| *byte == delimiter || is_line_end(byte));
    let is_enclosed = rest.ends_with(b"\"") || rest.windows(2).any(|pair| pair == b"\\\"");
    if needs_quotes || is_enclosed { Quoting::Broken } else { Quoting::Literal }
}

/// Returns true if a record of several lines is likely to be several rows, joined by two stray quotes. That is so if its
/// quoting is broken, or if its last line and most of the others look like rows when quotes are ignored.
pub fn runs_on(record: &Record, delimiter: u8, columns: usize) -> bool {
    let Some(quoted) = record.cells.iter().position(|cell| cell.iter().any(is_line_end)) else { return false };
    if record.has_lone_quote {
        return true;
    }
    let mut rows = lines(&record.raw).filter(|(_, line)| !line.is_empty()).map(|(_, line)| split(line, delimiter));
    let first = rows.next().unwrap_or_default();
    let is_row = |cells: Vec<&[u8]>| {
        let pairs = || cells.iter().zip(&first).enumerate();
        // In prose, a space follows a comma.
        let is_prose = pairs().any(|(_, (cell, above))| cell.starts_with(b" ") && !above.starts_with(b" "));
        let is_alike = pairs().any(|(column, (cell, above))| column != quoted && have_one_form(cell, above));
        cells.len() == columns && (delimiter == b'\t' || (is_alike && !is_prose))
    };
    let verdicts: Vec<_> = rows.map(is_row).collect();
    let count = verdicts.iter().filter(|is_row| **is_row).count();
    first.len() == columns && columns > 1 && verdicts.last() == Some(&true) && count * 2 > verdicts.len()
}

fn split(line: &[u8], delimiter: u8) -> Vec<&[u8]> {
    line.split(|byte| *byte == delimiter).collect()
}

fn have_one_form(a: &[u8], b: &[u8]) -> bool {
    let form = |cell: &[u8]| (cell.iter().any(u8::is_ascii_digit), cell.trim_ascii().contains(&b' '));
    !a.is_empty() && !b.is_empty() && form(a) == form(b)
}
