//! Unpacks and decodes a text file, and tells JSONL from CSV.

use std::io::Read;

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;
use gleaner_table::{decode, peek};

use super::{csv, jsonl};
use crate::batch::{columns::Columns, row::Rows};

/// This much of a file is enough to find its first character.
const HEAD_BYTES: u64 = 64 << 10;

pub fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label(label.as_bytes()).context("that is not the name of an encoding")
}

/// Returns the rows of a text file. The extension says whether it is JSONL or CSV, and failing that,
/// the first character does.
pub(super) fn rows<'a>(
    file: impl Read + 'a,
    extension: &str,
    columns: Columns<'a>,
    encoding: Option<&'static Encoding>,
) -> Result<Rows<'a>> {
    let (head, text) = peek(decode(unpack(file)?, encoding)?, HEAD_BYTES)?;
    match (extension, head.trim_ascii_start()) {
        (_, []) if head.len() < HEAD_BYTES as usize => Ok(Box::new(std::iter::empty())),
        ("csv" | "tsv", _) => csv::rows(text, columns),
        (_, [b'[', ..]) => {
            bail!("it is a JSON array, and JSONL has one object on each line; `jq -c '.[]'` converts it")
        }
        ("jsonl" | "ndjson" | "jsonlines" | "json", _) | (_, [b'{', ..]) => Ok(jsonl::rows(text, columns)),
        _ => csv::rows(text, columns),
    }
}

fn unpack<'a>(file: impl Read + 'a) -> Result<impl Read + 'a> {
    let (magic, file) = peek(file, 4)?;
    let file: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        // A zstd file may start with a frame that is to be skipped, as pzstd's do.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::new(file)?),
        _ => Box::new(file),
    };
    let (head, file) = peek(file, 6)?;
    match head[..] {
        [b'B', b'Z', b'h', _, b'1', b'A'] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            bail!("it is compressed with bzip2 or xz, and only gzip and zstd are read")
        }
        [b'P', b'A', b'R', b'1', ..] => bail!("it is Parquet inside gzip or zstd; unpack it"),
        [0xff, 0xd8, 0xff, ..] | [0x89, b'P', b'N', b'G', ..] => {
            bail!("it is an image, which needs --task image-classification")
        }
        _ => Ok(file),
    }
}
