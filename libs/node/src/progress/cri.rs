//! Turns the records of a CRI log, `TIMESTAMP STREAM TAG TEXT`, into the lines and redraws that a program printed.
//!
//! tqdm starts each redraw with `\r` and prints no newline, and the runtimes differ on when that reaches the file:
//! - CRI-O writes it at once, as a partial record.
//! - containerd holds it until the stream has a newline, or 16 KiB and one more buffer of 4 KiB. It stamps the record
//!   when it writes it, so a record that was cut at 16 KiB is stamped up to 4 KiB of output after its last redraw.

use std::time::Duration;

/// A partial record this long may have been cut by the runtime, even within a number. A shorter one is a whole write.
const CUT_BYTES: usize = 4096;
/// An unfinished line is cut off after this many bytes.
const MOST_UNFINISHED_BYTES: usize = 16 << 10;

struct Record<'a> {
    at: Duration,
    is_stderr: bool,
    is_partial: bool,
    text: &'a [u8],
}

impl<'a> Record<'a> {
    fn parse(record: &'a [u8]) -> Option<Self> {
        let mut fields = record.splitn(4, |byte| *byte == b' ');
        let timestamp: jiff::Timestamp = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        Some(Self {
            at: timestamp.as_duration().try_into().ok()?,
            is_stderr: fields.next()? == b"stderr",
            is_partial: fields.next()?.starts_with(b"P"),
            text: fields.next().unwrap_or_default(),
        })
    }
}

/// Holds the unfinished line of each of a container's streams.
#[derive(Default)]
pub struct Decoder {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Decoder {
    /// Calls `consume` with each line or redraw, and the time of the record that ended it.
    ///
    /// An unfinished line is offered too, as the next `\r` comes a whole step later. Unless `consume` returns true,
    /// it is offered again when there is more of it.
    pub fn decode(&mut self, records: &[u8], mut consume: impl FnMut(Duration, &str) -> bool) {
        for record in records.split(|byte| *byte == b'\n').filter_map(Record::parse) {
            let line = if record.is_stderr { &mut self.stderr } else { &mut self.stdout };
            let mut pieces = record.text.split(|byte| *byte == b'\r').peekable();
            while let Some(piece) = pieces.next() {
                // Offering a line again for each small write would cost time in the square of its length.
                let is_short = line.len() < CUT_BYTES / 8;
                line.extend(piece.iter().take(MOST_UNFINISHED_BYTES - line.len()));
                let is_finished = pieces.peek().is_some() || !record.is_partial;
                let is_offered = !line.is_empty() && (is_finished || is_short && record.text.len() < CUT_BYTES);
                if is_offered && consume(record.at, &String::from_utf8_lossy(line)) || is_finished {
                    line.clear();
                }
            }
        }
    }
}
