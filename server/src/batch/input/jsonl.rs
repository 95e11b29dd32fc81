//! One JSON object on each line.

use std::{
    borrow::Cow,
    io::{self, BufRead, BufReader, Read},
};

use gleaner_table::MAX_ROW_BYTES;

use crate::batch::{
    columns::Columns,
    json,
    row::{Fields, NOT_UTF8, Row, Rows},
};

pub(super) fn rows<'a>(text: impl Read + 'a, columns: Columns<'a>) -> Rows<'a> {
    let mut text = BufReader::new(PlainNewlines { inner: text, after_return: false });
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
            if let Some(fields) = parse(&line, columns) {
                return Ok(Some(Row::new(number, line.len(), fields)));
            }
        }
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}

/// Returns the fields of a line, unless it is blank.
fn parse(line: &[u8], columns: Columns) -> Option<Result<Fields, String>> {
    let text = String::from_utf8_lossy(line);
    let is_utf8 = matches!(text, Cow::Borrowed(_));
    // Files joined with `cat` have byte order marks in the middle, and old editors end with Ctrl-Z.
    let content = text.trim_matches(|it: char| it.is_whitespace() || "\u{feff}\u{1a}".contains(it));
    let fields = || {
        let members = json::members(content).map_err(|error| match is_utf8 {
            true => format!("it is not a JSON object: {:.200}", error.to_string().replace(" at line 1 ", " at ")),
            false => NOT_UTF8.into(),
        })?;
        let fields = Fields(members.into_iter().map(|(name, json)| (name, json.into())).collect());
        let is_spoilt = |((name, json), is_used): (&(String, String), bool)| {
            is_used && (name.contains('\u{fffd}') || json.contains('\u{fffd}'))
        };
        if !is_utf8 && fields.0.iter().zip(columns.used(fields.names())).any(is_spoilt) {
            return Err(NOT_UTF8.into());
        }
        match columns.repeated(fields.names()).map(str::to_owned) {
            Some(name) => Err(format!("it has two fields named {name:?}")),
            None => Ok(fields),
        }
    };
    (!content.is_empty()).then(fields)
}

/// Turns CRLF and CR into LF.
struct PlainNewlines<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for PlainNewlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.inner.read(buffer)?;
            let mut kept = 0;
            for index in 0..count {
                let byte = buffer[index];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
