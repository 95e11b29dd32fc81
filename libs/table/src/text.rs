//! Turns the bytes of a text file into UTF-8.

use std::io::{self, Cursor, Read};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::Error;

/// Returns the first `count` bytes, and a reader that still yields them.
pub fn peek<R: Read>(mut reader: R, count: u64) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::new();
    reader.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

/// Decodes UTF-16, or else `encoding`, and drops a byte order mark, which overrules `encoding`. Where the text should
/// be UTF-8, bytes that are not are passed through, so that the caller can refuse them.
pub fn decode<R: Read>(file: R, encoding: Option<&'static Encoding>) -> Result<impl Read + use<R>, Error> {
    let (head, file) = peek(file, 4)?;
    let encoding = match head[..] {
        [b'P', b'K', 3, 4] => {
            return Err(Error::NotText("a ZIP archive or an Excel workbook; unpack it, or save it as CSV"));
        }
        [0xd0, 0xcf, 0x11, 0xe0] => return Err(Error::NotText("an Excel workbook; save it as CSV")),
        [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] => return Err(Error::NotText("UTF-32; save it as UTF-8")),
        [1..=0x7f, 0, _, 0] => Some(UTF_16LE),
        [0, 1..=0x7f, 0, ..] => Some(UTF_16BE),
        // The decoder would apply `encoding` in spite of this mark.
        [0xef, 0xbb, 0xbf, ..] => None,
        _ => encoding.filter(|encoding| *encoding != UTF_8),
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(decoder.encoding(encoding).bom_override(true).utf8_passthru(true).strip_bom(true).build(file))
}
