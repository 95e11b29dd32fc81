//! Text files as people save them, turned into plain UTF-8 with plain newlines.

use std::io::{self, Cursor, Read};

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{csv, jsonl};
use crate::batch::row::Rows;

/// This much of a file is enough to find a header under a title.
const HEAD_BYTES: u64 = 64 << 10;

pub fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label(label.as_bytes()).context("that is not the name of an encoding")
}

/// Returns the first `count` bytes, and a reader that still yields them.
pub(super) fn peek<R: Read>(mut reader: R, count: u64) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::new();
    reader.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

/// Returns the rows of a text file. The extension says whether it is JSONL or CSV, and failing that,
/// the first character does.
pub(super) fn rows<'a>(
    file: impl Read + 'a,
    extension: &str,
    column: &str,
    encoding: Option<&'static Encoding>,
) -> Result<Rows<'a>> {
    let (head, text) = peek(decode(file, encoding)?, HEAD_BYTES)?;
    match (extension, head.trim_ascii_start()) {
        (_, []) if head.len() < HEAD_BYTES as usize => Ok(Box::new(std::iter::empty())),
        ("csv" | "tsv", _) => csv::rows(&head, text, column),
        (_, [b'[', ..]) => {
            bail!("it is a JSON array, and JSONL has one object on each line; `jq -c '.[]'` converts it")
        }
        ("jsonl" | "ndjson" | "jsonlines" | "json", _) | (_, [b'{', ..]) => Ok(jsonl::rows(text)),
        _ => csv::rows(&head, text, column),
    }
}

fn decode<'a>(file: impl Read + 'a, encoding: Option<&'static Encoding>) -> Result<impl Read + 'a> {
    let (magic, file) = peek(file, 2)?;
    let file: Box<dyn Read> = if magic == [0x1f, 0x8b] { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let (head, file) = peek(file, 6)?;
    let unmarked = match head[..] {
        [b'P', b'K', 3, 4, ..] => bail!("it is a ZIP archive or an Excel workbook; unpack it, or save it as CSV"),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => bail!("it is an Excel workbook; save it as CSV"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [b'B', b'Z', b'h', _, b'1', b'A'] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            bail!("it is compressed with zstd, bzip2 or xz, and only gzip is read")
        }
        [b'P', b'A', b'R', b'1', ..] => bail!("it is Parquet inside gzip; gunzip it"),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => bail!("it is UTF-32; save it as UTF-8"),
        [0xff, 0xd8, 0xff, ..] | [0x89, b'P', b'N', b'G', ..] => {
            bail!("it is an image, which needs --task image-classification")
        }
        [1..=0x7f, 0, _, 0, ..] => Some(UTF_16LE),
        [0, 1..=0x7f, 0, ..] => Some(UTF_16BE),
        _ => None,
    };
    // Bad UTF-8 is passed through, so that its row is rejected and not silently altered.
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(unmarked.or(encoding)).bom_override(true).utf8_passthru(true).strip_bom(true);
    Ok(PlainNewlines { inner: decoder.build(file), after_return: false })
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
