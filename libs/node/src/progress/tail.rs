//! Reads the records that are appended to one log file.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

/// At most this much is read from a file at once. It holds several of containerd's longest records, of 16 KiB.
const MOST_BYTES: u64 = 128 << 10;

/// Keeps a log file open, so that the last records can be read after the kubelet has rotated it.
pub struct Tail {
    file: File,
    inode: u64,
    offset: u64,
}

#[derive(Default)]
pub struct Appended {
    /// Each record ends in a newline. After a skip, the first may lack its start.
    pub records: Vec<u8>,
    /// The flag is set if records before these went unread.
    pub has_skipped: bool,
}

impl Tail {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { inode: file.metadata()?.ino(), file, offset: 0 })
    }

    pub fn is_replaced_by(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|metadata| metadata.ino() != self.inode)
    }

    pub fn read(&mut self) -> io::Result<Appended> {
        let length = self.file.metadata()?.len();
        let is_truncated = length < self.offset;
        let unread_from = if is_truncated { 0 } else { self.offset };
        let start = unread_from.max(length.saturating_sub(MOST_BYTES));
        let mut records = vec![0; (length - start) as usize];
        self.file.read_exact_at(&mut records, start)?;
        // A record that is still being written is read again next time.
        records.truncate(records.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
        self.offset = start + records.len() as u64;
        Ok(Appended { records, has_skipped: is_truncated || start > unread_from })
    }
}
