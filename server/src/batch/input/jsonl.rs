//! One JSON object on each line.

use std::io::{BufRead, BufReader, Read};

use crate::batch::row::{Fields, MAX_ROW_BYTES, NOT_UTF8, Row, Rows};

pub(super) fn rows<'a>(text: impl Read + 'a) -> Rows<'a> {
    let mut text = BufReader::new(text);
    let mut number = 0;
    let mut next = move || -> anyhow::Result<Option<Row>> {
        loop {
            let mut line = Vec::new();
            if text.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            number += 1;
            if line.len() > MAX_ROW_BYTES && !line.ends_with(b"\n") {
                text.skip_until(b'\n')?;
                return Ok(Some(Row::new(number, 0, Err(format!("it is over the limit of {MAX_ROW_BYTES} bytes")))));
            }
            // Files joined with `cat` have byte order marks in the middle, and old editors end with Ctrl-Z.
            let content = std::str::from_utf8(&line)
                .map(|line| line.trim_matches(|it: char| it.is_whitespace() || "\u{feff}\u{1a}".contains(it)));
            if content != Ok("") {
                return Ok(Some(Row::new(number, line.len(), content.map_err(|_| NOT_UTF8.into()).and_then(parse))));
            }
        }
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}

pub(super) fn parse(line: &str) -> Result<Fields, String> {
    serde_json::from_str(line)
        .map_err(|error| format!("it is not a JSON object: {:.200}", error.to_string().replace(" at line 1 ", " at ")))
}
